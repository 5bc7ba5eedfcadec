// One direction of a shared-memory pipe: one writer, one reader, no locked instruction.
//
// Each record starts on a cache line, after a header word that contains its size and the epoch,
// which counts the writer's wrap-arounds. The header is stored last, and publishes the record.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "base/bytes.h"
#include "base/invariant.h"

namespace dapple::shm {

/// The size of the L2 cache on common servers. A smaller ring stalls a long copy.
inline constexpr size_t ring_size = 512 << 10;
/// A ring wraps at this offset until it grows, so that a peer with little traffic costs few pages.
inline constexpr size_t small_ring_size = 64 << 10;
inline constexpr size_t line_size = 64;

namespace frame {

/// From the most significant bit: 10 bits of epoch, 5 for the words of padding before the record,
/// and 17 of size. A size of zero is a wrap marker, which sends the reader to the next epoch.
using Header = uint32_t;
inline constexpr int epoch_shift = 22;
inline constexpr int padding_shift = 17;
inline constexpr Header epoch_mask = ~Header{} << epoch_shift;
inline constexpr Header size_mask = (1 << padding_shift) - 1;

constexpr Header get_epoch_bits(uint64_t position) {
  return static_cast<Header>(position / ring_size + 1) << epoch_shift;
}
/// `alignment` must be a power of two.
constexpr uint64_t round_up(uint64_t position, size_t alignment) {
  return (position + alignment - 1) & -alignment;
}
inline std::atomic_ref<Header> get_header(std::byte* line) {
  return std::atomic_ref{*reinterpret_cast<Header*>(line)};
}

}  // namespace frame

class RingWriter {
 public:
  /// `consumed` is the position that the reader publishes.
  RingWriter(std::byte* ring, const std::atomic<uint64_t>& consumed)
      : head_{ring}, free_end_{ring}, ring_{ring}, consumed_{consumed} {}

  /// Calls `fill` with a buffer of `size` bytes, at most a quarter of the ring's current size, and
  /// publishes as many bytes as it returns. False if the ring is full, or `fill` returned zero.
  bool write(size_t size, uintptr_t alignment_hint, auto&& fill) {
    // A long copy is fastest if source and destination have the same offset in a cache line.
    const size_t padding =
        size <= max_unpadded_size ? 0 : (alignment_hint - header_size) % line_size & -header_size;
    return has_free_space(size) && publish(size, padding, fill);
  }
  /// Like `write` for a short record, but makes no function call: it neither wraps nor reloads the
  /// reader's position, and returns false if it would have to.
  bool write_short(size_t size, auto&& fill) {
    return has_cached_free_space(size) && publish(size, 0, fill);
  }

  /// Takes ownership of the cache lines that later records of `size` bytes will use.
  void prefetch_for_write(size_t size) const {
    // A longer copy overlaps its own cache misses.
    if (size > 1024) return;
    for (size_t offset = 0; offset < size; offset += line_size)
      prefetch_to_write(head_ + 3 * line_size + offset);
  }

  /// Whether a `write` of `size` bytes would succeed now. The result depends only on the state of
  /// the ring, so it does not matter which other callers have written or checked in the meantime.
  bool has_free_space(size_t size) {
    return has_cached_free_space(size) || update_free_space(size);
  }
  /// Includes the framing.
  [[nodiscard]] uint64_t bytes_written() const { return earlier_epoch_bytes_ + (head_ - ring_); }

  /// An upper bound, since the reader publishes its position only at intervals.
  [[nodiscard]] uint64_t get_unread_size() const {
    return get_position() - std::min(load_consumed(), get_position());
  }

