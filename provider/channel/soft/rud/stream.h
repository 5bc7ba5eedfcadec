#pragma once

#include "base/counters.h"
#include "channel/soft/record.h"
#include "channel/soft/rud/ack_policy.h"
#include "channel/soft/rud/congestion.h"
#include "channel/soft/rud/link_wait_queue.h"
#include "channel/soft/rud/loss_detectors.h"
#include "channel/soft/rud/path_mtu.h"
#include "channel/soft/rud/receive_budget.h"
#include "channel/soft/rud/reorder_buffer.h"
#include "channel/soft/rud/retransmit_queue.h"
#include "channel/soft/rud/stream_stats.h"
#include "link/link.h"
#include "runtime/scheduler.h"

namespace dapple::rud {

/// What all streams of an IA share. It must outlive them.
struct StreamContext {
  Link& link;
  Scheduler& scheduler;
  Counters& counters;
  bool is_completion_buffered = false;  ///< As in Options.
  PacketBufferPool buffer_pool{};
  ReceiveBudget budget{};
  LinkWaitQueue link_wait_queue{scheduler};
};

/// What two IAs agreed in the handshake. Each id is also its side's first sequence number.
struct SessionParameters {
  TransportAddress peer;
  uint32_t local_id;
  uint32_t remote_id;
  uint32_t packet_size;  ///< The smaller of the two ports' MTUs.
};

/// Reliable, ordered delivery of records to one peer, over any link. Every call needs the IA's
/// lock. stream.cpp builds and sends packets; stream_recovery.cpp processes ACKs and timers.
class Stream {
 public:
  /// `retry` is called when `reserve` may succeed although no packet has arrived.
  Stream(StreamContext& context, const SessionParameters& parameters, Callback retry);

  /// Returns a buffer for one record, of at least `requested_size` or soft::min_fragment_size
  /// bytes. It is empty while a window, the pacer, the link or a lack of memory blocks the sender.
  Buffer reserve(size_t requested_size) {
    const size_t min_size = sizeof(RecordSize) + std::min(requested_size, soft::min_fragment_size);
    if (static_cast<size_t>(packet_end_ - cursor_) < min_size && !open_packet(requested_size))
      return {};
    return {cursor_ + sizeof(RecordSize), packet_end_};
  }
  /// Adds the record of `size` bytes at the start of the buffer that `reserve` last returned.
  void commit(size_t size) {
    store(cursor_, RecordSize{static_cast<uint16_t>(size)});
    cursor_ += sizeof(RecordSize) + size;
  }
  /// Sends the committed records, now or as soon as the link has free space.
  void flush();

  /// Processes a data packet or an ACK, at least a header long, and calls `deliver` for each record
  /// that is now in order. Returns false if the packet is malformed.
  bool receive(Bytes packet, auto&& deliver) {
    const auto header = load<PacketHeader>(packet.data());
    if (header.size != packet.size()) return false;
    const Bytes body = packet.subspan(sizeof header);
    if (header.type == PacketType::ack) return on_ack_packet(header, body);
    const bool is_fragment = (header.flags & flag_fragment) != 0;
    if (packet.size() > mtu_limit_ ||
        !(is_fragment ? FragmentReassembler::is_well_formed(body, mtu_limit_)
                      : ReorderBuffer::is_well_formed(body))) {
      return false;
    }
    // All packets of a batch carry the same acknowledgement.
    const bool is_same_ack = header.ack == retransmit_queue_.first_sequence() &&
                             header.window == peer_receive_window_ &&
                             header.largest_received == static_cast<uint16_t>(largest_acked_);
    if (!is_same_ack && !on_ack(header, {})) return false;
    on_data(header, is_fragment ? reorder_buffer_.accept_fragment(header, body, deliver)
                                : reorder_buffer_.accept(header, body, deliver));
    return true;
  }
  [[nodiscard]] bool has_gaps() const { return reorder_buffer_.has_gaps(); }

  /// Whether an ACK must be sent before its timer. The next `flush` of data carries it, unless
  /// there are gaps.
  [[nodiscard]] bool ack_due() const { return delayed_ack_.is_urgent(); }
  void send_ack();

  /// Whether the peer has acknowledged every packet.
  [[nodiscard]] bool is_idle() const { return retransmit_queue_.empty(); }
  /// The sequence number of the oldest unacknowledged packet.
  [[nodiscard]] uint32_t oldest_sequence() const { return retransmit_queue_.first_sequence(); }
  /// The peer has not responded to a keep-alive probe. Until its next ACK, its packets bypass the
  /// send buffer that responsive peers share.
  void mark_unresponsive();
  [[nodiscard]] StreamStats get_stats() const;
  [[nodiscard]] const SessionParameters& get_parameters() const { return parameters_; }
  [[nodiscard]] const StreamContext& get_context() const { return context_; }
  [[nodiscard]] Duration get_min_rtt() const { return rtt_.min_rtt(); }
  /// The size of a full packet on the current path, with its header.
  [[nodiscard]] uint32_t get_packet_size() const { return path_mtu_.size(); }

 private:
  enum class SendOutcome { sent, blocked };

