#pragma once

#include "channel/channel.h"
#include "channel/soft/bulk_payload.h"
#include "channel/soft/credit.h"
#include "channel/soft/record.h"

namespace dapple::soft {

/// The half of a software channel that converts posted requests into records, and completes them as
/// the peer acknowledges them. Requests are numbered by their position in the endpoint's queue.
class Requester {
 public:
  Requester(EndpointQueues& queues, uint32_t first_request)
      : credit{first_request}, queues_{queues}, next_{first_request}, executed_{first_request} {
    queues.requests.restart_at(first_request);
  }

  /// Whether a request has yet to be written, in whole or in part.
  [[nodiscard]] bool has_unsent() const { return next_ != queues_.requests.tail(); }
  /// Whether the peer has yet to acknowledge a request that has been written, in whole or in part.
  [[nodiscard]] bool awaits_ack() const { return next_ != executed_ || sent_size_ != 0; }
  /// The first unsent request, unless it waits for the replies to reads and atomics.
  WorkRequest* get_next() {
    if (!has_unsent()) return nullptr;
    WorkRequest& work = queues_.requests.at(next_);
    if (outstanding_read_count_ == 0) [[likely]] {
      return &work;
    }
    const bool is_fenced = (work.flags & DAT_COMPLETION_BARRIER_FENCE_FLAG) != 0;
    const bool is_at_read_limit =
        fills_segments(work.op) && outstanding_read_count_ == max_outstanding_reads;
    return is_fenced || is_at_read_limit ? nullptr : &work;
  }
  /// Whether all requests before the first unsent one have completed.
  [[nodiscard]] bool is_next_oldest() const { return next_ == queues_.requests.head(); }
  /// Whether the newest request has no unsent one before it.
  [[nodiscard]] bool is_next_newest() const { return next_ + 1 == queues_.requests.tail(); }

  // In the rest of this group, `work` is the request that `get_next` returns.

  [[nodiscard]] bool begins_message(const WorkRequest& work) const {
    return sent_size_ == 0 && needs_receive(work.op);
  }

  static constexpr size_t get_single_record_overhead(Op op) {
    if (op == Op::send) return RecordHeader::size;
    return RecordHeader::size + (op == Op::write ? sizeof(RemoteAddress) : sizeof(RequestHeader));
  }
  /// Writes a send or write of the memory at `address` as one record. The caller counts its credit,
  /// and gets its position for that.
  uint32_t write_single_record(Op op, const WorkRequest& work, uint64_t address, std::byte* buffer,
                               auto copy, auto make_header) {
    copy(buffer + get_single_record_overhead(op), memory_at(address), work.length);
    // The headers come last, since the reader of a ring polls the cache line that contains them.
    if (op == Op::send) {
      make_header(RecordType::send).write(buffer);
    } else if (op == Op::write) {
      make_header(RecordType::write).write(buffer);
      write_remote_address(work.remote_key, work.remote_address, buffer + RecordHeader::size);
    } else {
      make_header(RecordType::request).write(buffer);
      write_request_header(work, buffer + RecordHeader::size);
    }
    return next_++;
  }

  struct RecordLayout {
    size_t size;  ///< Of the record that would finish the request.
    uintptr_t alignment_hint;
  };
  [[nodiscard]] RecordLayout get_record_layout(const WorkRequest& work) const {
    const size_t overhead = RecordHeader::size + (sent_size_ == 0 ? sizeof(RequestHeader) : 0);
    if (fills_segments(work.op)) {
      return {overhead + (work.op == Op::read ? 0 : sizeof(AtomicOperands)), 0};
    }
    return {overhead + work.length - sent_size_,
            work.count != 0 ? work.segments()->addr + sent_size_ - overhead : 0};
  }
  /// Writes the next record into `buffer`, and returns its size. `header` lacks only its type.
  size_t write_record(const WorkRequest& work, RecordHeader header, Buffer buffer,
                      size_t& pipe_uncredited_bytes, auto copy) {
    const bool is_first = sent_size_ == 0;
    size_t overhead = RecordHeader::size + (is_first ? sizeof(RequestHeader) : 0);
    uint32_t payload_size = 0;
    if (fills_segments(work.op)) {
      overhead += write_operands(work, buffer.data() + overhead);
    } else {
      payload_size = get_fragment_size(work.length - sent_size_, buffer.size() - overhead);
      work.gather(sent_size_, buffer.data() + overhead, payload_size, copy);
    }
    credit.on_record(next_, work.op, is_first, payload_size, pipe_uncredited_bytes);
    sent_size_ += payload_size;
    if (fills_segments(work.op) || sent_size_ == work.length) {
      sent_size_ = 0;
      ++next_;
    }
    header.type = is_first ? RecordType::request : RecordType::continuation;
    if (is_first) write_request_header(work, buffer.data() + RecordHeader::size);
    header.write(buffer.data());
    return overhead + payload_size;
  }

