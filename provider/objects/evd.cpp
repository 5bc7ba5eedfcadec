#include "objects/evd.h"

#include "base/log.h"
#include "base/scope_exit.h"

namespace dapple {
namespace {

constexpr uint32_t known_evd_flags =
    DAT_EVD_SOFTWARE_FLAG | DAT_EVD_DEFAULT_FLAG | DAT_EVD_EXTENSION_BASE;

Result<void> check_evd_length(DAT_COUNT length) {
  if (length <= 0) return make_argument_error(2);
  if (static_cast<uint32_t>(length) <= max_event_count) return {};
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEVD,
              "evd_min_qlen is {}, and the maximum EVD length is {}", length, max_event_count);
}

}  // namespace

Time make_deadline(DAT_TIMEOUT timeout) {
  return timeout == DAT_TIMEOUT_INFINITE ? never
                                         : Clock::now() + std::chrono::microseconds{timeout};
}

Result<void> Evd::create(Ia& ia, DAT_COUNT length, DAT_CNO_HANDLE cno, DAT_EVD_FLAGS flags,
                         DAT_EVD_HANDLE* out) {
  if (auto checked = check_evd_length(length); !checked) return checked;
  Cno* notified = ia.find<Cno>(cno);
  if (cno != nullptr && notified == nullptr) return fail(DAT_INVALID_HANDLE, Cno::invalid);
  if (bits_of(flags) == 0 || (bits_of(flags) & ~known_evd_flags) != 0)
    return make_argument_error(4);
  if (out == nullptr) return make_argument_error(5);
  *out = ia.make<Evd>(length, bits_of(flags), notified).handle();
  ia.count(DCNT_IA_EVD_CREATE);
  return {};
}

Evd::Evd(Identity identity, DAT_COUNT length, uint32_t flags, Cno* cno)
    : Object{identity},
      EventQueue{static_cast<uint32_t>(length)},
      length_{static_cast<uint32_t>(length)},
      flags_{flags} {
  attach(cno);
}

void Evd::attach(Cno* cno) {
  if (cno == cno_) return;
  if (cno_ != nullptr) cno_->detach(member_);
  cno_ = cno;
  update_listening();
  if (cno_ == nullptr) return;
  cno_->attach();
  notify_cno(size());
}

void Evd::update_listening() {
  listen(cno_ != nullptr || waiter_ != nullptr);
  handle()->dequeue_bias.store(&no_bias_record, std::memory_order_relaxed);
}

/// A thread that waits on the EVD itself takes precedence over the CNO.
void Evd::notify_cno(uint32_t events) {
  if (cno_ != nullptr && enabled_ && waiter_ == nullptr) cno_->notify(member_, events);
}

Result<void> Evd::query(DAT_EVD_PARAM_MASK mask, DAT_EVD_PARAM* out) {
  return check_query(bits_of(mask), DAT_EVD_FIELD_ALL, out).transform([&] {
    const int state = (enabled_ ? DAT_EVD_STATE_ENABLED : DAT_EVD_STATE_DISABLED) |
                      (waitable_ ? DAT_EVD_STATE_WAITABLE : DAT_EVD_STATE_UNWAITABLE);
    *out = {ia().public_handle(), static_cast<DAT_COUNT>(length_),
            static_cast<DAT_EVD_STATE>(state), cno_ != nullptr ? cno_->handle() : nullptr,
            static_cast<DAT_EVD_FLAGS>(flags_)};
  });
}

Result<void> Evd::modify_cno(DAT_CNO_HANDLE cno) {
  Cno* notified = ia().find<Cno>(cno);
  if (cno != nullptr && notified == nullptr) return fail(DAT_INVALID_HANDLE, Cno::invalid);
  attach(notified);
  return {};
}

Result<void> Evd::enable() {
  if (!std::exchange(enabled_, true)) notify_cno(size());
  return {};
}

Result<void> Evd::disable() {
  enabled_ = false;
  if (cno_ != nullptr) cno_->withdraw(member_);
  return {};
}

Result<void> Evd::set_unwaitable() {
  waitable_ = false;
  // The wait fails even if the EVD is waitable again before it runs.
  if (waiter_ != nullptr) {
    threshold_ = 0;
    ia().progress().wake(*waiter_);
  }
  return {};
}

Result<void> Evd::clear_unwaitable() {
  waitable_ = true;
  return {};
}

Result<void> Evd::resize(DAT_COUNT length) {
  if (auto checked = check_evd_length(length); !checked) return checked;
  if (waiter_ != nullptr) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_WAITER);
  if (static_cast<uint32_t>(length) < size()) return fail(DAT_INVALID_STATE, DAT_NO_SUBTYPE);
  if (!reserve(length)) return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
  length_ = length;
  return {};
}

