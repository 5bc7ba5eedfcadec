#include "resource/queues.h"

namespace dapple {

[[gnu::noinline]] bool EndpointQueues::revalidate_lkeys(WorkRequest& work) {
  const Zone* owner = work.op == Op::receive && shared != nullptr ? shared->zone : zone;
  const uint8_t required_access =
      fills_segments(work.op) ? access_flag::local_write : access_flag::local_read;
  for (const Segment& segment : std::span{work.segments(), work.count}) {
    const Region* region = regions.find(segment.lkey);
    if (region == nullptr || region->zone != owner ||
        (region->access_flags & required_access) == 0 ||
        !region->contains_range(segment.addr, segment.length))
      return false;
  }
  work.checked = regions.generation();
  return true;
}

Status EndpointQueues::check_receive(size_t length) {
  WorkRequest& receive = receives.front();
  if (length > receive.length) return DAT_DTO_ERR_LOCAL_LENGTH;
  if (length == 0) return DAT_DTO_SUCCESS;
  if (is_in_last_region(receive)) {
    receive.checked = regions.generation();
  } else if (validate_lkeys(receive)) {
    last_receive_region = {regions, receive.segments()->lkey, UINT32_MAX};
  } else {
    return DAT_DTO_ERR_LOCAL_PROTECTION;
  }
  return DAT_DTO_SUCCESS;
}

inline void EndpointQueues::push_extended_completion(EventQueue* events, const WorkRequest& work,
                                                     Status status, const Arrival& arrival,
                                                     DAT_IB_DTOS operation, DAT_IB_EXT_TYPE type) {
  if (events == nullptr) return;
  events->push(DAT_IB_DTO_EVENT, [&](DAT_EVENT& event) {
    fill_completion(event, work, status, arrival.length, operation);
    DAT_IB_EXTENSION_EVENT_DATA data{};
    data.type = type;
    data.status = status == DAT_DTO_SUCCESS ? DAT_OP_SUCCESS : DAT_IB_OP_ERR;
    data.val.immed.data = arrival.immediate_or_key;
    set_extension(event, data);
  });
}

[[gnu::noinline, gnu::flatten]] void EndpointQueues::push_request_completion(
    const WorkRequest& work, Status status) {
  const auto extended = [&](DAT_IB_DTOS operation, DAT_IB_EXT_TYPE type) {
    push_extended_completion(request_events, work, status, {work.op, work.length}, operation, type);
  };
  switch (work.op) {
    case Op::read:
      return push_completion(request_events, work, status, work.length, DAT_DTO_RDMA_READ);
    case Op::write_immediate:
      return extended(DAT_IB_DTO_RDMA_WRITE_IMMED, DAT_IB_RDMA_WRITE_IMMED);
    case Op::fetch_add:
      return extended(DAT_IB_DTO_FETCH_ADD, DAT_IB_FETCH_AND_ADD);
    case Op::compare_swap:
      return extended(DAT_IB_DTO_CMP_SWAP, DAT_IB_CMP_AND_SWAP);
    case Op::datagram:
      return extended(DAT_IB_DTO_SEND_UD, DAT_IB_UD_SEND);
    case Op::bind:
      if (request_events == nullptr) return;
      request_events->push(DAT_RMR_BIND_COMPLETION_EVENT, [&](DAT_EVENT& event) {
        event.event_data.rmr_completion_event_data = {
            memory_at(work.operand), {.as_64 = work.cookie}, status};
      });
      return;
    default:
      return push_completion(request_events, work, status, work.length, DAT_DTO_SEND);
  }
}

[[gnu::noinline, gnu::flatten]] void EndpointQueues::finish_receive(Status status,
                                                                    Arrival arrival) {
  const WorkRequest& work = receives.front();
  receives.pop();
  if (shared != nullptr) --shared->in_use_count;
  // Each operation counter is followed by its byte counter.
  const auto count = [&](DAT_EP_COUNTERS counter) {
    counters[counter] += status == DAT_DTO_SUCCESS ? 1 : 0;
    counters[counter + 1] += arrival.length;
  };

  if (arrival.op == Op::write_immediate) {
    count(DCNT_EP_RECV_RDMA_IMM);
    return push_extended_completion(receive_events, work, status, arrival, DAT_IB_DTO_RECV_IMMED,
                                    DAT_IB_RDMA_WRITE_IMMED_DATA);
  }
  count(arrival.op == Op::datagram ? DCNT_EP_RECV_UD : DCNT_EP_RECV);
  // Programs expect a datagram in an SRQ's buffer to complete as a plain receive.
  if (arrival.op == Op::datagram && shared == nullptr) {
    return push_extended_completion(receive_events, work, status, arrival, DAT_IB_DTO_RECV_UD,
                                    DAT_IB_UD_RECV);
  }
  if (arrival.op != Op::send_invalidate) {
    return push_completion(receive_events, work, status, arrival.length, DAT_DTO_RECEIVE);
  }
  const Region* region = regions.find(arrival.immediate_or_key);
  if (region != nullptr && region->window != nullptr) region->window->on_invalidated();
  if (receive_events == nullptr) return;
  receive_events->push(DAT_DTO_COMPLETION_EVENT, [&](DAT_EVENT& event) {
    fill_completion(event, work, status, arrival.length, DAT_DTO_RECEIVE_WITH_INVALIDATE);
    event.event_data.dto_completion_event_data.rmr_context = arrival.immediate_or_key;
  });
}

bool EndpointQueues::take_srq_buffer(const WorkRequest& buffer) {
  receives.push(buffer);
  ++shared->in_use_count;
  return check_watermarks();
}

bool EndpointQueues::take_next_srq_buffer() {
  if (shared == nullptr || shared->waiting.empty()) return true;
  const bool within_watermark = take_srq_buffer(shared->waiting.front());
  shared->waiting.pop();
  shared->check_low_mark();
  return within_watermark;
}

void EndpointQueues::flush_requests() {
  while (!requests.empty()) complete_request(DAT_DTO_ERR_FLUSHED);
}

void EndpointQueues::flush_receives() {
  while (!receives.empty()) fail_receive(DAT_DTO_ERR_FLUSHED);
}

}  // namespace dapple
