// Credits, fairness and progress, counted in bytes and virtual time, on both pipes.
#include <gtest/gtest.h>

#include "runtime/async_progress_policy.h"
#include "test/sim/cluster.h"

namespace dapple::sim {
namespace {

EndpointConfig make_stream_config(Op op, uint32_t requests, uint32_t length, uint32_t depth) {
  return {.requests = requests,
          .depth = depth,
          .fixed_op = op,
          .length = length,
          .close_mode = EndpointConfig::CloseMode::graceful};
}

Duration get_elapsed_time(const TestConnection& test_connection) {
  return test_connection.active.finish_time - test_connection.established_time;
}

/// The parameter says whether the hosts share memory.
class Flow : public testing::TestWithParam<bool> {
 protected:
  void start_host(Cluster& cluster, uint32_t hosts, uint32_t srq_depth = 0) const {
    for (uint32_t address = 0; address < hosts; ++address) {
      cluster.start_host(address, {.polling_mode = PollingMode::always, .shm = GetParam()},
                         srq_depth);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, Flow, testing::Bool(),
                         [](const auto& each) { return each.param ? "shm" : "udp"; });

TEST_P(Flow, SendsEachByteOnceToAReceiverThatPostsLate) {
  constexpr uint32_t size = 4096;
  Cluster cluster{1, size};
  start_host(cluster, 2);
  uint64_t wire_bytes = 0;
  cluster.packet_filter = [&](const Datagram& datagram) {
    wire_bytes += datagram.bytes->size();
    return true;
  };
  const TestConnection& test_connection =
      cluster.connect(0, 1,
                      {.active = make_stream_config(Op::send, 500, size, 256),
                       .passive = {.depth = 1, .receive_delay = 4ms}});
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_EQ(test_connection.active.success_count, 500U);
  EXPECT_GT(cluster.host(1).counters.receive_stalls, 0U);
  EXPECT_LT(wire_bytes, 500 * size * 11 / 10);
}

TEST_P(Flow, AConnectionWithoutCreditDoesNotBlockAnother) {
  Cluster cluster{1, 8};
  start_host(cluster, 2);
  const TestConnection& starved =
      cluster.connect(0, 1,
                      {.active = make_stream_config(Op::send, 4096, 8, 4096),
                       .passive = {.depth = 1, .receive_delay = 2ms}});
  const TestConnection& short_transfer =
      cluster.connect(0, 1, {.start_delay = 5ms, .active = make_stream_config(Op::send, 1, 8, 1)});
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_LT(get_elapsed_time(short_transfer), 100us);
  EXPECT_GT(get_elapsed_time(starved), 100ms);
}

TEST_P(Flow, ConnectionsThatExhaustThePipesUncreditedBytesDoNotBlockOthers) {
  constexpr uint32_t size = 64 << 10;
  Cluster cluster{1, size};
  start_host(cluster, 2);
  // These never get a receive. There are also more of them than acknowledgement slots.
  ConnectionConfig starved{.active = make_stream_config(Op::send, 2, size, 2),
                           .passive = {.depth = 0}};
  starved.active.close_mode = EndpointConfig::CloseMode::abrupt;
  starved.active.close_delay = 1s;
  for (uint32_t i = 0;
       i < 2 * soft::max_uncredited_bytes_per_pipe / soft::max_uncredited_bytes_per_channel; ++i) {
    cluster.connect(0, 1, starved);
  }
  const TestConnection& delayed =
      cluster.connect(0, 1,
                      {.start_delay = 100ms,
                       .active = make_stream_config(Op::send, 20, size, 4),
                       .passive = {.depth = 1, .receive_delay = 100us}});
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_EQ(delayed.active.success_count, 20U);
  EXPECT_LT(get_elapsed_time(delayed), 20ms);
}

TEST(Credit, ForAReceiveThatIsPostedInTimeCostsNoRoundTrip) {
  const auto measure_time = [](Op op, uint32_t size) {
    Cluster cluster{1, size};
    cluster.fault_rates.latency = 5ms;
    for (const uint32_t address : {0, 1})
      cluster.start_host(address, {.polling_mode = PollingMode::always});
    // A short first message is sent without credit. A long one starts later, once its credit has
    // arrived.
    EndpointConfig one = make_stream_config(op, 1, size, 1);
    one.start_delay = size > soft::max_uncredited_bytes_per_channel ? 20ms : 0ms;
    const TestConnection& test_connection = cluster.connect(0, 1, {.active = one});
    EXPECT_EQ(cluster.finish(), "");
    return get_elapsed_time(test_connection);
  };
  for (const uint32_t size : {8, 8000, 20'000}) {
    EXPECT_LT(measure_time(Op::send, size), measure_time(Op::write, size) + 1ms) << size;
  }
}

TEST_P(Flow, AnSrqServesHeavyAndLightClientsRoundRobin) {
  constexpr uint32_t busy = 6;
  constexpr Duration max_post_delay = 200us;
  Cluster cluster{1, 64};
  start_host(cluster, busy + 2, /*srq_depth=*/1);
  ConnectionConfig connection_config{
      .active = make_stream_config(Op::send, 2000, 64, 256),
      .passive = {.receive_delay = max_post_delay, .uses_srq = true}};
  for (uint32_t rank = 1; rank <= busy; ++rank) cluster.connect(rank, 0, connection_config);
  connection_config.start_delay = 10ms;
  connection_config.active = make_stream_config(Op::send, 10, 64, 1);
  const TestConnection& light = cluster.connect(busy + 1, 0, connection_config);
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_LT(get_elapsed_time(light), 10 * (busy + 1) * max_post_delay);
  EXPECT_GT(cluster.connections().front().active.finish_time, light.active.finish_time);
  // Round-robin service makes equal streams finish together.
  const Duration first = get_elapsed_time(cluster.connections().front());
  for (uint32_t i = 1; i < busy; ++i) {
    EXPECT_LT(abs(get_elapsed_time(cluster.connections()[i]) - first), first / 20) << i;
  }
}

TEST_P(Flow, AKeyThatIsRevokedDuringAReadDoesNotAffectAnotherConnection) {
  constexpr uint32_t size = 200'000;
  uint32_t rejected_read_count = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    Cluster cluster{seed, size};
    start_host(cluster, 2);
    EndpointConfig revoker = make_stream_config(Op::write, 40, 8, 1);
    revoker.key_changes = 4;
    revoker.close_mode = EndpointConfig::CloseMode::by_peer;
    const TestConnection& reading = cluster.connect(
        0, 1, {.active = make_stream_config(Op::read, 30, size, 8), .passive = revoker});
    const TestConnection& other =
        cluster.connect(1, 0, {.active = make_stream_config(Op::send, 300, 1000, 4)});
    ASSERT_EQ(cluster.finish(), "") << seed;
    EXPECT_EQ(other.active.success_count, 300U) << seed;
    rejected_read_count += reading.active.outcome == cm::Outcome::broken ? 1 : 0;
  }
  EXPECT_GT(rejected_read_count, 5U);
}

TEST_P(Flow, APeerThatKeepsReadingDoesNotBlockAGracefulClose) {
  constexpr uint32_t size = 1 << 20;
  Cluster cluster{1, size};
  start_host(cluster, 2);
  EndpointConfig server = make_stream_config(Op::write, 4, size, 4);
  server.start_delay = 2ms;
  const TestConnection& test_connection = cluster.connect(
      0, 1, {.active = make_stream_config(Op::read, 200, size, 8), .passive = server});
  EXPECT_EQ(cluster.finish(), "");
  EXPECT_EQ(test_connection.passive->success_count, 4U);
  EXPECT_GT(test_connection.active.success_count, 0U);
  EXPECT_LT(test_connection.active.success_count, 80U);
  EXPECT_EQ(test_connection.passive->outcome, cm::Outcome::disconnected);
}

TEST(SharedMemory, CompletesWhatAPeerExecutedJustBeforeItDied) {
  // More connections than there are acknowledgement slots.
  constexpr uint32_t connections = shm::AckTable::slot_count + 8;
  Cluster cluster{1, 8};
  for (const uint32_t address : {0, 1})
    cluster.start_host(address, {.polling_mode = PollingMode::always, .shm = true});
  EndpointConfig one = make_stream_config(Op::send, 1, 8, 1);
  one.start_delay = 10ms;
  one.close_mode = EndpointConfig::CloseMode::by_peer;
  for (uint32_t i = 0; i < connections; ++i) cluster.connect(0, 1, {.active = one});
  cluster.run_for(5ms);
  Host& receiver = cluster.host(1);
  receiver.polls_on_demand = false;
  cluster.run_for(10ms);
  cluster.stop(0, 1ms);
  const auto delivered = [&] {
    return std::ranges::all_of(cluster.connections(), [](const TestConnection& each) {
      return each.passive->counters[DCNT_EP_RECV] == 1;
    });
  };
  for (uint32_t polls = 0; polls < connections && !delivered(); ++polls) receiver.poll();
  ASSERT_TRUE(delivered());
  cluster.kill(1);
  EXPECT_EQ(cluster.finish(), "");
  for (const TestConnection& each : cluster.connections()) EXPECT_EQ(each.active.success_count, 1U);
}

/// A host whose consumer computes for `gap` between polls, and whose thread follows
/// AsyncProgressPolicy.
class ComputingRank {
 public:
  ComputingRank(Host& host, Duration gap) : host_{host}, simulator_{host.simulator}, gap_{gap} {
    host.polls_on_demand = false;
    sleep_in_standby(true);
    if (gap != Duration::max()) poll_as_consumer();
  }
  /// From now on, the host polls as any other.
  void stop_computing() {
    is_stopped_ = host_.polls_on_demand = true;
    host_.schedule_poll_by(simulator_.now());
  }

  uint32_t thread_poll_count = 0;

 private:
  void schedule_after(Duration duration, std::function<void()> action) {
    simulator_.schedule_after(duration, [this, action = std::move(action)] {
      if (!is_stopped_) action();
    });
  }
  [[nodiscard]] Duration get_busy_time() const {
    return std::max(host_.busy_until() - simulator_.now(), Duration{});
  }
  [[nodiscard]] ActivitySample take_sample() const {
    return {simulator_.now(), polls_, polled_at_, simulator_.now() < call_ends_at_};
  }

  void poll_as_consumer() {
    if (get_busy_time() > 0us)
      return schedule_after(get_busy_time(), [this] { poll_as_consumer(); });
    host_.poll();
    ++polls_;
    polled_at_ = simulator_.now();
    call_ends_at_ = host_.busy_until();
    schedule_after(get_busy_time() + gap_, [this] { poll_as_consumer(); });
  }
  void sleep_in_standby(bool first) {
    if (first) policy_.begin_standby(take_sample());
    schedule_after(policy_.get_sleep_interval(), [this] {
      if (!policy_.should_activate(take_sample())) return sleep_in_standby(false);
      policy_.on_activated(host_.poll());
      poll_as_thread();
    });
  }
  void poll_as_thread() {
    schedule_after(std::max<Duration>(get_busy_time(), 1us), [this] {
      if (get_busy_time() > 0us || !host_.poll()) return poll_as_thread();
      ++thread_poll_count;
      policy_.should_deactivate(take_sample()) ? sleep_in_standby(true) : poll_as_thread();
    });
  }

  Host& host_;
  Simulator& simulator_;
  Duration gap_;
  AsyncProgressPolicy policy_;
  uint32_t polls_ = 0;
  Time polled_at_{};
  Time call_ends_at_{};
  bool is_stopped_ = false;
};

TEST_P(Flow, ATargetThatPollsOccasionallyIsAsFastAsOneThatNeverPolls) {
  constexpr uint32_t size = 1 << 20;
  uint32_t thread_poll_count = 0;
  const auto measure_with_gap = [&](Duration gap) {
    Cluster cluster{1, size};
    start_host(cluster, 2);
    EndpointConfig writes = make_stream_config(Op::write, 16, size, 8);
    writes.start_delay = 2ms;
    const TestConnection& test_connection = cluster.connect(0, 1, {.active = writes});
    cluster.run_for(1ms);
    ComputingRank target{cluster.host(1), gap};
    for (int iteration = 0; iteration < 2000 && test_connection.active.finish_time == never;
         ++iteration)
      cluster.run_for(1ms);
    target.stop_computing();
    EXPECT_EQ(cluster.finish(), "");
    thread_poll_count = target.thread_poll_count;
    return get_elapsed_time(test_connection) - writes.start_delay;
  };
  const Duration never_polling = measure_with_gap(Duration::max());
  for (const Duration gap : {50us, 200us, 900us}) {
    EXPECT_LT(measure_with_gap(gap), never_polling * 13 / 10) << gap / 1us << " us";
  }
  EXPECT_LT(measure_with_gap(0us), never_polling * 13 / 10);
  EXPECT_EQ(thread_poll_count, 0U)
      << "the progress thread polled beside a caller that polls continuously";
}

}  // namespace
}  // namespace dapple::sim
