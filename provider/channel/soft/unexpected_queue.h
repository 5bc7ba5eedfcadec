#pragma once

#include "channel/soft/record_queue.h"
#include "channel/soft/responder.h"
#include "runtime/scheduler.h"

namespace dapple::soft {

/// The requests of one channel that wait for a receive or for the device, and all that have come
/// behind them. It exists only while there are any.
class UnexpectedQueue final : private SrqWaiter {
 public:
  /// `on_ready` is called when an SRQ has a buffer or the device may have finished, and may destroy
  /// the queue. `pipe_byte_count` is the sum over all queues of the pipe, and must outlive this.
  UnexpectedQueue(size_t& pipe_byte_count, Callback on_ready)
      : pipe_byte_count_{pipe_byte_count}, device_retry_timer_{on_ready} {}
  UnexpectedQueue(const UnexpectedQueue&) = delete;
  UnexpectedQueue& operator=(const UnexpectedQueue&) = delete;
  ~UnexpectedQueue() { pipe_byte_count_ -= records_.get_byte_count(); }

  /// Throws std::bad_alloc.
  void push(Bytes record) {
    records_.push(record);
    pipe_byte_count_ += RecordQueue::record_overhead + record.size();
  }

  /// Executes records until none is left or one is not consumed, and returns the last result.
  ExecuteResult execute(Responder& responder) {
    ExecuteResult result = ExecuteResult::executed;
    while (!records_.empty()) {
      const Bytes record = records_.front();
      result =
          responder.execute(RecordHeader::parse_type(record), record.subspan(RecordHeader::size));
      if (!is_consumed(result)) break;
      pipe_byte_count_ -= RecordQueue::record_overhead + record.size();
      records_.pop();
    }
    return result;
  }

  /// Waits for the device or an SRQ. An endpoint's own receives come through `post_receive`.
  void wait(const Responder& responder, EndpointQueues& queues, Scheduler& scheduler) {
    unlink();
    device_retry_timer_.cancel();
    if (responder.waits_for_device()) {
      scheduler.schedule_timer(device_retry_timer_, scheduler.now() + device_retry_interval);
    } else if (queues.shared != nullptr) {
      // An SRQ serves its waiters round-robin, one message each.
      queues.shared->waiters.push_back(*this);
    }
  }

 private:
  // A device that has not finished an atomic within microseconds is busy or paused.
  static constexpr Duration device_retry_interval = 200us;

  void on_receive_posted() override { Callback{device_retry_timer_.run}(); }

  RecordQueue records_;
  size_t& pipe_byte_count_;
  Timer device_retry_timer_;
};

}  // namespace dapple::soft
