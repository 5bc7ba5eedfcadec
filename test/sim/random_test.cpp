// Each seed draws a cluster, its connections and its faults. See docs/simulation.md.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <format>
#include <print>

#include "test/sim/cluster.h"

namespace dapple::sim {
namespace {

FaultRates draw_fault_rates(Simulator& simulator) {
  const auto probability = [&] { return simulator.draw_choice({0.0, 0.0, 0.01, 0.05, 0.2}); };
  return {.loss = probability(),
          .duplication = probability(),
          .reordering = probability(),
          .delay = probability() / 2,
          .truncation = probability() / 2,
          .latency = simulator.draw_choice<Duration>({2us, 20us, 300us, 10ms}),
          .max_delay = simulator.draw_choice<Duration>({1ms, 50ms, 3s}),
          .stream_failure = simulator.draw_choice({0.0, 0.02, 0.2})};
}

EndpointConfig draw_endpoint_config(Simulator& simulator, Duration time_scale, bool must_end) {
  using enum EndpointConfig::CloseMode;
  EndpointConfig config{
      .requests =
          static_cast<uint32_t>(simulator.draw_log_uniform(simulator.draw_bool(0.03) ? 400 : 40)),
      .depth = simulator.draw_choice({1U, 3U, 8U, 32U}),
      .fixed_op = simulator.draw_bool(0.3)
                      ? std::optional{simulator.draw_choice({Op::send, Op::send, Op::read})}
                      : std::nullopt,
      .invalid_request_rate = simulator.draw_bool(0.1) ? 0.1 : 0,
      .key_changes = simulator.draw_bool(0.15) ? 2U : 0U,
      .max_pause = simulator.draw_bool(0.5) ? 0us : time_scale / 16,
      .receive_delay = simulator.draw_bool(0.5) ? 0us : time_scale / 4,
      .uses_srq = simulator.draw_bool(0.6),
      .close_mode = simulator.draw_choice({graceful, graceful, abrupt, free})};
  if (!must_end && simulator.draw_bool(0.6)) config.close_mode = by_peer;
  if (simulator.draw_bool(0.25) && config.close_mode != by_peer)
    config.close_delay = simulator.draw_log_uniform(4 * time_scale);
  if (simulator.draw_bool(0.01)) config.depth = 200;
  return config;
}

ConnectionConfig draw_connection_config(Simulator& simulator, Duration time_scale) {
  using enum ConnectionConfig::Response;
  return {.start_delay = simulator.draw_bool(0.4) ? 0us : simulator.draw_log_uniform(time_scale),
          .timeout = simulator.draw_bool(0.15) ? 1us + simulator.draw_log_uniform(4 * time_scale)
                                               : Duration::max(),
          .response = simulator.draw_bool(0.8) ? accept
                                               : simulator.draw_choice({reject, drop, no_listener}),
          .response_delay = simulator.draw_bool(0.6) ? 0us : simulator.draw_log_uniform(time_scale),
          .active = draw_endpoint_config(simulator, time_scale, true),
          .passive = draw_endpoint_config(simulator, time_scale, false)};
}

class RandomRun {
 public:
  explicit RandomRun(uint64_t seed)
      : cluster_{seed, std::array{64U, 1500U, 6000U, 6000U, 40'000U, 80'000U}[seed % 6] *
                           (seed % 48 == 5 ? 8 : 1)} {
    has_rails_ = seed % 7 < 2;
    if (seed % 5 == 0) cluster_.key.emplace(bytes_of(seed));
    cluster_.fault_rates = draw_fault_rates(cluster_);
    cluster_.streams.buffer_size = cluster_.draw_choice({5000UZ, 60'000UZ, 1'000'000UZ});
    cluster_.reports_closed_ports = cluster_.draw_bool(0.5);
    for (uint32_t address = 0; address < hosts_; ++address) start_host(address);
    add_connections();
    // These connections start just as the unused peer records expire.
    if (cluster_.draw_bool(0.3))
      cluster_.schedule_after(60s + cluster_.draw_below(3000) * 1ms, make_connect_action());
    if (cluster_.draw_bool(0.1))
      cluster_.schedule_after(cluster_.draw_below(25'000) * 1ms, make_connect_action());
    if (cluster_.draw_bool(0.2)) schedule_at_random_time([this] { partition_random_host(); });
    if (cluster_.draw_bool(0.2)) schedule_at_random_time([this] { stall_random_host(); });
    for (int count = 0; has_rails_ && count < 3; ++count)
      schedule_at_random_time([this] { fail_random_rail(); });
    // Sequential ids would repeat after a restart.
    if (!near_wrap_ && cluster_.draw_bool(0.2))
      schedule_at_random_time([this] { crash_random_host(); });
  }

  Cluster& cluster() { return cluster_; }

  /// Returns the first property that was violated, if any.
  const std::string& run() {
    // The faults last beyond the longest partition. A receive can then be late by 1.25 s.
    cluster_.run_for(100s);
    cluster_.check_liveness(5min);
    return cluster_.finish();
  }

 private:
  uint32_t draw_host() { return cluster_.draw_below(hosts_); }
  void schedule_at_random_time(std::function<void()> action) {
    cluster_.schedule_after(cluster_.draw_log_uniform(2 * time_scale_), std::move(action));
  }
  std::function<void()> make_connect_action() {
    return [this] { add_connections(); };
  }

  void start_host(uint32_t address) {
    using enum PollingMode;
    HostConfig config{cluster_.draw_choice({512U, 1472U, 1472U, 4096U, 65'487U}),
                      cluster_.draw_choice({12U, 64U, 4096U}),
                      cluster_.draw_choice({never, always, sometimes}), near_wrap_,
                      uses_shm_ && cluster_.draw_bool(0.9)};
    config.has_streams = cluster_.draw_bool(0.9);
    config.is_completion_buffered = cluster_.draw_bool(0.2);
    if (has_rails_) config.rail_count = cluster_.draw_choice<uint8_t>({1, 2, 2, 3});
    cluster_.start_host(address, config, cluster_.draw_choice({0U, 0U, 1U, 4U}));
  }

  void add_connections() {
    for (uint64_t count = 1 + cluster_.draw_below(5); count != 0; --count) {
      const uint32_t from = draw_host();
      const uint32_t to = cluster_.draw_bool(0.05) ? from : (from + 1 + draw_host() % 2) % hosts_;
      cluster_.connect(from, to, draw_connection_config(cluster_, time_scale_));
    }
  }

  /// Partitions a host, in one direction or both. Only a partition near the keep-alive timeout may
  /// break connections.
  void partition_random_host() {
    const uint32_t host = draw_host();
    const Duration duration = cluster_.draw_choice<Duration>({5ms, 1s, 15s, 30s, 90s});
    const uint64_t directions = 1 + cluster_.draw_below(3);
    if (duration >= 30s) cluster_.allow_failures(host, duration);
    cluster_.trace("{} is partitioned for {} ms", host, duration / 1ms);
    cluster_.packet_filter = [=, this, end = cluster_.now() + duration](const Datagram& datagram) {
      const uint64_t direction = (datagram.from == host ? 1 : 0) | (datagram.to == host ? 2 : 0);
      return cluster_.now() >= end || (direction & directions) == 0;
    };
  }

  /// A host is found by its first rail, so a longer failure of that would be a partition.
  void fail_random_rail() {
    const uint64_t index = cluster_.draw_below(3);
    const Duration duration =
        cluster_.draw_choice<Duration>({5ms, 300ms, 2s, index == 0 ? 2s : 60s});
    cluster_.trace("rail {} is down for {} ms", index, duration / 1ms);
    bool& is_down = cluster_.streams.rails.at(index).is_down;
    is_down = true;
    cluster_.schedule_after(duration, [&is_down] { is_down = false; });
  }

  void stall_random_host() {
    const uint32_t host = draw_host();
    cluster_.stop(host, cluster_.draw_choice<Duration>({1ms, 100ms, 3s, 20s}));
  }

  void crash_random_host() {
    const uint32_t host = draw_host();
    cluster_.kill(host);
    if (cluster_.draw_bool(0.3)) return;
    cluster_.schedule_after(cluster_.draw_log_uniform(4 * time_scale_), [this, host] {
      cluster_.trace("{} starts again", host);
      start_host(host);
      schedule_at_random_time(make_connect_action());
    });
  }

  Cluster cluster_;
  uint32_t hosts_ = 2 + cluster_.draw_below(2);
  bool near_wrap_ = cluster_.draw_bool(0.25);
  bool has_rails_ = false;
  bool uses_shm_ = cluster_.draw_bool(0.4);
  Duration time_scale_ = cluster_.draw_choice<Duration>({200us, 2ms, 50ms, 5s});
};

std::array<char, 64> crash_message{};

/// Makes a crash, or a SIGTERM from a time limit, print the seed.
void print_seed_on_signals() {
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGTERM}) {
    std::signal(number, [](int caught) {
      std::ignore = write(STDERR_FILENO, crash_message.data(), std::strlen(crash_message.data()));
      std::signal(caught, SIG_DFL);
      std::raise(caught);
    });
  }
}

uint64_t get_environment_integer(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : fallback;
}

TEST(Seeds, SatisfyEveryProperty) {
  const uint64_t first = get_environment_integer("SIM_SEED", 1);
  const uint64_t count =
      get_environment_integer("SIM_SEEDS", std::getenv("SIM_SEED") != nullptr ? 1 : 600);
  print_seed_on_signals();
  uint64_t failures = 0;
  uint64_t requests = 0;
  uint64_t datagrams = 0;
  uint64_t stream_bytes = 0;
  for (uint64_t seed = first; seed - first < count && failures < 10; ++seed) {
    crash_message = {};
    std::format_to(crash_message.data(), "SIM_SEED={} did not finish\n", seed);
    RandomRun run{seed};
    if (const std::string& failure = run.run(); !failure.empty()) {
      ADD_FAILURE() << "SIM_SEED=" << seed << ": " << failure;
      ++failures;
    }
    for (const TestConnection& each : run.cluster().connections()) {
      requests += each.active.success_count + (each.passive ? each.passive->success_count : 0);
    }
    datagrams += run.cluster().datagrams;
    stream_bytes += run.cluster().streams.sent_byte_count;
  }
  crash_message = {};
  std::println("{} requests succeeded, in {} datagrams and {} bytes on streams", requests,
               datagrams, stream_bytes);
  EXPECT_TRUE(count < 100 || (requests > 10 * count && stream_bytes > 1000 * count));
}

TEST(Seeds, ReplayExactly) {
  const auto compute_digest = [](uint64_t seed) {
    RandomRun run{seed};
    run.run();
    return mix(run.cluster().datagrams, run.cluster().random());
  };
  for (uint64_t seed = 1; seed <= 20; ++seed) EXPECT_EQ(compute_digest(seed), compute_digest(seed));
}

}  // namespace
}  // namespace dapple::sim
