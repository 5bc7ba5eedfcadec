#include "runtime/async_progress_policy.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

/// Simulates a caller with a given poll period.
class AsyncProgressPolicyTest : public testing::Test {
 protected:
  AsyncProgressPolicyTest() { policy.begin_standby(sample); }

  const ActivitySample& advance_time(Duration duration, Duration poll_period) {
    sample.time += duration;
    sample.poll_count += duration / poll_period;
    sample.yield_count += yields_after_each_poll ? duration / poll_period : 0;
    if (duration >= poll_period) sample.last_poll_time = sample.time;
    return sample;
  }
  /// How long the thread stays in standby, up to 100 ms.
  Duration measure_standby(Duration poll_period) {
    const Time start_time = sample.time;
    while (sample.time < start_time + 100ms &&
           !policy.should_activate(advance_time(policy.get_sleep_interval(), poll_period))) {
    }
    return sample.time - start_time;
  }
  /// How many samples the active thread takes before it enters standby, up to 1000.
  int count_active_samples(Duration sample_period, Duration poll_period) {
    int count = 1;
    while (count < 1000 && !policy.should_deactivate(advance_time(sample_period, poll_period)))
      ++count;
    policy.begin_standby(sample);
    return count;
  }

  bool yields_after_each_poll = false;
  AsyncProgressPolicy policy;
  ActivitySample sample{Time{1h}, 0, {}, false};
};

TEST_F(AsyncProgressPolicyTest, StaysInStandbyWhileTheCallerPollsOrIsInsideACall) {
  EXPECT_GE(measure_standby(1us), 100ms);
  EXPECT_GE(measure_standby(10us), 100ms) << "a post that sends a packet takes this long";
  sample.is_in_call = true;
  EXPECT_GE(measure_standby(1s), 100ms);
}

TEST_F(AsyncProgressPolicyTest, ActivatesWithinOneSleepIfTheCallerPollsOccasionally) {
  for (const Duration poll_period : {50us, 200us, 900us, 1'000'000us}) {
    measure_standby(1us);
    EXPECT_LE(measure_standby(poll_period), tuning::max_sleep_interval);
    policy.on_activated(true);
    EXPECT_EQ(count_active_samples(100us, poll_period), 1000);
  }
}

TEST_F(AsyncProgressPolicyTest, DeactivatesForACallerThatKeepsContendingForTheLock) {
  policy.on_activated(false);
  sample.is_in_call = true;
  EXPECT_EQ(count_active_samples(20us, 1s), int{tuning::min_contention_count});
}

TEST_F(AsyncProgressPolicyTest, StaysInStandbyWhileTheCallerYieldsToOtherPollers) {
  sample.is_oversubscribed = yields_after_each_poll = true;
  EXPECT_GE(measure_standby(50us), 100ms);
  EXPECT_LE(measure_standby(1s), tuning::oversubscribed_sleep_interval);
}

TEST_F(AsyncProgressPolicyTest, ActivatesOnAnOversubscribedCoreIfTheCallerNeverYields) {
  sample.is_oversubscribed = true;
  EXPECT_LE(measure_standby(200us), tuning::max_sleep_interval);
  policy.on_activated(true);
  EXPECT_EQ(count_active_samples(200us, 200us), 1000);
}

TEST_F(AsyncProgressPolicyTest, DoublesItsHysteresisAfterEachShortStandby) {
  for (const int expected_count : {2, 4, 8, 16, 32, 64, 128, 128}) {
    measure_standby(1s);
    policy.on_activated(true);
    EXPECT_EQ(count_active_samples(20us, 100ns), expected_count);
  }
  measure_standby(1us);
  policy.on_activated(true);
  EXPECT_EQ(count_active_samples(20us, 100ns), 1);
}

}  // namespace
}  // namespace dapple::unit
