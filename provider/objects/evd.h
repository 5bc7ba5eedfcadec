#pragma once

#include <array>
#include <span>

#include "objects/cno.h"
#include "objects/ia.h"
#include "resource/event_queue.h"

namespace dapple {

/// An event dispatcher.
class Evd final : public Object, public EventQueue {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_EVD;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE1;

  static Result<void> create(Ia& ia, DAT_COUNT length, DAT_CNO_HANDLE cno, DAT_EVD_FLAGS flags,
                             DAT_EVD_HANDLE* out);
  Evd(Identity identity, DAT_COUNT length, uint32_t flags, Cno* cno);
  ~Evd() override { attach(nullptr); }

  Result<void> query(DAT_EVD_PARAM_MASK mask, DAT_EVD_PARAM* out);
  Result<void> modify_cno(DAT_CNO_HANDLE cno);
  Result<void> enable();
  Result<void> disable();
  Result<void> set_unwaitable();
  Result<void> clear_unwaitable();
  Result<void> resize(DAT_COUNT length);
  Result<void> post_software_event(const DAT_EVENT* event);
  Result<void> free();

  /// Returns DAT_QUEUE_EMPTY without the error class, which programs compare without masking.
  DAT_RETURN dequeue(DAT_EVENT* event, DeferredYield& yield);
  // Without a waiter or a CNO, `dequeue` is `take`, or a poll and `take_after_poll` if the queue is
  // empty. It then enables the fast path that calls these two.
  void take(DAT_EVENT& event) {
    ++dequeue_counts_.found_at_once;
    pop(event, handle());
  }
  DAT_RETURN take_after_poll(DAT_EVENT& event) {
    if (empty()) {
      ++dequeue_counts_.not_found;
      overflowed_ = false;
      return DAT_QUEUE_EMPTY;
    }
    ++dequeue_counts_.found_after_poll;
    pop(event, handle());
    return DAT_SUCCESS;
  }
  DAT_RETURN wait(LockGuard& guard, DAT_TIMEOUT timeout, DAT_COUNT threshold, DAT_EVENT* event,
                  DAT_COUNT* more);

  [[nodiscard]] bool takes(uint32_t flag) const { return (flags_ & flag) != 0; }
  /// Whether the consumer may be asleep until this EVD gets an event.
  [[nodiscard]] bool is_awaited() const {
    return waiter_ != nullptr || (cno_ != nullptr && cno_->is_awaited());
  }

  /// Brings `counters` up to date, and returns them.
  std::span<uint64_t> update_counters();
  /// The dequeues and waits so far.
  [[nodiscard]] uint64_t get_call_count() const {
    return counters[DCNT_EVD_DEQUEUE] + counters[DCNT_EVD_WAIT] + dequeue_counts_.get_total();
  }

  uint32_t users = 0;
  std::array<uint64_t, DCNT_EVD_ALL_COUNTERS> counters{};

 private:
  /// The dequeues that `counters` does not include yet. Each call increments one field.
  struct DequeueCounts {
    [[nodiscard]] uint64_t get_total() const {
      return found_at_once + found_after_poll + not_found;
    }
    uint64_t found_at_once = 0;
    uint64_t found_after_poll = 0;
    uint64_t not_found = 0;
  };

  void attach(Cno* cno);
  void update_listening();
  void notify_cno(uint32_t events);
  void on_event() override;
  void on_overflow() override;

  DequeueCounts dequeue_counts_;
  Waiter* waiter_ = nullptr;
  uint32_t threshold_ = 1;
  uint32_t length_;
  uint32_t flags_;
  bool enabled_ = true;
  bool waitable_ = true;
  bool overflowed_ = false;
  Cno* cno_ = nullptr;
  Cno::Member member_{*this, handle()};
};

/// The deadline of a DAT timeout that starts now.
Time make_deadline(DAT_TIMEOUT timeout);

}  // namespace dapple