  bool open_packet(size_t requested_size) {
    if (batch_slots_left_ == 0 && !start_batch(requested_size)) return false;
    if (cursor_ != nullptr) {
      // Padding keeps a batch's packets equal in size, as GSO requires.
      if (cursor_ != packet_end_) std::fill(cursor_, packet_end_, std::byte{});
      block_cursor_ = packet_end_;
    }
    --batch_slots_left_;
    ++open_packets_;
    retransmit_queue_.add(block_, block_cursor_, batch_packet_size_);
    cursor_ = block_cursor_ + sizeof(PacketHeader);
    packet_end_ = block_cursor_ + std::min<size_t>(batch_packet_size_, get_block_free_space());
    return true;
  }
  bool start_batch(size_t requested_size);
  [[nodiscard]] bool can_start_batch(uint32_t packets, uint32_t sendable_count);
  [[nodiscard]] size_t get_block_free_space() const {
    return block_ ? block_->bytes.get() + block_->size - block_cursor_ : 0;
  }

  [[nodiscard]] uint32_t get_queue_limit() const;
  void update_peer_limit();
  [[nodiscard]] uint32_t window() const { return std::min(congestion_.size(), peer_limit_); }
  [[nodiscard]] uint32_t get_max_in_flight() const;
  [[nodiscard]] uint32_t get_sendable_count(uint32_t max_count, uint32_t extra_truesize = 0) const;
  [[nodiscard]] uint32_t get_batch_length() const;
  [[nodiscard]] size_t get_unsent_count() const {
    return retransmit_queue_.size() - retransmit_queue_.sent_count() - open_packets_;
  }

  void transmit(Time now, uint32_t forced_count = 0);
  SendOutcome transmit_new(Time now);
  SendOutcome send_packets(size_t index, size_t count, bool request_ack, Time now);
  Link::SendResult try_send_packets(size_t index, size_t count, PacketHeader header,
                                    bool request_ack);
  void send_fragments(size_t index, PacketHeader header);
  void record_sent(size_t index, size_t count, Time now);
  void on_link_ready();
  [[nodiscard]] PacketHeader make_header(PacketType type, Time now);
  void send_ack(uint8_t flags, Time now);
  void send_size_message(uint8_t flag, uint32_t size);
  [[nodiscard]] uint32_t read_route_mtu() const;
  void update_route_mtu();
  void on_new_packet_size();

  bool on_ack_packet(const PacketHeader& header, Bytes body);
  bool on_ack(const PacketHeader& header, Bytes bitmap);
  void on_packets_acked(const RetransmitQueue::AckResult& acked, uint32_t truesize_before,
                        Time now);
  void on_spurious_losses(uint32_t count);
  void find_losses(uint32_t batches_acked, Time now);
  void on_data(const PacketHeader& header, ReorderBuffer::ReceiveResult result);
  void on_timer();
  void on_timeout(Time now);
  Time release_idle_memory(Time now);
  [[nodiscard]] Time get_timeout_time() const;
  [[nodiscard]] bool has_recent_loss(Time now) const;

  // The packet being filled.
  std::byte* cursor_ = nullptr;
  std::byte* packet_end_ = nullptr;
  PacketBufferPool::Ref block_;
  std::byte* block_cursor_ = nullptr;  ///< The start of the open packet, or of the next one.
  uint32_t batch_slots_left_ = 0;
  uint32_t open_packets_ = 0;  ///< The newest packets, which have not been flushed.
  uint16_t batch_packet_size_ = 0;

  StreamContext& context_;
  SessionParameters parameters_;
  Truesize truesize_;
  uint32_t mtu_limit_;

  // The sender.
  RetransmitQueue retransmit_queue_;
  PathMtu path_mtu_;
  RttEstimator rtt_;
  CongestionWindow congestion_;
  DeliveryRate delivery_;
  Pacer pacer_;
  AckRequestPolicy ack_requests_;
  ReorderWindow reorder_window_;
  OverflowDetector overflow_detector_;
  OffloadFaultDetector offload_fault_detector_;
  uint32_t max_in_flight_;        ///< In packets of the current size.
  uint16_t peer_receive_window_;  ///< As in PacketHeader::window.
  uint32_t peer_limit_ = 0;       ///< The truesize that this window allows in flight.
  uint64_t next_transmission_ = 1;
  uint64_t largest_acked_ = 0;  ///< The latest transmission that a complete ACK has covered.
  uint32_t timeout_count_ = 0;  ///< Since a packet was last acknowledged.
  bool is_peer_unresponsive_ = false;
  bool paced_ = false;  ///< The pacer's release time was in the future after the last send.
  Time last_activity_{};
  Time last_loss_{};
  Time loss_time_ = never;

  // The receiver.
  ReorderBuffer reorder_buffer_;
  DelayedAck delayed_ack_;
  bool saw_late_original_ = false;
  ReceiveBudget::PeerUsage budget_usage_;

  StreamStats stats_;
  Timer timer_{Callback::to<&Stream::on_timer>(this)};
  Task link_ready_task_{Callback::to<&Stream::on_link_ready>(this)};
  Task retry_task_;
  Timer retry_timer_;
};

}  // namespace dapple::rud
