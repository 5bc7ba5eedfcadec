// The packets of the reliability protocol. docs/wire.md describes them.
#pragma once

#include "base/bytes.h"
#include "link/link.h"

namespace dapple::rud {

/// The header of data packets and ACKs. In a data packet, records follow, each after a 16-bit size.
/// In an ACK, a bitmap of the packets received beyond `ack` follows.
struct PacketHeader {
  PacketType type;
  uint8_t flags;
  Le16 window;        ///< The receive window of this packet's sender, in `window_unit`.
  Le32 session;       ///< The receiver's session id.
  Le32 sequence;      ///< Of a data packet. The reply to a size probe has the probe's size here.
  Le32 ack;           ///< The first packet that is missing.
  Le16 transmission;  ///< Counts transmissions, so that a retransmission differs from its original.
  Le16 largest_received;  ///< The highest `transmission` received.
  Le16 size;              ///< Of the whole packet; detects truncation between two records.
};
static_assert(sizeof(PacketHeader) == 22);

/// Some packets beyond `ack` have been received.
inline constexpr uint8_t flag_gaps = 1;
/// The sender requests an immediate ACK. An ACK with this flag is a ping: it has its own
/// `transmission` number, and is small enough for any path.
inline constexpr uint8_t flag_ack_now = 2;
/// This data packet has been sent before.
inline constexpr uint8_t flag_retransmitted = 4;
/// This is a fragment of a data packet that exceeds the path MTU. A FragmentHeader follows.
inline constexpr uint8_t flag_fragment = 8;
/// The transmission that `largest_received` names was a duplicate.
inline constexpr uint8_t flag_largest_was_duplicate = 16;
/// A packet arrived after its own retransmission, so it was reordered and not lost.
inline constexpr uint8_t flag_late_original = 32;
/// On an ACK: it is a padded path MTU probe, and acknowledges nothing.
inline constexpr uint8_t flag_size_probe = 64;
/// On an ACK: it is the reply to a path MTU probe, and acknowledges nothing.
inline constexpr uint8_t flag_size_reply = 128;

/// The range of a packet's records that a fragment contains.
struct FragmentHeader {
  Le16 offset;
  Le16 total;
};
/// Fragments are aligned to this, so that those of different sizes can be combined.
inline constexpr size_t fragment_unit = 64;

inline constexpr uint32_t window_unit = 1024;
/// In `window`: the receive buffer of this packet's sender has recently overflowed.
inline constexpr uint16_t window_overflow_bit = 0x8000;
/// The maximum distance from the first missing packet: 47 Gbit/s for each millisecond of RTT at MTU
/// 1500. Its bitmap still fits the 576 bytes that every IP path carries.
inline constexpr uint32_t max_window_packets = 4096;
/// The same in bytes, for large packets. It bounds the memory that either side uses for a peer.
inline constexpr size_t max_window_bytes = 16 << 20;
/// The minimum MTU of a verbs port.
inline constexpr size_t min_packet_size = 256;
using RecordSize = Le16;

}  // namespace dapple::rud
