#pragma once

#include "runtime/poller.h"
#include "runtime/progress_thread.h"
#include "runtime/waiters.h"

namespace dapple {

/// An IA's event loop, with the threads that drive it. Callers poll it inside their DAT calls and
/// waits, and the progress thread does while no caller does.
class Progress : public Poller {
 public:
  using Wake = Waiters::Wake;

  /// `spin_time` is how long a wait polls before it sleeps.
  Progress(Lock& lock, Duration spin_time)
      : Poller{lock}, thread_{lock, *this}, waiters_{*this, thread_, spin_time} {}

  Result<void> start() { return thread_.start(); }
  void stop() { thread_.stop(); }
  void flush_at_exit() { thread_.flush_at_exit(); }
  bool run_unlocked(auto callback) { return thread_.run_unlocked(std::move(callback)); }
  [[nodiscard]] bool on_own_thread() const { return thread_.is_current_thread(); }

  Wake wait(LockGuard& guard, Waiter& waiter, Time deadline) {
    return waiters_.wait(guard, waiter, deadline);
  }
  void wake(Waiter& waiter) { waiters_.wake(waiter); }
  void evict_waiters(LockGuard& guard) { waiters_.evict_all(guard); }

 private:
  ProgressThread thread_;
  Waiters waiters_;
};

}  // namespace dapple
