#include "tools/perf/benchmark.h"

#include <algorithm>

namespace dapple::perf {
namespace {

using Seconds = std::chrono::duration<double>;

// Bounds the memory for percentiles; later operations still count towards the mean.
constexpr std::size_t max_samples = 1 << 22;
constexpr char next_config_tag = 'p';
constexpr char end_of_configs_tag = 'q';

std::unique_ptr<Benchmark> make_benchmark(const BenchmarkContext& context,
                                          const BenchmarkConfig& config) {
  tool::watchdog::begin("setting up " + config.to_string());
  return config.is_transfer() ? make_transfer_benchmark(context, config)
                              : make_setup_benchmark(context, config);
}

Seconds run_round(const BenchmarkContext& context, const BenchmarkConfig& config,
                  Benchmark& benchmark, std::uint64_t count,
                  std::span<Clock::time_point> timestamps = {}) {
  tool::watchdog::begin("measuring " + config.to_string(), count);
  context.control.barrier();
  const auto start = Clock::now();
  benchmark.run(count, timestamps);
  const auto elapsed = Clock::now() - start;
  context.control.barrier();
  benchmark.finish_round();
  return elapsed;
}

Percentiles compute_percentiles(std::vector<Clock::duration>& samples, int operations_per_sample) {
  const auto get_percentile = [&](double fraction) {
    const auto nth = samples.begin() + static_cast<long>(fraction * double(samples.size()));
    std::ranges::nth_element(samples, nth);
    return std::chrono::duration<double, std::micro>{*nth}.count() / operations_per_sample;
  };
  return {get_percentile(0.5), get_percentile(0.99), get_percentile(0.999)};
}

}  // namespace

Result measure(const BenchmarkContext& context, const BenchmarkConfig& config,
               const RunLength& run_length) {
  context.control.send(next_config_tag);
  context.control.send(config);
  const auto benchmark = make_benchmark(context, config);
  const bool sampled = config.test == Test::latency;
  const std::uint64_t max_round_size = sampled ? max_samples : benchmark->get_max_round_size();
  const auto run_client_round = [&](std::uint64_t count,
                                    std::span<Clock::time_point> timestamps = {}) {
    context.control.send(count);
    return run_round(context, config, *benchmark, count, timestamps);
  };

  // Warming up also finds the length of a round, so that no loop needs a clock to know its end.
  std::uint64_t count = std::min(run_length.iterations, max_round_size);
  if (count != 0) {
    // The target of a one-sided round sees no progress, so a round must end well within its
    // timeout.
    const std::uint64_t warm_up = std::min<std::uint64_t>(count / 10 + 1, 1000);
    const double rounds = run_length.time / run_client_round(warm_up);
    count = std::min(count, warm_up * (1 + static_cast<std::uint64_t>(rounds)));
  } else {
    Seconds elapsed = run_client_round(count = 1);
    for (int attempt_count = 0;
         (attempt_count < 2 || elapsed < run_length.time / 16) && count * 2 <= max_round_size;
         ++attempt_count) {
      elapsed = run_client_round(count *= 2);
    }
    const auto estimated_count =
        static_cast<std::uint64_t>(double(count) * (run_length.time / 2 / elapsed));
    count = std::clamp<std::uint64_t>(estimated_count, count, max_round_size);
  }

  std::vector<Clock::time_point> timestamps(sampled ? count : 0);
  std::vector<Clock::duration> samples;
  Seconds total{};
  std::uint64_t done = 0;
  while (run_length.iterations != 0 ? done < run_length.iterations
                                    : total < run_length.time * 0.9) {
    if (run_length.iterations != 0) count = std::min(count, run_length.iterations - done);
    total += run_client_round(count, timestamps);
    done += count;
    for (std::size_t i = 1; sampled && i < count && samples.size() < max_samples; ++i) {
      samples.push_back(timestamps[i] - timestamps[i - 1]);
    }
  }
  context.control.send(std::uint64_t{0});
  benchmark->finish();

  const int direction_count =
      config.is_ping_pong() || (config.is_bidirectional && config.is_transfer()) ? 2 : 1;
  Result result{config, done * direction_count, total.count(), {}};
  if (!samples.empty()) result.percentiles = compute_percentiles(samples, direction_count);
  return result;
}

void stop_server(const BenchmarkContext& context) {
  context.control.send(end_of_configs_tag);
  context.control.barrier();
}

void run_server(const BenchmarkContext& context) {
  while (context.control.receive<char>() == next_config_tag) {
    const auto config = context.control.receive<BenchmarkConfig>();
    config.validate();
    const auto benchmark = make_benchmark(context, config);
    while (const auto count = context.control.receive<std::uint64_t>()) {
      if (count > benchmark->get_max_round_size())
        tool::fail("the client requested a round of {} operations, and the maximum is {}", count,
                   benchmark->get_max_round_size());
      run_round(context, config, *benchmark, count);
    }
    benchmark->finish();
  }
  context.control.barrier();
}

}  // namespace dapple::perf
