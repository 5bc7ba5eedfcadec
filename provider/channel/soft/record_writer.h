#pragma once

#include "channel/soft/buffered_completion.h"
#include "channel/soft/pipe_state.h"
#include "channel/soft/requester.h"
#include "channel/soft/responder.h"

namespace dapple::soft {

/// Writes the records of one channel into its pipe: requests, replies and message ACKs. It owns the
/// channel's Requester and Responder, since every record carries the ACK. No call fails a channel;
/// SoftChannel does that, from the results.
template <Pipe P>
class RecordWriter {
 public:
  RecordWriter(PipeState<P>& shared, EndpointQueues& queues, ChannelIds ids, AckListener& listener)
      : requester{queues, ids.local},
        responder{queues, shared.context.atomics, ids.remote},
        shared_{shared},
        ids_{ids},
        sent_ack_{ids.remote, ids.remote},
        flags_((queues.shared != nullptr ? flag_shared_receives : 0) |
               (is_completion_buffered() ? flag_buffered_completion : 0)),
        acknowledger_{shared.pipe, ids, listener} {}

  [[nodiscard]] uint32_t get_local_id() const { return ids_.local; }
  /// The latest ACK that the peer has been given.
  [[nodiscard]] MessageAck get_sent_ack() const { return sent_ack_; }
  std::optional<MessageAck> fetch_peer_ack() { return acknowledger_.fetch(); }
  void on_ack_in_request() { acknowledger_.on_ack_in_request(requester.awaits_ack()); }

  /// The header contains the current ACK, so the caller must send it.
  RecordHeader make_header(RecordType type) {
    sent_ack_ = responder.get_ack();
    return {type, flags_, ids_.remote, sent_ack_};
  }

  /// Writes a short request that has credit, or returns false. Its payload is at `address`. This
  /// makes no call.
  template <Op op>
  bool write_short_request(const WorkRequest& work, uint64_t address) {
    const size_t size = Requester::get_single_record_overhead(op) + work.length;
    const auto fill = [&](Buffer buffer) {
      write_single_record(op, work, address, buffer,
                          [](auto... arguments) { copy_short(arguments...); });
      if (needs_receive(op)) requester.credit.consume();
      return size;
    };
    return work.length <= max_short_copy_size &&
           requester.credit.covers_record(needs_receive(op)) &&
           shared_.pipe.write_short(size, fill);
  }

  /// Writes a request as one record, or returns false.
  template <Op op>
  bool write_whole_request(const WorkRequest& work) {
    constexpr size_t overhead = Requester::get_single_record_overhead(op);
    const size_t size = overhead + work.length;
    const auto fill = [&](Buffer buffer) -> size_t {
      if (buffer.size() < size) return 0;
      const uint32_t position =
          write_single_record(op, work, work.segments()->addr, buffer, make_copier());
      requester.credit.on_record(position, op, true, work.length, shared_.uncredited_bytes);
      return size;
    };
    return size <=
               requester.credit.get_max_record_size(needs_receive(op), shared_.uncredited_bytes) &&
           shared_.pipe.write(size, work.segments()->addr - overhead, fill);
  }

  /// Writes about `budget` bytes of requests. `done` includes waiting for credit or a reply.
  /// Returns nothing if a key of the next request has been revoked.
  [[gnu::noinline, gnu::flatten]] std::optional<WriteResult> write_requests(EndpointQueues& queues,
                                                                            size_t budget) {
    for (size_t cost = 0; cost < budget;) {
      WorkRequest* work = requester.get_next();
      if (work == nullptr) return WriteResult::done;
      if (!queues.validate_lkeys(*work)) return std::nullopt;
      size_t max_size = requester.credit.get_max_record_size(requester.begins_message(*work),
                                                             shared_.uncredited_bytes);
      if (max_size == 0) return WriteResult::done;
      if constexpr (BulkPipe<P>) {
        const uint32_t bulk_size = requester.get_bulk_size(*work);
        if (shared_.pipe.prefers_extent(bulk_size, queues.requests.size() >= min_stream_depth)) {
          max_size = first_bulk_record_size;
          if (requester.has_begun()) {
            if (!write_request_extent(*work, bulk_size, cost)) return WriteResult::blocked;
            continue;
          }
        }
      }
      const auto [size, alignment_hint] = requester.get_record_layout(*work);
      const auto fill = [&](Buffer buffer) {
        const size_t record_size =
            requester.write_record(*work, make_header(RecordType::continuation), buffer,
                                   shared_.uncredited_bytes, make_copier());
        cost += record_size;
        return record_size;
      };
      if (!shared_.pipe.write(std::min(size, max_size), alignment_hint, fill)) {
        return WriteResult::blocked;
      }
      acknowledger_.on_request_written();
    }
    return requester.has_unsent() ? WriteResult::more : WriteResult::done;
  }

