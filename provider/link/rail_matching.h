#pragma once

#include <vector>

#include "link/rail_wire.h"

namespace dapple {

/// A pair of addresses, of this IA and of a peer.
struct RailPath {
  static constexpr uint8_t no_rail = UINT8_MAX;

  TransportAddress remote_address;
  uint8_t local_index;  ///< In the local RailAddresses.
  uint8_t rail_index;
};

/// Pairs the NICs of two IAs one to one, each pair being a rail: first those that share a subnet,
/// and then the rest in order. Both IAs compute the same rails, with the same indices.
///
/// The first path joins the two IA addresses, and may belong to no rail. The paths of each rail
/// follow, with the link-local one last. Throws std::bad_alloc.
std::vector<RailPath> match_rails(const RailAddresses& local_addresses, uint8_t primary_index,
                                  const RailAddresses& remote_addresses,
                                  const TransportAddress& remote_primary);

}  // namespace dapple
