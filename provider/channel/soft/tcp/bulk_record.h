// The records by which two BulkTransports control their TCP connections and describe their bytes.
// They travel in the datagram stream, so a connection carries nothing but payload and padding. An
// offset counts those bytes in one direction, in the order of the extents, over all connections of
// the session. docs/wire.md describes them.
#pragma once

#include <optional>

#include "channel/soft/bulk_payload.h"
#include "link/link.h"

namespace dapple::tcp {

/// The first byte of a record. Its low four bits are soft::RecordType::bulk.
enum class Opcode : uint8_t {
  extent = 0x08,
  confirm = 0x18,
  request = 0x28,
  offer = 0x38,
  reset = 0x48,
  payload = 0x58,
  cancel = 0x68,
};
static_assert(std::to_underlying(Opcode::extent) == std::to_underlying(soft::RecordType::bulk));

/// `record` must not be empty.
inline bool is_bulk_record(Bytes record) {
  return soft::RecordHeader::parse_type(record) == soft::RecordType::bulk;
}

/// The next bytes of the rail's connection are `padding_size` of padding, and then `size` of
/// payload. All later records of the engine wait for them.
struct ExtentRecord {
  Opcode opcode = Opcode::extent;
  soft::PayloadKind kind;
  uint8_t rail_index;
  Le16 padding_size;
  Le32 channel_id;
  Le32 size;
};
inline constexpr uint32_t max_padding_size = 1024;
/// A lone payload that fits one GSO batch arrives sooner in datagrams, with one system call less.
inline constexpr size_t min_lone_extent_size = 60 << 10;
/// With completion=buffered, an extent also costs the round trip of its ACK, as long as two copies
/// of this size take.
inline constexpr size_t min_lone_buffered_extent_size = 128 << 10;
/// In a stream, extents share their system calls, and are faster because they need fewer copies.
inline constexpr size_t min_streamed_extent_size = 16 << 10;

/// All bytes before `offset` have been placed, so the sender will never need them again.
struct ConfirmRecord {
  Opcode opcode = Opcode::confirm;
  Le64 offset;
};

/// From the side that connects: requests an offer.
struct RequestRecord {
  Opcode opcode = Opcode::request;
  uint8_t rail_index;
};

/// From the side that listens: a connection that presents `token` is the peer's.
struct OfferRecord {
  Opcode opcode = Opcode::offer;
  uint8_t rail_index;
  StreamToken token;
};

/// The sender has closed the rail's connection or will not open one. The peer responds with its own
/// reset, once.
struct ResetRecord {
  Opcode opcode = Opcode::reset;
  uint8_t rail_index;
  uint8_t is_failure;  ///< Neither side tries again at once.
  /// Payload and cancel records follow for all unconfirmed bytes before this offset.
  Le64 retransmit_end{};
};

/// The bytes from `offset` on follow in this record.
struct PayloadRecord {
  Opcode opcode = Opcode::payload;
  Le64 offset;
};

/// The sender cannot read `size` bytes from `offset` on.
struct CancelRecord {
  Opcode opcode = Opcode::cancel;
  soft::SourceError error;
  Le64 offset;
  Le32 size;
};

static_assert(sizeof(ExtentRecord) == 13 && sizeof(PayloadRecord) == 9 &&
              sizeof(CancelRecord) == 14);

/// What the records behind unconfirmed extents may take in the receiver's queue. The sender starts
/// no record past this.
inline constexpr size_t max_deferred_bytes = 1 << 20;

/// Nothing unless `record` has the size of a `Record`.
template <class Record>
std::optional<Record> parse_record(Bytes record) {
  if (record.size() != sizeof(Record)) return std::nullopt;
  return load<Record>(record.data());
}

}  // namespace dapple::tcp
