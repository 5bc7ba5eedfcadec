// The throughput and loss of rud::Stream on each kind of network. All times are virtual.
#include <gtest/gtest.h>
#include <malloc.h>

#include <print>

#include "test/networks/model.h"

namespace dapple::networks {
namespace {

constexpr uint64_t unlimited_size = uint64_t{1} << 50;
constexpr uint32_t default_buffer_size = 2 * 212'992;

/// What the flows of a Load achieved in one interval.
struct Outcome {
  double utilization = 0;       ///< Goodput, as a fraction of the slowest link's rate.
  double retransmit_ratio = 0;  ///< As a fraction of the data packets.
  double acks = 0;              ///< For each data packet.
  double min_share = 0;         ///< The slowest flow's goodput, relative to the mean.
};

/// Endless streams between host 0 and each other host.
class Load : public Model {
 public:
  enum class Direction { inbound, outbound };

  explicit Load(const Conditions& initial, uint32_t peers = 1,
                Direction direction = Direction::inbound, uint32_t idle_host_count = 0)
      : Model{initial, peers + idle_host_count + 1} {
    for (uint32_t peer = 1; peer <= peers; ++peer) {
      flows_.emplace_back(&get_end(peer, 0), &get_end(0, peer));
      if (direction == Direction::outbound) std::swap(flows_.back().first, flows_.back().second);
      flows_.back().first->write(8);
    }
    // A real connection also sends one short record before its data.
    run_for(3 * initial.delay + 100us);
    for (const auto& [from, to] : flows_) from->write(unlimited_size);
  }

  Outcome measure(Duration warm_up, Duration span) {
    run_for(warm_up);
    const Totals before = get_totals();
    run_for(span);
    const Totals after = get_totals();
    double bytes = 0;
    double min_bytes = HUGE_VAL;
    for (size_t i = 0; i < flows_.size(); ++i) {
      bytes += after.bytes[i] - before.bytes[i];
      min_bytes = std::min(min_bytes, after.bytes[i] - before.bytes[i]);
    }
    const double packets = after.packets - before.packets;
    const double gigabits = std::min(conditions.gigabits, conditions.nic_gigabits);
    const Outcome outcome{bytes * 8 / static_cast<double>(span / 1ns) / gigabits,
                          (after.retransmits - before.retransmits) / packets,
                          (after.acks - before.acks) / packets,
                          min_bytes * static_cast<double>(flows_.size()) / bytes};
    std::println(
        "utilization {:.3f}, retransmit ratio {:.4f}, ACK ratio {:.3f}, minimum share {:.2f}",
        outcome.utilization, outcome.retransmit_ratio, outcome.acks, outcome.min_share);
    EXPECT_TRUE(is_intact());
    EXPECT_EQ(fragmented, 0U);
    return outcome;
  }

  rud::StreamStats get_sender_stats() { return flows_[0].first->stream.get_stats(); }

 private:
  struct Totals {
    std::vector<double> bytes;
    double packets = 0;
    double retransmits = 0;
    double acks = 0;
  };
  Totals get_totals() {
    Totals sum;
    for (const auto& [from, to] : flows_) {
      sum.bytes.push_back(static_cast<double>(to->received));
      sum.packets += static_cast<double>(from->stream.get_stats().packets_sent);
      sum.retransmits += static_cast<double>(from->stream.get_stats().resends);
    }
    for (uint32_t address = 0; address <= flows_.size(); ++address) {
      sum.acks += static_cast<double>(get_node(address).counters.acks_alone);
    }
    return sum;
  }

