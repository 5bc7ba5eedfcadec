// Progress where handshakes, keep-alive probes and raw UD messages compete with data for a full
// ring, and where connection requests come in bursts. SIM_FULL=1 runs the bursts at the limit.
#include <gtest/gtest.h>

#include <print>

#include "test/sim/cluster.h"
#include "test/sim/datagram_endpoint.h"

namespace dapple::sim {
namespace {

/// Saturates the rings of two hosts, and sends datagrams through them until the faults stop.
/// Returns the number of raw UD messages received.
uint32_t run_full_ring(uint64_t seed) {
  constexpr uint32_t length = 64 << 10;
  Cluster cluster{seed, length};
  for (const uint32_t address : {0, 1}) {
    cluster.start_host(address, {.shm = true, .max_doorbell_delay = 50us, .keepalive_seconds = 1});
  }
  EndpointConfig bulk{.requests = 32,
                      .depth = 32,
                      .fixed_op = cluster.draw_choice({Op::send, Op::write, Op::read}),
                      .length = length - static_cast<uint32_t>(cluster.draw_below(length / 2)),
                      .close_mode = EndpointConfig::CloseMode::graceful};
  cluster.connect(0, 1, {.active = bulk, .passive = {.depth = 32}});

  std::array<DatagramEndpoint, 2> datagram_endpoints{DatagramEndpoint{cluster.host(0)},
                                                     DatagramEndpoint{cluster.host(1)}};
  // Each step ends at a random point of the senders' and the receivers' polls.
  for (uint64_t step_count = 5 + cluster.draw_below(20); step_count != 0; --step_count) {
    cluster.run_for(cluster.draw_below(40) * 1us);
    const uint32_t from = cluster.draw_below(2);
    if (cluster.draw_bool(0.3)) cluster.connect(from, 1 - from, {});
    const uint32_t size = cluster.draw_below(ud::max_udp_message_size + 1);
    cluster.host(from).call_after(0us, [&datagram_endpoints, from, size] {
      datagram_endpoints[from].send(datagram_endpoints[1 - from], size);
    });
    if (!cluster.draw_bool(0.05)) continue;
    // The graceful close enables keep-alive, so the peer of a stopped host probes it.
    cluster.stop(from, 400ms);
    cluster.run_for(400ms);
  }
  cluster.check_liveness(50ms);
  EXPECT_EQ(cluster.finish(), "") << "seed " << seed;
  return datagram_endpoints[0].received_count + datagram_endpoints[1].received_count;
}

TEST(Liveness, EverythingPostedCompletesAfterDatagramsHaveSharedAFullRing) {
  constexpr uint32_t seed_count = 100;
  uint32_t received_count = 0;
  for (uint64_t seed = 0; seed < seed_count && !HasFailure(); ++seed) {
    received_count += run_full_ring(seed);
  }
  EXPECT_GT(received_count, seed_count);
}

/// The parameters: whether the hosts share memory, and whether they have been connected before.
class RequestBurst : public testing::TestWithParam<std::tuple<bool, bool>> {
 protected:
  RequestBurst() {
    const auto [uses_shm, is_known_peer] = GetParam();
    cluster.fault_rates.loss = 0.01;
    for (const uint32_t address : {0, 1}) {
      cluster.start_host(address, {.queue_length = 256, .shm = uses_shm});
    }
    if (is_known_peer) cluster.connect(0, 1, {});
    cluster.run_for(5s);
  }

  void send_requests(ConnectionConfig config) {
    config.active.depth = config.passive.depth = 0;
    for (uint32_t i = 0; i < request_count; ++i) cluster.connect(0, 1, config);
  }

  [[nodiscard]] Duration get_linear_time() const { return 1s + request_count * 50us; }

  /// Runs for a time that is linear in `request_count`, and expects that all then satisfy
  /// `predicate`.
  void expect_all_in_linear_time(auto predicate) {
    cluster.run_for(get_linear_time());
    EXPECT_EQ(std::ranges::count_if(cluster.connections().end() - request_count,
                                    cluster.connections().end(), predicate),
              request_count);
  }

  uint64_t count_requests_sent() { return cluster.host(0).counters.ia[DCNT_IA_CM_REQ_TX]; }

