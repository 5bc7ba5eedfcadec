#pragma once

#include "channel/soft/tcp/bulk_rails.h"
#include "channel/soft/tcp/bulk_receiver.h"

namespace dapple::tcp {

/// Carries the large payloads of a datagram session on TCP, with a connection on each rail and
/// without a copy in user space. The datagram stream keeps the order, and takes over whenever no
/// connection can be opened, or one fails. Every call needs the IA's lock, and none blocks or
/// throws.
class BulkTransport final : private ByteStream::Handler {
 public:
  explicit BulkTransport(BulkHost& host) : host_{host} {}

  // ---- For the pipe's output.

  /// Returns whether extents can be written now. If not, it may start to open the connection.
  bool request_stream();
  /// As soft::BulkPipe::write_extent.
  uint32_t write_extent(const soft::Extent& extent);
  /// Must precede each record of the engine. False if the pipe is full.
  bool prepare_record() {
    // An ACK lets the peer's consumer reuse its buffers, so the confirmation must not follow it.
    return (!has_blocked_rail_ || !rails_.is_send_blocked()) && !sender_.is_retransmitting() &&
           sender_.has_record_window() && write_confirmation();
  }
  void on_record_written(size_t size) { sender_.on_record_written(size); }
  /// Tells the peer which extents are complete. False if the datagram stream is full.
  bool write_confirmation();

  [[nodiscard]] bool has_unsent() const { return rails_.get_unsent_size() != 0; }
  /// Whether waiting for more extents would save nothing.
  [[nodiscard]] bool has_full_batch() const {
    return rails_.get_unsent_size() >= soft::max_extent_size;
  }
  /// Sends the payload of the extents that have been written, as far as the socket takes it.
  void flush() {
    for (Rail& rail : rails_.get_all()) {
      if (rail.queue.get_unsent_size() != 0 && !rail.is_send_blocked) send_payload(rail);
    }
  }

  // ---- For the session's input.

  void on_bulk_record(Bytes record);
  /// Takes a record of the engine if it must wait for payload, and returns whether it has.
  bool defer(Bytes record);

  enum class FlushNeed { none, deferred, now };
  /// Does all that can proceed. Returns when the host should call `write_confirmation` and flush.
  FlushNeed progress();

  [[nodiscard]] bool is_drained() const { return !sender_.has_unconfirmed(); }
  [[nodiscard]] BulkTotals get_totals() const { return totals_; }

 private:
  using Rail = BulkRails::Rail;

  // A connection without traffic for this long is closed, to free its descriptor.
  static constexpr Duration idle_timeout = 10s;
  // The ACKs for this much payload are sent at once, or the peer's queue could run empty.
  static constexpr uint64_t max_unconfirmed_size = 256 << 10;

  bool on_stream_ready() override;
  bool handle_bulk_record(Bytes record);
  template <class Record>
  bool handle_connection_record(Bytes bytes, auto handle);
  void send_payload(Rail& rail);
  void receive_payload();
  /// The open rail on which the receiver's next bytes arrive, or null.
  [[nodiscard]] Rail* find_receiving_rail() const;
  void update_interest();
  /// Changes whenever a byte is sent or received.
  [[nodiscard]] uint64_t get_transfer_count() const;
  void on_records_lost();

  void start_sampling();
  void on_timer();

  BulkHost& host_;
  BulkSender sender_{host_};
  BulkReceiver receiver_{host_};
  BulkRails rails_{host_, sender_};
  BulkTotals totals_;
  uint64_t confirmation_offset_ = 0;     ///< The last that this side has written.
  uint64_t sampled_transfer_count_ = 0;  ///< When the timer last ran.
  bool has_blocked_rail_ = false;        ///< May still be set after that rail has closed.
  bool is_sampling_ = false;             ///< If not, the timer is the idle timeout.
  Timer timer_{Callback::to<&BulkTransport::on_timer>(this)};
};

}  // namespace dapple::tcp
