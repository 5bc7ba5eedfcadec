// Striping and failover between hosts with several NICs.
#include <gtest/gtest.h>

#include "test/sim/cluster.h"

namespace dapple::sim {
namespace {

constexpr uint32_t bulk_size = 400'000;

/// Two hosts, and a stream of checked writes between them.
struct RailRun {
  RailRun(uint8_t rail_count, uint32_t size, uint32_t request_count, uint32_t depth)
      : cluster{1, size} {
    for (const uint32_t address : {0, 1}) {
      cluster.start_host(
          address,
          {.polling_mode = PollingMode::always, .has_streams = true, .rail_count = rail_count});
    }
    config.active = {.requests = request_count,
                     .depth = depth,
                     .fixed_op = Op::write,
                     .length = size,
                     .close_mode = EndpointConfig::CloseMode::graceful};
  }

  const Endpoint& start() { return cluster.connect(0, 1, config).active; }
  StreamNetwork::Rail& get_rail(size_t index) { return cluster.streams.rails.at(index); }
  /// Returns how long it took until `is_done`, or 10 s.
  Duration run_until(const std::function<bool()>& is_done) {
    Duration time{};
    for (; !is_done() && time < 10s; time += 5ms) cluster.run_for(5ms);
    return time;
  }

  Cluster cluster;
  ConnectionConfig config;
};

/// Returns the time for the last three quarters of a transfer.
Duration measure_transfer(std::initializer_list<StreamNetwork::Rail> rails, uint32_t depth) {
  constexpr uint32_t request_count = 32;
  RailRun run{static_cast<uint8_t>(rails.size()), bulk_size, request_count, depth};
  std::ranges::copy(rails, run.cluster.streams.rails.begin());
  const Endpoint& sender = run.start();
  run.run_until([&] { return sender.success_count >= request_count / 4; });
  const Time start_time = run.cluster.now();
  const uint32_t remaining_count = request_count - sender.success_count;
  EXPECT_EQ(run.cluster.finish(), "");
  EXPECT_EQ(sender.success_count, request_count);
  return (sender.finish_time - start_time) / remaining_count;
}

TEST(Rails, AddTheirRates) {
  constexpr StreamNetwork::Rail rail{.bytes_per_us = 10};
  const Duration single_time = measure_transfer({rail}, 4);
  EXPECT_LT(measure_transfer({rail, rail}, 4), single_time * 10 / 19);
  EXPECT_LT(measure_transfer({rail, rail, rail}, 4), single_time * 10 / 28);
}

TEST(Rails, OfUnequalRateOrDelayAreNoSlowerThanTheBestAlone) {
  constexpr StreamNetwork::Rail fast{.bytes_per_us = 20};
  for (const uint32_t depth : {1, 4}) {
    const Duration max_time = measure_transfer({fast}, depth) * 103 / 100;
    for (const StreamNetwork::Rail slow : {StreamNetwork::Rail{.bytes_per_us = 2},
                                           {.bytes_per_us = 10},
                                           {.bytes_per_us = 20, .extra_delay = 5ms}}) {
      SCOPED_TRACE(std::format("depth {}, {} B/us", depth, slow.bytes_per_us));
      EXPECT_LT(measure_transfer({fast, slow}, depth), max_time);
      EXPECT_LT(measure_transfer({slow, fast}, depth), max_time);
    }
  }
}

/// The parameter is the size of each write.
class RailFailure : public testing::TestWithParam<uint32_t> {};
INSTANTIATE_TEST_SUITE_P(, RailFailure, testing::Values(100U, 150'000U));

TEST_P(RailFailure, OfEachRailIsSurvivedAndCountedOnceAndTheRailIsReused) {
  const bool is_bulk = GetParam() > 1000;
  RailRun run{2, GetParam(), is_bulk ? 200U : 2000U, 2};
  run.get_rail(0).bytes_per_us = run.get_rail(1).bytes_per_us = 4;
  run.config.active.max_pause = 10ms;
  const Endpoint& sender = run.start();
  run.cluster.run_for(300ms);
  const auto has_failed = [&](size_t index) {
    return run.cluster.host(0)
        .multi_rail_link->get_rails(Host::get_transport_address(1))[index]
        .has_failed;
  };
  // Without bulk data, only the rail that carries the datagrams is monitored.
  const std::vector<size_t> indices = is_bulk ? std::vector{0UZ, 1UZ, 0UZ} : std::vector{0UZ, 0UZ};
  for (const size_t index : indices) {
    run.get_rail(index).is_down = true;
    const uint32_t success_count = sender.success_count;
    EXPECT_LT(run.run_until([&] { return sender.success_count > success_count + 4; }), 1s);
    EXPECT_LT(run.run_until([&] { return has_failed(index); }), 1s);

    run.get_rail(index).is_down = false;
    const uint64_t byte_count = run.get_rail(index).sent_byte_count;
    EXPECT_LT(run.run_until([&] {
      return !has_failed(index) && (!is_bulk || run.get_rail(index).sent_byte_count > byte_count);
    }),
              500ms);
  }
  EXPECT_EQ(run.cluster.finish(), "");
  EXPECT_EQ(sender.success_count, run.config.active.requests);
  EXPECT_EQ(run.cluster.host(0).counters.rail_failures, indices.size());
}

TEST(Rails, CarryNewConnectionsAndKeepAliveWhileTheFirstIsDownInOneDirection) {
  for (const uint32_t muted_host : {0, 1}) {
    RailRun run{2, 100, 10, 1};
    run.config.active.start_delay = 100s;
    const Endpoint& first = run.start();
    run.cluster.run_for(10ms);
    run.cluster.packet_filter = [&](const Datagram& datagram) {
      return datagram.rail_index != 0 || datagram.from != muted_host;
    };
    run.config.active.start_delay = 0s;
    const Endpoint& second = run.start();
    EXPECT_LT(run.run_until([&] { return second.success_count == 10; }), 2s);
    EXPECT_EQ(run.cluster.finish(), "");
    EXPECT_EQ(first.success_count, 10U);
  }
}

TEST(Rails, DoNotFailBecauseThePeerIsStopped) {
  RailRun run{2, 150'000, 40, 2};
  run.config.active.max_pause = 20ms;
  const Endpoint& sender = run.start();
  run.cluster.run_for(100ms);
  run.cluster.stop(1, 5s);
  EXPECT_EQ(run.cluster.finish(), "");
  EXPECT_EQ(sender.success_count, 40U);
  EXPECT_EQ(run.cluster.host(0).counters.rail_failures + run.cluster.host(1).counters.rail_failures,
            0U);
}

TEST(Rails, ThatAreNotConnectedAreNeitherUsedNorReported) {
  RailRun run{2, 150'000, 40, 2};
  run.config.active.max_pause = 50ms;
  run.get_rail(1).is_down = true;
  const Endpoint& sender = run.start();
  EXPECT_EQ(run.cluster.finish(), "");
  EXPECT_EQ(sender.success_count, 40U);
  EXPECT_EQ(run.cluster.host(0).counters.rail_failures, 0U);
  EXPECT_EQ(run.cluster.host(0).counters.tcp_connections, 1U);
}

}  // namespace
}  // namespace dapple::sim
