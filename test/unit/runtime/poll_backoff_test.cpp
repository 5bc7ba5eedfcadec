#include "runtime/poll_backoff.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(PollBackoff, LengthensTheIntervalOfAnIdleSourceUpToItsMaximum) {
  PollBackoff backoff;
  const Time start_time{1h};
  backoff.on_traffic(start_time);
  EXPECT_TRUE(backoff.is_busy(start_time + 100us));
  EXPECT_FALSE(backoff.is_busy(start_time + 1ms));
  int poll_count = 0;
  Time last_poll_time = start_time + 1ms;
  for (Time now = last_poll_time; now < start_time + 1s; now += 1us) {
    if (!backoff.try_begin_poll(now, /*is_caller_idle=*/false)) continue;
    ++poll_count;
    ASSERT_LE(now - last_poll_time,
              std::min<Duration>((now - start_time) / tuning::busy_poll_backoff_divisor + 1us,
                                 tuning::max_poll_backoff));
    last_poll_time = now;
  }
  EXPECT_LT(poll_count, 10'000);
  EXPECT_EQ(backoff.get_interval(start_time + 1s, /*is_caller_idle=*/true),
            tuning::slow_path_interval);
}

TEST(PollBackoff, PollsARecentSourceMoreOftenForAnIdleCaller) {
  PollBackoff backoff;
  const Time start_time{1h};
  backoff.on_traffic(start_time);
  EXPECT_LE(backoff.get_interval(start_time + 1ms, /*is_caller_idle=*/true), 2us);
  EXPECT_GE(backoff.get_interval(start_time + 1ms, /*is_caller_idle=*/false), 50us);
}

}  // namespace
}  // namespace dapple::unit
