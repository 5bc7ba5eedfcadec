#include "channel/rc/verbs_channel.h"

#include <cerrno>

#include "channel/rc/verbs_srq.h"

namespace dapple::rc {
namespace {

// Software devices return the kernel's WITH_INV bit, which is IP_CSUM_OK in libibverbs. RC has no
// checksum flag, so both mean an invalidation.
constexpr unsigned invalidation_flags = IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK;

// Soft-RoCE and irdma never report a queue pair's last receive. A device that does is far quicker.
constexpr Duration last_receive_timeout = 100ms;

template <class T>
T& get_owner(const ibv_wc& completion) {
  return *reinterpret_cast<T*>(completion.wr_id - completion.wr_id % 4);
}

Status to_dto_status(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS:
      return DAT_DTO_SUCCESS;
    case IBV_WC_WR_FLUSH_ERR:
      return DAT_DTO_ERR_FLUSHED;
    case IBV_WC_LOC_LEN_ERR:
      return DAT_DTO_ERR_LOCAL_LENGTH;
    case IBV_WC_LOC_QP_OP_ERR:
      return DAT_DTO_ERR_LOCAL_EP;
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_ACCESS_ERR:
      return DAT_DTO_ERR_LOCAL_PROTECTION;
    case IBV_WC_MW_BIND_ERR:
      return DAT_RMR_OPERATION_FAILED;
    case IBV_WC_BAD_RESP_ERR:
      return DAT_DTO_ERR_BAD_RESPONSE;
    case IBV_WC_REM_ACCESS_ERR:
      return DAT_DTO_ERR_REMOTE_ACCESS;
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_OP_ERR:
      return DAT_DTO_ERR_REMOTE_RESPONDER;
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return DAT_DTO_ERR_RECEIVER_NOT_READY;
    default:
      return DAT_DTO_ERR_TRANSPORT;
  }
}

}  // namespace

Result<void> VerbsChannel::create(ibv_qp_type type) {
  datagram_ = type == IBV_QPT_UD;

  ibv_qp_init_attr attributes{};
  attributes.qp_type = type;
  attributes.cap.max_send_wr = queues_.requests.depth() + reserved_send_slots;
  attributes.cap.max_send_sge = std::max(queues_.requests.max_segment_count(), 1U);
  attributes.cap.max_inline_data = resources_.options().max_inline;
  VerbsSrq* srq = nullptr;
  if (queues_.shared == nullptr) {
    attributes.cap.max_recv_wr = std::max(queues_.receives.depth(), 1U);
    attributes.cap.max_recv_sge = std::max(queues_.receives.max_segment_count(), 1U);
  } else {
    const auto made = VerbsSrq::get_or_create(*queues_.shared, resources_);
    if (!made) return forward_error(made);
    srq = *made;
    attributes.srq = srq->get();
  }

  const uint32_t entries = attributes.cap.max_send_wr + attributes.cap.max_recv_wr;
  const auto cq = resources_.find_or_create_cq(entries + (srq != nullptr ? srq->depth() : 0));
  if (!cq) return forward_error(cq);
  auto made = std::make_shared<ReservedQueuePair>();
  made->cq = *cq;
  made->reservation.emplace(**cq, entries);
  if (srq != nullptr) made->srq_reservation = srq->reserve_cq_entries(**cq);

  attributes.send_cq = attributes.recv_cq = made->cq->cq.get();
  auto qp = make_queue_pair(*queues_.zone->domain, attributes);
  if (!qp) return forward_error(qp);
  made->qp = std::move(*qp);
  resources_.add(made->qp->qp_num, *this);
  owned_ = std::move(made);
  qp_ = owned_->qp.get();
  qpn_ = qp_->qp_num;
  srq_ = srq;
  if (srq != nullptr || datagram_) request_id_ = numbered_request_id;
  inline_size_ = attributes.cap.max_inline_data;
  return {};
}

Result<void> VerbsChannel::start_receiving() {
  if (srq_ != nullptr) return {};
  WorkQueue& receives = queues_.receives;
  for (uint32_t position = receives.head(); position != receives.tail(); ++position) {
    if (post_receive(receives.at(position)) != 0)
      return make_verbs_error("cannot post a receive", ENOMEM);
  }
  queues_.receive_observer = this;
  return {};
}

void VerbsChannel::stop() {
  stopping_ = true;
  if (!owned_) return;
  queues_.receive_observer = nullptr;
  VerbsResources::Queue& cq = *owned_->cq;
  const bool started = !in_blocking_call_ && qp_->state != IBV_QPS_RESET;
  // Destroying a queue pair discards its completions on some devices, and leaves them on others.
  if (started) set_state(*qp_, IBV_QPS_ERR);
  const bool busy = in_blocking_call_ ||
                    (started && srq_ != nullptr && !resources_.events().is_srq_drained(qpn_));
  if (started) resources_.drain(cq);
  // A device may fail to destroy a queue pair to which a window is bound.
  queues_.revoke_own_keys();
  if (busy) {
    defer_queue_pair_destruction();
  } else {
    owned_->qp.reset();
    resources_.drain(cq);
    resources_.events().forget(qpn_);
  }
  resources_.remove(qpn_);
  owned_.reset();
  qp_ = nullptr;
}

