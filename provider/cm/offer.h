#pragma once

#include "channel/channel.h"

namespace dapple::cm {

/// A set of data paths, as it goes on the wire.
struct Paths {
  static constexpr Paths of(Path path) { return {static_cast<uint8_t>(path)}; }
  constexpr void add(Path path) { bits |= of(path).bits; }
  [[nodiscard]] constexpr bool has(Path path) const { return (bits & of(path).bits) != 0; }
  constexpr bool operator==(const Paths&) const = default;

  uint8_t bits;
};

/// One side's description of its data paths in the handshake. Only the paths read and write it.
struct Offer {
  uint64_t ring_id = 0;  ///< shm: the active side's id of the rings that the two sides share.
  uint32_t qpn = 0;      ///< rc and raw UD: the endpoint's queue pair.
  Paths paths{};         ///< Those that a request offers, or the one that a reply has chosen.
  uint8_t mtu = 0;       ///< rc: an ibv_mtu.
  uint8_t reads_in = 0;  ///< rc: how many RDMA reads the sender serves at once.
};

}  // namespace dapple::cm
