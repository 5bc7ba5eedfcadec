// Message ACKs as words in shared memory. A store needs no space in a ring, and outlives its
// process.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

#include "channel/soft/pipe.h"

namespace dapple::shm {

/// One connection's latest ACK, in memory that its peer reads.
class AckSlot {
 public:
  void assign(uint32_t channel_id, soft::MessageAck ack) {
    channel_id_.store(channel_id, std::memory_order_relaxed);
    write(ack);
  }
  void write(soft::MessageAck ack) {
    words_.store(uint64_t{ack.credit} << 32 | ack.executed, std::memory_order_release);
  }

  [[nodiscard]] bool is_for(uint32_t channel_id) const {
    return channel_id_.load(std::memory_order_relaxed) == channel_id;
  }
  /// The result is valid only if the slot `is_for` the channel afterwards.
  [[nodiscard]] soft::MessageAck read() const {
    const uint64_t words = words_.load(std::memory_order_acquire);
    return {static_cast<uint32_t>(words), static_cast<uint32_t>(words >> 32)};
  }

 private:
  std::atomic<uint64_t> words_;
  std::atomic<uint32_t> channel_id_;  ///< The reader's id for the connection, which is never 0.
};

/// The ACK slots of one pipe, in both directions. Further connections acknowledge in records, which
/// bounds both the shared memory and the words that a poll reads.
class AckTable {
 public:
  /// A set of slots is one word.
  static constexpr uint32_t slot_count = 64;
  using Slots = std::array<AckSlot, slot_count>;

  /// One channel's view of the peer's slot for it.
  struct Reader {
    soft::AckListener& listener;
    soft::MessageAck last_ack;
    uint32_t channel_id;
    uint64_t slot_mask = 0;  ///< The slot's bit, or none while the reader is not attached.
    bool has_searched = false;
  };

  AckTable(Slots& local, const Slots& remote) : local_{local}, remote_{remote} {}

  /// Takes a local slot for the channel that the peer knows by this id. Null if none is free.
  AckSlot* claim(uint32_t channel_id, soft::MessageAck ack) {
    if (free_mask_ == 0) return nullptr;
    uint32_t index = std::countr_zero(free_mask_);
    // A free slot keeps its last ACK, which must not be taken for that of a new channel with its
    // id.
    if (const auto stale = find(local_, channel_id); stale && (free_mask_ >> *stale & 1) != 0) {
      index = *stale;
    }
    free_mask_ &= ~(uint64_t{1} << index);
    local_[index].assign(channel_id, ack);
    return &local_[index];
  }
  void release(const AckSlot& slot) { free_mask_ |= uint64_t{1} << (&slot - local_.data()); }

  /// Finds the peer's slot for `reader`, if it has one. The peer must have opened its channel.
  void attach(Reader& reader) {
    reader.has_searched = true;
    const auto index = find(remote_, reader.channel_id);
    if (!index) return;
    // The slot's previous channel may not have read its close record yet.
    if (Reader* previous = std::exchange(readers_[*index], &reader)) previous->slot_mask = 0;
    reader.slot_mask = uint64_t{1} << *index;
  }
  void detach(Reader& reader) {
    if (reader.slot_mask == 0) return;
    end_awaiting(reader);
    readers_[std::countr_zero(std::exchange(reader.slot_mask, 0))] = nullptr;
  }

  /// The ACK in the slot of an attached reader, if it has changed.
  std::optional<soft::MessageAck> read(Reader& reader) {
    const AckSlot& slot = remote_[std::countr_zero(reader.slot_mask)];
    const soft::MessageAck ack = slot.read();
    if (ack == reader.last_ack) return std::nullopt;
    if (slot.is_for(reader.channel_id)) return reader.last_ack = ack;
    detach(reader);
    return std::nullopt;
  }

  /// The slots whose listeners await an ACK.
  [[nodiscard]] uint64_t get_awaited_mask() const { return awaited_mask_; }
  void begin_awaiting(const Reader& reader) { awaited_mask_ |= reader.slot_mask; }
  void end_awaiting(const Reader& reader) { awaited_mask_ &= ~reader.slot_mask; }

  // For these two, `mask` must be a subset of the awaited slots.

  [[nodiscard]] bool has_new_ack(uint64_t mask) const {
    for (; mask != 0; mask &= mask - 1) {
      const int index = std::countr_zero(mask);
      if (remote_[index].read() != readers_[index]->last_ack) return true;
    }
    return false;
  }
  /// Passes each new ACK to its listener, and returns whether there was any.
  bool poll(uint64_t mask) {
    bool has_worked = false;
    for (; mask != 0; mask &= mask - 1) {
      Reader& reader = *readers_[std::countr_zero(mask)];
      const auto ack = read(reader);
      if (!ack) continue;
      has_worked = true;
      if (!reader.listener.on_out_of_band_ack(*ack)) end_awaiting(reader);
    }
    return has_worked;
  }

 private:
  static std::optional<uint32_t> find(const Slots& slots, uint32_t channel_id) {
    for (uint32_t index = 0; index < slot_count; ++index) {
      if (slots[index].is_for(channel_id)) return index;
    }
    return std::nullopt;
  }

  uint64_t awaited_mask_ = 0;  ///< Of `remote_`.
  Slots& local_;
  const Slots& remote_;
  uint64_t free_mask_ = ~uint64_t{};  ///< Of `local_`.
  std::array<Reader*, slot_count> readers_{};
};

}  // namespace dapple::shm
