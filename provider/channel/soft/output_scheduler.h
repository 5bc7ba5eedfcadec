#pragma once

#include <algorithm>
#include <vector>

#include "channel/soft/pipe.h"
#include "runtime/scheduler.h"

namespace dapple::soft {

/// Whether a sender has more to write. Two results are combined with `std::max`.
enum class WriteResult { done, more, blocked };

/// A channel, as the OutputScheduler sees it.
class Sender : public ListHook {
 public:
  /// Writes about `quantum_bytes` each of requests and of replies, and any ACK that is pending.
  virtual WriteResult write_records(size_t quantum_bytes) = 0;

 protected:
  ~Sender() = default;
};

/// A channel's first ACK, which says that it is ready, or its close. It may outlive the channel.
struct ControlRecord {
  RecordHeader header;
  CloseBody body{};
};

/// One GSO batch on UDP, and a few microseconds on shared memory.
inline constexpr size_t default_quantum_bytes = 64 << 10;

/// Shares a pipe among senders, round-robin. Control records go first and keep their order, so a
/// peer sees connections open and close in the order that we did.
template <Pipe P>
class OutputScheduler {
 public:
  OutputScheduler(P& pipe, Scheduler& scheduler) : pipe_{pipe}, scheduler_{scheduler} {}

  /// Whether output waits for free space in the pipe, or behind a control record. No request may
  /// be written meanwhile, except from `Sender::write_records`.
  [[nodiscard]] bool is_blocked() const { return is_blocked_; }
  /// Whether nothing is waiting to be written.
  [[nodiscard]] bool is_drained() const { return senders_.empty() && control_records_.empty(); }

  /// Has `sender` write at the next `progress_send_queue`.
  void enqueue_sender(Sender& sender) {
    if (!sender.is_linked()) senders_.push_back(sender);
  }
  /// Has `sender` write before the present DAT call returns, or once the pipe has free space.
  void schedule_send(Sender& sender) {
    enqueue_sender(sender);
    if (!is_blocked_) scheduler_.post_task(send_task_);
  }

  /// Writes what is waiting, and flushes the pipe.
  [[gnu::noinline]] void progress_send_queue() {
    send_task_.unlink();
    is_blocked_ = !write_control_records();
    for (uint32_t quantum_count = 0; !is_blocked_ && !senders_.empty();) {
      Sender& sender = senders_.front();
      sender.unlink();
      const WriteResult result = sender.write_records(default_quantum_bytes);
      if (result != WriteResult::done) enqueue_sender(sender);
      is_blocked_ = result == WriteResult::blocked || !write_control_records();
      if (result == WriteResult::more && ++quantum_count == max_quantum_count) {
        scheduler_.defer_to_next_poll(send_task_);
        break;
      }
    }
    pipe_.flush();
  }

  /// Allocates the two control records of each channel, so that closing cannot fail. Throws
  /// std::bad_alloc.
  void reserve_control_records(size_t channel_count) {
    const size_t record_count = control_records_.size() + 2 * channel_count;
    if (control_records_.capacity() < record_count) {
      control_records_.reserve(record_count + record_count / 4);
    }
  }
  void queue_control_record(const ControlRecord& record) {
    control_records_.push_back(record);
    // A closing channel's uncredited bytes are free for other channels at once, but the peer
    // buffers them until the close arrives. So no request may overtake it.
    is_blocked_ = true;
    scheduler_.post_task(send_task_);
  }
  /// Returns whether all have been written.
  bool write_control_records() {
    for (; written_count_ < control_records_.size(); ++written_count_) {
      const auto& [header, body] = control_records_[written_count_];
      if (!write_record(header, header.type == RecordType::close ? bytes_of(body) : Bytes{})) {
        return false;
      }
    }
    control_records_.clear();
    written_count_ = 0;
    return true;
  }

  /// Writes a short record. False if the pipe is full.
  bool write_record(const RecordHeader& header, Bytes body = {}) {
    const size_t size = RecordHeader::size + body.size();
    return pipe_.write(size, 0, [&](Buffer buffer) {
      header.write(buffer.data());
      std::ranges::copy(body, buffer.data() + RecordHeader::size);
      return size;
    });
  }

 private:
  // Long messages keep the caller from its other traffic for no longer than it takes to fill a
  // large shared-memory ring.
  static constexpr uint32_t max_quantum_count = 8;

  bool is_blocked_ = false;
  P& pipe_;
  Scheduler& scheduler_;
  List<Sender> senders_;
  Task send_task_{Callback::to<&OutputScheduler::progress_send_queue>(this)};
  std::vector<ControlRecord> control_records_;
  size_t written_count_ = 0;  ///< Of `control_records_`.
};

}  // namespace dapple::soft
