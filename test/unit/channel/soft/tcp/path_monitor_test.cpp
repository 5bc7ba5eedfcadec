#include "channel/soft/tcp/path_monitor.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

/// The time until the monitor classifies the path as degraded, or 10 s. `update` changes each
/// sample.
Duration get_time_to_degrade(auto update) {
  tcp::PathMonitor monitor;
  tcp::PathMonitor::Sample sample{{}, 0, {}};
  Duration time{};
  do {
    time += tcp::PathMonitor::sample_interval;
    sample.stall_time = time;
    update(sample);
  } while (!monitor.is_degraded(sample) && time < 10s);
  return time;
}

TEST(PathMonitor, ToleratesRareRetransmissionsButNotOnePercent) {
  const auto retransmit_one_in = [](uint64_t ratio) {
    return [ratio](tcp::PathMonitor::Sample& sample) {
      sample.stall_time = {};
      sample.sent_size += 1 << 20;
      sample.stats.retransmitted_bytes = sample.sent_size / ratio;
    };
  };
  EXPECT_EQ(get_time_to_degrade(retransmit_one_in(5000)), 10s);
  EXPECT_LE(get_time_to_degrade(retransmit_one_in(100)), 100ms);
}

TEST(PathMonitor, ToleratesTheLossesOfAFullQueue) {
  const Duration time = get_time_to_degrade([](tcp::PathMonitor::Sample& sample) {
    sample.stall_time = {};
    sample.sent_size += 1 << 20;
    sample.stats.retransmitted_bytes = sample.sent_size / 25;
    sample.min_rtt = 30us;
    sample.stats.round_trip = 230us;
  });
  EXPECT_EQ(time, 10s);
}

TEST(PathMonitor, DoesNotWaitForTheRetransmissionTimeout) {
  const Duration time = get_time_to_degrade(
      [](tcp::PathMonitor::Sample& sample) { sample.stats.ack_wait_time = sample.stall_time; });
  EXPECT_GT(time, 40ms) << "an ACK may be delayed for that long";
  EXPECT_LT(time, 100ms);
}

TEST(PathMonitor, WaitsLongerForAPeerThatIsOnlyDescheduled) {
  const Duration time = get_time_to_degrade([](tcp::PathMonitor::Sample& /*sample*/) {});
  EXPECT_GT(time, 1s);
  EXPECT_LT(time, 3s);
}

TEST(StallTimer, CountsOnlyWhileTheSameBytesAreUnconfirmed) {
  tcp::StallTimer timer;
  timer.restart(Time{1s});
  EXPECT_EQ(timer.update(Time{2s}, 0, true), 1s);
  EXPECT_EQ(timer.update(Time{3s}, 100, true), 0s);
  EXPECT_EQ(timer.update(Time{4s}, 100, false), 0s);
  EXPECT_EQ(timer.update(Time{6s}, 100, true), 2s);
}

}  // namespace
}  // namespace dapple::unit
