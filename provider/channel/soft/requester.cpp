#include "channel/soft/requester.h"

namespace dapple::soft {

size_t Requester::write_operands(const WorkRequest& work, std::byte* to) {
  ++outstanding_read_count_;
  if (work.op == Op::read) return 0;
  store(to, AtomicOperands{work.operand, work.swap});
  return sizeof(AtomicOperands);
}

Extent Requester::make_extent(const WorkRequest& work, ChannelIds ids, uint32_t size) const {
  const bool is_write = work.op == Op::write || work.op == Op::write_immediate;
  Extent extent{ids, PayloadKind::request, {}, is_write ? work.remote_address + sent_size_ : 0};
  uint32_t offset = sent_size_;
  for (const Segment& segment : std::span{work.segments(), work.count}) {
    const uint32_t skipped_size = std::min(offset, segment.length);
    const uint32_t length = std::min(size, segment.length - skipped_size);
    if (length != 0) extent.segments.push_back({segment.addr + skipped_size, length, segment.lkey});
    offset -= skipped_size;
    size -= length;
  }
  return extent;
}

Requester::ReplyResult Requester::validate_reply(size_t size) {
  if (discards_replies_) return ReplyResult::discarded;
  // All else that has been executed has completed, so the reply is for the oldest request.
  if (queues_.requests.head() == executed_) return ReplyResult::malformed;
  WorkRequest& work = queues_.requests.front();
  DAPPLE_INVARIANT(fills_segments(work.op) && outstanding_read_count_ != 0,
                   "only a read or an atomic waits for a reply");
  if (size > work.length - reply_offset_) return ReplyResult::malformed;
  if (queues_.validate_lkeys(work)) return ReplyResult::accepted;
  queues_.complete_request(DAT_DTO_ERR_LOCAL_PROTECTION);
  return ReplyResult::failed;
}

Requester::ReplyResult Requester::on_reply(Bytes payload) {
  if (const ReplyResult result = validate_reply(payload.size()); result != ReplyResult::accepted) {
    return result;
  }
  const WorkRequest& work = queues_.requests.front();
  if (work.op == Op::read) {
    work.scatter(reply_offset_, payload);
  } else if (payload.size() == sizeof(Le64)) {
    work.scatter(0, bytes_of(uint64_t{load<Le64>(payload.data())}));
  } else {
    return ReplyResult::malformed;
  }
  reply_offset_ += payload.size();
  if (reply_offset_ < work.length) return ReplyResult::accepted;
  reply_offset_ = 0;
  --outstanding_read_count_;
  queues_.complete_request(DAT_DTO_SUCCESS);
  complete_executed();
  return ReplyResult::accepted;
}

Requester::ReplyResult Requester::map_reply_target(uint32_t size, IoVectors& buffers) {
  const ReplyResult result = validate_reply(size_t{size} + tail_size);
  if (result == ReplyResult::accepted) {
    map_segments(queues_.requests.front(), reply_offset_, size, buffers);
  }
  return result;
}

Requester::ReplyResult Requester::on_reply_cancelled(SourceError error) {
  const ReplyResult result = validate_reply(0);
  discards_replies_ = true;
  // If the peer's channel has closed, its close record follows and flushes the read.
  if (result != ReplyResult::accepted || error != SourceError::key_revoked) return result;
  queues_.complete_request(DAT_DTO_ERR_REMOTE_ACCESS);
  return ReplyResult::failed;
}

void Requester::on_rejected(uint32_t position, uint8_t peer_status) {
  // A read can fail after later requests were acknowledged, so `position` may precede `executed_`.
  (void)on_executed(position);
  if (!queues_.requests.empty() && queues_.requests.head() == position) {
    const bool is_known =
        peer_status == DAT_DTO_ERR_REMOTE_ACCESS || peer_status == DAT_DTO_ERR_LOCAL_PROTECTION;
    queues_.complete_request(is_known ? static_cast<Status>(peer_status)
                                      : DAT_DTO_ERR_REMOTE_RESPONDER);
  }
}

}  // namespace dapple::soft
