#pragma once

#include <boost/circular_buffer.hpp>

#include "channel/soft/tcp/bulk_host.h"
#include "link/byte_stream.h"

namespace dapple::tcp {

/// The outgoing half of a BulkTransport. It remembers where the bytes of each extent are until the
/// peer confirms them, and sends them on its rail or, after a reset, in records. It keeps no
/// copy, and calls the channel's `check_source` before each access to its memory.
class BulkSender {
 public:
  /// The extents of one connection.
  struct RailQueue {
    [[nodiscard]] uint64_t get_unsent_size() const { return queued_size - sent_size; }

    uint8_t rail_index;
    uint64_t queued_size = 0;  ///< Totals since the connection was opened.
    uint64_t sent_size = 0;
    uint64_t next_offset = 0;  ///< None of its unsent bytes lies before this.
    uint64_t end_offset = 0;   ///< Of its newest extent.
  };

  explicit BulkSender(BulkHost& host) : host_{host} {}

  /// Allocates what the next `write_extent` needs. False if memory is short.
  [[nodiscard]] bool reserve_extent();
  /// Writes the record for the first `size` bytes of `extent`, and adds them to `queue`. False if
  /// the datagram stream is full.
  [[nodiscard]] bool write_extent(const soft::Extent& extent, uint32_t size, RailQueue& queue);

  /// Whether the peer could queue one more record behind the unconfirmed extents.
  [[nodiscard]] bool has_record_window() const {
    return ranges_.empty() || record_total_ - ranges_.front().record_total < max_deferred_bytes;
  }
  void on_record_written(size_t size);

  enum class SendResult { done, blocked, failed };
  /// Sends queued bytes until the stream would block. After `failed`, the stream must be reset.
  /// Adds the bytes of payload to `payload_size`.
  SendResult send(RailQueue& queue, ByteStream& stream, uint64_t& payload_size);

  /// Empties the queue of a connection that is gone. Returns whether it had unconfirmed bytes. The
  /// unconfirmed bytes of all connections must then be sent in records.
  bool on_closed(RailQueue& queue);
  [[nodiscard]] bool is_retransmitting() const { return retransmit_offset_ < retransmit_end_; }
  /// Writes such records until the datagram stream is full.
  void retransmit();

  /// False if the peer confirms bytes that no extent has announced.
  [[nodiscard]] bool on_confirmed(uint64_t offset);
  /// Frees the memory of an empty queue.
  void shrink() {
    if (ranges_.empty()) ranges_ = Ranges{};
  }

  [[nodiscard]] uint64_t get_end_offset() const { return end_offset_; }
  [[nodiscard]] uint64_t get_retransmit_end() const { return retransmit_end_; }
  [[nodiscard]] uint64_t get_confirmed_offset() const { return confirmed_offset_; }
  [[nodiscard]] bool has_unconfirmed() const { return !ranges_.empty(); }

 private:
  /// Contiguous memory that is part of an extent.
  struct Range {
    Segment memory;
    uint64_t end_offset;
    uint64_t record_total;  ///< `record_total_` when its extent was written.
    uint32_t channel_id;    ///< The local one, or 0 for padding.
    soft::PayloadKind kind;
    uint8_t rail_index;
  };
  using Ranges = boost::circular_buffer<Range>;

  /// The first range that ends after `offset`.
  Ranges::iterator find_range(uint64_t offset);
  /// The part of `range` from `offset` on, which is all of it if it starts later.
  static Buffer get_bytes(const Range& range, uint64_t offset);
  soft::SourceError check_source(const Range& range);

  BulkHost& host_;
  Ranges ranges_;  ///< Those that are not wholly confirmed.
  uint64_t confirmed_offset_ = 0;
  uint64_t retransmit_offset_ = 0;
  uint64_t retransmit_end_ = 0;  ///< Bytes before this offset belong to a connection that is gone.
  uint64_t end_offset_ = 0;
  uint64_t record_total_ = 0;  ///< What all records so far would take in the peer's queue.
};

}  // namespace dapple::tcp