  [[nodiscard]] bool is_large() const { return wrap_offset_ == ring_size; }
  /// Uses the whole ring from now on. Calls `acquire` with the range that this adds.
  void grow(auto acquire) {
    wrap_offset_ = ring_size;
    acquire(Buffer{ring_ + small_ring_size, ring_ + ring_size});
  }
  /// Wraps at `small_ring_size` from now on. Calls `release` with each range beyond that offset
  /// that contains no unread record.
  void shrink(auto release) {
    wrap_offset_ = small_ring_size;
    free_end_ = head_;
    const uint64_t read_position = std::min(load_consumed(), get_position());
    const size_t read_offset = read_position % ring_size;
    const size_t unwritten_offset = head_ - ring_ + line_size;
    const auto release_range = [&](size_t start, size_t end) {
      start = std::max(start, small_ring_size);
      if (start < end) release(Buffer{ring_ + start, ring_ + end});
    };
    if (read_position + ring_size < epoch_start_) return;
    if (read_position < epoch_start_) return release_range(unwritten_offset, read_offset);
    release_range(0, read_offset);
    release_range(unwritten_offset, ring_size);
  }

 private:
  // Padding takes up to one cache line, which is too much overhead for a shorter record.
  static constexpr size_t max_unpadded_size = 512;
  // The header and padding, the rest of the last line, and the line of the next header.
  static constexpr size_t max_overhead = 3 * line_size;

  static constexpr size_t header_size = sizeof(frame::Header);

  [[nodiscard]] bool has_cached_free_space(size_t size) const {
    return head_ + size + max_overhead <= free_end_;
  }

  bool publish(size_t size, size_t padding, auto&& fill) {
    std::byte* const start = head_;
    const size_t written = fill(Buffer{start + header_size + padding, size});
    DAPPLE_INVARIANT(written <= size, "a record fits in its buffer");
    if (written == 0) return false;
    std::byte* const end = start + frame::round_up(header_size + padding + written, line_size);
    const frame::Header epoch = epoch_bits_;
    // Stale payload after this record must not look like a header of this epoch. It is overwritten
    // only if it does, because the store would cost the reader a cache miss.
    const auto next_header = frame::get_header(end);
    if ((next_header.load(std::memory_order_relaxed) & frame::epoch_mask) == epoch) [[unlikely]] {
      next_header.store(~epoch, std::memory_order_relaxed);
    }
    frame::get_header(start).store(epoch | padding / header_size << frame::padding_shift | written,
                                   std::memory_order_release);
    head_ = end;
    return true;
  }

  [[nodiscard]] uint64_t load_consumed() const { return consumed_.load(std::memory_order_acquire); }
  [[nodiscard]] uint64_t get_position() const { return epoch_start_ + (head_ - ring_); }

  /// Wraps and reloads the reader's position as needed. Returns whether `size` bytes fit.
  [[gnu::noinline]] bool update_free_space(size_t size) {
    const size_t frame_size = size + max_overhead;
    if (head_ + frame_size > ring_ + wrap_offset_) {
      frame::get_header(head_).store(epoch_bits_, std::memory_order_release);
      earlier_epoch_bytes_ = bytes_written();
      head_ = ring_;
      epoch_start_ += ring_size;
      epoch_bits_ = frame::get_epoch_bits(epoch_start_);
    }
    if (get_position() + frame_size > cached_consumed_ + ring_size)
      cached_consumed_ = load_consumed();
    // The peer can store any value in `consumed_`, so the result is clamped to the ring.
    const uint64_t free_end_position = std::max(cached_consumed_ + ring_size, epoch_start_);
    free_end_ = ring_ + std::min<uint64_t>(wrap_offset_, free_end_position - epoch_start_);
    return head_ + frame_size <= free_end_;
  }

  std::byte* head_;
  std::byte* free_end_;  ///< The range from `head_` to here is known to be free.
  frame::Header epoch_bits_ = frame::get_epoch_bits(0);

  std::byte* ring_;
  size_t wrap_offset_ = small_ring_size;
  uint64_t epoch_start_ =
      0;  ///< A position counts `ring_size` for each epoch, wherever it wrapped.
  uint64_t earlier_epoch_bytes_ = 0;
  uint64_t cached_consumed_ = 0;
  const std::atomic<uint64_t>& consumed_;
};

enum class ReadResult {
  records_read,
  position_published,  ///< The writer can now see more free space.
  byte_limit_reached,  ///< The same, and the batch ended at its size limit.
  corrupt,             ///< The reader finds no record from then on.
};

/// Validates everything in the ring. The peer can change a record's bytes while they are read.
class RingReader {
 public:
  RingReader(std::byte* ring, std::atomic<uint64_t>& consumed)
      : tail_{ring},
        published_tail_{ring},
        ring_{ring},
        ring_end_{ring + ring_size},
        consumed_{consumed} {}

