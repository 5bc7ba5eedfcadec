#pragma once

#include <memory>
#include <optional>

#include "base/invariant.h"
#include "channel/soft/rud/packet.h"
#include "channel/soft/rud/packet_buffer_pool.h"
#include "channel/soft/rud/rtt_estimator.h"

namespace dapple::rud {

/// The packets that a sender keeps until they are cumulatively acknowledged, with the state of
/// each. It does no I/O. Index 0 is the oldest packet.
class RetransmitQueue {
 public:
  enum class State : uint8_t { unsent, in_flight, lost, acked };

  struct Packet {
    [[nodiscard]] bool is_retransmission() const { return retransmit_count != 0; }

    PacketBufferPool::Ref block;
    std::byte* data = nullptr;  ///< In `block`; it starts with the header.
    uint16_t size = 0;
    State state = State::unsent;
    uint8_t batch_length = 0;  ///< The size of a GSO batch, on its last packet.
    uint8_t retransmit_count = 0;
    bool was_declared_lost = false;  ///< A transmission of it was declared lost.
    uint64_t transmission = 0;       ///< Of its latest transmission.
    Time sent{};
  };

  /// The latest transmission that the peer has received.
  struct LargestReceived {
    uint64_t transmission;
    bool was_duplicate;
  };

  /// What an ACK has newly acknowledged.
  struct AckResult {
    uint32_t count = 0;
    uint32_t truesize = 0;
    uint32_t max_packet_size = 0;
    uint32_t batch_count = 0;
    uint32_t spurious_losses = 0;  ///< Declared lost, but the first transmission arrived.
    /// These two classify every retransmission of the acknowledged packets.
    uint32_t needed_retransmissions = 0;
    uint32_t spurious_retransmissions = 0;
    bool probe_repaired_loss = false;  ///< A retransmission on a timeout has proved to be needed.
    std::optional<Time> rtt_sample_start;  ///< When the transmission that the ACK names was sent.
  };

  /// What `find_losses` has newly declared lost.
  struct LossResult {
    uint32_t count = 0;
    uint32_t max_run_length = 0;
    uint32_t batch_count = 0;                   ///< GSO batches that were lost entirely.
    uint32_t lost_retransmissions = 0;          ///< Retransmissions among them.
    uint32_t max_lost_retransmission_size = 0;  ///< The largest of those.
    uint64_t latest_transmission = 0;
    Time next_loss_time = never;  ///< When the next packet passes the time threshold.
  };

  /// `first` is the sequence number of the first packet.
  RetransmitQueue(uint32_t first, Truesize truesize) : first_{first}, get_truesize_{truesize} {}

  /// Reserves capacity for `count` more calls of `add`. Throws std::bad_alloc.
  void reserve(size_t count) {
    if (capacity_ - size_ < count) grow(count);
  }
  /// Call only while the queue is empty.
  void release_memory() {
    packets_.reset();
    capacity_ = 0;
  }
  [[nodiscard]] size_t capacity() const { return capacity_; }
  void add(const PacketBufferPool::Ref& block, std::byte* data, uint16_t size) {
    DAPPLE_INVARIANT(size_ < capacity_, "add is called after reserve");
    (*this)[size_++] = {block, data, size};
  }
  /// Records a transmission of the packet at `index`. New packets must be sent in order.
  void on_sent(size_t index, uint64_t transmission, Time now);

  /// Acknowledges the oldest `count` packets, and those set in `bitmap`, whose bit 0 is the next
  /// packet.
  AckResult on_ack(size_t count, Bytes bitmap, LargestReceived largest);
  /// Declares packets lost by the packet and time thresholds of RFC 9002.
  LossResult find_losses(uint64_t largest_received, Time now, Duration loss_delay,
                         Duration reorder_window);

  Packet& operator[](size_t index) { return packets_[(first_ + index) & (capacity_ - 1)]; }
  Packet& newest() { return (*this)[size_ - 1]; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] size_t size() const { return size_; }
  /// How many have been sent at least once. They are the oldest.
  [[nodiscard]] size_t sent_count() const { return sent_; }
  [[nodiscard]] size_t lost_count() const { return lost_; }
  [[nodiscard]] uint32_t first_sequence() const { return first_; }
  /// The total truesize of the packets in flight.
  [[nodiscard]] uint32_t truesize() const { return truesize_; }

 private:
  void grow(size_t count);
  void mark_acked(Packet& packet, LargestReceived largest, AckResult& acked);
  void extend_loss_run(const Packet& packet);

  std::unique_ptr<Packet[]> packets_;  ///< Indexed by sequence number, modulo `capacity_`.
  uint32_t capacity_ = 0;              ///< A power of two, or 0.
  uint32_t size_ = 0;
  uint32_t first_;
  uint32_t sent_ = 0;
  uint32_t lost_ = 0;
  uint32_t truesize_ = 0;
  Truesize get_truesize_;
  uint32_t run_length_ = 0;  ///< Consecutive lost transmissions, up to `run_end_`.
  uint64_t run_end_ = 0;
};

}  // namespace dapple::rud
