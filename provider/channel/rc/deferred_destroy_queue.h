#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "link/blocking_calls.h"

namespace dapple::rc {

/// Defers the destruction of verbs objects that are still in use after their DAT objects are freed:
/// a blocking call may use one, and a queue pair must first return its SRQ's buffers. Waiting for
/// either would block with the IA's lock held. Every member needs that lock.
///
/// Objects are destroyed in FIFO order, so each is destroyed before its dependencies.
class DeferredDestroyQueue {
 public:
  DeferredDestroyQueue(Scheduler& scheduler, const BlockingCalls& calls)
      : scheduler_{scheduler}, calls_{calls} {}
  DeferredDestroyQueue(const DeferredDestroyQueue&) = delete;
  DeferredDestroyQueue& operator=(const DeferredDestroyQueue&) = delete;
  ~DeferredDestroyQueue() { finish_all(); }

  /// Calls `try_finish` periodically until it returns true, and then destroys it. The first call
  /// comes once earlier objects are gone and the blocking calls submitted so far have ended. It
  /// must return true within a bounded time. Throws std::bad_alloc.
  void defer(std::function<bool()> try_finish);
  /// Destroys `object` after all queued objects, or now if there are none. If memory is short,
  /// `object` leaks, which is safe.
  template <class T, class Deleter>
  void release(std::unique_ptr<T, Deleter> object) noexcept {
    if (!object || is_idle()) return;
    auto* raw = object.release();
    try {
      defer([raw] {
        Deleter{}(raw);
        return true;
      });
    } catch (const std::bad_alloc&) {
      log_out_of_memory();
    }
  }

  [[nodiscard]] bool is_idle() const {
    return waiting_.empty() && calls_.all_finished_before(calls_.next_number());
  }
  /// Sleeps until nothing is left. It is for the close of the IA, after the blocking calls stop.
  void finish_all();

 private:
  struct PendingObject {
    BlockingCalls::Number after;
    std::function<bool()> try_finish;
  };

  void advance();

  Scheduler& scheduler_;
  const BlockingCalls& calls_;
  std::deque<PendingObject> waiting_;
  Timer retry_timer_{Callback::to<&DeferredDestroyQueue::advance>(this)};
};

}  // namespace dapple::rc
