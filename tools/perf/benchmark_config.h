// One measurement: the parameters that the client sends to the server, and the result.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tools/support/objects.h"

namespace dapple::perf {

enum class Test { latency, rate, bandwidth, connect, registration, open };
enum class Operation { send, write, read, write_immediate, fetch_add, compare_swap, datagram };

// As on the command line, in the order of the enumerators.
constexpr std::array<std::string_view, 6> test_names{"latency", "rate",     "bandwidth",
                                                     "connect", "register", "open"};
constexpr std::array<std::string_view, 7> operation_names{
    "send", "write", "read", "write-imm", "fetch-add", "cmp-swap", "ud"};
constexpr std::array<std::string_view, 3> wait_mode_names{"poll", "evd", "cno"};

constexpr bool is_atomic(Operation operation) {
  return operation == Operation::fetch_add || operation == Operation::compare_swap;
}
/// Whether data comes back to the initiator, so that one operation is a round trip.
constexpr bool is_fetch(Operation operation) {
  return operation == Operation::read || is_atomic(operation);
}
/// Whether the target gets no event.
constexpr bool is_one_sided(Operation operation) {
  return operation == Operation::write || is_fetch(operation);
}

constexpr std::uint64_t max_size = 1 << 30;
constexpr std::uint64_t max_pool_size = std::uint64_t{2} << 30;
constexpr int max_window = 4096;
constexpr int max_segments = 64;
constexpr int max_offset = 4095;
constexpr int max_idle_connection_count = 60000;
constexpr int max_compute_us = 1'000'000;

struct BenchmarkConfig {
  Test test = Test::latency;
  Operation operation = Operation::send;
  tool::WaitMode wait_mode = tool::WaitMode::poll;
  std::uint64_t size = 0;
  std::uint64_t pool_size = 0;
  int window = 32;
  int segments = 1;
  int offset = 0;
  int idle_connection_count = 0;
  int compute_us = 0;  ///< Microseconds between the polls of a stream's target.
  bool sliding = false;
  bool srq = false;
  bool is_bidirectional = false;
  bool passive = false;
  bool check = false;

  [[nodiscard]] bool is_transfer() const { return test <= Test::bandwidth; }
  [[nodiscard]] bool is_ping_pong() const { return test == Test::latency && !is_fetch(operation); }
  [[nodiscard]] bool is_datagram() const { return operation == Operation::datagram; }
  [[nodiscard]] int get_max_in_flight() const { return test == Test::latency ? 2 : window; }
  [[nodiscard]] int get_receive_depth() const { return 2 * get_max_in_flight(); }
  /// Messages cycle through this many buffers, a power of two, each `get_stride()` bytes after the
  /// previous one.
  [[nodiscard]] std::uint64_t get_slot_count() const;
  [[nodiscard]] std::uint64_t get_stride() const;

  [[nodiscard]] std::string_view get_test_name() const;
  [[nodiscard]] std::string_view get_operation_name() const;
  [[nodiscard]] std::string to_string() const;
  /// Throws a UsageError for a value out of range, or for conflicting options.
  void validate() const;
};

/// Times for one operation, in microseconds.
struct Percentiles {
  double p50 = 0;
  double p99 = 0;
  double p999 = 0;
};

struct Result {
  BenchmarkConfig config;
  std::uint64_t operations = 0;
  double seconds = 0;
  std::optional<Percentiles> percentiles;
};

}  // namespace dapple::perf
