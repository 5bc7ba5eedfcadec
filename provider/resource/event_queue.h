#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "base/dat.h"
#include "base/invariant.h"

namespace dapple {

inline constexpr uint32_t max_event_count = 1 << 20;

/// The software queue behind an EVD, which every data path feeds. It grows up to `max_event_count`.
/// Events are contiguous in an array. The indices are reset when the queue becomes empty, and the
/// events are moved to the start when the tail reaches the end.
class EventQueue {
 public:
  EventQueue(const EventQueue&) = delete;
  EventQueue& operator=(const EventQueue&) = delete;

  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(tail_ - head_); }
  [[nodiscard]] bool empty() const { return tail_ == head_; }

  /// Appends an event, whose data `fill` writes. Returns false if the queue has overflowed.
  bool push(int number, auto fill) {
    if (tail_ == limit_ && !ensure_free_slot()) [[unlikely]] {
      return false;
    }
    DAT_EVENT& event = *tail_++;
    event.event_number = static_cast<DAT_EVENT_NUMBER>(number);
    fill(event);
    if (listening_) [[unlikely]] {
      on_event();
    }
    return true;
  }

  /// Takes the oldest event, which must exist.
  void pop(DAT_EVENT& out, DAT_EVD_HANDLE evd) {
    DAPPLE_INVARIANT(!empty(), "pop is called on a non-empty event queue");
    const DAT_EVENT& event = *head_++;
    out.event_number = event.event_number;
    out.evd_handle = evd;
    out.event_data = event.event_data;
    if (event.event_number >= DAT_IB_EXTENSION_RANGE_BASE) [[unlikely]] {
      std::memcpy(out.event_extension_data, event.event_extension_data,
                  sizeof out.event_extension_data);
    }
    if (empty()) head_ = tail_ = events_.get();
  }

 protected:
  /// Preallocates `length` events.
  explicit EventQueue(uint32_t length);
  ~EventQueue() = default;

  /// Grows the capacity to `length` events. Returns false if the allocation fails.
  bool reserve(uint32_t length) noexcept;
  void listen(bool listening) { listening_ = listening; }
  virtual void on_event() = 0;
  virtual void on_overflow() = 0;

 private:
  bool ensure_free_slot() noexcept;
  void move_to(DAT_EVENT* start);

  DAT_EVENT* head_ = nullptr;
  DAT_EVENT* tail_ = nullptr;
  DAT_EVENT* limit_ = nullptr;  ///< `push` needs no capacity check below this.
  uint32_t capacity_ = 0;
  bool listening_ = false;
  std::unique_ptr<DAT_EVENT[]> events_;
};

inline void set_extension(DAT_EVENT& event, const DAT_IB_EXTENSION_EVENT_DATA& data) {
  static_assert(sizeof data == sizeof event.event_extension_data);
  std::memcpy(event.event_extension_data, &data, sizeof data);
}

}  // namespace dapple
