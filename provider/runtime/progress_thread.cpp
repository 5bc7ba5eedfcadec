#include "runtime/progress_thread.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <thread>

#include "base/linux.h"
#include "base/scope_exit.h"
#include "runtime/thread.h"

namespace dapple {
namespace {

// The consumer's CNO agents run on this thread, so it has the default RLIMIT_STACK of Linux.
constexpr size_t progress_thread_stack_size = 8 << 20;

/// From Linux 6.12, a thread with a short time slice preempts a program that spins on its core,
/// where it would otherwise wait milliseconds. Earlier kernels ignore the slice, and preempt
/// anyway.
void request_min_time_slice() {
  struct {
    uint32_t size;
    uint32_t policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime;
    uint64_t deadline;
    uint64_t period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 ||
      attributes.policy != SCHED_OTHER)
    return;
  attributes.runtime = 100us / 1ns;  // The minimum that the kernel allows.
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

Result<void> ProgressThread::start() {
  wake_event_ = FileDescriptor{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!wake_event_) return make_system_error("an eventfd");
  return start_thread<&ProgressThread::run>(this, progress_thread_stack_size)
      .transform([this](pthread_t thread) { thread_ = thread; });
}

void ProgressThread::stop() {
  if (!thread_) return;
  is_stopping_ = true;
  wake();
  pthread_join(*thread_, nullptr);
  thread_.reset();
}

void ProgressThread::flush_at_exit() {
  poller_.begin_exit();
  const Scheduler& scheduler = poller_.scheduler();
  if (scheduler.is_flushed()) return;
  wake();
  const Time deadline = Clock::now() + tuning::exit_flush_timeout;
  while (!scheduler.is_flushed() && Clock::now() < deadline)
    std::this_thread::sleep_for(tuning::recheck_interval);
}

/// Wakes the thread in any state. Each sleep is followed by a check of all that a waker can set.
void ProgressThread::wake() const {
  raise_event(wake_event_);
  poller_.wake_leader();
}

/// Returns false if `timeout`, which may be null, has expired.
bool ProgressThread::wait_for_wake_event(const timespec* timeout) const {
  pollfd fd{wake_event_.get(), POLLIN, 0};
  if (ppoll(&fd, 1, timeout, nullptr) <= 0) return false;
  clear_event(wake_event_);
  return true;
}

void ProgressThread::run() {
  prctl(PR_SET_NAME, "dapple");
  request_min_time_slice();
  while (!is_stopping_) {
    run_standby();
    LockGuard guard{lock_, LockGuard::Bias::never};
    try {
      run_callbacks(guard);
      if (poller_.get_leader() == Poller::Leader::none) {
        run_active(guard);
      } else {
        is_parked_ = true;
        guard.unlock();
        if (!is_stopping_) wait_for_wake_event(nullptr);
        guard.lock();
        is_parked_ = false;
      }
    } catch (const std::bad_alloc&) {
      log_out_of_memory();
    }
    poller_.scheduler().run_pending_tasks();
    if (!callbacks_.empty()) raise_event(wake_event_);
  }
}

void ProgressThread::run_callbacks(LockGuard& guard) {
  while (!callbacks_.empty()) {
    const auto callbacks = std::exchange(callbacks_, {});
    guard.unlock();
    for (const auto& callback : callbacks) callback();
    guard.lock();
  }
}

ActivitySample ProgressThread::sample_activity(bool is_in_call) const {
  const YieldPolicy& yield_policy = poller_.yield_policy();
  return {.time = Clock::now(),
          .poll_count = poller_.scheduler().poll_count() - own_poll_count_,
          .last_poll_time = poller_.get_last_poll_time(),
          .is_in_call = is_in_call || yield_policy.is_caller_yielding(),
          .is_oversubscribed = yield_policy.is_oversubscribed(),
          .yield_count = YieldPolicy::get_yield_count()};
}

void ProgressThread::run_standby() {
  policy_.begin_standby(sample_activity(false));
  for (;;) {
    const timespec timeout = to_timespec(policy_.get_sleep_interval());
    if (is_stopping_ || wait_for_wake_event(&timeout) || poller_.is_exiting()) return;
    if (policy_.should_activate(sample_activity(lock_.is_held()))) return;
  }
}

void ProgressThread::run_active(LockGuard& guard) {
  Scheduler& scheduler = poller_.scheduler();
  poller_.set_leader(Poller::Leader::progress_thread);
  const ScopeExit release_leadership{[this] {
    poller_.yield_policy().set_thread_has_worked(false);
    poller_.set_leader(Poller::Leader::none);
  }};
  // This poll runs the tasks that were deferred for a poll that the caller did not make.
  scheduler.set_caller(Scheduler::Caller::has_left);
  scheduler.begin_poll();
  ++own_poll_count_;
  scheduler.set_caller(Scheduler::Caller::absent);
  poller_.dispatch_fds();
  policy_.on_activated(poller_.poll_all_sources());

  // A caller on the thread's own core is never seen waiting for the lock, only owning it.
  bool was_lock_held = false;
  while (!is_stopping_) {
    has_woken_waiter_ = false;
    const bool is_idle = poller_.prepare_to_sleep();
    ++own_poll_count_;
    // Callbacks run without a leader, so that one that waits in a DAT call can be the leader.
    if (!callbacks_.empty() || has_woken_waiter_) return;
    if (!poller_.is_exiting() &&
        policy_.should_deactivate(sample_activity(was_lock_held || lock_.has_waiter())))
      return;
    if (is_idle) {
      const Poller::SleepResult result = poller_.sleep(guard, never);
      was_lock_held = result.was_lock_held;
      if (result.has_ready_fds) poller_.dispatch_fds();
    } else {
      poller_.yield_policy().set_thread_has_worked(true);
      guard.yield_lock();
      poller_.dispatch_fds_if_due(Clock::now(), /*is_caller_idle=*/false);
    }
  }
}

}  // namespace dapple