/// No completion that is still to come contains a pointer to this channel: a queue pair in a
/// blocking call has had nothing posted, and one with an SRQ has its requests found by number.
void VerbsChannel::defer_queue_pair_destruction() try {
  resources_.destroy_queue().defer(
      [&resources = resources_, owned = owned_, limit = never]() mutable {
        ibv_qp& qp = *owned->qp;
        const uint32_t qpn = qp.qp_num;
        if (qp.srq != nullptr && qp.state != IBV_QPS_RESET) {
          if (qp.state != IBV_QPS_ERR) set_state(qp, IBV_QPS_ERR);
          limit = std::min(limit, Clock::now() + last_receive_timeout);
          if (!resources.events().is_srq_drained(qpn) && Clock::now() < limit) return false;
          resources.drain(*owned->cq);
        }
        owned->qp.reset();
        resources.drain(*owned->cq);
        resources.events().forget(qpn);
        return true;
      });
} catch (const std::bad_alloc&) {
  // The queue pair is destroyed with its last owner, and may take buffers of the SRQ with it.
  log_out_of_memory();
}

void VerbsChannel::dispatch(VerbsResources& resources, const ibv_wc& completion) {
  const auto origin = static_cast<Origin>(completion.wr_id % 4);
  if (completion.status == IBV_WC_SUCCESS) [[likely]] {
    if (origin == Origin::request) return get_owner<VerbsChannel>(completion).on_request_done();
    if (origin == Origin::receive)
      return get_owner<VerbsChannel>(completion).on_receive_done(completion);
  }
  dispatch_slow_path(resources, completion);
}

void VerbsChannel::dispatch_slow_path(VerbsResources& resources, const ibv_wc& completion) {
  const bool failed = completion.status != IBV_WC_SUCCESS;
  switch (static_cast<Origin>(completion.wr_id % 4)) {
    case Origin::request:
      return get_owner<VerbsChannel>(completion).on_request_failed(completion);
    case Origin::receive:
      return get_owner<VerbsChannel>(completion).on_receive_failed(completion);
    case Origin::shared:
      return on_shared_receive(resources, completion);
    case Origin::by_number:
      break;
  }
  VerbsChannel* channel = resources.find_channel(completion.qp_num);
  if (channel == nullptr) return;
  if (completion.wr_id == numbered_request_id) {
    channel->on_datagram_sent();
    return failed ? channel->on_request_failed(completion) : channel->on_request_done();
  }
  --channel->own_outstanding_;
  if (failed) channel->on_failure();
}

void VerbsChannel::on_shared_receive(VerbsResources& resources, const ibv_wc& completion) {
  auto& slot = get_owner<VerbsSrq::Slot>(completion);
  if (slot.srq == nullptr) return;
  VerbsChannel* channel = resources.find_channel(completion.qp_num);
  if (channel == nullptr || channel->failed_ || completion.status == IBV_WC_WR_FLUSH_ERR) {
    if (channel != nullptr) channel->on_failure();
    return slot.srq->repost(slot);
  }
  const bool within_watermark = channel->queues_.take_srq_buffer(slot.work);
  slot.srq->release(slot);
  if (!within_watermark) return channel->on_failure();
  if (completion.status != IBV_WC_SUCCESS) return channel->on_receive_failed(completion);
  channel->on_receive_done(completion);
}

/// Devices report an invalid lkey with different statuses: some read 0x100 as the end of the list.
Status VerbsChannel::get_error_status(const ibv_wc& failed, WorkRequest& work) {
  const bool local = failed.status == IBV_WC_LOC_QP_OP_ERR || failed.status == IBV_WC_LOC_LEN_ERR;
  // A request that was queued without its segment has been validated at its post.
  return local && work.count != 0 && !queues_.validate_lkeys(work) ? DAT_DTO_ERR_LOCAL_PROTECTION
                                                                   : to_dto_status(failed.status);
}

/// A flushed request stays queued, since the peer may still report that it was executed.
void VerbsChannel::on_request_failed(const ibv_wc& completion) {
  if (completion.status != IBV_WC_WR_FLUSH_ERR && !failed_) {
    queues_.complete_request(get_error_status(completion, queues_.requests.front()));
  }
  on_failure();
}

void VerbsChannel::on_receive_failed(const ibv_wc& completion) {
  if (completion.status != IBV_WC_WR_FLUSH_ERR) {
    observer_.on_peer_ready();
    queues_.fail_receive(get_error_status(completion, queues_.receives.front()));
  }
  on_failure();
}

void VerbsChannel::on_request_done() {
  EndpointQueues& queues = queues_;
  const WorkRequest& oldest = queues.requests.front();
  if (oldest.op != Op::write && needs_receive(oldest.op)) ++messages_completed_;
  queues.complete_request(oldest, DAT_DTO_SUCCESS);
  if (draining_ && queues.requests.empty()) [[unlikely]] {
    observer_.on_drained();
  }
}

void VerbsChannel::on_receive_done(const ibv_wc& completion) {
  if (!has_received_) [[unlikely]] {
    has_received_ = true;
    observer_.on_peer_ready();
  }
  ++messages_received_;
  if (!datagram_ && (completion.wc_flags & (IBV_WC_WITH_IMM | invalidation_flags)) == 0)
      [[likely]] {
    return queues_.complete_receive({Op::send, completion.byte_len});
  }
  // Like OFA, Dapple leaves immediate data in the consumer's byte order.
  Arrival arrival{datagram_ ? Op::datagram : Op::send, completion.byte_len, 0};
  if (completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
    arrival = {Op::write_immediate, completion.byte_len, completion.imm_data};
  } else if ((completion.wc_flags & invalidation_flags) != 0 && !datagram_) {
    arrival = {Op::send_invalidate, completion.byte_len, completion.invalidated_rkey};
  }
  queues_.complete_receive(arrival);
}

void VerbsChannel::on_failure() {
  if (!stopping_ && !std::exchange(failed_, true)) observer_.on_broken();
}

void VerbsChannel::on_fatal_event() {
  resources_.drain(*owned_->cq);
  on_failure();
}

}  // namespace dapple::rc
