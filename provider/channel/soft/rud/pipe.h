#pragma once

#include <memory>

#include "base/invariant.h"
#include "channel/soft/pipe.h"
#include "channel/soft/rud/flush_scheduler.h"
#include "channel/soft/rud/packet_copy.h"
#include "channel/soft/rud/stream.h"
#include "channel/soft/tcp/bulk_transport.h"

namespace dapple::rud {

/// A Stream as the software engine sees it, with a TCP connection beside it for large payloads.
class Pipe {
 public:
  /// On datagrams every ACK travels in a record, and the pipe's FlushScheduler says when.
  class Acknowledger {
   public:
    Acknowledger(Pipe& pipe, soft::ChannelIds /*ids*/, soft::AckListener& /*listener*/)
        : flush_scheduler_{pipe.flush_scheduler_} {}

    soft::AckRoute send(soft::MessageAck /*ack*/, soft::AckPriority priority) {
      return flush_scheduler_.defer_message_ack(priority) ? soft::AckRoute::record_deferred
                                                          : soft::AckRoute::record_now;
    }
    void on_request_written() { flush_scheduler_.on_request_written(); }
    static void on_ack_in_request(bool /*awaits_ack*/) {}
    static std::optional<soft::MessageAck> fetch() { return std::nullopt; }

   private:
    FlushScheduler& flush_scheduler_;
  };

  /// All arguments must outlive the pipe.
  Pipe(Stream& stream, FlushScheduler& flush_scheduler, tcp::BulkHost& bulk_host)
      : stream_{stream}, flush_scheduler_{flush_scheduler}, bulk_host_{bulk_host} {}

  [[gnu::always_inline]] bool write(size_t size, uintptr_t /*alignment_hint*/, auto&& fill) {
    if (bulk_ && !bulk_->prepare_record()) [[unlikely]] {
      return false;
    }
    const Buffer buffer = stream_.reserve(size);
    const size_t written = buffer.empty() ? 0 : fill(buffer.first(std::min(size, buffer.size())));
    DAPPLE_INVARIANT(written <= std::min(size, buffer.size()), "a record fits its buffer");
    if (written == 0) return false;
    stream_.commit(written);
    if (bulk_) bulk_->on_record_written(written);
    return true;
  }
  static void copy(std::byte* to, const std::byte* from, size_t size) {
    copy_into_packet(to, from, size);
  }

  /// The records go first, so that the peer is already reading when the payload arrives.
  void flush() {
    stream_.flush();
    if (bulk_) bulk_->flush();
  }
  void flush_post(const soft::PostInfo& post) {
    const bool is_long_write = post.op == Op::write && post.size > stream_.get_packet_size();
    if ((bulk_ && bulk_->has_full_batch()) ||
        !flush_scheduler_.defer_post(post.completed_total, is_long_write)) {
      flush();
    }
  }

  [[nodiscard]] bool is_completion_buffered() const {
    return stream_.get_context().is_completion_buffered;
  }

  /// The first large payload starts to open the TCP connection, and still travels in records.
  bool prefers_extent(size_t size, bool is_streaming) {
    size_t min_size = tcp::min_streamed_extent_size;
    if (!is_streaming && !flush_scheduler_.is_in_run()) {
      min_size =
          is_completion_buffered() ? tcp::min_lone_buffered_extent_size : tcp::min_lone_extent_size;
    }
    if (size < min_size || size <= stream_.get_packet_size()) return false;
    tcp::BulkTransport* bulk = get_or_create_bulk();
    return bulk != nullptr && bulk->request_stream();
  }
  uint32_t write_extent(const soft::Extent& extent) {
    if (bulk_->has_full_batch()) flush();
    return bulk_->write_extent(extent);
  }
  bool flush_extents() {
    if (!bulk_ || !bulk_->has_unsent()) return true;
    flush();
    return !bulk_->has_unsent();
  }

  /// Null until either end has had a large payload.
  [[nodiscard]] tcp::BulkTransport* get_bulk() const { return bulk_.get(); }
  /// Null if memory is short.
  tcp::BulkTransport* get_or_create_bulk() {
    if (!bulk_) bulk_.reset(new (std::nothrow) tcp::BulkTransport{bulk_host_});
    return bulk_.get();
  }

 private:
  Stream& stream_;
  std::unique_ptr<tcp::BulkTransport> bulk_;
  FlushScheduler& flush_scheduler_;
  tcp::BulkHost& bulk_host_;
};
static_assert(soft::BulkPipe<Pipe>);

}  // namespace dapple::rud
