// The entry points of the most frequent calls, for the thread that has the bias of the IA's lock.
// Each passes a call that it cannot serve, with its arguments unchanged, to the next more general
// function. Those are tail calls, so the common case saves almost no register.
#pragma once

#include "dat_compat/entry_point.h"

namespace dapple::abi {

/// The caller has read the table of functions through `handle`, so it points to a Handle, though
/// perhaps to a freed one or to one of another type.
inline Handle& get_handle(DAT_HANDLE handle) { return *static_cast<Handle*>(handle); }
inline Ep& get_ep(DAT_HANDLE handle) { return get_handle(handle).object<Ep>(); }
inline Lock::BiasRecord& get_post_bias(DAT_HANDLE handle) {
  return *get_handle(handle).post_bias.load(std::memory_order_acquire);
}
inline Evd& get_evd(DAT_HANDLE handle) { return get_handle(handle).object<Evd>(); }
inline Lock::BiasRecord& get_dequeue_bias(DAT_HANDLE handle) {
  return *get_handle(handle).dequeue_bias.load(std::memory_order_acquire);
}

/// Runs `body` for a thread that has acquired the lock through `record`, and releases the lock.
DAT_RETURN call_and_unlock(Lock::BiasRecord& record, auto body) {
  const ScopeExit unlock{[&record] { record.unlock(); }};
  return catch_exceptions(body);
}

// ---- Requests. `Checked` validates and posts any request, and `args` are its arguments.

/// With the lock: posts a request of one segment on any channel.
template <Op op, auto Checked, class... Args>
[[gnu::noinline, gnu::flatten]] DAT_RETURN post_on_any_channel(DAT_HANDLE handle, Args... args) {
  Ep& ep = get_ep(handle);
  Lock::BiasRecord& record = get_post_bias(handle);
  if (const Post arguments = make_post(args...); ep.is_fast_request(op, arguments)) [[likely]] {
    return call_and_unlock(record, [&] { return ep.post_fast_request(op, arguments); });
  }
  record.unlock();
  return post<Ep, Checked>(handle, args...);
}

/// With the lock: passes a request of one segment straight to the RDMA device.
template <Op op, auto Checked, class... Args>
[[gnu::noinline, gnu::flatten]] DAT_RETURN post_on_device(DAT_HANDLE handle, Args... args) {
  Ep& ep = get_ep(handle);
  const Post arguments = make_post(args...);
  if (ep.get_sender_path() != Path::rc || !ep.is_fast_request(op, arguments)) [[unlikely]] {
    return post_on_any_channel<op, Checked>(handle, args...);
  }
  return call_and_unlock(get_post_bias(handle), [&] { return ep.post_on_device<op>(arguments); });
}

/// The entry point. It writes a short request straight into a shared-memory ring.
template <Op op, auto Checked, class... Args>
[[gnu::flatten]] DAT_RETURN post_request_fast(DAT_HANDLE handle, Args... args) {
  if (!get_post_bias(handle).try_lock()) [[unlikely]] {
    return post<Ep, Checked>(handle, args...);
  }
  Ep& ep = get_ep(handle);
  if (ep.get_sender_path() != Path::shm) return post_on_device<op, Checked>(handle, args...);
  if (!ep.try_post_on_ring<op>(make_post(args...))) [[unlikely]] {
    return post_on_any_channel<op, Checked>(handle, args...);
  }
  return call_and_unlock(get_post_bias(handle), [&] { return ep.end_post(); });
}

// ---- Receives.

[[gnu::noinline, gnu::flatten]] inline DAT_RETURN submit_receive_and_unlock(
    Ep& ep, WorkRequest& work, Lock::BiasRecord& record) {
  return call_and_unlock(record, [&] { return ep.submit_receive(work); });
}

[[gnu::flatten]] inline DAT_RETURN post_receive_fast(DAT_HANDLE handle, DAT_COUNT count,
                                                     DAT_LMR_TRIPLET* segments,
                                                     DAT_DTO_COOKIE cookie,
                                                     DAT_COMPLETION_FLAGS flags) {
  if (Lock::BiasRecord& record = get_post_bias(handle); record.try_lock()) [[likely]] {
    Ep& ep = get_ep(handle);
    if (WorkRequest* work = ep.try_enqueue_receive(make_post(count, segments, cookie, flags)))
        [[likely]] {
      if (ep.must_submit_receive()) return submit_receive_and_unlock(ep, *work, record);
      record.unlock();
      return DAT_SUCCESS;
    }
    record.unlock();
  }
  return post<Ep, &Ep::post_recv>(handle, count, segments, cookie, flags);
}

// ---- Events.

[[gnu::noinline]] inline DAT_RETURN dequeue_checked(DAT_EVD_HANDLE handle, DAT_EVENT* event) {
  DeferredYield yield;
  return call_locked<Evd>(handle, [&](Evd& evd, LockGuard&) { return evd.dequeue(event, yield); });
}

/// With the lock: polls for an empty EVD. No poll changes the handle's bias record.
[[gnu::noinline, gnu::flatten]] inline DAT_RETURN poll_and_unlock(DAT_EVD_HANDLE handle,
                                                                  DAT_EVENT& event,
                                                                  Poller& poller) {
  const ScopeExit unlock{[handle] { get_dequeue_bias(handle).unlock(); }};
  return catch_exceptions([&] {
    poller.poll_fast_path();
    return get_evd(handle).take_after_poll(event);
  });
}

[[gnu::flatten]] inline DAT_RETURN dequeue_fast(DAT_EVD_HANDLE handle, DAT_EVENT* event) {
  if (Lock::BiasRecord& record = get_dequeue_bias(handle); event != nullptr && record.try_lock())
      [[likely]] {
    Evd& evd = get_evd(handle);
    if (!evd.empty()) {
      evd.take(*event);
      record.unlock();
      return DAT_SUCCESS;
    }
    if (Poller& poller = evd.ia().progress(); poller.try_begin_fast_poll()) [[likely]] {
      return poll_and_unlock(handle, *event, poller);
    }
    record.unlock();
  }
  return dequeue_checked(handle, event);
}

}  // namespace dapple::abi
