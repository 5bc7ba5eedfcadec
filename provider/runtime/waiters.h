#pragma once

#include <atomic>

#include "runtime/poller.h"
#include "runtime/progress_thread.h"

namespace dapple {

/// A thread inside a DAT wait.
class Waiter : public ListHook {
 public:
  Waiter() = default;
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

 private:
  friend class Waiters;
  std::atomic<uint32_t> is_asleep_ = 0;  ///< A futex.
  bool is_leader_ = false;
  bool is_woken_ = false;  ///< Stays set until a wait has returned for it.
};

/// How the threads of an IA wait. A waiter polls for the spin time, and then sleeps: as the poll
/// leader if no other thread moves the traffic, else on a futex. Every member needs the IA's lock.
class Waiters {
 public:
  enum class Wake { woken, timeout, interrupted, closing };

  Waiters(Poller& poller, ProgressThread& thread, Duration spin_time)
      : poller_{poller}, thread_{thread}, spin_time_{spin_time} {}

  /// Polls and sleeps until `wake(waiter)`. Only its sleep is a cancellation point.
  Wake wait(LockGuard& guard, Waiter& waiter, Time deadline);
  void wake(Waiter& waiter);
  /// Ends every current and future wait, and returns once the waiters have left.
  void evict_all(LockGuard& guard);

 private:
  struct PollCounts {
    uint32_t poll_count;
    uint32_t sleep_count;
  };

  [[nodiscard]] PollCounts get_poll_counts() const {
    return {poller_.scheduler().poll_count(), sleep_count_};
  }
  [[nodiscard]] bool has_other_poller_since(PollCounts start) const;
  bool spin(LockGuard& guard, const Waiter& waiter, Time deadline);
  bool sleep_as_leader(LockGuard& guard, Waiter& waiter, Time deadline, PollCounts& counts);
  bool sleep_on_futex(LockGuard& guard, Waiter& waiter, Time deadline, PollCounts& counts);

  Poller& poller_;
  ProgressThread& thread_;
  Duration spin_time_;
  List<Waiter> waiters_;
  uint32_t sleep_count_ = 0;
  bool is_closing_ = false;
};

}  // namespace dapple
