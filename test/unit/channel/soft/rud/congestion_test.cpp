#include "channel/soft/rud/congestion.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

/// A path with a minimum RTT of 1 ms, whose recent samples are `current_rtt`.
rud::RttEstimator make_rtt(Duration current_rtt) {
  rud::RttEstimator rtt;
  rtt.add(1ms, Time{1h});
  for (int i = 1; i < 4; ++i) rtt.add(current_rtt, Time{1h} + i * 10ms);
  return rtt;
}

TEST(CongestionWindow, IsReducedOncePerRttAndOnlyIfThereIsAQueue) {
  rud::CongestionWindow window{1000};
  const uint32_t before = window.size();
  window.on_loss(5, 1, false, 100, make_rtt(1ms), {});
  EXPECT_EQ(window.size(), before);
  for (const uint64_t transmission : {6, 99})
    window.on_loss(transmission, 1, false, 100, make_rtt(5ms), {});
  EXPECT_NEAR(window.size(), 0.7 * before, 1);
  window.on_loss(100, 4, true, 200, make_rtt(1ms), {});
  EXPECT_NEAR(window.size(), 0.49 * before, 2);
}

TEST(CongestionWindow, UndoesAReductionOnceAllItsLossesProveSpurious) {
  rud::CongestionWindow window{1000};
  const uint32_t before = window.size();
  window.on_loss(5, 2, false, 100, make_rtt(5ms), {});
  window.on_spurious_loss(1);
  EXPECT_LT(window.size(), before);
  window.on_spurious_loss(1);
  EXPECT_EQ(window.size(), before);
  EXPECT_TRUE(window.in_slow_start());
}

}  // namespace
}  // namespace dapple::unit
