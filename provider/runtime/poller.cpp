#include "runtime/poller.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>
#include <utility>

namespace dapple {

Result<void> FdHandler::start(int fd, uint32_t events) {
  poller_.fd_handlers_[fd] = this;
  fd_ = fd;
  epoll_event event{.events = events, .data = {.fd = fd}};
  if (epoll_ctl(poller_.epoll_fd_.get(), EPOLL_CTL_ADD, fd, &event) == 0) return {};
  poller_.fd_handlers_.erase(std::exchange(fd_, -1));
  return make_system_error("an epoll entry");
}

void FdHandler::stop() {
  if (fd_ < 0) return;
  epoll_ctl(poller_.epoll_fd_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  poller_.fd_handlers_.erase(std::exchange(fd_, -1));
}

Poller::Poller(Lock& lock) : lock_{lock} {
  scheduler_.set_deadline_task(arm_timer_fd_task_);
  set_leader(Leader::none);
}

Result<void> Poller::open() {
  epoll_fd_ = FileDescriptor{epoll_create1(EPOLL_CLOEXEC)};
  if (!epoll_fd_) return make_system_error("an epoll descriptor");
  timer_fd_ = FileDescriptor{timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)};
  if (!timer_fd_) return make_system_error("a timer");
  wake_event_ = FileDescriptor{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!wake_event_) return make_system_error("an eventfd");
  return timer_fd_handler_.start(timer_fd_.get());
}

void Poller::add(PollSource& source) {
  sources_.push_back(&source);
  activate_source(source);
  // A leader that is asleep has not armed this source.
  if (leader_ != Leader::none) wake_leader();
}

bool Poller::SourceGroup::poll() {
  bool has_worked = false;
  // A poll can add a member, which invalidates the end iterator.
  for (size_t i = 0; i < members.size(); ++i) has_worked |= poll_source(*members[i]);
  return has_worked;
}

void Poller::activate_source(PollSource& source) {
  polled_source_ = active_sources_.members.empty() ? &source : &active_sources_;
  active_sources_.members.push_back(&source);
  source.inactive_in_ = nullptr;
}

void Poller::update_active_sources(Time now) {
  active_sources_.members.clear();
  polled_source_ = &active_sources_;
  for (PollSource* source : sources_) {
    if (std::exchange(source->has_traffic_, false)) {
      source->backoff_.on_traffic(now);
      last_work_time_ = now;
    }
    source->inactive_in_ = this;
    if (!source->has_backoff_ || sources_.size() == 1 || source->backoff_.is_busy(now))
      activate_source(*source);
  }
}

/// Also serves what not every poll includes: inactive sources, descriptors and timers.
[[gnu::noinline]] bool Poller::poll_slow_path(DeferredYield* yield) {
  scheduler_.begin_poll();
  bool has_worked = poll_source(*polled_source_);
  const CancelDisableGuard no_cancel;
  const Time now = Clock::now();
  last_slow_path_time_.store(now, std::memory_order_relaxed);
  update_active_sources(now);
  if (last_work_time_ == now) yield_policy_.on_traffic();
  const bool is_oversubscribed = yield_policy_.is_oversubscribed();
  scheduler_.set_core_shared(is_oversubscribed);
  // On an oversubscribed core, idle time belongs to another rank.
  const bool is_idle = last_work_time_ != now && !is_oversubscribed;

  // Only the leader may read the descriptors while there is one, or it would miss its wake-up.
  if (leader_ == Leader::none) has_worked |= dispatch_fds_if_due(now, is_idle);
  const bool is_timer_due = scheduler_.next_deadline() <= now;
  Duration interval = tuning::slow_path_interval;
  // A poll can add a source, which invalidates the end iterator.
  for (size_t i = 0; i < sources_.size(); ++i) {
    PollSource& source = *sources_[i];
    if (source.inactive_in_ == nullptr) continue;
    // A busy caller may become idle at any time.
    interval = std::min(interval, source.backoff_.get_interval(now, /*is_caller_idle=*/true));
    // An acknowledgement that has arrived must be processed before its timer runs.
    if ((source.backoff_.try_begin_poll(now, is_idle) || is_timer_due) && poll_source(source)) {
      source.expect_traffic();
      has_worked = true;
    }
  }
  if (is_timer_due) {
    scheduler_.run_pending_tasks();
    scheduler_.run_timers();
  }

  if (!has_worked && yield != nullptr) yield_policy_.on_idle(now - last_work_time_, *yield);
  if (lock_.has_quantum()) {
    lock_.end_quantum_if_idle(now, last_work_time_);
    interval = std::min(interval, tuning::lock_handoff_time);
  }
  // Only the slow path yields, so on an oversubscribed core every poll takes it.
  budget_.renew(now, is_oversubscribed ? Duration{} : interval);
  scheduler_.run_pending_tasks();
  return has_worked;
}

bool Poller::poll_all_sources(const PollSource* excluded) {
  bool has_worked = false;
  for (size_t i = 0; i < sources_.size(); ++i)
    has_worked |= sources_[i] != excluded && poll_source(*sources_[i]);
  scheduler_.run_pending_tasks();
  return has_worked;
}

bool Poller::dispatch_fds() {
  std::array<epoll_event, 64> events;  // NOLINT(*-member-init)
  const int count = epoll_wait(epoll_fd_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span{events}.first(std::max(count, 0))) {
    // An earlier callback may have stopped this handler, and this one may destroy it.
    if (const auto found = fd_handlers_.find(int{event.data.fd}); found != fd_handlers_.end()) {
      const Callback on_ready = found->second->on_ready_;
      on_ready();
    }
  }
  scheduler_.run_pending_tasks();
  return count > 0;
}

void Poller::arm_timer_fd() {
  const Time deadline = scheduler_.next_deadline();
  // Arming is expensive, so an earlier deadline stays, and costs one spurious wake-up.
  if (deadline >= timer_fd_deadline_) return;
  timer_fd_deadline_ = deadline;
  const itimerspec setting{.it_interval = {}, .it_value = to_timespec(deadline.time_since_epoch())};
  timerfd_settime(timer_fd_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

void Poller::on_timer_fd() {
  clear_event(timer_fd_);
  timer_fd_deadline_ = never;
}

void Poller::set_leader(Leader leader) {
  using enum Scheduler::Caller;
  leader_ = leader;
  scheduler_.set_has_sleeper(leader != Leader::none);
  const bool may_defer = leader == Leader::none && !is_exiting_;
  scheduler_.set_caller(may_defer ? polls : absent);
  if (may_defer) scheduler_.set_flushed(false);
}

bool Poller::prepare_to_sleep() {
  const CancelDisableGuard no_cancel;
  scheduler_.begin_poll();
  scheduler_.run_pending_tasks();
  const bool is_timer_due = scheduler_.next_deadline() <= Clock::now();
  // The sleep checks the direct descriptor, but an acknowledgement must precede its timer.
  if (is_direct_fd_ready_ || is_timer_due)
    is_direct_fd_ready_ = direct_source_ != nullptr && poll_source(*direct_source_);
  const bool has_worked = poll_all_sources(direct_source_) || is_direct_fd_ready_;
  if (is_timer_due) scheduler_.run_timers();
  // Continuous inbound traffic must not delay an exit.
  if (is_exiting_) scheduler_.set_flushed(!scheduler_.has_flush_timers());
  if (has_worked || scheduler_.has_pending_tasks()) return false;
  for (PollSource* source : sources_) source->arm();
  if (poll_all_sources(direct_source_)) return false;
  arm_timer_fd();
  scheduler_.set_flushed(!scheduler_.has_flush_timers() && !scheduler_.has_pending_tasks());
  return true;
}

Poller::SleepResult Poller::sleep(LockGuard& guard, Time deadline) {
  std::array<pollfd, 3> fds{
      {{wake_event_.get(), POLLIN, 0}, {epoll_fd_.get(), POLLIN, 0}, {direct_fd_, POLLIN, 0}}};
  const auto& [wake_event, epoll, direct] = fds;
  const timespec timeout = to_timespec(std::max(deadline - Clock::now(), Duration{}));
  guard.unlock();
  // Unlike epoll_wait, ppoll is not interrupted by SIGSTOP and SIGCONT.
  const bool is_interrupted =
      ppoll(fds.data(), fds.size(), deadline == never ? nullptr : &timeout, nullptr) < 0 &&
      errno == EINTR;
  if (wake_event.revents != 0) clear_event(wake_event_);
  const bool was_lock_held = lock_.is_held();
  guard.lock();
  if (!is_exiting_) scheduler_.set_flushed(false);
  is_direct_fd_ready_ = direct.revents != 0;
  if (is_direct_fd_ready_) direct_source_->expect_traffic();
  return {.has_ready_fds = epoll.revents != 0,
          .is_interrupted = is_interrupted,
          .was_lock_held = was_lock_held};
}

}  // namespace dapple
