// The handshake's messages: OFA UCM version 9, with Dapple's additions in the padding and the
// alternate addresses, which OFA sends as zeros and never reads. docs/wire.md describes them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "address/address.h"
#include "base/bytes.h"
#include "base/counters.h"
#include "cm/auth/job_key.h"
#include "cm/identity.h"
#include "cm/offer.h"

namespace dapple::cm {

inline constexpr uint16_t ucm_version = 9;

/// The version of all that Dapple peers send each other: this extension, the packets and the
/// records. Raise it with any change that a released peer would misread. Release 1.0 sends 0.
inline constexpr uint8_t wire_version = 3;

/// Returns nothing if `remote_version` is compatible.
constexpr std::optional<Mismatch> find_version_mismatch(uint8_t remote_version) {
  if (remote_version == wire_version) return {};
  return remote_version < wire_version ? Mismatch::older_peer : Mismatch::newer_peer;
}

/// An OFA peer cannot receive a longer message, and any peer on a LID fabric may be one.
constexpr size_t max_private_data_size(Fabric fabric) {
  return fabric == Fabric::infiniband ? 68 : 196;
}

enum class CmOpcode : uint16_t {
  req = 1,
  rep,
  consumer_rej,
  provider_rej,
  rtu,
  dreq,
  drep,
  /// Dapple only, "message receipt acknowledgement": the request has arrived, and the consumer has
  /// yet to decide.
  mra = 0x80,
  /// Dapple only, with a job key: retransmit the request with this cookie.
  challenge,
};

/// The counters of the IB extension for one opcode.
struct OpcodeCounters {
  DAT_IA_COUNTERS sent;
  DAT_IA_COUNTERS received;
  std::optional<DAT_IA_COUNTERS> retransmitted{};
};
const OpcodeCounters& get_opcode_counters(CmOpcode opcode);

/// Why Dapple rejects or disconnects.
enum class Reason : uint8_t {
  none,
  no_listener,
  busy,
  wrong_target,
  no_common_path,
  unknown_connection,
  broken,
  no_route,
  wrong_key,
  duplicate_address,
  /// In a request: acknowledge it with an MRA at once.
  mra_requested,
};

/// Whether the sender has a job key, and has signed the message.
enum class Signing : uint8_t {
  no_key,
  /// The sender has a key, but has not signed: it requests a cookie, or rejects a peer.
  withheld,
  present,  ///< A Trailer follows the private data.
};

struct Extension {
  static constexpr uint32_t expected_magic = 0x44504c31;  // "DPL1"

  Be32 magic;
  Paths paths;  ///< Those offered in a request, the one chosen in a reply.
  Reason reason;
  Be16 packet_size;
  /// Distinguishes two requests with the same id. Release 1.0 reads this and `pid` as the
  /// qualifier, so it rejects the request at once and never passes it to its consumer.
  Be32 attempt;
  Be32 pid;
  Be32 source_session;
  Be32 target_session;  ///< 0 if not known yet.
  /// `Offer::ring_id` in a request. In a DREQ or DREP, the number of receives that the peer's
  /// messages have consumed.
  Be64 path_data;
  Be64 qualifier;
  ProcessIdentity::HostName host;
};

struct Message {
  Be16 version;
  Be16 opcode;
  Be16 source_port;
  Be16 target_port;
  Be32 source_qpn;
  Be32 target_qpn;
  Be16 private_data_size;
  uint8_t dapple_version;
  Signing signing;
  Be32 source_id;
  Be32 target_id;
  uint8_t reads_in;
  uint8_t source_port_high;
  uint8_t target_port_high;
  uint8_t retransmissions;
  uint8_t mtu;
  boost::endian::big_uint24_t rank_plus_one;  ///< 0 if the sender has no rank.
  WireAddress source;                         ///< With the data QPN.
  WireAddress target;
  Extension dapple;

  [[nodiscard]] CmOpcode get_opcode() const { return static_cast<CmOpcode>(uint16_t{opcode}); }
  [[nodiscard]] bool is_from_dapple() const { return dapple.magic == Extension::expected_magic; }
  /// Whether this is a rejection for which a Dapple peer keeps a connection until it is
  /// acknowledged.
  [[nodiscard]] bool needs_rejection_ack() const {
    const bool is_dropped_request = get_opcode() == CmOpcode::provider_rej &&
                                    dapple.reason == Reason::no_listener &&
                                    dapple.source_session != 0;
    return is_from_dapple() && (get_opcode() == CmOpcode::consumer_rej || is_dropped_request);
  }
};
static_assert(sizeof(Message) == 148 && offsetof(Message, dapple) == 92);

/// Ends a signed message.
struct Trailer {
  Be64 cookie;  ///< The receiver's cookie in a request, and the sender's in any other message.
  Signature signature;  ///< Covers all preceding bytes.
};

/// A message, with views into the datagram that it came in.
struct ParsedMessage {
  Message message;
  Bytes private_data;
  Trailer trailer{};       ///< Zeros unless the message is signed.
  Bytes signed_content{};  ///< Empty unless the message is signed.
};

/// Returns nothing if the datagram is malformed. In a message of another wire version, only the
/// fields that a rejection needs are valid.
std::optional<ParsedMessage> parse(Bytes datagram, Fabric fabric);

/// Returns a message of the current wire version, with all other fields zero.
Message make_message(CmOpcode opcode, Reason reason);

/// Returns a stateless response: `request` with its source and target swapped.
Message make_response(const Message& request, CmOpcode opcode, Reason reason,
                      const TransportAddress& local_address);

/// Returns the data paths that a request or a reply describes.
Offer parse_offer(const Message& message);

ProcessIdentity parse_identity(const Message& message);
void store_identity(const ProcessIdentity& identity, Message& message);

}  // namespace dapple::cm
