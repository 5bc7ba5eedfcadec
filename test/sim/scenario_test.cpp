// Fixed scenarios. SIM_FULL=1 runs the storms at their full size.
#include <gtest/gtest.h>

#include <format>
#include <print>
#include <set>

#include "test/sim/cluster.h"

namespace dapple::sim {
namespace {

using cm::CmOpcode;
using cm::Outcome;
using CloseMode = EndpointConfig::CloseMode;

void start_hosts(Cluster& cluster, uint32_t count, const HostConfig& config = {}) {
  for (uint32_t address = 0; address < count; ++address) cluster.start_host(address, config);
}

/// A connection that stays until `disconnect_all`.
ConnectionConfig make_persistent_config(uint32_t requests = 0, Duration max_pause = 0us) {
  const EndpointConfig config{.requests = requests, .depth = 1, .max_pause = max_pause};
  return {.active = config, .passive = config};
}

size_t count_open(Cluster& cluster) {
  return std::ranges::count_if(cluster.connections(), [](const TestConnection& each) {
    return each.established_time != never && !each.active.outcome && !each.passive->outcome;
  });
}

void disconnect_all(Cluster& cluster) {
  for (TestConnection& each : cluster.connections()) {
    each.active.host.call_after(0us, [&each] { each.active.close(CloseMode::graceful); });
  }
}

/// Returns the opcode of a handshake message, or the type of another packet.
int get_packet_kind(const Datagram& datagram) {
  const auto parsed = cm::parse(*datagram.bytes, Fabric::udp);
  return parsed ? int{parsed->message.opcode} : std::to_integer<int>(datagram.bytes->front());
}

struct PacketFault {
  enum class Action { lost, duplicated, delayed };
  int kind;
  Action action;
};

std::vector<PacketFault> list_packet_faults() {
  std::vector<int> kinds{static_cast<int>(PacketType::data), static_cast<int>(PacketType::ack),
                         static_cast<int>(CmOpcode::mra)};
  for (int step = 1; step <= static_cast<int>(CmOpcode::drep); ++step) kinds.push_back(step);
  std::vector<PacketFault> faults;
  for (const int kind : kinds) {
    using enum PacketFault::Action;
    for (const auto action : {lost, duplicated, delayed}) faults.push_back({kind, action});
  }
  return faults;
}

struct Scenario {
  ConnectionConfig connection_config;
  std::set<Outcome> outcomes;  ///< The valid outcomes of the active side.
};

/// Each fault hits the first message of its kind that no other fault has hit. Two hosts connect to
/// each other.
void run_with_faults(const Scenario& scenario, std::vector<PacketFault> faults,
                     std::set<int>& injected_kinds) {
  Cluster cluster{1, 64};
  start_hosts(cluster, 2);
  cluster.packet_filter = [&](const Datagram& datagram) {
    const auto fault = std::ranges::find(faults, get_packet_kind(datagram), &PacketFault::kind);
    if (fault == faults.end()) return true;
    const auto [kind, action] = *fault;
    faults.erase(fault);
    injected_kinds.insert(kind);
    if (action != PacketFault::Action::lost) {
      for (const Duration duration : {6000us, 3'000'000us})
        cluster.deliver_after(datagram, duration);
    }
    return action == PacketFault::Action::duplicated;
  };
  cluster.connect(0, 1, scenario.connection_config);
  cluster.connect(1, 0, scenario.connection_config);
  ASSERT_EQ(cluster.finish(), "");
  for (const TestConnection& each : cluster.connections()) {
    ASSERT_EQ(each.request_event_count, 1U);
    ASSERT_TRUE(scenario.outcomes.contains(*each.active.outcome));
  }
}

TEST(Handshake, SurvivesEachPacketFaultAndEachPair) {
  const EndpointConfig busy{.requests = 2, .close_mode = CloseMode::graceful};
  const std::vector<Scenario> scenarios{
      {{}, {Outcome::disconnected}},
      {{.response_delay = 10ms, .active = busy, .passive = busy}, {Outcome::disconnected}},
      {{.response = ConnectionConfig::Response::reject}, {Outcome::peer_rejected}},
      {{.response = ConnectionConfig::Response::drop}, {Outcome::provider_rejected}},
      {{.timeout = 2s, .response_delay = 2010ms}, {Outcome::timed_out}},
      {{.passive = {.close_mode = CloseMode::abrupt, .close_delay = 0us}},
       {Outcome::disconnected, Outcome::provider_rejected}}};
  const std::vector<PacketFault> faults = list_packet_faults();
  std::set<int> injected_kinds;
  for (size_t scenario = 0; scenario < scenarios.size(); ++scenario) {
    for (size_t first = 0; first < faults.size(); ++first) {
      SCOPED_TRACE(std::format("scenario {}, fault {}", scenario, first));
      ASSERT_NO_FATAL_FAILURE(
          run_with_faults(scenarios[scenario], {faults[first]}, injected_kinds));
      for (size_t second = 0; second < faults.size(); ++second) {
        ASSERT_NO_FATAL_FAILURE(
            run_with_faults(scenarios[scenario], {faults[first], faults[second]}, injected_kinds))
            << "with fault " << second;
      }
    }
  }
  EXPECT_EQ(3 * injected_kinds.size(), faults.size());
}

TEST(Handshake, ConnectsFromAStoppedHostThatHasQueuedAnAbandonedRequest) {
  Cluster cluster{1, 64};
  start_hosts(cluster, 2);
  cluster.stop(0, 20s);
  cluster.connect(1, 0, {.timeout = 1ms});
  const TestConnection& delayed = cluster.connect(0, 1, {});
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_EQ(delayed.active.outcome, Outcome::disconnected);
}

TEST(Handshake, ThatBothEndsAbortLeavesNoPacketInFlight) {
  Cluster cluster{1, 64};
  start_hosts(cluster, 2);
  cluster.connect(0, 1, {.response = ConnectionConfig::Response::reject});
  cluster.connect(
      0, 1, {.timeout = 1us, .passive = {.close_mode = CloseMode::abrupt, .close_delay = 0us}});
  cluster.fault_rates.latency = 1ms;
  cluster.run_for(5s);
  const uint64_t before = cluster.datagrams;
  cluster.run_for(50s);
  EXPECT_EQ(cluster.datagrams, before);
  EXPECT_EQ(cluster.finish(), "");
}

/// Moves 64 MiB, and returns the data packets that each MiB took.
double measure_packets_per_mib(double loss) {
  Cluster cluster{5, 1 << 20};
  if (loss != 0) cluster.fault_rates = {.loss = loss, .duplication = 0.01, .reordering = 0.01};
  start_hosts(cluster, 2, {.near_wrap = true});
  uint64_t packets = 0;
  cluster.packet_filter = [&](const Datagram& datagram) {
    packets += get_packet_kind(datagram) == static_cast<int>(PacketType::data) ? 1 : 0;
    return true;
  };
  const TestConnection& bulk = cluster.connect(
      0, 1,
      {.active = {.requests = 280, .close_mode = CloseMode::abrupt}, .passive = {.requests = 280}});
  EXPECT_EQ(cluster.finish(), "");
  const uint64_t mib = (bulk.active.transferred_bytes + bulk.passive->transferred_bytes) >> 20;
  EXPECT_EQ(bulk.active.success_count + bulk.passive->success_count, 560U);
  EXPECT_GE(mib, 64U);
  const double cost = static_cast<double>(packets) / static_cast<double>(mib);
  std::println("{:2.0f}% loss: {:.0f} data packets for each of {} MiB", 100 * loss, cost, mib);
  return cost;
}

TEST(BadNetwork, CostsRetransmissionsInProportionToTheLoss) {
  const double lossless = measure_packets_per_mib(0);
  for (const double loss : {0.01, 0.05, 0.2}) {
    EXPECT_LT(measure_packets_per_mib(loss), lossless * (1.05 + 2 * loss));
  }
}

bool is_full_size() { return std::getenv("SIM_FULL") != nullptr; }

struct StormConfig {
  bool all_to_all;
  uint32_t queue_length;
  Duration spread;  ///< All ranks start to connect within this time.
  Duration idle_time;
};

/// Connects the ranks at 1% loss, leaves the connections idle, and closes them. Returns the
/// datagrams for each connection's handshake.
double run_storm(uint32_t ranks, const StormConfig& storm_config) {
  const uint32_t hosts = ranks + (storm_config.all_to_all ? 0 : 1);
  Cluster cluster{ranks, 8};
  cluster.fault_rates.loss = 0.01;
  start_hosts(cluster, hosts, {.queue_length = storm_config.queue_length});
  for (uint32_t rank = 1; rank < hosts; ++rank) {
    ConnectionConfig connection_config = make_persistent_config();
    connection_config.start_delay = cluster.draw_below(storm_config.spread / 1us) * 1us;
    for (uint32_t to = 0; to < (storm_config.all_to_all ? rank : 1); ++to) {
      cluster.connect(rank, to, connection_config);
    }
  }
  const size_t count = cluster.connections().size();
  Duration taken{};
  for (; taken < 60s && count_open(cluster) < count; taken += 250ms) cluster.run_for(250ms);
  const double cost = static_cast<double>(cluster.datagrams) / static_cast<double>(count);
  std::println("{} connections in {} ms: each took {:.2f} datagrams", count, taken / 1ms, cost);
  cluster.run_for(storm_config.idle_time);
  EXPECT_EQ(count_open(cluster), count);
  disconnect_all(cluster);
  EXPECT_EQ(cluster.finish(), "");
  return cost;
}

void expect_flat_cost(uint32_t ranks, const StormConfig& storm_config) {
  const double tenth = run_storm(ranks / 10, storm_config);
  EXPECT_LT(run_storm(ranks, storm_config), 1.25 * tenth);
}

// The small sizes have shorter queues and spreads, so that they overrun as badly.
TEST(Storm, ManyToOne) {
  // The idle time is long enough for keep-alive, whose probes also come in bursts, to drop a peer.
  if (is_full_size()) return expect_flat_cost(32'768, {false, 256, 10ms, 70s});
  expect_flat_cost(4096, {false, 64, 1250us, 70s});
}

TEST(Storm, AllToAll) {
  if (is_full_size()) return expect_flat_cost(1024, {true, 256, 10ms, 0s});
  expect_flat_cost(128, {true, 32, 1250us, 0s});
}

/// Four ranks, with an idle connection and a busy one between each two.
class Job : public testing::Test {
 protected:
  Job() {
    cluster.fault_rates.loss = 0.01;
    start_hosts(cluster, ranks);
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      for (uint32_t to = 0; to < ranks; ++to) {
        if (to != rank) cluster.connect(rank, to, make_persistent_config(to < rank ? 100 : 0, 1s));
      }
    }
    cluster.run_for(2s);
  }
  void TearDown() override {
    disconnect_all(cluster);
    EXPECT_EQ(cluster.finish(), "");
  }

  static constexpr uint32_t ranks = 4;
  Cluster cluster{1, 4000};
};

TEST_F(Job, KeepsAPeerThatIsStoppedFor58Seconds) {
  cluster.stop(1, 58s);
  cluster.run_for(2min);
  EXPECT_EQ(count_open(cluster), 12U);
}

TEST_F(Job, SurvivesALongSuspensionThatEndsRankByRank) {
  for (uint32_t rank = 0; rank < ranks; ++rank) cluster.stop(rank, 5min + rank * 15s);
  cluster.run_for(8min);
  EXPECT_EQ(count_open(cluster), 12U);
}

TEST_F(Job, ReportsAnUnresponsivePeerAfterTheKeepAliveTime) {
  cluster.kill(3);
  cluster.run_for(55s);
  EXPECT_EQ(count_open(cluster), 12U);
  cluster.run_for(10s);
  EXPECT_EQ(count_open(cluster), 6U);
}

TEST(SmallHop, ThatPassesOnlyShortDatagramsBreaksTheConnection) {
  Cluster cluster{1, 1 << 20};
  start_hosts(cluster, 2);
  const TestConnection& test_connection = cluster.connect(
      0, 1,
      {.active = {
           .requests = 400, .depth = 16, .fixed_op = Op::send, .close_mode = CloseMode::graceful}});
  cluster.packet_filter = [](Datagram& datagram) {
    return !datagram.bytes || datagram.bytes->size() < 256;
  };
  cluster.allow_failures(0, 70s);
  cluster.run_for(50s);
  EXPECT_FALSE(test_connection.active.outcome);
  cluster.run_for(20s);
  EXPECT_EQ(test_connection.active.outcome, Outcome::broken);
  EXPECT_EQ(test_connection.passive->outcome, Outcome::broken);
}

TEST_F(Job, ReportsAClosedPortWithin5Seconds) {
  cluster.run_for(1min);
  cluster.reports_closed_ports = true;
  cluster.kill(3);
  cluster.run_for(5s);
  EXPECT_EQ(count_open(cluster), 6U);
}

TEST_F(Job, ConnectsToAPeerThatHasRestartedAndBreaksTheOldConnections) {
  cluster.run_for(1min);
  cluster.kill(3);
  cluster.start_host(3);
  cluster.connect(0, 3, make_persistent_config(10));
  cluster.connect(3, 1, make_persistent_config(10));
  cluster.run_for(5s);
  EXPECT_EQ(std::ranges::count(cluster.connections(), Outcome::broken,
                               [](const auto& each) {
                                 return each.active.outcome ? each.active.outcome
                                                            : each.passive->outcome;
                               }),
            6);
  EXPECT_EQ(count_open(cluster), 8U);
}

TEST(Fairness, BulkTrafficStarvesNeitherAnotherPeerNorAnotherConnection) {
  Cluster cluster{1, 1 << 20};
  start_hosts(cluster, 3, {.queue_length = 128});
  const EndpointConfig flood{
      .requests = 400, .depth = 16, .fixed_op = Op::send, .close_mode = CloseMode::graceful};
  const TestConnection& bulk = cluster.connect(1, 0, {.active = flood, .passive = {.depth = 16}});
  const ConnectionConfig light{.start_delay = 5ms,
                               .active = {.requests = 10, .close_mode = CloseMode::graceful}};
  const TestConnection& same_peer = cluster.connect(1, 0, light);
  const TestConnection& other_peer = cluster.connect(2, 0, light);
  for (int iteration = 0; iteration < 10'000 && bulk.active.success_count < 200; ++iteration)
    cluster.run_for(1ms);
  EXPECT_EQ(same_peer.active.success_count, 10U);
  EXPECT_EQ(other_peer.active.success_count, 10U);
  EXPECT_EQ(cluster.finish(), "");
}

TEST(Fairness, AShortMessageOvertakesTheLongOneOfAnotherConnection) {
  constexpr uint32_t mib = 1 << 20;
  Cluster cluster{1, mib};
  cluster.fault_rates.latency = 1ms;
  start_hosts(cluster, 2, {.queue_length = 64});
  const auto make_single_send_config = [](uint32_t length) {
    return EndpointConfig{
        .requests = 1, .fixed_op = Op::send, .length = length, .close_mode = CloseMode::graceful};
  };
  const TestConnection& bulk = cluster.connect(0, 1, {.active = make_single_send_config(mib)});
  const TestConnection& short_transfer =
      cluster.connect(0, 1, {.start_delay = 3ms, .active = make_single_send_config(8)});
  for (int iteration = 0; iteration < 1000 && short_transfer.active.success_count == 0; ++iteration)
    cluster.run_for(100us);
  EXPECT_EQ(short_transfer.active.success_count, 1U);
  // The long one takes 12 round trips, at 64 packets each.
  cluster.run_for(6ms);
  EXPECT_EQ(bulk.active.success_count, 0U);
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_EQ(bulk.active.success_count, 1U);
}

/// Leaves ranks 1 to 7 waiting for the one buffer of host 0's SRQ.
void compete_for_an_srq(Cluster& cluster, uint32_t requests, Duration receive_delay) {
  cluster.start_host(0, {}, /*srq_depth=*/1);
  const ConnectionConfig connection_config{
      .active = {.requests = requests, .fixed_op = Op::send, .close_mode = CloseMode::graceful},
      .passive = {.receive_delay = receive_delay, .uses_srq = true}};
  for (uint32_t rank = 1; rank < 8; ++rank) {
    cluster.start_host(rank);
    cluster.connect(rank, 0, connection_config);
  }
  cluster.run_for(10ms);
}

TEST(Fairness, AnSrqBufferIsReassignedWhenItsPeerDies) {
  Cluster cluster{1, 64};
  cluster.reports_closed_ports = true;
  compete_for_an_srq(cluster, 20, 1s);
  for (uint32_t rank = 1; rank < 7; ++rank) cluster.kill(rank);
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_EQ(cluster.connections().back().active.success_count, 20U);
}

TEST(Fairness, AnSrqBufferIsReassignedWhileItsPeerIsStopped) {
  Cluster cluster{1, 64};
  compete_for_an_srq(cluster, 3, 100ms);
  for (uint32_t rank = 1; rank < 7; ++rank) cluster.stop(rank, 20s);
  cluster.run_for(10s);
  EXPECT_EQ(cluster.connections().back().active.success_count, 3U);
  EXPECT_EQ(cluster.finish(), "");
}

/// A listener, a legitimate peer, and datagrams from addresses that have no host.
class UnknownPeers : public testing::Test {
 protected:
  UnknownPeers() {
    start_hosts(cluster, 2);
    cluster.packet_filter = [this](const Datagram& datagram) {
      if (datagram.to < unknown_address) return true;
      response_bytes += datagram.bytes->size();
      const auto parsed = cm::parse(*datagram.bytes, Fabric::udp);
      rejection_count += parsed && parsed->message.dapple.reason == cm::Reason::busy ? 1 : 0;
      return false;
    };
    Host& host = cluster.host(0);
    host.on_connection_request = [legitimate =
                                      host.on_connection_request](cm::Connection& request) {
      return request.private_data().empty() || legitimate(request);
    };
  }

  static cm::Message make_request(uint32_t id, uint32_t session) {
    cm::Message message = cm::make_response({}, CmOpcode::req, cm::Reason::none, {});
    message.source_id = id;
    message.target_qpn = Host::get_transport_address(0).qpn;
    message.dapple.paths = cm::Paths::of(Path::rud);
    message.dapple.packet_size = 1472;
    message.dapple.qualifier = Host::qualifier;
    message.dapple.source_session = session;
    return message;
  }

  /// Returns the number of bytes that are sent in response.
  size_t inject(Bytes datagram, uint32_t from = unknown_address) {
    response_bytes = 0;
    protocols().demultiplexer.on_datagram(Host::get_transport_address(from), datagram);
    return response_bytes;
  }
  Protocols& protocols() { return *cluster.host(0).protocols; }
  cm::Manager& manager() { return protocols().manager; }

  static constexpr uint32_t unknown_address = 2;
  Cluster cluster{1, 64};
  size_t response_bytes = 0;
  size_t rejection_count = 0;
};

TEST_F(UnknownPeers, GetNoResponseLargerThanTheirRequest) {
  size_t response_count = 0;
  const auto check = [&](Bytes datagram) {
    const size_t size = inject(datagram);
    ASSERT_LE(size, datagram.size());
    response_count += size != 0 ? 1 : 0;
  };
  for (int type = 0; type < 256; ++type) {
    for (uint8_t size = 1; size < 200; ++size) {
      std::array<uint8_t, 200> bytes{static_cast<uint8_t>(type), 0, size, 0, 1};
      check(bytes_of(bytes).first(size));
    }
  }
  for (uint16_t step = 0; step < 256; ++step) {
    cm::Message message = make_request(1, 1);
    message.opcode = step;
    message.dapple.qualifier = 1;
    check(bytes_of(message));
  }
  // Each claims to come from a peer that has restarted.
  for (uint32_t session = 1; session < 100; ++session)
    check(bytes_of(make_request(session, session)));
  EXPECT_GT(response_count, 100U);
}

TEST_F(UnknownPeers, GetOneRejectionForEachRequestLargerOnlyByItsPrivateData) {
  constexpr size_t data = cm::max_private_data_size(Fabric::udp);
  cm::Connection* pending_request = nullptr;
  cluster.host(0).on_connection_request = [&](cm::Connection& connection) {
    pending_request = &connection;
    return true;
  };
  const cm::Message message = make_request(1, 1);
  EXPECT_EQ(inject(bytes_of(message)), 0U);
  pending_request->reject(get_random_bytes(0, data));
  cluster.run_for(5s);
  EXPECT_EQ(response_bytes, sizeof message + data);
  EXPECT_EQ(inject(bytes_of(message)), sizeof message + data);
}

TEST_F(UnknownPeers, ThatFillThePeerTableBlockOthersOnlyUntilTheyExpire) {
  for (uint32_t i = 0; i < cm::Peers::max_peer_count; ++i) {
    protocols().peers.find_or_create(Host::get_transport_address(unknown_address + 1 + i));
  }
  EXPECT_EQ(inject(bytes_of(make_request(1, 1))), 0U);
  EXPECT_EQ(cluster.host(0).counters.dropped_no_room, 1U);
  EXPECT_EQ(manager().get_connection_count(), 0U);

  cluster.allow_failures(0, 1s);
  const TestConnection& early = cluster.connect(0, 1, {});
  const TestConnection& delayed = cluster.connect(0, 1, {.start_delay = 62s});
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_EQ(early.active.outcome, Outcome::unreachable);
  EXPECT_EQ(delayed.active.outcome, Outcome::disconnected);
}

TEST_F(UnknownPeers, AreRejectedAtOnceBeyondTheHalfOpenLimit) {
  constexpr uint32_t limit =
      cm::Manager::max_half_open_count + cm::Manager::reserved_half_open_count;
  for (uint32_t i = 0; i < limit + 100; ++i)
    inject(bytes_of(make_request(1 + i, 1)), unknown_address + i / 16);
  EXPECT_EQ(manager().get_connection_count(), limit);
  EXPECT_EQ(rejection_count, 100U);
}

TEST_F(UnknownPeers, CannotBlockAnotherPeerByFloodingFromOneAddress) {
  for (uint32_t id = 1; id <= cm::Manager::max_half_open_count + 1; ++id)
    inject(bytes_of(make_request(id, 1)));
  EXPECT_EQ(rejection_count, 1U);
  const TestConnection& legitimate = cluster.connect(1, 0, {});
  cluster.run_for(1ms);
  EXPECT_EQ(cluster.failure(), "");
  EXPECT_TRUE(legitimate.active.established);
}

}  // namespace
}  // namespace dapple::sim
