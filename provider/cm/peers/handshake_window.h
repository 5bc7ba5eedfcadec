#pragma once

#include "runtime/scheduler.h"

namespace dapple::cm {

/// Limits the unacknowledged handshake messages to one peer, so that a burst of requests, replies
/// or rejections is clocked by the peer's responses and does not overrun its receive queue.
///
/// A released slot passes directly to the first waiter, which owns it even before its task runs. So
/// a waiter that is cancelled at any moment passes the slot on, and no wake-up can be lost.
class HandshakeWindow {
 public:
  /// More messages would overrun the default receive buffer of a UDP socket.
  static constexpr uint32_t slot_count = 128;

  enum class Status : uint8_t { idle, waiting, has_slot, expired };

  /// The task runs when `status` changes from `waiting` to `has_slot` or `expired`.
  struct Sender : Task {
    using Task::Task;
    Status status = Status::idle;
  };

  /// Returns false, and queues `sender` unless it is queued already, if no slot is free.
  [[nodiscard]] bool acquire(Sender& sender) {
    if (sender.status != Status::idle) return sender.status == Status::has_slot;
    if (used_slot_count_ == slot_count) {
      sender.status = Status::waiting;
      waiters_.push_back(sender);
      return false;
    }
    ++used_slot_count_;
    sender.status = Status::has_slot;
    return true;
  }

  /// Releases the slot of `sender`, or removes it from the queue.
  void release(Sender& sender, Scheduler& scheduler) {
    const Status status = std::exchange(sender.status, Status::idle);
    if (status == Status::waiting) sender.unlink();
    if (status != Status::has_slot) return;
    if (waiters_.empty()) {
      --used_slot_count_;
    } else {
      wake_first_waiter(Status::has_slot, scheduler);
    }
  }

  void expire_waiters(Scheduler& scheduler) {
    while (!waiters_.empty()) wake_first_waiter(Status::expired, scheduler);
  }

  /// Whether so many slots are in use that the peer should acknowledge each message at once.
  [[nodiscard]] bool is_busy() const { return used_slot_count_ > slot_count / 4; }

 private:
  void wake_first_waiter(Status status, Scheduler& scheduler) {
    auto& waiter = static_cast<Sender&>(waiters_.front());
    waiter.status = status;
    scheduler.post_task(waiter);
  }

  List<Task> waiters_;
  uint32_t used_slot_count_ = 0;
};

}  // namespace dapple::cm
