// The cost of connecting, registering memory and opening an IA.
#include <functional>

#include "tools/perf/connector.h"

namespace dapple::perf {
namespace {

/// Times creating and connecting endpoints. Ending the connections is not timed.
class ConnectBenchmark final : public Benchmark {
 public:
  ConnectBenchmark(const BenchmarkContext& context, const BenchmarkConfig& config)
      : transfers_{context.adapter, 1, DAT_EVD_DTO_FLAG},
        connector_{context, config, max_connection_count} {}

  void run(std::uint64_t count, std::span<Clock::time_point> /*timestamps*/) override {
    connector_.add_idle_connections(count, transfers_);
  }
  void finish_round() override { connector_.close_idle_connections(); }
  [[nodiscard]] std::uint64_t get_max_round_size() const override { return max_connection_count; }

 private:
  static constexpr int max_connection_count = 512;

  tool::EventQueue transfers_;
  Connector connector_;
};

/// Times an operation that involves only the client.
class ClientOnlyBenchmark final : public Benchmark {
 public:
  ClientOnlyBenchmark(const BenchmarkContext& context, std::function<void()> step)
      : control_{context.control}, step_{std::move(step)} {}

  void run(std::uint64_t count, std::span<Clock::time_point> /*timestamps*/) override {
    for (std::uint64_t i = 0; control_.is_client() && i < count; ++i) {
      step_();
      tool::watchdog::step();
    }
  }
  void finish_round() override { tool::check_teardown(); }

 private:
  const Control& control_;
  std::function<void()> step_;
};

}  // namespace

std::unique_ptr<Benchmark> make_setup_benchmark(const BenchmarkContext& context,
                                                const BenchmarkConfig& config) {
  const tool::Adapter& adapter = context.adapter;
  if (config.test == Test::connect) return std::make_unique<ConnectBenchmark>(context, config);
  if (config.test == Test::open) {
    return std::make_unique<ClientOnlyBenchmark>(context,
                                                 [&] { tool::open_ia(adapter.provider()); });
  }
  return std::make_unique<ClientOnlyBenchmark>(
      context, [&adapter, memory = std::vector<std::uint8_t>(config.size + 1)]() mutable {
        const tool::Registration registration{adapter, {memory.data(), memory.size() - 1}};
      });
}

}  // namespace dapple::perf
