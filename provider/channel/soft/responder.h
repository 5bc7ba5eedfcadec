#pragma once

#include <optional>
#include <vector>

#include "channel/channel.h"
#include "channel/soft/bulk_payload.h"
#include "channel/soft/placement.h"
#include "channel/soft/record.h"

namespace dapple::soft {

enum class ExecuteResult {
  executed,     ///< The request is done; the reply to a read may still be pending.
  partial,      ///< More records of this request will come.
  no_receive,   ///< Nothing has changed, and the record can be executed again later.
  device_busy,  ///< The device has not finished an atomic, and the record must be executed again.
  rejected,     ///< The request fails with `Responder::get_reject_status()`.
  malformed,
};

constexpr bool is_consumed(ExecuteResult result) { return result <= ExecuteResult::partial; }
constexpr bool is_retryable(ExecuteResult result) {
  return result == ExecuteResult::no_receive || result == ExecuteResult::device_busy;
}

/// The half of a software channel that executes the peer's requests. It trusts nothing in them.
class Responder {
 public:
  /// `first_request` also numbers the peer's first message.
  Responder(EndpointQueues& queues, AtomicUnit* atomics, uint32_t first_request)
      : queues_{queues},
        executed_{first_request},
        first_receive_{queues.receives.head() - first_request},
        atomics_{atomics} {}

  /// An SRQ's buffer counts as credit from when its message begins to arrive.
  [[nodiscard]] MessageAck get_ack() const {
    return {executed_, queues_.receives.tail() - first_receive_};
  }
  /// The number of the first message that has not arrived whole.
  [[nodiscard]] uint32_t get_next_message() const {
    return queues_.receives.head() - first_receive_;
  }
  [[nodiscard]] bool is_receiving() const { return remaining_size_ != 0; }
  [[nodiscard]] bool is_receiving_message() const {
    return is_receiving() && needs_receive(arrival_.op);
  }
  [[nodiscard]] bool waits_for_device() const { return device_atomic_ != nullptr; }
  [[nodiscard]] Status get_reject_status() const { return static_cast<Status>(reject_status_); }

  /// `type` is that of a request, and `body` is the record without its header.
  ExecuteResult execute(RecordType type, Bytes body) {
    if (remaining_size_ != 0) [[unlikely]] {
      return on_continuation(type, body);
    }
    if (type == RecordType::send) return on_send(body);
    if (type == RecordType::write) return on_write(body);
    return type == RecordType::request ? on_request(body) : ExecuteResult::malformed;
  }

  // These three serve the calls of BulkChannel for requests.
  /// Returns `partial` if there is no error. It appends no buffer if the request is cancelled.
  ExecuteResult map_target(uint32_t size, IoVectors& buffers);
  void on_payload_placed(uint32_t size) { remaining_size_ -= size; }
  ExecuteResult on_payload_cancelled(SourceError error);

  [[nodiscard]] bool has_pending_reply() const { return !replies_.empty(); }
  [[nodiscard]] size_t get_pending_reply_count() const { return replies_.size() - next_reply_; }
  /// The number of the request that the oldest pending reply is for.
  [[nodiscard]] uint32_t get_reply_request() const { return replies_[next_reply_].request; }
  struct ReplyData {
    Bytes bytes;
    uint32_t key;  ///< Of the region that contains the bytes, for a read.
  };
  /// The rest of the oldest pending reply. Nothing if its key has been revoked: that read is then
  /// the rejected request, and no reply is pending any more.
  [[nodiscard]] std::optional<ReplyData> get_reply();
  void on_reply_written(size_t size);

 private:
  /// Registered memory for a read, or an atomic's prior value.
  struct PendingReply {
    Le64 address_or_value;
    uint32_t key;
    uint32_t length;
    uint32_t request;
    bool is_value;
  };

  ExecuteResult on_send(Bytes payload) {
    EndpointQueues& queues = queues_;
    // Between messages, an endpoint has no buffer of an SRQ.
    if (queues.receives.empty()) [[unlikely]] {
      return on_send_slow_path(payload);
    }
    const WorkRequest& receive = queues.receives.front();
    if (payload.size() > receive.length || !queues.is_in_last_region(receive)) [[unlikely]] {
      return on_send_slow_path(payload);
    }
    ++executed_;
    copy_bytes(memory_at(receive.segments()->addr), payload.data(), payload.size());
    queues.complete_own_receive(receive, payload.size());
    return ExecuteResult::executed;
  }
  ExecuteResult on_write(Bytes body) {
    if (body.size() <= sizeof(RemoteAddress)) [[unlikely]] {
      return ExecuteResult::malformed;
    }
    const auto key = load_little<uint32_t>(body.data() + offsetof(RemoteAddress, key));
    const auto address = load_little<uint64_t>(body.data() + offsetof(RemoteAddress, address));
    const Bytes payload = body.subspan(sizeof(RemoteAddress));
    if (!is_writable(key, address, payload.size())) [[unlikely]] {
      return reject(DAT_DTO_ERR_REMOTE_ACCESS);
    }
    copy_write_tail(memory_at(address), payload);
    ++executed_;
    return ExecuteResult::executed;
  }
  bool is_writable(uint32_t key, uint64_t address, uint64_t size) {
    return queues_.check_remote_access(key, address, size, access_flag::remote_write) != nullptr;
  }
  ExecuteResult on_send_slow_path(Bytes payload);
  ExecuteResult on_request(Bytes body);
  ExecuteResult on_continuation(RecordType type, Bytes payload);
  /// Returns `partial` once the oldest receive can take `length` bytes.
  ExecuteResult claim_receive(size_t length);
  ExecuteResult fail_receive(Status status);
  ExecuteResult reject(Status status) {
    reject_status_ = static_cast<uint8_t>(status);
    return ExecuteResult::rejected;
  }
  /// Returns `partial` if the request in progress can take `size` more bytes now.
  ExecuteResult validate_target(size_t size);
  ExecuteResult copy_payload(Bytes payload);
  ExecuteResult queue_reply(Op op, const RequestHeader& request, Bytes payload);
  DeviceOperation run_atomic(Op op, const RemoteAddress& word, const AtomicOperands& operands);

  EndpointQueues& queues_;
  uint32_t executed_;
  uint32_t first_receive_;  ///< The position in the queue of the receive for message 0.

  // The send or write in progress.
  uint32_t remaining_size_ = 0;
  Arrival arrival_;
  uint64_t address_ = 0;
  uint32_t key_ = 0;
  uint32_t checked_generation_ = 0;  ///< Of the region table, when `key_` was last checked.
  bool is_cancelled_ = false;        ///< It will never finish, so no later request is executed.

  uint8_t reject_status_ = DAT_DTO_SUCCESS;
  uint32_t next_reply_ = 0;
  std::vector<PendingReply> replies_;  ///< It is cleared when the last one has been written.
  AtomicUnit* atomics_;
  std::shared_ptr<DeviceOperation> device_atomic_;  ///< The one that the device has yet to finish.
};

}  // namespace dapple::soft
