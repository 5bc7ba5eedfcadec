#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/async_progress_policy.h"
#include "runtime/poller.h"

namespace dapple {

/// The thread that moves an IA's traffic while no caller does. It has three states:
///
/// - standby, while a caller polls: it wakes on a timer, and samples the caller without the lock;
/// - active, once the caller has stopped: it is the poll leader;
/// - parked, while a waiter is the poll leader: it sleeps with no timer.
class ProgressThread {
 public:
  ProgressThread(Lock& lock, Poller& poller) : lock_{lock}, poller_{poller} {}
  ~ProgressThread() { stop(); }

  Result<void> start();
  /// Joins the thread. The caller must not own the lock.
  void stop();
  /// For a process about to exit: waits until the deferred work is sent. Takes no lock.
  void flush_at_exit();
  [[nodiscard]] bool is_current_thread() const {
    return thread_ && pthread_equal(*thread_, pthread_self()) != 0;
  }

  // The rest needs the lock.

  /// Runs `callback` on this thread, without the lock. Returns false if it cannot be allocated.
  bool run_unlocked(auto callback) try {
    callbacks_.emplace_back(std::move(callback));
    wake();
    return true;
  } catch (const std::bad_alloc&) {
    log_out_of_memory();
    return false;
  }
  /// Called when a waiter has stopped being the poll leader.
  void unpark() {
    if (std::exchange(is_parked_, false)) raise_event(wake_event_);
  }
  /// Makes an active thread enter standby. A waiter that is itself the poll leader gets its next
  /// event one context switch sooner.
  void on_sleeping_waiter_woken() { has_woken_waiter_ = true; }

 private:
  void run();
  void wake() const;
  bool wait_for_wake_event(const timespec* timeout) const;
  [[nodiscard]] ActivitySample sample_activity(bool is_in_call) const;
  void run_standby();
  void run_active(LockGuard& guard);
  void run_callbacks(LockGuard& guard);

  Lock& lock_;
  Poller& poller_;
  std::optional<pthread_t> thread_;
  FileDescriptor wake_event_;  ///< Ends a sleep in standby or while parked.
  std::atomic<bool> is_stopping_ = false;

  // The lock protects these.
  std::vector<std::function<void()>> callbacks_;
  bool is_parked_ = false;
  bool has_woken_waiter_ = false;

  // Only the thread uses these.
  AsyncProgressPolicy policy_;
  uint32_t own_poll_count_ = 0;
};

}  // namespace dapple