Result<void> Evd::post_software_event(const DAT_EVENT* event) {
  if (!takes(DAT_EVD_SOFTWARE_FLAG)) return fail(DAT_INVALID_HANDLE, invalid);
  if (event == nullptr || bits_of(event->event_number) != DAT_SOFTWARE_EVENT)
    return make_argument_error(2);
  // A software event that does not fit is rejected, and causes no overflow event.
  if (size() >= max_event_count || !reserve(size() + 1))
    return fail(DAT_QUEUE_FULL, DAT_NO_SUBTYPE);
  push(DAT_SOFTWARE_EVENT, [&](DAT_EVENT& copy) {
    copy.event_data.software_event_data = event->event_data.software_event_data;
  });
  return {};
}

Result<void> Evd::free() {
  if (waiter_ != nullptr) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_WAITER);
  if (users != 0) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_IN_USE);
  if (ia().is_async_evd(*this)) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_ASYNC);
  ia().count(DCNT_IA_EVD_FREE);
  ia().destroy(*this);
  return {};
}

DAT_RETURN Evd::dequeue(DAT_EVENT* event, DeferredYield& yield) {
  if (event == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  if (waiter_ != nullptr) return dat_error(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_WAITER);
  if (cno_ == nullptr) {
    handle()->dequeue_bias.store(&ia().lock().get_bias_record(), std::memory_order_release);
  }
  DAT_RETURN code = DAT_SUCCESS;
  if (empty()) {
    ia().progress().poll(&yield);
    code = take_after_poll(*event);
  } else {
    take(*event);
  }
  if (cno_ != nullptr) cno_->on_dequeue(member_, code == DAT_SUCCESS);
  return code;
}

std::span<uint64_t> Evd::update_counters() {
  const DequeueCounts counts = std::exchange(dequeue_counts_, {});
  counters[DCNT_EVD_DEQUEUE] += counts.get_total();
  counters[DCNT_EVD_DEQUEUE_FOUND] += counts.found_at_once + counts.found_after_poll;
  counters[DCNT_EVD_DEQUEUE_NOT_FOUND] += counts.not_found;
  counters[DCNT_EVD_DEQUEUE_POLL] += counts.found_after_poll + counts.not_found;
  counters[DCNT_EVD_DEQUEUE_POLL_FOUND] += counts.found_after_poll;
  return counters;
}

DAT_RETURN Evd::wait(LockGuard& guard, DAT_TIMEOUT timeout, DAT_COUNT threshold, DAT_EVENT* event,
                     DAT_COUNT* more) {
  if (threshold < 1 || static_cast<uint32_t>(threshold) > length_)
    return make_argument_error(3).error().code;
  if (event == nullptr) return make_argument_error(4).error().code;
  if (more == nullptr) return make_argument_error(5).error().code;
  if (waiter_ != nullptr) return dat_error(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_WAITER);
  if (!waitable_) return dat_error(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_UNWAITABLE);
  ++counters[DCNT_EVD_WAIT];

  DAT_RETURN result = DAT_SUCCESS;
  const uint32_t initial_event_count = size();
  // However the wait ends, the CNO is notified of the events that arrived during it and remain.
  const ScopeExit notify_on_exit{[&] {
    if (cno_ != nullptr && initial_event_count < static_cast<uint32_t>(threshold)) {
      notify_cno(size());
    }
  }};
  if (initial_event_count < static_cast<uint32_t>(threshold)) {
    ++counters[DCNT_EVD_WAIT_BLOCKED];
    overflowed_ = false;
    Waiter waiter;
    waiter_ = &waiter;
    threshold_ = threshold;
    update_listening();
    const ScopeExit leave{[this] {
      waiter_ = nullptr;
      update_listening();
    }};
    const Progress::Wake wake = ia().progress().wait(guard, waiter, make_deadline(timeout));
    if (threshold_ == 0) return dat_error(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_UNWAITABLE);
    if (wake == Progress::Wake::closing) result = dat_error(DAT_ABORT);
    if (wake == Progress::Wake::timeout) result = dat_error(DAT_TIMEOUT_EXPIRED);
    if (wake == Progress::Wake::interrupted) result = dat_error(DAT_INTERRUPTED_CALL);
    counters[DCNT_EVD_WAIT_NOTIFY] += wake == Progress::Wake::woken ? 1 : 0;
  }
  if (result == DAT_SUCCESS) pop(*event, handle());
  if (cno_ != nullptr) cno_->on_dequeue(member_, result == DAT_SUCCESS);
  *more = static_cast<DAT_COUNT>(size());
  return result;
}

void Evd::on_event() {
  if (waiter_ != nullptr && size() >= threshold_) ia().progress().wake(*waiter_);
  notify_cno(1);
}

void Evd::on_overflow() {
  if (std::exchange(overflowed_, true)) return;
  log::error("EVD overflow: events are lost with {} queued; dequeue them sooner", size());
  if (!ia().is_async_evd(*this)) {
    ia().post_async(DAT_ASYNC_ERROR_EVD_OVERFLOW, handle(), DAT_EVD_OVERFLOW_ERROR);
  }
}

}  // namespace dapple
