// When a caller yields its core. The rules are all in YieldPolicy.
#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/tuning.h"

namespace dapple {

/// Classifies the process's core by what its yields observe. It does no I/O, and reads no clock.
class OversubscriptionDetector {
 public:
  /// Whether the core is shared with other pollers, as when ranks outnumber cores.
  [[nodiscard]] bool is_oversubscribed() const { return remaining_yield_count_ > 0; }
  /// Whether the last thread that a yield switched to kept the core for a time slice.
  [[nodiscard]] bool is_beside_compute_bound() const { return is_beside_compute_bound_; }

  void on_no_context_switch() {
    if (is_oversubscribed()) --remaining_yield_count_;
  }
  /// If `ranks_outnumber_cores`, a long `yield_duration` was spent on ranks of this job, so it is
  /// no reason to yield less.
  void on_context_switch(Duration yield_duration, bool ranks_outnumber_cores) {
    is_beside_compute_bound_ =
        yield_duration > tuning::max_poller_run_time && !ranks_outnumber_cores;
    remaining_yield_count_ = is_beside_compute_bound_ ? 0 : int{tuning::yield_sample_count};
  }

 private:
  std::atomic<int> remaining_yield_count_ = 0;
  std::atomic<bool> is_beside_compute_bound_ = false;
};

/// There is one for the process, since an IA may be closed while one of its callers yields.
inline constinit OversubscriptionDetector oversubscription_detector;

class YieldPolicy;

/// A yield that is decided under the IA's lock, and made by the destructor. Declare it before the
/// guard of the lock, so that no thread yields as the lock's owner.
class DeferredYield {
 public:
  DeferredYield() = default;
  DeferredYield(const DeferredYield&) = delete;
  DeferredYield& operator=(const DeferredYield&) = delete;
  ~DeferredYield() {
    if (is_requested()) [[unlikely]] {
      yield_core();
    }
  }

  [[nodiscard]] bool is_requested() const { return reason_ != Reason::none; }

 private:
  friend class YieldPolicy;
  enum class Reason : uint8_t { none, idle, progress_thread };

  void yield_core() const;

  Reason reason_ = Reason::none;
  // These are set only with Reason::idle, which saves two stores in each poll.
  const YieldPolicy* policy_;  ///< Only compared: its IA may have been closed.
  size_t local_peer_count_;
};

/// Decides when the callers of one IA yield. The non-static members need the IA's lock.
///
/// - On an oversubscribed core, every empty poll yields.
/// - Otherwise a poller yields after `short_spin_time` without traffic, in case its peer needs the
///   core. Beside a compute-bound thread a yield costs a time slice, so a poller first spins for
///   `long_spin_time`, and a waiter sleeps instead.
/// - A post yields once after the progress thread has worked. If the two share a core, the kernel
///   lets that thread preempt the caller again only after a yield or at the next tick.
class YieldPolicy {
 public:
  explicit YieldPolicy(const OversubscriptionDetector& detector = oversubscription_detector)
      : detector_{detector} {}

  [[nodiscard]] bool is_oversubscribed() const { return detector_.is_oversubscribed(); }
  [[nodiscard]] bool should_waiter_yield() const { return !detector_.is_beside_compute_bound(); }
  /// Whether a caller is inside an idle yield, and so will poll again once it has the core.
  [[nodiscard]] bool is_caller_yielding() const;
  /// The idle yields of the whole process so far.
  static uint32_t get_yield_count();

  /// `count` is the number of other IAs on this host that this one is attached to.
  void set_local_peer_count(size_t count) { local_peer_count_ = count; }

  /// Called once for each slow-path interval that has had traffic.
  void on_traffic() { ++busy_interval_count_; }
  /// Called for an empty poll, `idle_time` after the last traffic.
  void on_idle(Duration idle_time, DeferredYield& yield);

  void set_thread_has_worked(bool has_worked) { has_thread_worked_ = has_worked; }
  void on_post(DeferredYield& yield) {
    if (!has_thread_worked_) [[likely]] {
      return;
    }
    has_thread_worked_ = false;
    yield.reason_ = DeferredYield::Reason::progress_thread;
  }

 private:
  bool has_spin_expired(Duration idle_time);

  const OversubscriptionDetector& detector_;
  size_t local_peer_count_ = 0;
  uint64_t busy_interval_count_ = 0;  ///< Since the last yield.
  uint32_t remaining_short_spin_count_ = 0;
  bool has_thread_worked_ = false;
};

}  // namespace dapple
