#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "base/no_cancel.h"
#include "runtime/lock_quantum_policy.h"

namespace dapple {

/// Distinguishes the calling thread from every other live thread, in one instruction.
inline const void* get_thread_pointer() {
#ifdef __powerpc64__
  register const void* pointer asm("r13");
  return pointer;
#else
  return __builtin_thread_pointer();
#endif
}

/// The one lock of an IA, a biased lock. A thread that acquires it many times in a row gets the
/// bias, and then needs no locked instruction until another thread revokes the bias with
/// membarrier(2). Threads that keep colliding pass the bias around in time quanta instead.
///
/// Locks are recycled and never freed, so a call that races with the close of its IA is safe.
class alignas(16) Lock {
 public:
  struct Recycle {
    void operator()(Lock* lock) const noexcept;
  };
  using Lease = std::unique_ptr<Lock, Recycle>;
  static Lease lease();

  /// A thread that has lost the bias may still write `is_inside`, so each has a record of its own.
  /// A new thread on the stack of one that has exited inherits its record.
  struct BiasRecord {
    /// Acquires the lock if this is the calling thread's record and it has the bias, which also
    /// proves that no other thread has owned the lock since this one last did.
    bool try_lock() {
      if (thread.load(std::memory_order_relaxed) != get_thread_pointer()) [[unlikely]] {
        return false;
      }
      is_inside.store(true, std::memory_order_relaxed);
      // The revoker's membarrier orders this store and the next load on the processor.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      if (has_bias.load(std::memory_order_acquire)) [[likely]] {
        return true;
      }
      unlock();
      return false;
    }
    void unlock() { is_inside.store(false, std::memory_order_release); }

    std::atomic<const void*> thread;
    std::atomic<bool> is_inside;
    std::atomic<bool> has_bias;
  };
  /// The records that fit in the lock's page. Further threads always use the mutex.
  static constexpr size_t max_biased_thread_count = 240;

  /// The record of the thread that has the bias, or else one that belongs to no thread. It stays
  /// valid for ever.
  [[nodiscard]] BiasRecord& get_bias_record() const {
    return *bias_.load(std::memory_order_acquire);
  }

  /// Whether some thread owns the lock. Any thread may call this, and the result may be stale.
  [[nodiscard]] bool is_held() const {
    return get_bias_record().is_inside.load(std::memory_order_relaxed);
  }
  /// A signal handler may call exit while its own thread owns the lock, so an exit handler acquires
  /// it only if this returns true. A polling thread releases it millions of times in 200 ms.
  [[nodiscard]] bool wait_until_free_at_exit() const {
    const Time deadline = Clock::now() + 200ms;
    while (is_held()) {
      if (Clock::now() > deadline) return false;
    }
    return true;
  }
  [[nodiscard]] bool has_waiter() const {
    return waiter_count_.load(std::memory_order_relaxed) != 0;
  }

  /// Whether the owner has the bias for a quantum, after which another thread will take it.
  [[nodiscard]] bool has_quantum() const {
    return quantum_end_time_.load(std::memory_order_relaxed) != Time{};
  }
  /// Ends the owner's quantum if the owner has been idle in it for as long as a handoff takes.
  void end_quantum_if_idle(Time now, Time last_work_time);

 private:
  friend class LockGuard;

  Lock();
  static void invalidate_all_in_child();
  bool lock_mutex(bool may_bias);
  bool take_bias(const BiasRecord& owner, bool may_bias);
  bool wait_for_quantum(const BiasRecord& owner);
  void clear_bias();
  void revoke_bias(const BiasRecord& owner);
  void grant_bias(const void* thread);

  std::atomic<BiasRecord*> bias_{&unbiased_};
  std::atomic<Time> quantum_end_time_{};
  BiasRecord unbiased_{};  ///< Its `is_inside` says that the mutex is locked.
  pthread_mutex_t mutex_ = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
  std::atomic<uint32_t> waiter_count_ = 0;
  std::atomic<const void*> latest_waiter_ = nullptr;
  LockQuantumPolicy quantum_policy_;
  const void* last_owner_ = nullptr;
  bool last_owner_may_bias_ = false;
  uint32_t consecutive_count_ = 0;
  bool is_inherited_ = false;
  bool is_leased_ = false;
  Lock* next_ = nullptr;
  std::array<BiasRecord, max_biased_thread_count> bias_records_{};
};

/// Owns a Lock, and can release it temporarily.
class LockGuard {
 public:
  enum class Bias { allowed, never };

  LockGuard() = default;
  explicit LockGuard(Lock& lock, Bias bias = Bias::allowed) : bias_{bias} { this->lock(lock); }
  LockGuard(const LockGuard&) = delete;
  LockGuard& operator=(const LockGuard&) = delete;
  ~LockGuard() { unlock(); }

  /// Whether the lock is owned. It never is in a forked child, which must not use its parent's IAs.
  explicit operator bool() const { return record_ != nullptr; }

  void lock(Lock& lock) {
    lock_ = &lock;
    this->lock();
  }
  void lock() {
    if (Lock::BiasRecord& record = lock_->get_bias_record(); record.try_lock()) {
      record_ = &record;
    } else if (lock_->lock_mutex(bias_ == Bias::allowed)) {
      record_ = &lock_->unbiased_;
    }
  }

  void unlock() {
    if (record_ == nullptr) return;
    record_->unlock();
    if (record_ == &lock_->unbiased_) [[unlikely]] {
      pthread_mutex_unlock(&lock_->mutex_);
    }
    record_ = nullptr;
  }

  /// Lets any thread that waits for the lock acquire it, and then acquires it again.
  void yield_lock();

 private:
  Lock* lock_ = nullptr;
  Lock::BiasRecord* record_ = nullptr;
  Bias bias_ = Bias::allowed;
};

}  // namespace dapple