  /// Writes about `budget` bytes of replies. Returns nothing if the key of one has been revoked.
  std::optional<WriteResult> write_replies(size_t budget) {
    for (size_t cost = 0; responder.has_pending_reply();) {
      if (cost >= budget) return WriteResult::more;
      const std::optional<Responder::ReplyData> reply = responder.get_reply();
      if (!reply) return std::nullopt;
      const Bytes bytes = reply->bytes;
      if constexpr (BulkPipe<P>) {
        const bool is_streaming = responder.get_pending_reply_count() >= min_stream_depth;
        if (bytes.size() > tail_size &&
            shared_.pipe.prefers_extent(bytes.size() - tail_size, is_streaming)) {
          if (!write_reply_extent(*reply, cost)) return WriteResult::blocked;
          continue;
        }
      }
      const auto fill = [&](Buffer buffer) {
        const size_t size = get_fragment_size(bytes.size(), buffer.size() - RecordHeader::size);
        shared_.pipe.copy(buffer.data() + RecordHeader::size, bytes.data(), size);
        make_header(RecordType::reply).write(buffer.data());
        responder.on_reply_written(size);
        cost += RecordHeader::size + size;
        return RecordHeader::size + size;
      };
      const auto alignment_hint = reinterpret_cast<uintptr_t>(bytes.data()) - RecordHeader::size;
      if (!shared_.pipe.write(RecordHeader::size + bytes.size(), alignment_hint, fill)) {
        return WriteResult::blocked;
      }
    }
    return WriteResult::done;
  }

  /// Gives the current ACK to the pipe's Acknowledger. Unless that delivers it, the caller must
  /// schedule a call of `write_pending_ack`.
  AckRoute send_ack(AckPriority priority) {
    const MessageAck ack = responder.get_ack();
    const AckRoute route = acknowledger_.send(ack, priority);
    if (route == AckRoute::delivered) sent_ack_ = ack;
    return route;
  }
  /// The same, for new credit, which is otherwise no reason for a record.
  AckRoute send_credit(AckPriority priority) {
    const AckRoute route = send_ack(priority);
    is_credit_pending_ = route != AckRoute::delivered;
    return route;
  }
  /// Writes an ACK that no other record has carried. False if the pipe is full.
  bool write_pending_ack() {
    const MessageAck ack = responder.get_ack();
    if (ack.executed != sent_ack_.executed || (is_credit_pending_ && ack != sent_ack_)) {
      if (!shared_.output.write_record({RecordType::ack, flags_, ids_.remote, ack})) return false;
      sent_ack_ = ack;
    }
    is_credit_pending_ = false;
    return true;
  }

  /// Returns whether the pipe has read the memory of every extent, after an attempt at that.
  bool flush_extents() {
    if constexpr (BulkPipe<P>) return shared_.pipe.flush_extents();
    return true;
  }

  /// With completion=buffered, completes the requests that need no ACK.
  void complete_buffered_requests() {
    if (is_completion_buffered() && !buffering.awaits_extent_ack(requester.get_executed())) {
      requester.complete_written();
    }
  }
  /// Whether the peer waits for the ACK of the requests that have just been executed.
  bool is_ack_awaited() {
    if constexpr (BulkPipe<P>) {
      const auto unused_credit =
          static_cast<int32_t>(sent_ack_.credit - responder.get_next_message());
      return buffering.is_ack_awaited(unused_credit < 0, responder.is_receiving());
    }
    return true;
  }

  Requester requester;
  Responder responder;
  BufferedCompletion buffering;

 private:
  // One cache line of payload, which leaves the extents behind it aligned like the request.
  static constexpr size_t first_bulk_record_size = RecordHeader::size + sizeof(RequestHeader) + 64;
  // An exchange with a rendezvous has up to three requests outstanding.
  static constexpr size_t min_stream_depth = 4;
  // An extent is not copied here, so the largest one counts as one quantum.
  static constexpr size_t extent_bytes_per_cost = max_extent_size / default_quantum_bytes;

  [[nodiscard]] bool is_completion_buffered() const {
    if constexpr (BulkPipe<P>) return shared_.pipe.is_completion_buffered();
    return false;
  }

  auto make_copier() {
    return [&pipe = shared_.pipe](std::byte* to, const std::byte* from, size_t size) {
      pipe.copy(to, from, size);
    };
  }

  uint32_t write_single_record(Op op, const WorkRequest& work, uint64_t address, Buffer buffer,
                               auto copy) {
    acknowledger_.on_request_written();
    return requester.write_single_record(op, work, address, buffer.data(), copy,
                                         [this](RecordType type) { return make_header(type); });
  }

  [[gnu::noinline]] bool write_request_extent(const WorkRequest& work, uint32_t bulk_size,
                                              size_t& cost) {
    const uint32_t size = shared_.pipe.write_extent(
        requester.make_extent(work, ids_, std::min(bulk_size, max_extent_size)));
    if (size == 0) return false;
    buffering.on_extent_written(requester.on_extent_written(size));
    cost += size / extent_bytes_per_cost;
    return true;
  }

  bool write_reply_extent(const Responder::ReplyData& reply, size_t& cost) {
    const uint32_t max_size = std::min<size_t>(reply.bytes.size() - tail_size, max_extent_size);
    const Segment source{reinterpret_cast<uintptr_t>(reply.bytes.data()), max_size, reply.key};
    // An extent has no header, and the peer accepts a reply only after the ACK of its read.
    if (!write_pending_ack()) return false;
    const uint32_t size = shared_.pipe.write_extent({ids_, PayloadKind::reply, {source}});
    if (size == 0) return false;
    responder.on_reply_written(size);
    cost += size / extent_bytes_per_cost;
    return true;
  }

  PipeState<P>& shared_;
  ChannelIds ids_;
  MessageAck sent_ack_;
  uint8_t flags_;
  bool is_credit_pending_ = false;
  [[no_unique_address]] P::Acknowledger acknowledger_;
};

}  // namespace dapple::soft