  std::vector<std::pair<StreamEnd*, StreamEnd*>> flows_;
};

// Headers leave 0.94 of the wire at MTU 1500.

TEST(Queue, ThatIsDeepIsKeptBusyWithNoLossAndFewAcknowledgements) {
  const Outcome outcome = Load{{}}.measure(5ms, 15ms);
  EXPECT_GT(outcome.utilization, 0.92);
  EXPECT_EQ(outcome.retransmit_ratio, 0);
  EXPECT_LT(outcome.acks, 0.03);
}

TEST(Queue, ThatIsShallowIsKeptBusyWithLittleLoss) {
  for (const Conditions& shallow :
       {Conditions{.gigabits = 1, .queue = 32 << 10}, Conditions{.gigabits = 10, .queue = 64 << 10},
        Conditions{.gigabits = 1, .queue = 32 << 10, .delay = 500us}}) {
    const auto scale = static_cast<int>(10 / shallow.gigabits);
    const Outcome outcome = Load{shallow}.measure(5ms * scale, 15ms * scale);
    EXPECT_GT(outcome.utilization, 0.88);
    EXPECT_LT(outcome.retransmit_ratio, 0.03);
  }
}

TEST(Queue, IsSharedBySixteenSenders) {
  for (const double gigabits : {1, 10}) {
    const auto scale = static_cast<int>(10 / gigabits);
    const Outcome outcome =
        Load{{.gigabits = gigabits, .queue = 128 << 10}, 16}.measure(5ms * scale, 20ms * scale);
    EXPECT_GT(outcome.utilization, 0.90);
    EXPECT_LT(outcome.retransmit_ratio, 0.15);
    EXPECT_GT(outcome.min_share, 0.4);
  }
}

TEST(LongPath, IsFilledWhateverTheSocketBuffer) {
  for (const uint32_t buffer : {default_buffer_size, 8U << 20}) {
    Load load{{.gigabits = 20, .delay = 500us, .receive_buffer = buffer}};
    EXPECT_GT(load.measure(35ms, 10ms).utilization, 0.90);
  }
}

TEST(LongPath, GainsByJumboFrames) {
  EXPECT_GT(
      Load({.gigabits = 20, .delay = 500us, .interface_mtu = 8972}).measure(20ms, 10ms).utilization,
      0.97);
}

TEST(LongPath, WithJitterCostsNoRetransmission) {
  const Outcome outcome =
      Load{{.gigabits = 2, .delay = 400us, .jitter = 200us}}.measure(20ms, 50ms);
  EXPECT_GT(outcome.utilization, 0.90);
  EXPECT_LT(outcome.retransmit_ratio, 0.001);
}

TEST(Reordering, IsNotClassifiedAsLoss) {
  for (const Duration delay : {10us, 500us}) {
    const Outcome outcome =
        Load{{.gigabits = 5, .delay = delay, .reorder_ratio = 0.01}}.measure(20ms, 20ms);
    EXPECT_GT(outcome.utilization, 0.90);
    EXPECT_LT(outcome.retransmit_ratio, 0.002);
  }
}

TEST(RandomLoss, CostsLittleMoreThanTheLostPackets) {
  for (const Duration delay : {10us, 500us}) {
    for (const double loss : {0.001, 0.01, 0.05}) {
      const Outcome outcome =
          Load{{.gigabits = 2, .delay = delay, .loss = loss}}.measure(30ms, 50ms);
      EXPECT_GT(outcome.utilization, 0.85);
      EXPECT_LT(outcome.retransmit_ratio, 1.5 * loss + 0.001);
    }
  }
}

TEST(RandomLoss, DelaysARoundTripByAFewMore) {
  constexpr uint64_t size = 4096;
  Model model{{.loss = 0.01}};
  StreamEnd& client = model.get_end(0, 1);
  StreamEnd& server = model.get_end(1, 0);
  std::vector<Duration> times;
  Time start_time = model.now();
  server.on_bytes = [&] { server.write(server.received % size == 0 ? size : 0); };
  client.on_bytes = [&] {
    if (client.received % size != 0) return;
    times.push_back(model.now() - std::exchange(start_time, model.now()));
    client.write(size);
  };
  client.write(size);
  model.run_for(60ms);
  ASSERT_GT(times.size(), 1000U);
  std::ranges::sort(times);
  EXPECT_LT(times[times.size() * 99 / 100] / 1us, 200);
}

TEST(SendBuffer, ThatIsFullIsSharedFairlyBySixteenStreamsWithoutLoss) {
  Load load{{.nic_gigabits = 1}, 16, Load::Direction::outbound};
  const Outcome outcome = load.measure(50ms, 200ms);
  EXPECT_GT(load.get_node(0).blocked_send_count, 0U);
  EXPECT_GT(outcome.utilization, 0.92);
  EXPECT_LT(outcome.retransmit_ratio, 0.005);
  EXPECT_GT(outcome.min_share, 0.8);
}

TEST(ReceiveBuffer, GoesToTheBulkSenderAmongManyThatSendHeartbeats) {
  constexpr uint32_t heartbeat_count = 64;
  Load load{{.receive_buffer = default_buffer_size}, 1, Load::Direction::inbound, heartbeat_count};
  for (uint32_t beat = 0; beat < 3 * heartbeat_count; ++beat) {
    load.schedule(load.now() + beat * 10'000us / heartbeat_count,
                  [&load, beat] { load.get_end(2 + beat % heartbeat_count, 0).write(8); });
  }
  EXPECT_GT(load.measure(15ms, 10ms).utilization, 0.90);
  EXPECT_GT(load.get_sender_stats().window_bytes, default_buffer_size / 2);
}

TEST(ReceiveBuffer, FitsTheWindowsOfSixteenSenders) {
  Load load{{.receive_buffer = default_buffer_size}, 16};
  load.run_for(10ms);
  uint64_t windows = 0;
  for (uint32_t host = 1; host <= 16; ++host) {
    windows += load.get_end(host, 0).stream.get_stats().window_bytes;
  }
  EXPECT_LE(windows, default_buffer_size);
  load.get_node(0).stop_for(1ms);
  EXPECT_GT(load.measure(2ms, 10ms).utilization, 0.90);
}

TEST(PathMtu, StartsAtTheRoutesAndFollowsItBothWays) {
  Load load{{.gigabits = 1, .interface_mtu = 8972, .route_mtu = 1422}};
  EXPECT_LT(load.measure(0ms, 20ms).retransmit_ratio, 0.002);
  EXPECT_EQ(load.get_sender_stats().packet_size, 1422U);
  load.conditions.route_mtu = load.conditions.black_hole_mtu = 1252;
  EXPECT_GT(load.measure(20ms, 20ms).utilization, 0.88);
  EXPECT_EQ(load.get_sender_stats().packet_size, 1252U);

  load.conditions = {.gigabits = 0.002};
  load.run_for(40s);
  EXPECT_EQ(load.get_sender_stats().packet_size, 8972U);
}

TEST(PathMtu, IsFoundBehindABlackHoleThatOpensInMidTransfer) {
  for (const uint32_t black_hole_mtu : {1372U, 1000U}) {
    for (const uint32_t interface_mtu : {1472U, 8972U}) {
      Load load{{.gigabits = 1, .loss = 0.01, .interface_mtu = interface_mtu}};
      load.run_for(10ms);
      load.conditions.black_hole_mtu = black_hole_mtu;
      EXPECT_GT(load.measure(200ms, 20ms).utilization, 0.8);
      EXPECT_EQ(load.get_sender_stats().packet_size, black_hole_mtu);
    }
  }
}

TEST(PathMtu, StaysUpUnderHeavyLoss) {
  Load load{{.gigabits = 1, .loss = 0.2}};
  int full = 0;
  for (int sample = 0; sample < 100; ++sample) {
    load.run_for(2ms);
    full += load.get_sender_stats().packet_size == 1472 ? 1 : 0;
  }
  EXPECT_GT(full, 85);
  EXPECT_TRUE(load.is_intact());
}

TEST(Offload, ThatDropsBatchesIsDisabled) {
  Load load{{.gigabits = 1, .drops_gso_batches = true}};
  const Outcome outcome = load.measure(50ms, 20ms);
  EXPECT_FALSE(load.get_node(1).segments());
  EXPECT_GT(outcome.utilization, 0.90);
  EXPECT_EQ(outcome.retransmit_ratio, 0);
}

TEST(Offload, IsKeptThroughOverflowLossAndOutages) {
  Load load{{.gigabits = 1, .queue = 16 << 10}, 16};
  for (const double loss : {0.0, 1.0, 0.2, 1.0, 0.0}) {
    load.conditions.loss = loss;
    load.run_for(60ms);
  }
  for (uint32_t host = 1; host <= 16; ++host) EXPECT_TRUE(load.get_node(host).segments()) << host;
}

TEST(IdleTime, ShrinksTheWindow) {
  Model model{{.delay = 500us}};
  StreamEnd& sender = model.get_end(0, 1);
  const auto get_window_after = [&](Duration pause) {
    model.run_for(pause);
    sender.write(8);
    model.run_for(1us);
    return sender.stream.get_stats().window_bytes;
  };
  sender.write(8 << 20);
  EXPECT_GT(get_window_after(100ms), 1U << 20);
  EXPECT_LT(get_window_after(2s), 128U << 10);
}

TEST(DescheduledPeer, CausesNoRetransmission) {
  Model model{{}};
  StreamEnd& sender = model.get_end(0, 1);
  uint64_t total_bytes = 0;
  for (const Duration pause : {0ms, 1ms, 4ms, 20ms, 100ms}) {
    for (const uint64_t size : {8, 100'000}) {
      model.get_node(1).stop_for(pause);
      sender.write(size);
      total_bytes += size;
      model.run_for(pause + 5ms);
    }
  }
  EXPECT_EQ(model.get_end(1, 0).received, total_bytes);
  EXPECT_EQ(model.get_node(0).counters.resends, 0U);
}

TEST(LossCounters, CountRetransmissionsToAStoppedPeerAsSpurious) {
  Model model{{}};
  model.get_node(1).stop_for(3s);
  model.get_end(0, 1).write(5000);
  model.run_for(4s);
  const Counters& counters = model.get_node(0).counters;
  EXPECT_GT(counters.spurious_resends, 0U);
  EXPECT_EQ(counters.spurious_resends, counters.resends);
  EXPECT_EQ(counters.packets_lost, 0U);
}

TEST(LossCounters, CountTheDataPacketsThatTheNetworkDropped) {
  Model model{{.loss = 0.02}};
  model.get_end(0, 1).write(10 << 20);
  model.run_for(100ms);
  ASSERT_EQ(model.get_end(1, 0).received, 10U << 20);
  const Counters& counters = model.get_node(0).counters;
  EXPECT_GT(model.lost_data_packets, 100U);
  EXPECT_NEAR(counters.packets_lost, model.lost_data_packets, model.lost_data_packets / 20.0);
  EXPECT_EQ(counters.packets_lost + counters.spurious_resends, counters.resends);
}

TEST(IdleStream, FreesTheMemoryOfItsPeak) {
  Model model{{.loss = 0.01}};
  StreamEnd& sender = model.get_end(0, 1);
  const auto get_heap_bytes_after = [&](uint64_t size) {
    sender.write(size);
    model.run_for(1s);
    return mallinfo2().uordblks;
  };
  const size_t initial_bytes = get_heap_bytes_after(8);
  const size_t final_bytes = get_heap_bytes_after(4 << 20);
  if (initial_bytes == 0) GTEST_SKIP() << "a sanitizer's allocator has no mallinfo2";
  ASSERT_EQ(model.get_end(1, 0).received, (4U << 20) + 8);
  // glibc counts the chunks in its per-thread cache as in use.
  EXPECT_LT(final_bytes, initial_bytes + (12 << 10));
}

TEST(PacketsInFlight, StopAtTheLimitsOfTheReorderBuffer) {
  for (const uint32_t mtu : {548U, 60'000U}) {
    // The path's capacity exceeds either limit.
    Model model{{.gigabits = 25,
                 .queue = 64 << 20,
                 .delay = 10ms,
                 .interface_mtu = mtu,
                 .receive_buffer = 256 << 20}};
    StreamEnd& sender = model.get_end(0, 1);
    sender.write(unlimited_size);
    uint64_t max_count = 0;
    const uint64_t limit = std::min<uint64_t>(4096, (16 << 20) / mtu);
    for (int step = 0; step < (mtu == 548 ? 60 : 100); ++step) {
      model.run_for(5ms);
      max_count = std::max(max_count, sender.stream.get_stats().bytes_in_flight / (mtu + 832));
    }
    EXPECT_LE(max_count, limit);
    EXPECT_GE(max_count, limit - 64);
  }
}

}  // namespace
}  // namespace dapple::networks
