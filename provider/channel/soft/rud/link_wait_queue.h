#pragma once

#include <algorithm>

#include "runtime/scheduler.h"

namespace dapple::rud {

/// The streams that wait for free space in the link's send buffer, in FIFO order.
class LinkWaitQueue {
 public:
  explicit LinkWaitQueue(Scheduler& scheduler) : scheduler_{scheduler} {}

  /// Whether a stream must queue behind others, without trying the link.
  [[nodiscard]] bool has_earlier_waiters() const { return !waiting_.empty() && !is_resuming_; }

  /// Runs `task` when the link may have free space. If it has none, the task calls this again, and
  /// stays first in the queue.
  void wait(Task& task) {
    if (task.is_linked()) return;
    if (is_resuming_) {
      waiting_.push_front(task);
    } else {
      waiting_.push_back(task);
    }
    scheduler_.schedule_if_earlier(timer_, scheduler_.now() + retry_interval_);
  }

  /// Retries the link. Call it on each ACK, since the acknowledged packets have left the send
  /// buffer.
  void resume_waiters() {
    if (waiting_.empty()) return;
    is_resuming_ = true;
    retry_interval_ = std::min(2 * retry_interval_, max_retry_interval);
    while (!waiting_.empty()) {
      Task& task = waiting_.front();
      task.unlink();
      task.run();
      if (task.is_linked()) break;
      retry_interval_ = min_retry_interval;
    }
    is_resuming_ = false;
  }

 private:
  // A full send buffer takes longer than the minimum to drain at 25 Gbit/s, and longer than the
  // maximum at 1 Gbit/s.
  static constexpr Duration min_retry_interval = 50us;
  static constexpr Duration max_retry_interval = 1ms;

  Scheduler& scheduler_;
  List<Task> waiting_;
  bool is_resuming_ = false;
  Duration retry_interval_ = min_retry_interval;
  Timer timer_{Callback::to<&LinkWaitQueue::resume_waiters>(this)};
};

}  // namespace dapple::rud
