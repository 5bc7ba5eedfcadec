#pragma once

#include "channel/soft/record_queue.h"
#include "channel/soft/tcp/bulk_host.h"
#include "link/byte_stream.h"

namespace dapple::tcp {

/// The incoming half of a BulkTransport. It reads the bytes of each extent straight into their
/// target, and queues the engine's later records until it has, which keeps the pipe in order. It
/// trusts nothing that the peer sends.
class BulkReceiver {
 public:
  explicit BulkReceiver(BulkHost& host) : host_{host} {}

  /// Whether an extent is incomplete, so that the engine's records must be queued.
  [[nodiscard]] bool is_waiting() const { return !queue_.empty(); }
  /// Whether its bytes are to come on the connection, and not in records.
  [[nodiscard]] bool needs_stream() const { return is_waiting() && offset_ >= retransmit_end_; }
  /// The rail of the oldest extent, if `is_waiting`.
  [[nodiscard]] uint8_t get_rail_index() const { return get_extent().rail_index; }

  // These return false if the record is malformed, or there is no memory to queue it. The caller
  // must then `discard_all`.
  [[nodiscard]] bool on_extent(Bytes record);
  [[nodiscard]] bool queue_record(Bytes record);
  [[nodiscard]] bool on_payload(Bytes record);
  [[nodiscard]] bool on_cancel(Bytes record);

  enum class ReceiveResult { extent_complete, blocked, failed };
  /// Reads what the stream has of the oldest extent, which `needs_stream`. Then delivers the
  /// records that have become due, which may destroy the stream. Adds the payload read to
  /// `payload_size`.
  [[nodiscard]] ReceiveResult receive(ByteStream& stream, uint64_t& payload_size);

  /// The peer sends all bytes before `offset` in records. False if no extent has announced them.
  [[nodiscard]] bool set_retransmit_end(uint64_t offset) {
    if (offset > end_offset_) return false;
    retransmit_end_ = std::max(retransmit_end_, offset);
    return true;
  }
  /// Drops all queued records, and counts their extents as received.
  void discard_all();
  /// Frees the memory of an empty queue.
  void shrink();

  /// The end of the last extent that is complete.
  [[nodiscard]] uint64_t get_completed_offset() const { return extent_offset_; }
  [[nodiscard]] uint64_t get_offset() const { return offset_; }

 private:
  struct Placement {
    size_t size;
    size_t payload_size;  ///< Without padding and discarded bytes.
  };

  /// Has `read` fill the target of the oldest extent, and return how many bytes it has filled.
  Placement read_into_target(auto read);
  /// Counts `size` bytes of the oldest extent, and delivers the records that become due. Returns
  /// whether the extent is complete.
  bool advance(size_t size);
  [[nodiscard]] ExtentRecord get_extent() const {
    return load<ExtentRecord>(queue_.front().data());
  }
  /// How many of the `size` bytes from `offset` on have been received already. Nothing unless the
  /// rest continues the oldest extent and belongs to a connection that is gone.
  [[nodiscard]] std::optional<size_t> count_duplicates(uint64_t offset, size_t size) const;

  BulkHost& host_;
  soft::RecordQueue queue_;     ///< Empty, or the record of an incomplete extent is its first.
  uint64_t extent_offset_ = 0;  ///< Where that extent starts.
  uint64_t offset_ = 0;         ///< Of the next byte to be received.
  uint64_t retransmit_end_ = 0;
  uint64_t end_offset_ = 0;  ///< Of the newest extent.
};

}  // namespace dapple::tcp
