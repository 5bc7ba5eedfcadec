#include "channel/soft/responder.h"

#include <atomic>
#include <bit>

namespace dapple::soft {
namespace {

bool is_write(Op op) { return op == Op::write || op == Op::write_immediate; }

}  // namespace

[[gnu::noinline]] ExecuteResult Responder::on_send_slow_path(Bytes payload) {
  if (const ExecuteResult result = claim_receive(payload.size()); result != ExecuteResult::partial)
    return result;
  arrival_ = {Op::send, static_cast<uint32_t>(payload.size())};
  remaining_size_ = arrival_.length;
  return copy_payload(payload);
}

ExecuteResult Responder::claim_receive(size_t length) {
  if (queues_.receives.empty() && !queues_.take_next_srq_buffer())
    return reject(DAT_DTO_ERR_REMOTE_RESPONDER);
  if (queues_.receives.empty()) return ExecuteResult::no_receive;
  const Status status = queues_.check_receive(length);
  return status == DAT_DTO_SUCCESS ? ExecuteResult::partial : fail_receive(status);
}

[[gnu::noinline]] ExecuteResult Responder::fail_receive(Status status) {
  queues_.fail_receive(status);
  return reject(DAT_DTO_ERR_REMOTE_RESPONDER);
}

[[gnu::noinline, gnu::flatten]] ExecuteResult Responder::on_request(Bytes body) {
  if (body.size() < sizeof(RequestHeader)) return ExecuteResult::malformed;
  const auto request = load<RequestHeader>(body.data());
  const Bytes payload = body.subspan(sizeof request);
  if (request.op >= uint32_t{std::to_underlying(Op::receive)}) return ExecuteResult::malformed;
  const auto op = static_cast<Op>(uint32_t{request.op});
  if (fills_segments(op)) return queue_reply(op, request, payload);
  if (!is_write(op) && !needs_receive(op)) return ExecuteResult::malformed;

  const uint32_t key = request.target.key;
  const uint64_t address = request.target.address;
  if (is_write(op) && request.length != 0 && !is_writable(key, address, request.length)) {
    return reject(DAT_DTO_ERR_REMOTE_ACCESS);
  }
  if (op == Op::send_invalidate) {
    const Region* region = queues_.regions.find(key);
    if (region == nullptr || region->window == nullptr || region->zone != queues_.zone ||
        (region->only_for != nullptr && region->only_for != &queues_)) {
      return reject(DAT_DTO_ERR_REMOTE_ACCESS);
    }
  }
  if (needs_receive(op)) {
    const ExecuteResult result = claim_receive(is_write(op) ? 0 : uint32_t{request.length});
    if (result != ExecuteResult::partial) return result;
  }
  arrival_ = {op, request.length, op == Op::send_invalidate ? key : uint32_t{request.immediate}};
  remaining_size_ = request.length;
  key_ = key;
  address_ = address;
  checked_generation_ = queues_.regions.generation();
  return copy_payload(payload);
}

[[gnu::noinline]] ExecuteResult Responder::on_continuation(RecordType type, Bytes payload) {
  if (is_cancelled_) return ExecuteResult::partial;
  return type == RecordType::continuation ? copy_payload(payload) : ExecuteResult::malformed;
}

ExecuteResult Responder::validate_target(size_t size) {
  if (size > remaining_size_) return ExecuteResult::malformed;
  if (is_write(arrival_.op)) {
    const uint32_t generation = queues_.regions.generation();
    if (std::exchange(checked_generation_, generation) != generation &&
        !is_writable(key_, address_ + arrival_.length - remaining_size_, remaining_size_)) {
      return reject(DAT_DTO_ERR_REMOTE_ACCESS);
    }
  } else if (remaining_size_ != 0 && !queues_.validate_lkeys(queues_.receives.front())) {
    return fail_receive(DAT_DTO_ERR_LOCAL_PROTECTION);
  }
  return ExecuteResult::partial;
}

ExecuteResult Responder::copy_payload(Bytes payload) {
  if (const ExecuteResult result = validate_target(payload.size());
      result != ExecuteResult::partial) {
    return result;
  }
  const uint32_t offset = arrival_.length - remaining_size_;
  remaining_size_ -= payload.size();
  if (!payload.empty()) {
    if (!is_write(arrival_.op)) {
      queues_.receives.front().scatter(offset, payload);
    } else if (remaining_size_ != 0) {
      copy_bytes(memory_at(address_ + offset), payload.data(), payload.size());
    } else {
      copy_write_tail(memory_at(address_ + offset), payload);
    }
  }
  if (remaining_size_ != 0) return ExecuteResult::partial;
  if (needs_receive(arrival_.op)) queues_.complete_receive(arrival_);
  ++executed_;
  return ExecuteResult::executed;
}

ExecuteResult Responder::map_target(uint32_t size, IoVectors& buffers) {
  if (is_cancelled_) return ExecuteResult::partial;
  const ExecuteResult result = validate_target(size_t{size} + tail_size);
  if (result != ExecuteResult::partial) return result;
  const uint32_t offset = arrival_.length - remaining_size_;
  if (is_write(arrival_.op)) {
    buffers.push_back({memory_at(address_ + offset), size});
  } else {
    map_segments(queues_.receives.front(), offset, size, buffers);
  }
  return result;
}

ExecuteResult Responder::on_payload_cancelled(SourceError error) {
  if (remaining_size_ == 0) return ExecuteResult::malformed;
  // If the peer's channel has closed, its close record follows. If its key has been revoked, the
  // rejection makes the request fail there in order, after all before it have completed.
  if (std::exchange(is_cancelled_, true) || error != SourceError::key_revoked) {
    return ExecuteResult::partial;
  }
  return reject(DAT_DTO_ERR_LOCAL_PROTECTION);
}

[[gnu::noinline]] ExecuteResult Responder::queue_reply(Op op, const RequestHeader& request,
                                                       Bytes payload) try {
  if (replies_.size() - next_reply_ >= max_outstanding_reads ||
      payload.size() != (op == Op::read ? 0 : sizeof(AtomicOperands))) {
    return ExecuteResult::malformed;
  }
  if (next_reply_ >= max_outstanding_reads) {
    replies_.erase(replies_.begin(), replies_.begin() + std::exchange(next_reply_, 0));
  }
  // The memory is allocated first, since an atomic cannot be undone.
  replies_.reserve(std::bit_ceil(replies_.size() + 1));

  const RemoteAddress& source = request.target;
  if (op == Op::read) {
    if (request.length != 0 &&
        queues_.check_remote_access(source.key, source.address, request.length,
                                    access_flag::remote_read) == nullptr) {
      return reject(DAT_DTO_ERR_REMOTE_ACCESS);
    }
    replies_.push_back({source.address, source.key, request.length, executed_, false});
  } else {
    const DeviceOperation atomic = run_atomic(op, source, load<AtomicOperands>(payload.data()));
    if (!atomic.finished()) return ExecuteResult::device_busy;
    device_atomic_.reset();
    if (atomic.state == DeviceOperation::State::rejected) return reject(DAT_DTO_ERR_REMOTE_ACCESS);
    replies_.push_back({atomic.prior, 0, sizeof atomic.prior, executed_, true});
  }
  ++executed_;
  return ExecuteResult::executed;
} catch (const std::bad_alloc&) {
  return reject(DAT_DTO_ERR_REMOTE_RESPONDER);
}

DeviceOperation Responder::run_atomic(Op op, const RemoteAddress& word,
                                      const AtomicOperands& operands) {
  using State = DeviceOperation::State;
  const Region* region =
      queues_.check_remote_access(word.key, word.address, sizeof(uint64_t), access_flag::atomic);
  if (region == nullptr || word.address % sizeof(uint64_t) != 0) return {State::rejected};
  if (atomics_ != nullptr) {
    // A memory window that is bound to one connection is unknown to the device.
    const uint32_t key = region->only_for != nullptr ? 0 : region->key;
    if (!device_atomic_) device_atomic_ = std::make_shared<DeviceOperation>();
    atomics_->advance(*queues_.zone, {op, word.address, key, operands.operand, operands.swap},
                      device_atomic_);
    return *device_atomic_;
  }
  const std::atomic_ref value{*reinterpret_cast<uint64_t*>(memory_at(word.address))};
  if (op == Op::fetch_add) return {State::done, value.fetch_add(operands.operand)};
  uint64_t prior = operands.operand;
  value.compare_exchange_strong(prior, operands.swap);
  return {State::done, prior};
}

std::optional<Responder::ReplyData> Responder::get_reply() {
  const PendingReply& reply = replies_[next_reply_];
  if (reply.is_value) return ReplyData{bytes_of(reply.address_or_value), 0};
  if (reply.length == 0 ||
      queues_.check_remote_access(reply.key, reply.address_or_value, reply.length,
                                  access_flag::remote_read) != nullptr) {
    return ReplyData{{memory_at(reply.address_or_value), reply.length}, reply.key};
  }
  executed_ = reply.request;
  reject(DAT_DTO_ERR_REMOTE_ACCESS);
  replies_.clear();
  next_reply_ = 0;
  return std::nullopt;
}

void Responder::on_reply_written(size_t size) {
  PendingReply& reply = replies_[next_reply_];
  reply.address_or_value += size;
  reply.length -= size;
  if (reply.length == 0 && ++next_reply_ == replies_.size()) {
    replies_.clear();
    next_reply_ = 0;
  }
}

}  // namespace dapple::soft
