#pragma once

#include <cstdint>

#include "base/clock.h"

namespace dapple::rud {

/// Statistics of the packets to and from one peer.
struct StreamStats {
  /// What currently limits the sender.
  enum class Limit { none, congestion, peer_buffer, send_buffer };

  Duration round_trip{};
  /// These two are truesizes: they include the kernel's overhead for each packet.
  uint64_t window_bytes = 0;
  uint64_t bytes_in_flight = 0;
  uint64_t packet_size = 0;
  /// These two count data packets with their headers, once each.
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  uint64_t packets_sent = 0;  ///< Data packets, with retransmissions.
  uint64_t packets_lost = 0;
  uint64_t resends = 0;  ///< Includes probes after a timeout, so it can exceed `packets_lost`.
  bool losing = false;   ///< A packet was lost in the last second.
  bool is_peer_overflowing = false;  ///< The peer's socket buffer has recently overflowed.
  Limit limit = Limit::none;
};

}  // namespace dapple::rud
