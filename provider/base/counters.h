#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/dat.h"

namespace dapple {

// Dapple's own counters. docs/counters.md explains each.
#define DAPPLE_COUNTERS(X)      \
  X(packets_sent)               \
  X(packets_received)           \
  X(resends)                    \
  X(duplicates)                 \
  X(acks_alone)                 \
  X(acks_piggybacked)           \
  X(window_stalls)              \
  X(receive_stalls)             \
  X(dropped_malformed)          \
  X(dropped_unknown_connection) \
  X(dropped_no_room)            \
  X(dropped_no_receive)         \
  X(dropped_send_failed)        \
  X(dropped_tcp_connections)    \
  X(dropped_socket_overflow)    \
  X(packets_lost)               \
  X(spurious_resends)           \
  X(udp_blocked_peers)          \
  X(peers_lost)                 \
  X(connections_shm)            \
  X(connections_udp)            \
  X(connections_rc)             \
  X(connections_rud)            \
  X(shm_requests)               \
  X(shm_bytes_sent)             \
  X(shm_receives)               \
  X(shm_bytes_received)         \
  X(rc_requests)                \
  X(rc_bytes_sent)              \
  X(rc_receives)                \
  X(rc_bytes_received)          \
  X(udp_requests)               \
  X(udp_bytes_sent)             \
  X(udp_receives)               \
  X(udp_bytes_received)         \
  X(rud_requests)               \
  X(rud_bytes_sent)             \
  X(rud_receives)               \
  X(rud_bytes_received)         \
  X(bytes_sent)                 \
  X(bytes_received)             \
  X(tcp_connections)            \
  X(tcp_resets)                 \
  X(tcp_bytes_sent)             \
  X(tcp_bytes_received)         \
  X(rail_failures)

/// One IA's counters. They are read and written under the IA's lock.
struct Counters {
#define DAPPLE_FIELD(name) uint64_t name = 0;
  DAPPLE_COUNTERS(DAPPLE_FIELD)
#undef DAPPLE_FIELD

  /// Counts a posted request of `length` bytes in `message_sizes`.
  void count_message(uint32_t length) {
    // The operand is never 0, so this compiles to one instruction and no branch.
    ++message_sizes[63 ^ std::countl_zero(2 * uint64_t{length} + 1)];
  }

  /// Element i counts the requests whose length has a bit width of i: 0, 1, 2-3, 4-7 and so on.
  std::array<uint64_t, 33> message_sizes{};
  /// The IA's counters in DAT's InfiniBand extension.
  std::array<uint64_t, DCNT_IA_ALL_COUNTERS> ia{};
};

/// One of Dapple's own counters, with the name under which users see it.
struct CounterField {
  const char* name;
  uint64_t Counters::* value;
};

#define DAPPLE_ENTRY(name) CounterField{#name, &Counters::name},
inline constexpr std::array counter_fields{DAPPLE_COUNTERS(DAPPLE_ENTRY)};
#undef DAPPLE_ENTRY
#undef DAPPLE_COUNTERS

}  // namespace dapple
