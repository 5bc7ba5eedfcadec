#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/tuning.h"

namespace dapple {

/// Decides when threads that contend for a lock get it in time quanta. A handoff at each call moves
/// the IA's cache lines, which takes longer than the call. This does no I/O, and reads no clock.
class LockQuantumPolicy {
 public:
  /// A thread has had to wait for another. Returns whether it begins a quantum.
  [[nodiscard]] bool on_collision() {
    if (++collision_count_ < threshold_count_) return false;
    collision_count_ = 0;
    return true;
  }
  /// The owner was still making calls at the end of its quantum.
  void on_quantum_used() {
    threshold_count_ =
        std::max(threshold_count_ - tuning::min_collision_count, tuning::min_collision_count);
  }
  /// The owner had stopped making calls, so the next thread has waited needlessly.
  void on_quantum_wasted() {
    threshold_count_ =
        std::min(2 * threshold_count_ + tuning::min_collision_count, tuning::max_collision_count);
  }

 private:
  uint32_t collision_count_ = 0;
  uint32_t threshold_count_ = tuning::min_collision_count;
};

}  // namespace dapple