  /// How many bytes extents could carry. Without credit it is 0: the peer would have no buffer for
  /// them, and all other connections would wait.
  [[nodiscard]] uint32_t get_bulk_size(const WorkRequest& work) const {
    if (fills_segments(work.op) || !credit.covers_record(begins_message(work))) return 0;
    return std::max(work.length - sent_size_, tail_size) - tail_size;
  }
  /// Whether the first record has been written, which must precede any extent.
  [[nodiscard]] bool has_begun() const { return sent_size_ != 0; }
  [[nodiscard]] Extent make_extent(const WorkRequest& work, ChannelIds ids, uint32_t size) const;
  /// Returns the position of the request.
  uint32_t on_extent_written(uint32_t size) {
    sent_size_ += size;
    return next_;
  }

  [[nodiscard]] uint32_t get_executed() const { return executed_; }
  /// Whether `ack` completes a request or gives more credit.
  [[nodiscard]] bool is_new(MessageAck ack) const {
    return static_cast<int32_t>(ack.executed - executed_) > 0 || credit.get_gain(ack.credit) > 0;
  }
  /// Completes the requests before `executed`. False if the peer cannot have executed them.
  [[nodiscard]] bool on_executed(uint32_t executed) {
    // An ACK in shared memory overtakes those in records.
    if (static_cast<int32_t>(executed - executed_) <= 0) return true;
    if (executed - executed_ > next_ - executed_) return false;
    executed_ = executed;
    complete_executed();
    return true;
  }
  /// Completes the requests that have been written with credit, as if they had been acknowledged.
  void complete_written() { (void)on_executed(credit.find_first_uncredited().value_or(next_)); }
  /// Completes the requests before `position`, and fails that one as `peer_status` says.
  void on_rejected(uint32_t position, uint8_t peer_status);

  enum class ReplyResult {
    accepted,
    discarded,  ///< An earlier part of the replies has been cancelled.
    failed,     ///< The read has completed with an error, so the channel must fail.
    malformed,
  };
  [[nodiscard]] ReplyResult on_reply(Bytes payload);
  // These three serve the calls of BulkChannel for replies.
  [[nodiscard]] ReplyResult map_reply_target(uint32_t size, IoVectors& buffers);
  void on_reply_placed(uint32_t size) { reply_offset_ += size; }
  [[nodiscard]] ReplyResult on_reply_cancelled(SourceError error);

  Credit credit;

 private:
  static void write_remote_address(uint32_t key, uint64_t address, std::byte* to) {
    store_little(to + offsetof(RemoteAddress, key), key);
    store_little(to + offsetof(RemoteAddress, address), address);
  }
  static void write_request_header(const WorkRequest& work, std::byte* to) {
    const bool has_target = work.op != Op::send && work.op != Op::bind;
    write_remote_address(has_target ? work.remote_key : 0, has_target ? work.remote_address : 0,
                         to);
    // A bind has taken effect already, and keeps its position in the order as an empty write.
    store_little<uint32_t>(to + offsetof(RequestHeader, op),
                           std::to_underlying(work.op == Op::bind ? Op::write : work.op));
    store_little(to + offsetof(RequestHeader, length), work.length);
    store_little(to + offsetof(RequestHeader, immediate),
                 static_cast<uint32_t>(work.op == Op::write_immediate ? work.operand : 0));
  }
  /// For a read or an atomic. Returns the number of bytes written.
  size_t write_operands(const WorkRequest& work, std::byte* to);
  /// Whether the oldest request can take `size` more bytes of its reply.
  ReplyResult validate_reply(size_t size);

  /// Reads and atomics complete with their replies, and later requests wait for them.
  [[gnu::noinline, gnu::flatten]] void complete_executed() {
    EndpointQueues& queues = queues_;
    for (const uint32_t end = executed_; queues.requests.head() != end;) {
      const WorkRequest& oldest = queues.requests.front();
      if (fills_segments(oldest.op)) return;
      queues.complete_request(oldest, DAT_DTO_SUCCESS);
    }
  }

  EndpointQueues& queues_;
  uint32_t next_;              ///< The first request that has not been written whole.
  uint32_t executed_;          ///< The first request that the peer has not acknowledged.
  uint32_t sent_size_ = 0;     ///< Bytes of request `next_` that have been written.
  uint32_t reply_offset_ = 0;  ///< Bytes of the oldest read that have arrived.
  uint16_t outstanding_read_count_ = 0;
  bool discards_replies_ = false;
};

}  // namespace dapple::soft
