#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>

#include "base/bytes.h"
#include "base/invariant.h"
#include "resource/regions.h"

namespace dapple {

inline constexpr uint32_t max_segment_count = 32;
inline constexpr uint32_t max_queue_depth = 1 << 18;

enum class Op : uint8_t {
  send,
  send_invalidate,
  write,
  write_immediate,
  bind,
  datagram,
  // From here on, the local segments are written to.
  read,
  fetch_add,
  compare_swap,
  receive,
};

constexpr bool fills_segments(Op op) { return op >= Op::read; }
constexpr bool needs_receive(Op op) {
  return op == Op::send || op == Op::send_invalidate || op == Op::write_immediate;
}

/// The completion flags that change how a channel sends a request.
inline constexpr uint32_t generic_path_flags =
    DAT_COMPLETION_BARRIER_FENCE_FLAG | DAT_COMPLETION_SOLICITED_WAIT_FLAG;

/// A posted request or receive. Its segments, none of them empty, follow it in memory.
struct WorkRequest {
  uint64_t cookie;
  uint32_t length;
  uint32_t checked;  ///< The generation of the region table that last validated the segments.
  Op op;
  uint8_t flags;
  uint16_t count;
  uint32_t remote_key;  ///< Or the QPN of a datagram.
  uint64_t remote_address;
  uint64_t operand;  ///< Immediate data, addend or comparand; for a bind, the RMR's handle.
  uint64_t swap;

  Segment* segments() { return reinterpret_cast<Segment*>(this + 1); }
  [[nodiscard]] const Segment* segments() const {
    return reinterpret_cast<const Segment*>(this + 1);
  }
  /// Whether this is `expected_op` on one validated segment, with no fence or solicited flag.
  [[nodiscard]] bool is_fast_path(Op expected_op) const {
    return op == expected_op && count == 1 && checked != 0 && (flags & generic_path_flags) == 0;
  }
  [[nodiscard]] size_t size_in_bytes() const {
    return sizeof(WorkRequest) + count * sizeof(Segment);
  }

  /// Copies between the segments, from `offset` on, and a flat buffer. The range must lie within
  /// them.
  void gather(uint32_t offset, std::byte* to, size_t size, auto copy) const {
    for_each_range(offset, size, [to, copy](std::byte* memory, size_t done, size_t part_size) {
      copy(to + done, memory, part_size);
    });
  }
  void gather(uint32_t offset, std::byte* to, size_t size) const {
    gather(offset, to, size, PlainCopy{});
  }
  void scatter(uint32_t offset, Bytes from) const {
    for_each_range(offset, from.size(),
                   [start = from.data()](std::byte* memory, size_t done, size_t part_size) {
                     copy_bytes(memory, start + done, part_size);
                   });
  }

  /// Calls `visit(memory, done, part_size)` for each contiguous part of the `size` bytes at
  /// `offset`. `done` is the total size of the earlier parts.
  void for_each_range(uint32_t offset, size_t size, auto visit) const {
    if (count == 1) [[likely]] {
      return visit(memory_at(segments()->addr + offset), 0, size);
    }
    for_each_range_of_list(offset, size, visit);
  }

 private:
  [[gnu::noinline]] void for_each_range_of_list(uint32_t offset, size_t size, auto visit) const {
    const Segment* segment = segments();
    for (size_t done = 0; done < size; ++segment) {
      if (offset >= segment->length) {
        offset -= segment->length;
        continue;
      }
      const size_t part_size = std::min<size_t>(size - done, segment->length - offset);
      visit(memory_at(segment->addr + offset), done, part_size);
      done += part_size;
      offset = 0;
    }
  }
};
static_assert(sizeof(WorkRequest) + sizeof(Segment) == 64);
static_assert(max_queue_depth * (sizeof(WorkRequest) + max_segment_count * sizeof(Segment)) <=
              UINT32_MAX);

/// A ring of work requests. Positions increase monotonically and wrap at 2^32.
class WorkQueue {
 public:
  WorkQueue() = default;
  /// The memory for `lazy_count` of the `depth` entries is allocated only if `grow` needs it.
  WorkQueue(uint32_t depth, uint32_t segments, uint32_t lazy_count = 0)
      : mask_{std::bit_ceil(depth - lazy_count) - 1},
        capacity_{std::min(depth, mask_ + 1)},
        stride_{
            static_cast<uint32_t>(sizeof(WorkRequest) + std::max(segments, 1U) * sizeof(Segment))},
        segments_{segments},
        depth_{depth},
        storage_{std::make_unique_for_overwrite<std::byte[]>(size_t{mask_ + 1} * stride_)} {}

  [[nodiscard]] uint32_t depth() const { return depth_; }
  /// The entries that are allocated so far.
  [[nodiscard]] uint32_t capacity() const { return capacity_; }
  [[nodiscard]] uint32_t max_segment_count() const { return segments_; }
  [[nodiscard]] uint32_t head() const { return head_; }
  [[nodiscard]] uint32_t tail() const { return tail_; }
  [[nodiscard]] uint32_t size() const { return tail_ - head_; }
  [[nodiscard]] bool empty() const { return tail_ == head_; }
  [[nodiscard]] bool full() const { return size() >= capacity_; }
  /// Gives a full queue its lazily allocated entries, and returns whether it had any. Throws
  /// std::bad_alloc.
  [[gnu::noinline]] bool grow() { return capacity_ < depth_ && reshape(depth_, segments_); }

  WorkRequest& at(uint32_t position) {
    const uint32_t offset = (position & mask_) * stride_;
    return *reinterpret_cast<WorkRequest*>(storage_.get() + offset);
  }
  WorkRequest& front() { return at(head_); }
  /// The slot that `push` adds, to be filled first.
  WorkRequest& next() { return at(tail_); }
  void push() {
    DAPPLE_INVARIANT(!full(), "push is called on a work queue that is not full");
    ++tail_;
  }
  void push(const WorkRequest& work) {
    std::memcpy(&next(), &work, work.size_in_bytes());
    push();
  }
  /// Adds only what the completion of `request` needs, for a request that is being sent whole.
  void push_sent(const WorkRequest& request) {
    WorkRequest& work = next();
    push();
    work.cookie = request.cookie;
    work.length = request.length;
    work.op = request.op;
    work.flags = request.flags;
    work.count = 0;
  }
  void pop() {
    DAPPLE_INVARIANT(!empty(), "pop is called on a non-empty work queue");
    ++head_;
  }
  void unpush() { --tail_; }

  /// Sets the position of the next entry. The queue must be empty.
  void restart_at(uint32_t position) {
    DAPPLE_INVARIANT(empty(), "restart_at is called on an empty work queue");
    head_ = tail_ = position;
  }

  /// Moves the contents, with their positions, into a queue of another depth and segment count.
  /// False if they would not fit. Throws std::bad_alloc.
  [[nodiscard]] bool reshape(uint32_t depth, uint32_t segments, uint32_t lazy_count = 0) {
    if (size() > depth) return false;
    WorkQueue other{depth, segments, std::min(lazy_count, depth - size())};
    other.restart_at(head_);
    for (uint32_t position = head_; position != tail_; ++position) {
      if (at(position).count > segments) return false;
      other.push(at(position));
    }
    *this = std::move(other);
    return true;
  }

 private:
  uint32_t head_ = 0;
  uint32_t tail_ = 0;
  uint32_t mask_ = 0;
  uint32_t capacity_ = 0;
  uint32_t stride_ = 0;
  uint32_t segments_ = 0;
  uint32_t depth_ = 0;
  std::unique_ptr<std::byte[]> storage_;
};

}  // namespace dapple
