#include "runtime/lock.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <mutex>
#include <utility>

#include "base/linux.h"

namespace dapple {
namespace {

std::mutex all_locks_mutex;
Lock* all_locks = nullptr;
std::atomic<bool> has_membarrier;

long call_membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }

/// Unlike nanosleep(3), this is no cancellation point.
void sleep_uncancellable(Duration duration) {
  timespec remaining = to_timespec(duration);
  while (syscall(SYS_nanosleep, &remaining, &remaining) != 0 && errno == EINTR) {
  }
}

}  // namespace

Lock::Lock() = default;

Lock::Lease Lock::lease() {
  static const int atfork_result = pthread_atfork(
      [] { all_locks_mutex.lock(); }, [] { all_locks_mutex.unlock(); }, invalidate_all_in_child);
  if (atfork_result != 0) throw std::bad_alloc{};
  // Registration is per process, and quick only while the process has one thread.
  if (!has_membarrier) has_membarrier = call_membarrier(membarrier_register_private_expedited) == 0;

  const std::lock_guard guard{all_locks_mutex};
  Lock* lock = all_locks;
  while (lock != nullptr && lock->is_leased_) lock = lock->next_;
  if (lock == nullptr) {
    // A forked child writes to each lock, and may lack heap pages that an RDMA device has pinned.
    void* page =
        mmap(nullptr, sizeof(Lock), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc{};
    lock = new (page) Lock;
    lock->next_ = all_locks;
    all_locks = lock;
  }
  lock->is_leased_ = true;
  const LockGuard owner{*lock, LockGuard::Bias::never};
  lock->quantum_policy_ = {};
  return Lease{lock};
}

void Lock::Recycle::operator()(Lock* lock) const noexcept {
  const std::lock_guard guard{all_locks_mutex};
  lock->is_leased_ = false;
}

void Lock::invalidate_all_in_child() {
  for (Lock* lock = all_locks; lock != nullptr; lock = lock->next_) {
    lock->is_inherited_ = lock->is_leased_ = true;
    lock->clear_bias();
  }
  has_membarrier = false;
  all_locks_mutex.unlock();
}

bool Lock::lock_mutex(bool may_bias) {
  if (is_inherited_) return false;
  const void* thread = get_thread_pointer();
  const bool has_collided = pthread_mutex_trylock(&mutex_) != 0;
  if (has_collided) {
    latest_waiter_.store(thread, std::memory_order_release);
    ++waiter_count_;
    pthread_mutex_lock(&mutex_);
    --waiter_count_;
  }
  may_bias = may_bias && has_membarrier;
  const BiasRecord* owner = bias_.load(std::memory_order_relaxed);
  const bool begins_quantum =
      owner != &unbiased_
          ? take_bias(*owner, may_bias)
          : has_collided && may_bias && last_owner_may_bias_ && quantum_policy_.on_collision();

  unbiased_.is_inside.store(true, std::memory_order_relaxed);
  consecutive_count_ = std::exchange(last_owner_, thread) == thread ? consecutive_count_ + 1 : 0;
  last_owner_may_bias_ = may_bias;
  if (begins_quantum || has_quantum()) {
    quantum_end_time_.store(begins_quantum ? Clock::now() + tuning::lock_quantum : Time{},
                            std::memory_order_relaxed);
  }
  if (may_bias && (begins_quantum || consecutive_count_ >= tuning::bias_threshold_count))
    grant_bias(thread);
  return true;
}

/// Returns whether the calling thread has the next quantum.
bool Lock::take_bias(const BiasRecord& owner, bool may_bias) {
  if (may_bias && has_quantum()) {
    if (wait_for_quantum(owner)) {
      quantum_policy_.on_quantum_used();
      return true;
    }
    quantum_policy_.on_quantum_wasted();
  }
  revoke_bias(owner);
  return false;
}

/// Removes the bias at the end of `owner`'s quantum. Returns whether `owner` then waits for the
/// mutex, which proves without a membarrier that it has left its critical section.
bool Lock::wait_for_quantum(const BiasRecord& owner) {
  while (Clock::now() < quantum_end_time_.load(std::memory_order_relaxed)) {
  }
  latest_waiter_.store(nullptr);
  clear_bias();
  for (const Time deadline = Clock::now() + tuning::lock_quantum; Clock::now() < deadline;) {
    if (latest_waiter_.load(std::memory_order_acquire) == owner.thread) return true;
  }
  return false;
}

void Lock::end_quantum_if_idle(Time now, Time last_work_time) {
  const Time end_time = quantum_end_time_.load(std::memory_order_relaxed);
  const Time idle_start_time = std::max(end_time - tuning::lock_quantum, last_work_time);
  if (now - end_time > tuning::max_sleep_interval) {
    // No thread has claimed the next quantum, so the contention is over.
    quantum_end_time_.store(Time{}, std::memory_order_relaxed);
  } else if (now < end_time && now - idle_start_time >= tuning::lock_handoff_time) {
    quantum_end_time_.store(now, std::memory_order_relaxed);
  }
}

void Lock::clear_bias() { bias_.exchange(&unbiased_)->has_bias = false; }

void Lock::revoke_bias(const BiasRecord& owner) {
  clear_bias();
  while (call_membarrier(membarrier_private_expedited) != 0) {
    if (errno != ENOMEM) {
      // A seccomp filter has been installed since the open.
      has_membarrier = false;
      sleep_uncancellable(tuning::store_drain_time);
      break;
    }
    sleep_uncancellable(tuning::recheck_interval);
  }
  const Time spin_deadline = Clock::now() + tuning::lock_handoff_time;
  while (owner.is_inside.load(std::memory_order_acquire)) {
    // The owner may need this core to leave its critical section.
    if (Clock::now() > spin_deadline) sleep_uncancellable(tuning::recheck_interval);
  }
}

void Lock::grant_bias(const void* thread) {
  consecutive_count_ = 0;
  const auto record = std::ranges::find_if(bias_records_, [thread](const BiasRecord& candidate) {
    return candidate.thread == thread || candidate.thread == nullptr;
  });
  if (record == bias_records_.end()) return;
  record->thread = thread;
  record->has_bias = true;
  bias_.store(&*record);
}

void LockGuard::yield_lock() {
  unlock();
  // The mutex is unfair: its last owner would reacquire it before a sleeping waiter has woken.
  if (lock_->has_waiter()) {
    const Time deadline = Clock::now() + tuning::min_sleep_interval;
    while (lock_->has_waiter() && Clock::now() < deadline) sched_yield();
  }
  lock();
}

}  // namespace dapple
