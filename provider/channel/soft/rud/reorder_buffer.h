#pragma once

#include <algorithm>
#include <bit>
#include <boost/circular_buffer.hpp>
#include <optional>
#include <vector>

#include "channel/soft/rud/fragment_reassembler.h"
#include "channel/soft/rud/packet.h"

namespace dapple::rud {

/// The receiver's state: restores the order of packets, and fills in ACKs. It does no I/O. A call
/// that throws std::bad_alloc has not accepted its packet.
class ReorderBuffer {
 public:
  enum class ReceiveResult {
    in_order,
    out_of_order,  ///< It opens a gap, reaches the sender's loss threshold, or fills a gap.
    buffered,      ///< It follows a known gap, so its ACK is not urgent.
    duplicate,
    beyond_window,
  };

  explicit ReorderBuffer(uint32_t first) : next_sequence_{first} {}

  /// Accepts a data packet with well-formed records. Calls `deliver` for each record that is now in
  /// order.
  ReceiveResult accept(const PacketHeader& header, Bytes records, auto&& deliver) {
    if (get_distance(header) == 0 && slots_.empty()) [[likely]] {
      ++next_sequence_;
      record_transmission(header.transmission, false);
      deliver_records(records, deliver);
      return ReceiveResult::in_order;
    }
    return accept_unordered(header, records, deliver);
  }

  /// The same for a well-formed fragment of a packet.
  [[gnu::noinline]] ReceiveResult accept_fragment(const PacketHeader& header, Bytes body,
                                                  auto&& deliver) {
    const int32_t distance = get_distance(header);
    if (distance < 0 || distance >= window || is_buffered(distance))
      return accept(header, {}, deliver);
    const std::vector<std::byte> records = reassembler_.add(next_sequence_ + distance, body);
    if (records.empty() || !is_well_formed(records)) return ReceiveResult::buffered;
    return accept(header, records, deliver);
  }
  /// Frees the fragments of packets that have since arrived unfragmented.
  void drop_stale_fragments() { reassembler_.erase_before(next_sequence_); }

  /// Frees the memory that is not needed for a current gap.
  void release_memory() {
    drop_stale_fragments();
    if (slots_.empty()) slots_.set_capacity(0);
  }

  void on_ping(uint16_t transmission) { record_transmission(transmission, false); }

  [[nodiscard]] bool has_gaps() const { return !slots_.empty(); }

  /// Sets the acknowledgement fields and flags of `header`.
  void fill_ack_fields(PacketHeader& header) const {
    header.ack = static_cast<uint32_t>(next_sequence_);
    header.largest_received = largest_received_;
    header.flags =
        (has_gaps() ? flag_gaps : 0) | (largest_was_duplicate_ ? flag_largest_was_duplicate : 0);
  }

  /// Sets bit i for each received packet `ack` + i, and returns the bitmap's size in bytes.
  [[nodiscard]] size_t write_bitmap(std::span<uint8_t, max_window_packets / 8> bitmap) const {
    size_t bit = 0;
    for (const Slot& slot : slots_) {
      bitmap[bit / 8] |= (slot ? 1U : 0U) << (bit % 8);
      ++bit;
    }
    return (bit + 7) / 8;
  }

  /// Whether a packet's records lie within it. Padding is a size of zero, or a last odd byte.
  static bool is_well_formed(Bytes records) {
    while (records.size() >= sizeof(RecordSize)) {
      const size_t size = load<RecordSize>(records.data());
      if (size == 0) break;
      if (size > records.size() - sizeof(RecordSize)) return false;
      records = records.subspan(sizeof(RecordSize) + size);
    }
    return true;
  }

 private:
  using Slot = std::optional<std::vector<std::byte>>;
  static constexpr int32_t window = max_window_packets;

  [[nodiscard]] int32_t get_distance(const PacketHeader& header) const {
    return static_cast<int32_t>(header.sequence - static_cast<uint32_t>(next_sequence_));
  }
  [[nodiscard]] bool is_buffered(int32_t distance) const {
    return distance >= 0 && std::cmp_less(distance, slots_.size()) && slots_[distance];
  }

  /// For a packet that is not the next, or while later ones are buffered.
  [[gnu::noinline]] ReceiveResult accept_unordered(const PacketHeader& header, Bytes records,
                                                   auto&& deliver) {
    const int32_t distance = get_distance(header);
    if (distance >= window) return ReceiveResult::beyond_window;
    if (distance < 0 || is_buffered(distance)) {
      // The transmission number of a very old packet may have wrapped, and appear to be the newest.
      if (distance > -window) record_transmission(header.transmission, true);
      return ReceiveResult::duplicate;
    }
    if (distance != 0) return buffer_packet(header, records);

    record_transmission(header.transmission, false);
    pop_first_slot();
    deliver_records(records, deliver);
    while (is_buffered(0)) deliver_records(pop_first_slot(), deliver);
    return ReceiveResult::out_of_order;
  }

  ReceiveResult buffer_packet(const PacketHeader& header, Bytes records) {
    if (buffered_bytes_ + records.size() > max_window_bytes) return ReceiveResult::beyond_window;
    const int32_t distance = get_distance(header);
    const size_t slots = distance + 1;
    const bool fills_gap = slots < slots_.size();
    std::vector<std::byte> copy(records.begin(), records.end());
    if (slots > slots_.capacity()) slots_.set_capacity(std::bit_ceil(slots));
    if (slots > slots_.size()) slots_.resize(slots);
    slots_[distance] = std::move(copy);
    buffered_bytes_ += records.size();
    record_transmission(header.transmission, false);
    // The sender declares a packet lost once three later ones are acknowledged.
    const bool is_urgent = fills_gap || !is_buffered(distance - 1) ||
                           (is_buffered(distance - 2) && !is_buffered(distance - 3));
    return is_urgent ? ReceiveResult::out_of_order : ReceiveResult::buffered;
  }

  /// Advances to the next sequence number, and returns the records buffered for this one.
  std::vector<std::byte> pop_first_slot() {
    std::vector<std::byte> records = std::move(slots_.front()).value_or(std::vector<std::byte>{});
    slots_.pop_front();
    buffered_bytes_ -= records.size();
    ++next_sequence_;
    return records;
  }

  void record_transmission(uint16_t transmission, bool duplicate) {
    if (static_cast<int16_t>(transmission - largest_received_) <= 0) return;
    largest_received_ = transmission;
    largest_was_duplicate_ = duplicate;
  }

  static void deliver_records(Bytes records, auto&& deliver) {
    while (records.size() >= sizeof(RecordSize)) {
      const size_t size = load<RecordSize>(records.data());
      if (size == 0) break;
      deliver(records.subspan(sizeof(RecordSize), size));
      records = records.subspan(sizeof(RecordSize) + size);
    }
  }

  uint64_t next_sequence_;
  uint16_t largest_received_ = 0;
  bool largest_was_duplicate_ = false;
  /// Slot i is for packet `next_sequence_` + i. The first is empty and the last is full.
  boost::circular_buffer<Slot> slots_;
  size_t buffered_bytes_ = 0;
  FragmentReassembler reassembler_;
};

}  // namespace dapple::rud
