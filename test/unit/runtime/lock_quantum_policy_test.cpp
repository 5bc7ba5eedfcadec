#include "runtime/lock_quantum_policy.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(LockQuantumPolicy, RaisesItsThresholdAfterWastedQuantaAndLowersItAfterUsedOnes) {
  LockQuantumPolicy policy;
  const auto measure_threshold = [&] {
    uint32_t count = 1;
    while (count < 1'000'000 && !policy.on_collision()) ++count;
    return count;
  };
  EXPECT_EQ(measure_threshold(), tuning::min_collision_count);
  for (int i = 0; i < 100; ++i) {
    policy.on_quantum_used();
    policy.on_quantum_wasted();
  }
  EXPECT_EQ(measure_threshold(), tuning::max_collision_count)
      << "one of two threads wastes its quanta";
  for (int i = 0; i < 1000; ++i) policy.on_quantum_used();
  EXPECT_EQ(measure_threshold(), tuning::min_collision_count);
}

}  // namespace
}  // namespace dapple::unit
