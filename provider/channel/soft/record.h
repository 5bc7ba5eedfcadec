// The records that software channels exchange, in order and without loss, over a pipe.
// docs/wire.md describes them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/bytes.h"

namespace dapple::soft {

enum class RecordType : uint8_t {
  // Requests keep posting order, so they wait together if the first has found no receive.
  send,          ///< A whole send.
  write,         ///< A whole RDMA write: a RemoteAddress, then the payload.
  request,       ///< The first record of any request: a RequestHeader, then payload.
  continuation,  ///< Further payload of the request in progress.
  // The other types never wait behind requests.
  reply,  ///< Data for the oldest outstanding read or atomic.
  ack,    ///< Nothing but the header.
  close,  ///< A channel's last record: a CloseBody.
  // These belong to a pipe. They have no RecordHeader, and never reach the engine.
  datagram,  ///< On shared memory: this one byte, and then a datagram for the IA itself.
  bulk,      ///< On UDP: see channel/soft/tcp/bulk_record.h.
};

constexpr bool is_request(RecordType type) { return type <= RecordType::continuation; }

/// Acknowledges the peer's requests on one connection, and gives it credit.
struct MessageAck {
  uint32_t executed;  ///< The number of the first request that has not been executed.
  uint32_t credit;    ///< The number of the first message that has no receive. 24 bits are sent.

  bool operator==(const MessageAck&) const = default;
};

/// The two ends' ids for a connection. Each also numbers its side's first request and message.
struct ChannelIds {
  uint32_t local;
  uint32_t remote;
};

/// The sender's endpoint takes its receives from an SRQ, so it can give no credit in advance.
inline constexpr uint8_t flag_shared_receives = 1 << 4;
/// The sender has completion=buffered, so most of its requests need no ACK.
inline constexpr uint8_t flag_buffered_completion = 1 << 5;

/// Starts every record. It is parsed field by field, since the compiler would pack a whole one into
/// two registers and unpack it again.
struct RecordHeader {
  RecordType type;
  uint8_t flags;
  uint32_t channel_id;  ///< The receiver's id for the connection.
  MessageAck ack;

  static constexpr size_t size = 12;

  /// `record` must not be empty.
  static RecordType parse_type(Bytes record) {
    return static_cast<RecordType>(record[0] & std::byte{0xf});
  }
  // For these three, `record` must contain a whole header.
  static uint8_t parse_flags(Bytes record) { return static_cast<uint8_t>(record[0]) & 0xf0; }
  static uint32_t parse_channel_id(Bytes record) { return load_little<uint32_t>(&record[4]); }
  static MessageAck parse_ack(Bytes record) {
    return {load_little<uint32_t>(&record[8]), load_little<uint32_t>(record.data()) >> 8};
  }
  void write(std::byte* to) const {
    store_little<uint32_t>(to, std::to_underlying(type) | flags | ack.credit << 8);
    store_little(to + 4, channel_id);
    store_little(to + 8, ack.executed);
  }
};

struct RemoteAddress {
  Le32 key;
  Le64 address;
};

struct RequestHeader {
  RemoteAddress target;
  Le32 op;
  Le32 length;
  Le32 immediate;
};

/// The payload of an atomic request.
struct AtomicOperands {
  Le64 operand;
  Le64 swap;
};

struct CloseBody {
  uint8_t is_broken;
  uint8_t status;  ///< If not success, that of the first request that has not been executed.
};

static_assert(sizeof(RemoteAddress) == 12 && sizeof(RequestHeader) == 24);

/// Reads and atomics that one connection may have outstanding. HCAs allow 16 or 128.
inline constexpr uint32_t max_outstanding_reads = 128;

/// The last record of a request or reply contains at least this many bytes of its payload, so that
/// the last word of a write is placed in one store.
inline constexpr uint32_t tail_size = 8;

/// No pipe gives a smaller buffer to a record that does not fit whole. Any header fits, with
/// payload.
inline constexpr size_t min_fragment_size = 128;

/// How many of `remaining_size` bytes of payload go into a buffer of `capacity` bytes.
inline size_t get_fragment_size(size_t remaining_size, size_t capacity) {
  if (remaining_size <= capacity) return remaining_size;
  // Whole cache lines keep long copies aligned. In short ones, the unused bytes would cost more.
  return std::min(capacity >= 8192 ? capacity & ~size_t{63} : capacity, remaining_size - tail_size);
}

}  // namespace dapple::soft
