// The creation and destruction of CQs, SRQs and queue pairs, and their events.
#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "library.h"

namespace device_model {
namespace {

using Kind = command::Destroy::Kind;

/// An RC request on mlx5 starts with 192 bytes, which a bind of a window needs. Its segments or its
/// inline data follow, and the queue is a power of two of 64-byte blocks.
bool fits_in_blocks(const ibv_qp_cap& size, uint32_t max_block_count) {
  const uint32_t data =
      std::max(16 * size.max_send_sge, size.max_inline_data == 0 ? 0 : size.max_inline_data + 4);
  const uint32_t blocks = (192 + data + 63) / 64;
  return std::bit_ceil(size.max_send_wr * blocks) <= max_block_count;
}

/// Returns an errno.
int check_new_queue_pair(const ibv_qp_init_attr& requested) {
  const Profile& profile = get_profile();
  const bool rc = requested.qp_type == IBV_QPT_RC;
  if (!(rc ? profile.has_rc : requested.qp_type == IBV_QPT_UD && profile.has_ud)) return EOPNOTSUPP;
  const ibv_qp_cap& size = requested.cap;
  const auto max_request_count = static_cast<uint32_t>(profile.limits.max_qp_wr);
  require(std::max(size.max_send_wr, size.max_recv_wr) <= max_request_count &&
              std::cmp_less_equal(std::max(size.max_send_sge, size.max_recv_sge),
                                  profile.limits.max_sge),
          "a queue pair exceeds max_qp_wr or max_sge");
  // No query gives these two limits, so requesting more is not a violation.
  if (size.max_inline_data > profile.max_inline_size) return EINVAL;
  return rc && profile.counts_send_blocks && !fits_in_blocks(size, max_request_count) ? EINVAL : 0;
}

/// The attributes that a move to this state needs (ibv_modify_qp(3)).
int get_required_attributes(ibv_qp_type type, ibv_qp_state state) {
  const bool rc = type == IBV_QPT_RC;
  switch (state) {
    case IBV_QPS_INIT:
      return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    case IBV_QPS_RTR:
      return !rc ? 0
                 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    case IBV_QPS_RTS:
      return IBV_QP_SQ_PSN |
             (!rc ? 0
                  : IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
    default:
      return 0;
  }
}

void adjust_use_counts(const ibv_qp& qp, int change) {
  static_cast<Domain*>(qp.pd)->users += change;
  static_cast<Cq*>(qp.send_cq)->users += change;
  static_cast<Cq*>(qp.recv_cq)->users += change;
  if (qp.srq != nullptr) static_cast<Srq*>(qp.srq)->users += change;
  device_model_controls.queue_pairs += change;
}

}  // namespace
}  // namespace device_model

using namespace device_model;

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  if (should_fail(__func__)) return fail_with_errno(ENOMEM);
  auto channel = std::make_unique<Channel>();
  if (channel->events.descriptor() < 0) return fail_with_errno(errno);
  channel->context = context;
  channel->fd = channel->events.descriptor();
  channel->number = channel->events.call(command::Identify{});
  ++static_cast<Context*>(context)->users;
  return channel.release();
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const std::unique_ptr<Channel> own{static_cast<Channel*>(channel)};
  require(own->users == 0, "a completion channel is destroyed before its CQs");
  --get_context(channel).users;
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int /*comp_vector*/) {
  if (should_fail(__func__)) return fail_with_errno(ENOMEM);
  require(cqe > 0 && cqe <= get_profile().limits.max_cqe, "a CQ exceeds max_cqe");
  auto cq = std::make_unique<Cq>();
  cq->context = context;
  cq->channel = channel;
  cq->cq_context = cq_context;
  cq->cqe = cqe;
  cq->ring.reset(static_cast<Completion*>(std::calloc(cqe, sizeof(Completion))));
  if (!cq->ring) return fail_with_errno(ENOMEM);
  Context& own = get_context(cq.get());
  const std::lock_guard guard{own.lock};
  const Number events = channel != nullptr ? static_cast<Channel*>(channel)->number : 0;
  cq->handle = own.commands.call(
      command::MakeCq{cq->ring.get(), &cq->produced, static_cast<uint32_t>(cqe), events});
  own.cqs[cq->handle] = cq.get();
  ++own.users;
  if (channel != nullptr) ++static_cast<Channel*>(channel)->users;
  return cq.release();
}

int ibv_destroy_cq(ibv_cq* cq) {
  const std::unique_ptr<Cq> own{static_cast<Cq*>(cq)};
  require(own->users == 0, "a CQ is destroyed before its queue pairs");
  require(own->unacknowledged == 0, "a CQ is destroyed with an unacknowledged event");
  Context& context = get_context(cq);
  const std::lock_guard guard{context.lock};
  context.commands.call(command::Destroy{Kind::cq, cq->handle});
  context.cqs.erase(cq->handle);
  --context.users;
  if (cq->channel != nullptr) --static_cast<Channel*>(cq->channel)->users;
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  Context& context = get_context(channel);
  for (Event event{}; static_cast<Channel*>(channel)->events.read_event(event);) {
    const std::lock_guard guard{context.lock};
    const auto found = context.cqs.find(event.subject);
    if (found == context.cqs.end()) continue;
    ++found->second->unacknowledged;
    *cq = found->second;
    *cq_context = found->second->cq_context;
    return 0;
  }
  return -1;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) {
  require((static_cast<Cq*>(cq)->unacknowledged -= static_cast<int>(nevents)) >= 0,
          "more events are acknowledged than were taken");
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  auto& own = *static_cast<Context*>(context);
  for (Event raw{}; own.events.read_event(raw);) {
    const std::lock_guard guard{own.lock};
    const auto found = own.qps.find(raw.subject);
    if (found == own.qps.end()) continue;
    if (raw.type == IBV_EVENT_QP_LAST_WQE_REACHED) {
      found->second->has_last_wqe_event = true;
      if (device_model_controls.suppress_last_wqe_event) continue;
    }
    ++found->second->unacknowledged;
    *event = {{.qp = found->second}, raw.type};
    return 0;
  }
  return -1;
}

