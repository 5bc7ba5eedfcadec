#pragma once

#include "channel/soft/pipe.h"
#include "channel/soft/shm/adaptive_copier.h"
#include "channel/soft/shm/large_ring_set.h"
#include "channel/soft/shm/segment.h"

namespace dapple::shm {

/// What all pipes of an IA share.
struct RingBudget {
  LargeRingSet outgoing;
  LargeRingSet incoming;
};

/// A pipe to a process on this host: a ring each way, and a doorbell for a peer that sleeps. Each
/// record is published as it is written, so nothing is ever deferred.
class Pipe {
 public:
  /// A channel's ACKs go into a slot of the pipe's AckTable, or in records if it has got none.
  class Acknowledger {
   public:
    Acknowledger(Pipe& pipe, soft::ChannelIds ids, soft::AckListener& listener)
        : pipe_{pipe},
          slot_{pipe.acks_.claim(ids.remote, {ids.remote, ids.remote})},
          reader_{listener, {ids.local, ids.local}, ids.local} {}
    Acknowledger(const Acknowledger&) = delete;
    Acknowledger& operator=(const Acknowledger&) = delete;
    ~Acknowledger() {
      pipe_.acks_.detach(reader_);
      if (slot_ != nullptr) pipe_.acks_.release(*slot_);
    }

    soft::AckRoute send(soft::MessageAck ack, soft::AckPriority /*priority*/) {
      if (slot_ == nullptr) return soft::AckRoute::record_now;
      slot_->write(ack);
      pipe_.flush();
      return soft::AckRoute::delivered;
    }
    void on_request_written() { pipe_.acks_.begin_awaiting(reader_); }
    /// In an exchange, the peer's next request carries the ACK too, and reading the slot meanwhile
    /// costs both sides a cache miss. So the next few polls skip the slot.
    void on_ack_in_request(bool awaits_ack) {
      pipe_.skipped_slot_mask_ = reader_.slot_mask;
      pipe_.remaining_skip_count_ = max_skip_count;
      if (!awaits_ack) pipe_.acks_.end_awaiting(reader_);
    }
    std::optional<soft::MessageAck> fetch() {
      if (!reader_.has_searched) pipe_.acks_.attach(reader_);
      return reader_.slot_mask != 0 ? pipe_.acks_.read(reader_) : std::nullopt;
    }

   private:
    Pipe& pipe_;
    AckSlot* slot_;
    AckTable::Reader reader_;
  };

  /// The layout, the budget and the scheduler must outlive the pipe. `side` is 0 or 1.
  Pipe(Layout& layout, int side, Callback doorbell, RingBudget& budget, const Scheduler& scheduler);
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  bool write(size_t size, uintptr_t alignment_hint, auto&& fill) {
    return writer_.write(size <= small_fragment_size ? size : choose_fragment_size(size),
                         alignment_hint, fill);
  }
  /// The same for a record that is shorter than `soft::min_fragment_size`, but it fails whenever
  /// finding free space takes work.
  bool write_short(size_t size, auto&& fill) { return writer_.write_short(size, fill); }
  void copy(std::byte* to, const std::byte* from, size_t size) { copier_.copy(to, from, size); }
  /// There is no fence before this load, so a sleeper polls once more shortly after it has armed.
  void flush() {
    if (outgoing_.doorbell_armed.load(std::memory_order_relaxed) != 0) [[unlikely]] {
      ring_doorbell();
    }
  }
  void flush_post(const soft::PostInfo& post) {
    // More than an exchange of one or two requests each way: further records are likely to follow.
    if (post.outstanding_count > 2) writer_.prefetch_for_write(post.size);
    flush();
  }

  /// Whether the next `write` would succeed, whatever its size.
  bool is_writable() {
    return writer_.has_free_space(writer_.is_large() ? large_fragment_size : small_fragment_size);
  }

  [[nodiscard]] bool has_record() const { return reader_.has_record(); }
  /// Reads a batch, as RingReader does.
  ReadResult read(auto&& deliver) {
    const ReadResult result = reader_.read(deliver);
    if (result != ReadResult::records_read) on_position_published(result);
    return result;
  }

  /// Requests one doorbell from the peer, for its next record or ACK.
  void arm() { incoming_.doorbell_armed.store(1); }
  [[nodiscard]] bool is_armed() const {
    return incoming_.doorbell_armed.load(std::memory_order_relaxed) != 0;
  }

  /// Counts a poll, and returns the mask of the ACK slots that it must read.
  uint64_t select_ack_slots() {
    const uint64_t mask = acks_.get_awaited_mask();
    // Where each empty poll yields the core, a few of them take far longer than a cache miss.
    if (mask == 0 || remaining_skip_count_ == 0 || is_armed() || scheduler_.is_core_shared())
      return mask;
    --remaining_skip_count_;
    return mask & ~skipped_slot_mask_;
  }
  AckTable& acks() { return acks_; }
  [[nodiscard]] const RingWriter& writer() const { return writer_; }
  [[nodiscard]] const RingReader& reader() const { return reader_; }

 private:
  // Small fragments let the reader start sooner, and large ones cost fewer cache misses. Each has
  // space for its headers, and its ring has space for at least four.
  static constexpr size_t small_fragment_size = (12 << 10) + line_size;
  static constexpr size_t large_fragment_size = (32 << 10) + line_size;

  // About a microsecond of empty polls.
  static constexpr uint32_t max_skip_count = 64;

  size_t choose_fragment_size(size_t requested_size);
  void ring_doorbell();
  void on_position_published(ReadResult result);
  void shrink_outgoing_ring();
  void shrink_incoming_ring();
  [[nodiscard]] bool has_unread_output() const;

  RingWriter writer_;
  RingReader reader_;
  RingControl& outgoing_;
  RingControl& incoming_;
  uint64_t skipped_slot_mask_ = 0;
  uint32_t remaining_skip_count_ = 0;
  AckTable acks_;
  Buffer incoming_ring_;
  Callback doorbell_;
  RingBudget& budget_;
  const Scheduler& scheduler_;
  LargeRingSet::Entry outgoing_entry_{Callback::to<&Pipe::shrink_outgoing_ring>(this),
                                      [this] { return has_unread_output(); }};
  LargeRingSet::Entry incoming_entry_{Callback::to<&Pipe::shrink_incoming_ring>(this),
                                      [this] { return has_record(); }};
  AdaptiveCopier copier_;
};
static_assert(soft::Pipe<Pipe> && StoreTypeSelector::warmup_bytes >= ring_size);

}  // namespace dapple::shm
