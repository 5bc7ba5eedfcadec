#include "objects/cno.h"

#include <fcntl.h>
#include <sys/eventfd.h>

#include "objects/access.h"
#include "objects/evd.h"

namespace dapple {

Result<void> Cno::create(Ia& ia, DAT_OS_WAIT_PROXY_AGENT agent, DAT_CNO_HANDLE* out) {
  if (out == nullptr) return make_argument_error(3);
  *out = ia.make<Cno>(agent, FileDescriptor{}).handle();
  return {};
}

Result<void> Cno::create_with_descriptor(Ia& ia, DAT_FD* fd, DAT_CNO_HANDLE* out) {
  if (fd == nullptr) return make_argument_error(2);
  if (out == nullptr) return make_argument_error(3);
  FileDescriptor event{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!event) return make_system_error("a CNO's descriptor");
  const int number = event.get();
  *out = ia.make<Cno>(DAT_OS_WAIT_PROXY_AGENT{}, std::move(event)).handle();
  *fd = number;
  return {};
}

Result<void> Cno::modify_agent(DAT_OS_WAIT_PROXY_AGENT agent) {
  agent_ = agent;
  // An agent is called once, so events may have come while the CNO had none.
  call_agent();
  return {};
}

Result<void> Cno::query(DAT_CNO_PARAM_MASK mask, DAT_CNO_PARAM* out) {
  // DAT_CNO_FIELD_ALL is a bit of its own, above those of the fields.
  return check_query(bits_of(mask), 2 * DAT_CNO_FIELD_ALL - 1, out).transform([&] {
    *out = {ia().public_handle(), DAT_PROXY_TYPE_NONE, {}};
    if (event_) {
      out->proxy_type = DAT_PROXY_TYPE_FD;
      out->proxy.fd = event_.get();
    } else if (agent_.proxy_agent_func != nullptr) {
      out->proxy_type = DAT_PROXY_TYPE_AGENT;
      out->proxy.agent = agent_;
    }
  });
}

Result<void> Cno::last_trigger(DAT_EVD_HANDLE* out) {
  if (out == nullptr) return make_argument_error(2);
  DAT_EVD_HANDLE evd = take();
  *out = evd != nullptr ? evd : last_triggered_;
  return {};
}

Result<void> Cno::free() {
  if (members_ != 0 || !sleepers_.empty())
    return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_CNO_IN_USE);
  ia().destroy(*this);
  return {};
}

DAT_RETURN Cno::wait(LockGuard& guard, DAT_TIMEOUT timeout, DAT_EVD_HANDLE* out) {
  if (out == nullptr) return make_argument_error(3).error().code;
  if ((*out = take()) != nullptr) return DAT_SUCCESS;
  const Time deadline = make_deadline(timeout);
  Waiter waiter;
  Sleeper sleeper;
  sleeper.waiter = &waiter;
  sleepers_.push_back(sleeper);
  for (;;) {
    const Progress::Wake wake = ia().progress().wait(guard, waiter, deadline);
    if (wake == Progress::Wake::closing || sleeper.is_orphaned) return DAT_SUCCESS;
    if ((*out = take()) != nullptr) return DAT_SUCCESS;
    if (wake == Progress::Wake::timeout) return DAT_QUEUE_EMPTY;
    if (wake == Progress::Wake::interrupted) return dat_error(DAT_INTERRUPTED_CALL);
  }
}

DAT_EVD_HANDLE Cno::take() {
  if (ready_.empty()) return nullptr;
  Member& member = ready_.front().member;
  member.in_ready_.unlink();
  set_notifications(member, member.notifications_ - 1);
  update_descriptor();
  last_notified_member_ = &member;
  last_notified_thread_ = std::this_thread::get_id();
  return member.evd_;
}

void Cno::notify(Member& member, uint32_t events) {
  if (events == 0) return;
  set_notifications(member, member.notifications_ + events);
  update_descriptor();
  last_triggered_ = member.evd_;
  if (!member.in_for_agent_.is_linked()) for_agent_.push_back(member.in_for_agent_);
  call_agent();
}

void Cno::on_dequeue(Member& member, bool found) {
  member.in_skipped_.unlink();
  if (last_notified_thread_ == std::this_thread::get_id()) {
    Member* named = std::exchange(last_notified_member_, nullptr);
    if (named != nullptr && named != &member && !named->in_skipped_.is_linked()) {
      skipped_.push_back(named->in_skipped_);
    }
    while (found && !skipped_.empty()) {
      Member& other = skipped_.front().member;
      skipped_.pop_front();
      set_notifications(other, other.events_.size());
    }
  }
  if (!found) return;
  set_notifications(member, member.notifications_);
  update_descriptor();
}

void Cno::withdraw(Member& member) {
  member.in_skipped_.unlink();
  if (last_notified_member_ == &member) last_notified_member_ = nullptr;
  set_notifications(member, 0);
  update_descriptor();
}

void Cno::detach(Member& member) {
  withdraw(member);
  if (last_triggered_ == member.evd_) last_triggered_ = nullptr;
  if (--members_ != 0) return;
  for (Sleeper& sleeper : sleepers_) {
    sleeper.is_orphaned = true;
    ia().progress().wake(*sleeper.waiter);
  }
}

/// Sets the count, but never above the member's events, and updates the lists to match.
void Cno::set_notifications(Member& member, uint32_t count) {
  member.notifications_ = std::min(count, member.events_.size());
  if (member.notifications_ == 0) {
    member.in_ready_.unlink();
    member.in_for_agent_.unlink();
  } else if (!member.in_ready_.is_linked()) {
    ready_.push_back(member.in_ready_);
    for (Sleeper& sleeper : sleepers_) ia().progress().wake(*sleeper.waiter);
  }
}

void Cno::update_descriptor() {
  if (!event_) return;
  if (!ready_.empty()) {
    // The write is repeated even if the descriptor should be readable. The program may have read
    // it, and edge-triggered epoll reports only a new write.
    raise_event(event_);
    raised_ = true;
  } else if (std::exchange(raised_, false) && (fcntl(event_.get(), F_GETFL) & O_NONBLOCK) != 0) {
    // A program that has made the descriptor blocking reads it itself, and our read could hang.
    clear_event(event_);
  }
}

/// Has the progress thread call the agent, if there is one and a notification is pending.
void Cno::call_agent() {
  if (agent_.proxy_agent_func == nullptr || for_agent_.empty()) return;
  const auto call = [agent = agent_, cno = WeakHandle{*handle()},
                     evd = for_agent_.front().member.evd_] {
    // The agent's data may have been freed together with the CNO.
    if (Access{cno, type}) agent.proxy_agent_func(agent.instance_data, evd);
  };
  if (!ia().progress().run_unlocked(call)) return;
  agent_ = {};
  for_agent_.pop_front();
}

}  // namespace dapple