void ibv_ack_async_event(ibv_async_event* event) {
  --static_cast<Qp*>(event->element.qp)->unacknowledged;
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  const ibv_device_attr& limits = get_profile().limits;
  if (limits.max_srq == 0) return fail_with_errno(EOPNOTSUPP);
  const ibv_srq_attr& size = srq_init_attr->attr;
  require(std::cmp_less_equal(size.max_wr, limits.max_srq_wr) &&
              std::cmp_less_equal(size.max_sge, limits.max_srq_sge),
          "an SRQ exceeds max_srq_wr or max_srq_sge");
  auto srq = std::make_unique<Srq>();
  srq->context = pd->context;
  srq->pd = pd;
  srq->size = size;
  const std::lock_guard guard{get_context(pd).lock};
  srq->handle = get_context(pd).commands.call(command::MakeSrq{pd});
  ++static_cast<Domain*>(pd)->users;
  return srq.release();
}

int ibv_destroy_srq(ibv_srq* srq) {
  const std::unique_ptr<Srq> own{static_cast<Srq*>(srq)};
  require(own->users == 0, "an SRQ is destroyed before its queue pairs");
  const std::lock_guard guard{get_context(srq).lock};
  get_context(srq).commands.call(command::Destroy{Kind::srq, srq->handle});
  --static_cast<Domain*>(srq->pd)->users;
  return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  if (should_fail(__func__)) return fail_with_errno(ENOMEM);
  const ibv_qp_init_attr& requested = *qp_init_attr;
  if (const int error = check_new_queue_pair(requested)) return fail_with_errno(error);
  auto qp = std::make_unique<Qp>();
  qp->context = pd->context;
  qp->pd = pd;
  qp->send_cq = requested.send_cq;
  qp->recv_cq = requested.recv_cq;
  qp->srq = requested.srq;
  qp->qp_type = requested.qp_type;
  // A device may round its queues up, but need not, so these are exactly as requested.
  qp->size = requested.cap;
  Context& context = get_context(pd);
  const std::lock_guard guard{context.lock};
  qp->generation = ++context.last_generation;
  qp->qp_num = context.commands.call(command::MakeQp{pd, qp->qp_type, qp->send_cq->handle,
                                                     qp->recv_cq->handle,
                                                     qp->srq != nullptr ? qp->srq->handle : 0});
  context.qps[qp->qp_num] = qp.get();
  adjust_use_counts(*qp, 1);
  return qp.release();
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  if (should_fail(__func__)) return ENOMEM;
  auto& own = *static_cast<Qp*>(qp);
  require(own.modifiers++ == 0, "a queue pair is modified by two threads at once");
  const auto modify = [&]() -> int {
    const ibv_device_attr& limits = get_profile().limits;
    if (attr_mask != (IBV_QP_STATE | get_required_attributes(qp->qp_type, attr->qp_state)))
      return EINVAL;
    if ((attr_mask & IBV_QP_AV) != 0) {
      require(attr->max_dest_rd_atomic <= limits.max_qp_rd_atom &&
                  attr->max_rd_atomic <= limits.max_qp_init_rd_atom,
              "a queue pair exceeds the device's max_qp_rd_atom");
      require(attr->path_mtu <= get_profile().mtu, "a path's MTU exceeds the port's");
      if (const int error = resolve_address(qp->context, attr->ah_attr, true)) return error;
    }
    if ((attr_mask & IBV_QP_TIMEOUT) != 0) device_model_controls.last_ack_timeout = attr->timeout;
    Context& context = get_context(qp);
    const std::lock_guard guard{context.lock};
    const bool reset = attr->qp_state == IBV_QPS_RESET;
    const uint64_t generation = reset ? ++context.last_generation : own.generation;
    const uint16_t pkey =
        (attr_mask & IBV_QP_PKEY_INDEX) != 0 ? context.pkeys.at(attr->pkey_index) : 0;
    const int64_t result =
        context.commands.call(command::ModifyQp{qp->qp_num, attr_mask, *attr, generation, pkey});
    if (result != 0) return static_cast<int>(-result);
    if (reset) drop_requests(own);
    own.generation = generation;
    qp->state = attr->qp_state;
    return 0;
  };
  const int error = modify();
  --own.modifiers;
  return error;
}

int ibv_destroy_qp(ibv_qp* qp) {
  const std::unique_ptr<Qp> own{static_cast<Qp*>(qp)};
  Context& context = get_context(qp);
  const std::lock_guard guard{context.lock};
  require(own->modifiers == 0, "a queue pair is destroyed while it is being modified");
  require(own->unacknowledged == 0, "a queue pair is destroyed with an unacknowledged event");
  require(qp->srq == nullptr || qp->state < IBV_QPS_RTR || own->has_last_wqe_event,
          "a queue pair is destroyed before its last receive from the SRQ");
  context.commands.call(command::Destroy{Kind::qp, qp->qp_num});
  drop_requests(*own);
  context.qps.erase(qp->qp_num);
  adjust_use_counts(*qp, -1);
  return 0;
}
