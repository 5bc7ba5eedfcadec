#include "channel/soft/rud/loss_detectors.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(SteadyLoss, IsReportedOnceAndNotForOneLossyInterval) {
  rud::SteadyLoss loss;
  rud::StreamStats stats;
  Time now = Time{1h};
  const auto sample_interval = [&](uint64_t lost) {
    stats.packets_sent += 10'000;
    stats.packets_lost += lost;
    return loss.sample_loss_per_mille(stats, now += 4s);
  };
  for (const uint64_t lost : {10, 10, 3000, 0, 100}) EXPECT_EQ(sample_interval(lost), 0U);
  EXPECT_EQ(sample_interval(200), 20U);
  EXPECT_EQ(sample_interval(200), 0U);
}

}  // namespace
}  // namespace dapple::unit
