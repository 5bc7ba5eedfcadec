#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "channel/soft/pipe.h"
#include "runtime/scheduler.h"

namespace dapple::rud {

/// The state machine that delays the ACKs and posts of a datagram pipe. Each transmission costs a
/// system call, so output waits where more is likely to join it:
///
/// - A post waits for the next poll if at least two other posts or completions have just preceded
///   it. So does a multi-packet RDMA write: a send that notifies the target usually follows.
/// - A message ACK waits for a post to carry it, until a poll receives no record.
/// - A consumer that does not poll may be spinning on its memory. If it has posted since the last
///   message ACK, the next one waits for its next post, for `max_post_wait` at most.
/// - Nothing waits unless deferring has recently saved more system calls than its misses have cost.
class FlushScheduler {
 public:
  /// An ACK of this many requests is sent at once, since the peer's window may depend on it.
  static constexpr uint32_t urgent_ack_count = 8;
  /// Most programs respond within this time, and it is short compared with a scheduler time slice.
  static constexpr Duration max_post_wait = 400us;
  /// Output that waits for a poll that never comes is late by this many system calls' time.
  static constexpr int32_t miss_cost = 256;

  /// `transmit` sends all output that has been deferred.
  FlushScheduler(Scheduler& scheduler, Callback transmit)
      : scheduler_{scheduler}, transmit_{transmit} {}

  // Each `defer` function returns whether the output waits. If not, the caller sends it.

  /// `completed_total` counts the requests that have completed on the pipe.
  [[nodiscard]] bool defer_post(uint32_t completed_total, bool is_long_write) {
    if (post_timer_.is_set()) [[unlikely]] {
      // The ACKs of other connections may have waited for this post too.
      post_timer_.clear();
      scheduler_.post_task(poll_task_);
    }
    const uint32_t poll_count = scheduler_.poll_count();
    if (std::exchange(last_poll_count_, poll_count) != poll_count) run_length_ = 0;
    run_length_ += 1 + completed_total - std::exchange(last_completed_total_, completed_total);
    return (run_length_ > max_exchange_length || is_long_write) && defer_until(State::next_poll);
  }
  [[nodiscard]] bool defer_message_ack(soft::AckPriority priority) {
    if (priority.is_peer_blocked) return false;
    const bool expects_post = priority.completed_count != 0 && std::exchange(has_posted_, false);
    if (priority.completed_count >= urgent_ack_count) return false;
    if (scheduler_.is_caller_polling() || !expects_post) return defer_until(State::idle_poll);
    if (!count_saved_call()) return false;
    scheduler_.schedule_flush(post_timer_, scheduler_.now() + max_post_wait);
    return true;
  }
  /// For an ACK of packets or bulk payload that the peer has requested.
  [[nodiscard]] bool defer_transport_ack() { return defer_until(State::next_poll); }

  /// Whether the consumer is posting a run of requests, without a poll between them.
  [[nodiscard]] bool is_in_run() const {
    return run_length_ > max_exchange_length && last_poll_count_ == scheduler_.poll_count();
  }

  void on_request_written() { has_posted_ = true; }
  void on_record_received() { has_received_ = true; }
  /// All deferred output has been sent.
  void on_transmitted() {
    state_ = State::none;
    poll_task_.unlink();
    post_timer_.clear();
  }

 private:
  /// Which poll the deferred output waits for. A greater value means an earlier poll.
  enum class State : uint8_t { none, idle_poll, next_poll };

  // A request and its response make one post and one completion, and must not wait.
  static constexpr uint32_t max_exchange_length = 2;
  // A stream can have a few misses, such as the one at its end, without losing its batches.
  static constexpr int32_t max_balance = 4 * miss_cost;

  bool defer_until(State poll) {
    if (!count_saved_call() || !scheduler_.is_caller_polling()) return false;
    state_ = std::max(state_, poll);
    scheduler_.defer_to_next_poll(poll_task_);
    return true;
  }
  /// Adds one saved system call to `balance_`, and returns whether the balance is positive.
  bool count_saved_call() {
    balance_ = std::min(balance_ + 1, max_balance);
    return balance_ > 0;
  }
  void count_miss() { balance_ = std::max(balance_ - miss_cost, -miss_cost); }

  void on_poll() {
    if (scheduler_.has_caller_stopped_polling()) count_miss();
    const bool has_received = std::exchange(has_received_, false);
    if (state_ == State::idle_poll && has_received && scheduler_.is_caller_polling()) {
      return scheduler_.defer_to_next_poll(poll_task_);
    }
    transmit_();
  }
  void on_post_timeout() {
    count_miss();
    transmit_();
  }

  Scheduler& scheduler_;
  Callback transmit_;
  State state_ = State::none;
  bool has_posted_ = false;    ///< Since the last message ACK.
  bool has_received_ = false;  ///< Since the last poll that had deferred output.
  uint32_t last_poll_count_ = 0;
  uint32_t last_completed_total_ = 0;
  uint32_t run_length_ = 0;  ///< Posts and completions since the last poll.
  int32_t balance_ = 0;      ///< The system calls that deferring could save, less its misses.
  Task poll_task_{Callback::to<&FlushScheduler::on_poll>(this)};
  FlushTimer post_timer_{Callback::to<&FlushScheduler::on_post_timeout>(this)};
};

}  // namespace dapple::rud
