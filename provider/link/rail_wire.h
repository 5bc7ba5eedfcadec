// The packets by which two IAs exchange and probe their rails. docs/wire.md describes them. Nothing
// here does I/O.
#pragma once

#include <algorithm>
#include <optional>

#include "link/link.h"

namespace dapple {

/// Starts a PacketType::rail_list, and is the whole of a PacketType::rail_probe.
struct RailHeader {
  static constexpr uint8_t flag_reply = 1;
  /// The probe belongs to a round that another probe has started, so it starts none itself.
  static constexpr uint8_t flag_induced = 2;
  /// A receive buffer of the sender has overflowed recently, and may have dropped other probes.
  static constexpr uint8_t flag_overflow = 4;

  [[nodiscard]] RailHeader make_reply() const {
    return {type, flag_reply, round_number, sender_id, receiver_id};
  }

  PacketType type;
  uint8_t flags;
  Le16 round_number;
  Le32 receiver_id;  ///< The session ids.
  Le32 sender_id;
};

/// A UDP and TCP port of an IA, on one of its NICs.
struct RailAddress {
  [[nodiscard]] TransportAddress get_transport_address() const { return {ip, port}; }
  [[nodiscard]] bool is_link_local_v6() const { return !ip.is_v4() && ip.is_link_local(); }

  Ip ip;
  Le16 port;
  uint8_t nic_index;
  uint8_t prefix_length;  ///< Of its subnet.
};
static_assert(sizeof(RailHeader) == 12 && sizeof(RailAddress) == 20);

/// Each NIC has one address, and may have a link-local IPv6 one too.
using RailAddresses = boost::container::static_vector<RailAddress, 2 * max_rail_count>;

/// Parses the bytes after the header of a PacketType::rail_list. Nothing if they are malformed.
inline std::optional<RailAddresses> parse_rail_addresses(Bytes bytes) {
  RailAddresses addresses;
  for (; !bytes.empty(); bytes = bytes.subspan(sizeof(RailAddress))) {
    if (bytes.size() < sizeof(RailAddress) || addresses.size() == addresses.capacity()) return {};
    const auto address = load<RailAddress>(bytes.data());
    if (address.nic_index >= max_rail_count || address.ip.is_loopback() ||
        address.prefix_length > (address.ip.is_v4() ? 32 : 128)) {
      return {};
    }
    addresses.push_back(address);
  }
  return addresses;
}

/// For an IA without rails: responds to a peer's list with an empty one, which ends its
/// retransmissions. Returns false if `packet` is malformed.
inline bool decline_rail_list(Link& link, const TransportAddress& from, Bytes packet) {
  if (packet.size() < sizeof(RailHeader)) return false;
  const auto header = load<RailHeader>(packet.data());
  if ((header.flags & RailHeader::flag_reply) == 0) link.send(from, bytes_of(header.make_reply()));
  return true;
}

}  // namespace dapple
