#include "resource/event_queue.h"

#include <algorithm>
#include <bit>
#include <new>

namespace dapple {

EventQueue::EventQueue(uint32_t length) {
  if (!reserve(std::max(length, 4U))) throw std::bad_alloc{};
}

[[gnu::noinline]] bool EventQueue::reserve(uint32_t length) noexcept {
  if (length <= capacity_) return true;
  const uint32_t capacity = std::bit_ceil(length);
  std::unique_ptr<DAT_EVENT[]> events{new (std::nothrow) DAT_EVENT[capacity]};
  if (!events) return false;
  capacity_ = capacity;
  move_to(events.get());
  events_ = std::move(events);
  return true;
}

void EventQueue::move_to(DAT_EVENT* start) {
  tail_ = start == head_ ? tail_ : std::copy(head_, tail_, start);
  head_ = start;
  limit_ = start + std::min(capacity_, max_event_count);
}

[[gnu::noinline]] bool EventQueue::ensure_free_slot() noexcept {
  if (size() < max_event_count) {
    // Half of the capacity is free after a compaction, so each event is moved about once.
    if (tail_ == events_.get() + capacity_) {
      reserve(2 * size());
      move_to(events_.get());
    }
    limit_ = head_ + std::min<size_t>(events_.get() + capacity_ - head_, max_event_count);
    if (tail_ != limit_) return true;
  }
  on_overflow();
  return false;
}

}  // namespace dapple
