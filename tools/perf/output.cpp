#include "tools/perf/output.h"

#include <nlohmann/json.hpp>

#include <format>
#include <print>

namespace dapple::perf {
namespace {

constexpr std::string_view row_format =
    "{:<10} {:<10} {:>10} {:>10} {:>10} {:>10} {:>10} {:>12} {:>9}\n";

double get_operation_rate(const Result& result) {
  return double(result.operations) / result.seconds;
}
double get_mean_us(const Result& result) { return 1e6 / get_operation_rate(result); }
double get_byte_rate(const Result& result) {
  return result.config.is_transfer() ? get_operation_rate(result) * double(result.config.size) : 0;
}

}  // namespace

void print_table_heading() {
  std::print(row_format, "test", "op", "bytes", "mean us", "p50 us", "p99 us", "p99.9 us", "ops/s",
             "GB/s");
}

void print_table_row(const Result& result) {
  const auto format_cell = [](bool has_value, double value) {
    return has_value ? std::format("{:.3f}", value) : "-";
  };
  const bool sampled = result.percentiles.has_value();
  const Percentiles times = result.percentiles.value_or(Percentiles{});
  const BenchmarkConfig& config = result.config;
  std::print(row_format, config.get_test_name(), config.get_operation_name(), config.size,
             format_cell(true, get_mean_us(result)), format_cell(sampled, times.p50),
             format_cell(sampled, times.p99), format_cell(sampled, times.p999),
             std::format("{:.0f}", get_operation_rate(result)),
             format_cell(config.is_transfer(), get_byte_rate(result) / 1e9));
}

void print_json(const std::string& provider, std::span<const Result> results) {
  using Json = nlohmann::ordered_json;
  Json rows = Json::array();
  for (const Result& result : results) {
    const BenchmarkConfig& config = result.config;
    Json row{{"test", config.get_test_name()},
             {"op", config.is_transfer() ? Json(config.get_operation_name()) : Json()},
             {"size", config.size},
             {"wait", wait_mode_names.at(static_cast<std::size_t>(config.wait_mode))},
             {"window", config.test == Test::latency ? 1 : config.window},
             {"segments", config.segments},
             {"offset", config.offset},
             {"cold", config.pool_size},
             {"idle", config.idle_connection_count},
             {"compute", config.compute_us},
             {"sliding", config.sliding},
             {"srq", config.srq},
             {"both", config.is_bidirectional},
             {"passive", config.passive},
             {"check", config.check},
             {"operations", result.operations},
             {"seconds", result.seconds},
             {"mean_us", get_mean_us(result)},
             {"ops_per_second", get_operation_rate(result)},
             {"bytes_per_second", get_byte_rate(result)}};
    if (result.percentiles) {
      row["p50_us"] = result.percentiles->p50;
      row["p99_us"] = result.percentiles->p99;
      row["p999_us"] = result.percentiles->p999;
    }
    rows.push_back(std::move(row));
  }
  const Json document{{"version", PACKAGE_VERSION}, {"provider", provider}, {"results", rows}};
  std::println("{}", document.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace dapple::perf
