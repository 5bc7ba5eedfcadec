#include "channel/rc/rc_channel.h"

#include <cerrno>
#include <format>

namespace dapple::rc {
namespace {

// OFA's UCM provider starts here, and its messages carry no sequence number.
constexpr uint32_t first_psn = 1;

}  // namespace

ibv_qp_attr make_connection_attributes(const VerbsResources& resources,
                                       const RemoteQueuePair& remote) {
  const Port& port = resources.port();
  const Options& options = resources.options();
  ibv_qp_attr to{};
  to.pkey_index = port.pkey_index;
  to.port_num = port.number;
  to.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                       (port.limits.atomic_cap != IBV_ATOMIC_NONE ? IBV_ACCESS_REMOTE_ATOMIC : 0);
  to.ah_attr = make_ah_attributes(remote.peer_address, port, options);
  to.path_mtu = static_cast<ibv_mtu>(remote.mtu);
  to.dest_qp_num = remote.qpn;
  to.rq_psn = to.sq_psn = first_psn;
  to.max_dest_rd_atomic = resources.reads_in();
  // The device queues reads beyond this.
  to.max_rd_atomic =
      std::clamp<int>(remote.reads_in, 1, std::max(port.limits.max_qp_init_rd_atom, 1));
  to.min_rnr_timer = options.rnr_timer;
  // A timeout of 0 is infinite. Any other must be at least the device's own ACK delay.
  to.timeout = options.ack_timer == 0
                   ? 0
                   : std::max<uint8_t>(options.ack_timer, port.limits.local_ca_ack_delay);
  to.retry_cnt = options.ack_retry;
  to.rnr_retry = options.rnr_retry;
  return to;
}

int connect_queue_pair(ibv_qp& qp, ibv_qp_attr attributes) {
  constexpr std::array<std::pair<ibv_qp_state, int>, 3> steps{
      {{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
       {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
       {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC}}};
  for (const auto& [state, mask] : steps) {
    attributes.qp_state = state;
    if (const int error = ibv_modify_qp(&qp, &attributes, IBV_QP_STATE | mask)) return error;
  }
  return 0;
}

int post_bind(ibv_qp& qp, const Binding& binding, uint64_t id, uint64_t helper_id) {
  ibv_mw& window = *binding.window;
  if (window.type == IBV_MW_TYPE_1 && binding.target.mr != nullptr) {
    ibv_mw_bind bind{id, IBV_SEND_SIGNALED | IBV_SEND_FENCE, binding.target};
    return ibv_bind_mw(&qp, &window, &bind);
  }
  // Where there is nothing to bind, an empty write gives the completion.
  ibv_send_wr bind{};
  bind.wr_id = id;
  bind.opcode = binding.target.length != 0 ? IBV_WR_BIND_MW : IBV_WR_RDMA_WRITE;
  bind.send_flags = IBV_SEND_SIGNALED;
  const uint32_t key = ibv_inc_rkey(window.rkey);
  if (binding.target.length != 0) bind.bind_mw = {&window, key, binding.target};
  ibv_send_wr invalidate{};
  invalidate.wr_id = helper_id;
  invalidate.next = &bind;
  invalidate.opcode = IBV_WR_LOCAL_INV;
  invalidate.send_flags = helper_id != 0 ? IBV_SEND_SIGNALED : 0;
  invalidate.invalidate_rkey = window.rkey;
  ibv_send_wr* bad_request = nullptr;
  const int error =
      ibv_post_send(&qp, binding.needs_invalidation() ? &invalidate : &bind, &bad_request);
  if (error == 0 && binding.target.length != 0) window.rkey = key;
  return error;
}

Result<void> RcChannel::create() {
  return VerbsChannel::create(IBV_QPT_RC).transform([this] {
    fast_request_.wr_id = request_id_;
    fast_request_.num_sge = 1;
  });
}

Result<RcChannel::Connected> RcChannel::connect(
    const RemoteQueuePair& remote, std::function<void(const Result<void>&)> on_connected) {
  const ibv_qp_attr attributes = make_connection_attributes(resources_, remote);
  if (!may_block(attributes.ah_attr, resources_.port())) {
    return finish_connecting(connect_queue_pair(*qp_, attributes), remote.peer_address)
        .transform([] { return Connected::now; });
  }
  connecting_ = std::make_shared<RcChannel*>(this);
  const auto submitted = resources_.blocking_calls().submit(
      BlockingCalls::Priority::high,
      [owned = owned_, attributes] { return connect_queue_pair(*owned->qp, attributes); },
      [weak_channel = std::weak_ptr{connecting_}, peer = remote.peer_address,
       callback = std::move(on_connected)](int error) {
        if (weak_channel.expired()) return;
        RcChannel& channel = **weak_channel.lock();
        channel.in_blocking_call_ = false;
        callback(channel.finish_connecting(error, peer));
      });
  if (!submitted) return forward_error(submitted);
  in_blocking_call_ = true;
  return Connected::later;
}

/// The peer sends nothing before our next handshake message, so the receives are in time.
Result<void> RcChannel::finish_connecting(int error, const TransportAddress& peer) try {
  if (error == 0) return start_receiving();
  if (error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH) {
    return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
                "cannot connect a queue pair to {}: {}; check that the host responds to ping",
                peer.to_string(), get_errno_text(error));
  }
  return make_verbs_error(std::format("cannot connect a queue pair to {}", peer.to_string()),
                          error);
} catch (const std::bad_alloc&) {
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
}

int RcChannel::post_request(WorkRequest& work) {
  ibv_send_wr request;  // NOLINT(*-member-init): the driver reads only what the opcode uses.
  fill_common_fields(work, request);
  request.opcode = verbs_opcodes[static_cast<size_t>(work.op)];
  request.wr.rdma = {work.remote_address, work.remote_key};
  if (work.op != Op::send && work.op != Op::write) [[unlikely]] {
    // The same field contains the immediate data and the key to invalidate.
    request.imm_data = work.op == Op::send_invalidate ? work.remote_key : work.operand;
    if (work.op >= Op::fetch_add) {
      request.wr.atomic = {work.remote_address, work.operand, work.swap, work.remote_key};
    }
  }
  return post(request);
}

DAT_RETURN RcChannel::post_bind(const Binding& binding) {
  const uint32_t helpers = binding.needs_invalidation() ? 1 : 0;
  if (own_outstanding_ + helpers > reserved_send_slots) resources_.drain(*owned_->cq);
  if (own_outstanding_ + helpers > reserved_send_slots) return to_post_error(ENOMEM);
  const int error = rc::post_bind(*qp_, binding, request_id_, own_request_id);
  own_outstanding_ += error == 0 ? helpers : 0;
  return error == 0 ? DAT_RETURN{DAT_SUCCESS} : to_post_error(error);
}

void RcChannel::drain() {
  draining_ = true;
  if (queues_.requests.empty()) observer_.on_drained();
}

bool RcChannel::close(bool /*broken*/) {
  draining_ = false;
  connecting_.reset();
  stop();
  return false;
}

void RcChannel::complete_delivered(uint32_t messages) {
  // A read's data is lost with its acknowledgement, so the count ends there.
  while (!failed_ && static_cast<int32_t>(messages - messages_completed_) > 0 &&
         !queues_.requests.empty() && !fills_segments(queues_.requests.front().op)) {
    messages_completed_ += needs_receive(queues_.requests.front().op) ? 1 : 0;
    queues_.complete_request(DAT_DTO_SUCCESS);
  }
}

}  // namespace dapple::rc
