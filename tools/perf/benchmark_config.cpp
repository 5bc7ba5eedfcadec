#include "tools/perf/benchmark_config.h"

#include <algorithm>
#include <bit>
#include <format>

namespace dapple::perf {

std::uint64_t BenchmarkConfig::get_stride() const {
  constexpr std::uint64_t cache_line = 64;
  const std::uint64_t buffer_size = offset + size + (is_datagram() ? tool::grh_size : 0);
  return std::max(cache_line, (buffer_size + cache_line - 1) / cache_line * cache_line);
}

std::uint64_t BenchmarkConfig::get_slot_count() const {
  // A checked message must not be overwritten by any that the window and the receives let through.
  const std::uint64_t checked = check ? get_max_in_flight() + get_receive_depth() + 1 : 1;
  return std::bit_ceil(std::max(checked, pool_size / get_stride()));
}

std::string_view BenchmarkConfig::get_test_name() const {
  return test_names.at(static_cast<std::size_t>(test));
}

std::string_view BenchmarkConfig::get_operation_name() const {
  return is_transfer() ? operation_names.at(static_cast<std::size_t>(operation)) : "-";
}

std::string BenchmarkConfig::to_string() const {
  return is_transfer() ? std::format("{} {} at {} B", get_operation_name(), get_test_name(), size)
                       : std::string{get_test_name()};
}

void BenchmarkConfig::validate() const {
  const auto reject_if = [](bool is_invalid, std::string_view message) {
    if (is_invalid) tool::fail<tool::UsageError>("{}", message);
  };
  const auto is_out_of_range = [](auto value, std::uint64_t min, std::uint64_t max) {
    return static_cast<std::uint64_t>(value) < min || static_cast<std::uint64_t>(value) > max;
  };
  reject_if(is_out_of_range(test, 0, test_names.size() - 1) ||
                is_out_of_range(operation, 0, operation_names.size() - 1) ||
                is_out_of_range(wait_mode, 0, wait_mode_names.size() - 1) || size > max_size ||
                pool_size > max_pool_size || is_out_of_range(window, 1, max_window) ||
                is_out_of_range(segments, 1, max_segments) ||
                is_out_of_range(offset, 0, max_offset) ||
                is_out_of_range(idle_connection_count, 0, max_idle_connection_count) ||
                is_out_of_range(compute_us, 0, max_compute_us),
            "the client sent a value out of range");
  if (!is_transfer()) return;

  reject_if(get_slot_count() * get_stride() > max_pool_size,
            "the buffers would exceed 2 GiB; lower --size, --window or --cold");
  reject_if(is_bidirectional && test == Test::latency,
            "--both is for rate and bandwidth; choose with --test");
  reject_if(passive && !is_one_sided(operation), "--passive needs --op write, read or an atomic");
  reject_if((sliding || compute_us != 0) && (test == Test::latency || is_datagram()),
            "--sliding and --compute are for the rate and bandwidth of a connection");
  reject_if(compute_us != 0 && (!is_one_sided(operation) || passive || is_bidirectional),
            "--compute needs --op write, read or an atomic, and neither --passive nor --both");
  reject_if(passive && is_bidirectional, "--passive and --both exclude each other");
  reject_if(is_atomic(operation) && (size != 8 || offset % 8 != 0 || segments != 1),
            "an atomic is one aligned segment of 8 bytes");
  reject_if(is_datagram() && (is_bidirectional || srq), "--op ud takes neither --both nor --srq");
  reject_if(test == Test::latency && operation == Operation::write && size == 0,
            "write latency needs a size of at least 1, since the target polls the last byte");
  reject_if(segments > 1 && size < static_cast<std::uint64_t>(segments),
            "--segments exceeds the size");
}

}  // namespace dapple::perf
