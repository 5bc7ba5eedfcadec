#include "runtime/yield_policy.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(OversubscriptionDetector, ReportsOversubscriptionWhileYieldsSwitchToPollers) {
  OversubscriptionDetector detector;
  detector.on_no_context_switch();
  EXPECT_FALSE(detector.is_oversubscribed());
  detector.on_context_switch(5us, /*ranks_outnumber_cores=*/false);
  for (uint32_t i = 0; i < tuning::yield_sample_count; ++i) {
    EXPECT_TRUE(detector.is_oversubscribed());
    detector.on_no_context_switch();
  }
  EXPECT_FALSE(detector.is_oversubscribed());
}

TEST(OversubscriptionDetector, AttributesALongYieldToAComputeBoundThreadUnlessRanksOutnumberCores) {
  OversubscriptionDetector detector;
  detector.on_context_switch(5us, /*ranks_outnumber_cores=*/false);
  detector.on_context_switch(3ms, /*ranks_outnumber_cores=*/false);
  EXPECT_TRUE(detector.is_beside_compute_bound());
  EXPECT_FALSE(detector.is_oversubscribed());
  detector.on_context_switch(3ms, /*ranks_outnumber_cores=*/true);
  EXPECT_FALSE(detector.is_beside_compute_bound());
  EXPECT_TRUE(detector.is_oversubscribed());
}

class YieldPolicyTest : public testing::Test {
 protected:
  bool yields_after(Duration idle_time) {
    DeferredYield yield;
    policy.on_idle(idle_time, yield);
    return yield.is_requested();
  }

  OversubscriptionDetector detector;
  YieldPolicy policy{detector};
};

TEST_F(YieldPolicyTest, YieldsAfterTheShortSpinOrImmediatelyIfOversubscribed) {
  EXPECT_FALSE(yields_after(tuning::short_spin_time / 2));
  EXPECT_TRUE(yields_after(tuning::short_spin_time));
  detector.on_context_switch(5us, false);
  EXPECT_TRUE(yields_after(0us));
}

TEST_F(YieldPolicyTest, SpinsLongerBesideAComputeBoundThreadWhileThatReceivesTraffic) {
  detector.on_context_switch(3ms, false);
  EXPECT_FALSE(policy.should_waiter_yield());
  for (int slice = 0; slice < 20; ++slice) {
    policy.on_traffic();
    EXPECT_FALSE(yields_after(tuning::short_spin_time));
    policy.on_traffic();
    EXPECT_TRUE(yields_after(tuning::long_spin_time));
  }
  policy.on_traffic();
  EXPECT_TRUE(yields_after(tuning::long_spin_time));
  uint32_t short_spin_count = 0;
  while (short_spin_count < 100 && yields_after(tuning::short_spin_time)) ++short_spin_count;
  EXPECT_EQ(short_spin_count, tuning::yield_sample_count);
}

TEST_F(YieldPolicyTest, YieldsInOnePostAfterTheProgressThreadHasWorked) {
  policy.set_thread_has_worked(true);
  for (const bool expected : {true, false}) {
    DeferredYield yield;
    policy.on_post(yield);
    EXPECT_EQ(yield.is_requested(), expected);
  }
}

}  // namespace
}  // namespace dapple::unit