  /// Lets all requests arrive, then has the listener respond to all at the same instant.
  void run_with_late_response(ConnectionConfig::Response response, cm::Outcome expected_outcome) {
    constexpr Duration poll_time = 3s;
    const Duration response_delay = get_linear_time() + poll_time + 1s;
    const Time start_time = cluster.now();
    send_requests({.response = response, .response_delay = response_delay});
    expect_all_in_linear_time([](const auto& each) { return each.request_event_count == 1; });

    const uint64_t sent_before = count_requests_sent();
    cluster.run_for(poll_time);
    EXPECT_LT(count_requests_sent() - sent_before, poll_time / 250us * 5 / 4)
        << "polls are rate-limited";

    cluster.run_for(start_time + response_delay - cluster.now() - 1ms);
    cluster.stop(1, get_linear_time());
    cluster.run_for(get_linear_time());
    expect_all_in_linear_time(
        [&](const auto& each) { return each.active.outcome == expected_outcome; });
    const auto& counters = cluster.host(1).counters.ia;
    // Each response is sent once through the window, and may be sent again for a poll that crosses
    // it.
    EXPECT_LT(counters[DCNT_IA_CM_REP_TX] + counters[DCNT_IA_CM_USER_REJ_TX], 3 * request_count);
    EXPECT_EQ(cluster.finish(), "");
  }

  const uint32_t request_count =
      std::getenv("SIM_FULL") != nullptr ? cm::Manager::max_half_open_count : 6000;
  Cluster cluster{1, 8};
};
INSTANTIATE_TEST_SUITE_P(, RequestBurst, testing::Combine(testing::Bool(), testing::Bool()),
                         [](const auto& each) {
                           return std::format("{}_{}", std::get<0>(each.param) ? "shm" : "udp",
                                              std::get<1>(each.param) ? "known" : "unknown");
                         });

TEST_P(RequestBurst, IsAcceptedAtOnceInLinearTime) {
  send_requests({});
  expect_all_in_linear_time([](const auto& each) { return each.established_time != never; });
  EXPECT_LT(count_requests_sent(), 2 * request_count);
  EXPECT_EQ(cluster.finish(), "");
}

TEST_P(RequestBurst, IsAcceptedLateInLinearTime) {
  run_with_late_response(ConnectionConfig::Response::accept, cm::Outcome::disconnected);
}

TEST_P(RequestBurst, IsRejectedLateInLinearTime) {
  run_with_late_response(ConnectionConfig::Response::reject, cm::Outcome::peer_rejected);
}

TEST_P(RequestBurst, ToAStoppedPeerFailsWithinOneConnectTime) {
  cluster.allow_failures(0, 1s);
  cluster.stop(1, 2min);
  send_requests({});
  cluster.run_for(61s);
  expect_all_in_linear_time(
      [](const auto& each) { return each.active.outcome == cm::Outcome::unreachable; });
  EXPECT_LT(count_requests_sent(), 100 * cm::HandshakeWindow::slot_count);
}

TEST(PendingRequests, ArePolledAtOneRateHoweverManyPeersHaveSentThem) {
  constexpr uint32_t peer_count = 6;
  constexpr uint32_t requests_per_peer = 2000;
  Cluster cluster{1, 8};
  for (uint32_t address = 0; address <= peer_count; ++address) cluster.start_host(address);
  ConnectionConfig config{.response_delay = 12s};
  config.active.depth = config.passive.depth = 0;
  for (uint32_t i = 0; i < peer_count * requests_per_peer; ++i) {
    cluster.connect(1 + i % peer_count, 0, config);
  }
  cluster.run_for(5s);

  const auto& counters = cluster.host(0).counters.ia;
  const uint64_t received_before = counters[DCNT_IA_CM_REQ_RX];
  constexpr Duration poll_time = 6s;
  cluster.run_for(poll_time);
  EXPECT_NEAR(counters[DCNT_IA_CM_REQ_RX] - received_before, poll_time / 250us, poll_time / 1ms);
  EXPECT_EQ(cluster.finish(), "");
}

}  // namespace
}  // namespace dapple::sim