  [[nodiscard]] bool has_record() const { return is_current_epoch(load_header(tail_)); }
  /// Includes the framing.
  [[nodiscard]] uint64_t bytes_read() const { return earlier_epoch_bytes_ + (tail_ - ring_); }

  /// Calls `deliver` with each record of one batch. `deliver` returns false to end the batch.
  ReadResult read(auto&& deliver) {
    std::byte* tail = tail_;
    const std::byte* const batch_end = tail + max_batch_bytes;
    for (uint32_t remaining = max_batch_records; remaining != 0 && tail < batch_end; --remaining) {
      const frame::Header header = load_header(tail);
      if (!is_current_epoch(header)) break;
      const size_t size = header & frame::size_mask;
      const size_t payload_offset =
          sizeof header * (1 + ((header & ~frame::epoch_mask) >> frame::padding_shift));
      if (size == 0) [[unlikely]] {
        tail_ = begin_epoch(tail);
        return publish_position(ReadResult::position_published);
      }
      const Bytes record{tail + payload_offset, size};
      const size_t frame_size = frame::round_up(payload_offset + size, line_size);
      if (frame_size >= static_cast<size_t>(ring_end_ - tail)) [[unlikely]] {
        epoch_bits_ = no_epoch;
        return ReadResult::corrupt;
      }
      if (frame_size != line_size) prefetch_frame(tail, frame_size);
      tail += frame_size;
      if (!deliver(record)) break;
    }
    tail_ = tail;
    if (tail - published_tail_ < publish_interval_bytes) return ReadResult::records_read;
    return publish_position(tail < batch_end ? ReadResult::position_published
                                             : ReadResult::byte_limit_reached);
  }

 private:
  // A batch ends in time for the writer to refill its window, and for other sources to be polled.
  static constexpr uint32_t max_batch_records = 16;
  static constexpr size_t max_batch_bytes = 12 << 10;
  // Each store to `consumed_` costs the writer a cache miss. With this much unpublished, a small
  // ring still has free space for a record of the maximum size.
  static constexpr ptrdiff_t publish_interval_bytes = 8 << 10;
  // About as many cache lines as a core can have outstanding misses.
  static constexpr size_t max_prefetch_bytes = 2048;

  static constexpr frame::Header no_epoch = ~frame::epoch_mask;

  /// Overlaps the first cache misses of a record of several lines.
  static void prefetch_frame(const std::byte* start, size_t size) {
    for (size_t offset = line_size; offset < std::min(size, max_prefetch_bytes);
         offset += line_size)
      __builtin_prefetch(start + offset);
  }
  static frame::Header load_header(std::byte* line) {
    return frame::get_header(line).load(std::memory_order_acquire);
  }
  [[nodiscard]] bool is_current_epoch(frame::Header header) const {
    return (header & frame::epoch_mask) == epoch_bits_;
  }

  ReadResult publish_position(ReadResult result) {
    published_tail_ = tail_;
    consumed_.store(epoch_start_ + (tail_ - ring_), std::memory_order_release);
    return result;
  }
  std::byte* begin_epoch(const std::byte* wrap_marker) {
    earlier_epoch_bytes_ += wrap_marker - ring_;
    epoch_start_ += ring_size;
    epoch_bits_ = frame::get_epoch_bits(epoch_start_);
    return ring_;
  }

  std::byte* tail_;
  frame::Header epoch_bits_ = frame::get_epoch_bits(0);
  std::byte* published_tail_;
  std::byte* ring_;
  std::byte* ring_end_;
  uint64_t epoch_start_ = 0;
  uint64_t earlier_epoch_bytes_ = 0;
  std::atomic<uint64_t>& consumed_;
};

}  // namespace dapple::shm
