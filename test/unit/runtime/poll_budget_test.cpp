#include "runtime/poll_budget.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

class PollBudgetTest : public testing::Test {
 protected:
  /// Polls until the budget is used up, renews it, and returns the time that has passed.
  Duration run_interval(Duration poll_time, bool is_busy = false) {
    const Time start_time = now;
    for (now += poll_time; !budget.consume(); now += poll_time) {
      if (is_busy) budget.on_busy_poll();
    }
    budget.renew(now, 16us);
    return now - start_time;
  }

  PollBudget budget;
  Time now{1h};
};

TEST_F(PollBudgetTest, ConvergesOnTheIntervalAtAnyPollRate) {
  for (const Duration poll_time : {8ns, 2000ns, 900'000ns, 40ns}) {
    for (int i = 0; i < 12; ++i) run_interval(poll_time);
    const Duration interval = run_interval(poll_time);
    EXPECT_GE(interval, 16us);
    EXPECT_LE(interval, 16us + poll_time);
  }
}

TEST_F(PollBudgetTest, EndsEarlyWhenPollsFindWorkOrItIsExpired) {
  for (int i = 0; i < 12; ++i) run_interval(40ns);
  EXPECT_LT(run_interval(2us, /*is_busy=*/true), 20us);
  budget.expire();
  EXPECT_TRUE(budget.consume());
}

}  // namespace
}  // namespace dapple::unit
