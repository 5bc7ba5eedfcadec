#include "runtime/waiters.h"

#include <linux/futex.h>

#include <cerrno>
#include <thread>

#include "base/linux.h"
#include "base/scope_exit.h"

namespace dapple {
namespace {

/// Returns 0 or an errno. It is a cancellation point, like sem_clockwait, which old C libraries
/// lack. The thread can be cancelled at any instruction in here, so this frame has no destructor.
[[gnu::noinline]] int wait_on_futex(std::atomic<uint32_t>& futex, const timespec& timeout) {
  // NOLINTNEXTLINE(concurrency-thread-canceltype-asynchronous)
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
  const int error = syscall(SYS_futex, &futex, FUTEX_WAIT_PRIVATE, 1, &timeout) < 0 ? errno : 0;
  pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, nullptr);
  return error;
}

}  // namespace

Waiters::Wake Waiters::wait(LockGuard& guard, Waiter& waiter, Time deadline) {
  if (is_closing_) return Wake::closing;
  waiters_.push_back(waiter);
  const ScopeExit unlink{[&] { waiter.unlink(); }};

  poller_.poll();
  bool has_other_poller = spin(guard, waiter, deadline);
  while (!waiter.is_woken_) {
    if (Clock::now() >= deadline) return Wake::timeout;
    PollCounts counts{};
    const bool is_interrupted = has_other_poller || poller_.get_leader() != Poller::Leader::none
                                    ? sleep_on_futex(guard, waiter, deadline, counts)
                                    : sleep_as_leader(guard, waiter, deadline, counts);
    if (waiter.is_woken_) break;
    if (is_interrupted) return Wake::interrupted;
    has_other_poller = has_other_poller_since(counts);
    if (poller_.poll() && !has_other_poller) has_other_poller = spin(guard, waiter, deadline);
  }
  waiter.is_woken_ = false;
  return is_closing_ ? Wake::closing : Wake::woken;
}

/// Polls do not count if a waiter has gone to sleep since `start`, since they may have been its
/// last. So the last waiter that is awake always becomes the leader.
bool Waiters::has_other_poller_since(PollCounts start) const {
  const PollCounts counts = get_poll_counts();
  return counts.poll_count != start.poll_count && counts.sleep_count == start.sleep_count;
}

/// Polls until `waiter` is woken, `deadline` passes or there has been no work for the spin time.
/// Returns true, earlier, if another thread polls too.
bool Waiters::spin(LockGuard& guard, const Waiter& waiter, Time deadline) {
  if (waiter.is_woken_) return false;
  Time now = Clock::now();
  for (Time end_time = now + spin_time_; now < std::min(end_time, deadline);) {
    bool has_worked = false;
    PollCounts counts{};
    {
      DeferredYield yield;
      has_worked = poller_.poll(poller_.yield_policy().should_waiter_yield() ? &yield : nullptr);
      if (waiter.is_woken_) return false;
      counts = get_poll_counts();
      guard.unlock();
    }
    guard.lock();
    if (waiter.is_woken_) return false;
    if (has_other_poller_since(counts)) return true;
    // The slow path's clock reading is accurate enough, and a new one would cost more than a poll.
    now = std::max(now, poller_.get_last_poll_time());
    if (has_worked) end_time = now + spin_time_;
  }
  return false;
}

/// Each sleep sets `counts` to those at its start, and returns whether a signal interrupted it.
bool Waiters::sleep_as_leader(LockGuard& guard, Waiter& waiter, Time deadline, PollCounts& counts) {
  waiter.is_leader_ = true;
  poller_.set_leader(Poller::Leader::waiter);
  // This also runs if the thread is cancelled.
  const ScopeExit release_leadership{[&] {
    if (!guard) guard.lock();
    waiter.is_asleep_ = 0;
    waiter.is_leader_ = false;
    poller_.set_leader(Poller::Leader::none);
    thread_.unpark();
  }};
  const bool is_idle = poller_.prepare_to_sleep();
  ++sleep_count_;
  counts = get_poll_counts();
  if (!is_idle || waiter.is_woken_) return false;

  waiter.is_asleep_ = 1;
  const Poller::SleepResult result = poller_.sleep(guard, deadline);
  if (result.has_ready_fds) poller_.request_dispatch();
  return result.is_interrupted;
}

bool Waiters::sleep_on_futex(LockGuard& guard, Waiter& waiter, Time deadline, PollCounts& counts) {
  ++sleep_count_;
  counts = get_poll_counts();
  waiter.is_asleep_ = 1;
  guard.unlock();
  // This also runs if the thread is cancelled.
  const ScopeExit relock{[&] {
    guard.lock();
    waiter.is_asleep_ = 0;
  }};
  // With a timeout, every signal handler interrupts the wait, even one with SA_RESTART.
  const timespec timeout = to_timespec(std::clamp<Duration>(deadline - Clock::now(), 0s, 24h));
  return wait_on_futex(waiter.is_asleep_, timeout) == EINTR;
}

void Waiters::wake(Waiter& waiter) {
  waiter.is_woken_ = true;
  if (waiter.is_asleep_.load(std::memory_order_relaxed) == 0) return;
  waiter.is_asleep_ = 0;
  thread_.on_sleeping_waiter_woken();
  if (waiter.is_leader_) {
    poller_.wake_leader();
  } else {
    syscall(SYS_futex, &waiter.is_asleep_, FUTEX_WAKE_PRIVATE, 1);
  }
}

void Waiters::evict_all(LockGuard& guard) {
  is_closing_ = true;
  for (Waiter& waiter : waiters_) wake(waiter);
  while (!waiters_.empty()) {
    guard.unlock();
    std::this_thread::sleep_for(tuning::recheck_interval);
    guard.lock();
  }
}

}  // namespace dapple
