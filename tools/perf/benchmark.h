// One side of a measurement, run in rounds that the client sizes and times.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "tools/perf/control.h"

namespace dapple::perf {

using Clock = std::chrono::steady_clock;

class Benchmark {
 public:
  virtual ~Benchmark() = default;

  /// The timed part. A latency test also fills `timestamps`, if there are any: one per operation.
  virtual void run(std::uint64_t count, std::span<Clock::time_point> timestamps) = 0;
  /// Verifies data and frees resources once both sides have run a round.
  virtual void finish_round() {}
  /// Disconnects after the last round.
  virtual void finish() {}
  [[nodiscard]] virtual std::uint64_t get_max_round_size() const { return std::uint64_t{1} << 30; }
};

struct BenchmarkContext {
  const tool::Adapter& adapter;
  const Control& control;
};

/// Latency, rate and bandwidth.
std::unique_ptr<Benchmark> make_transfer_benchmark(const BenchmarkContext& context,
                                                   const BenchmarkConfig& config);
/// The cost of connecting, registering and opening.
std::unique_ptr<Benchmark> make_setup_benchmark(const BenchmarkContext& context,
                                                const BenchmarkConfig& config);

/// How long to measure: a number of operations if that is not 0, else a time.
struct RunLength {
  std::uint64_t iterations = 0;
  std::chrono::milliseconds time{500};
};

/// The client calls measure() for each result and then stop_server(), which ends run_server().
Result measure(const BenchmarkContext& context, const BenchmarkConfig& config,
               const RunLength& run_length);
void stop_server(const BenchmarkContext& context);
void run_server(const BenchmarkContext& context);

}  // namespace dapple::perf
