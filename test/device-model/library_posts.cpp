// Posts and polls.
#include <cerrno>
#include <cstring>
#include <vector>

#include "library.h"

namespace device_model {
namespace {

std::span<const ibv_sge> get_segments(const auto& request, uint32_t max_count) {
  require(static_cast<uint32_t>(request.num_sge) <= max_count, "a post has too many segments");
  const std::span segments{request.sg_list, static_cast<size_t>(request.num_sge)};
  for (const ibv_sge& segment : segments) {
    require(segment.length != 0, "a segment of length 0 means 2 GiB");
  }
  return segments;
}

void reserve_cq_entry(ibv_cq* cq) {
  require(++static_cast<Cq*>(cq)->reserved_entry_count <= cq->cqe,
          "a CQ would overrun if its queue pairs failed");
}

/// Frees the slots of all sends but the newest `kept`.
void retire_sends(Qp& qp, size_t kept) {
  for (; qp.sends.size() > kept; qp.sends.pop_front()) {
    if (qp.sends.front() != nullptr) --qp.sends.front()->users;
    --static_cast<Cq*>(qp.send_cq)->reserved_entry_count;
  }
}

/// Returns an errno for a request that the driver rejects.
int check_send(const Qp& qp, const ibv_send_wr& request) {
  const Profile& profile = get_profile();
  require(qp.state >= IBV_QPS_RTS, "a send is posted to a queue pair that is not ready");
  require(qp.sends.size() < qp.size.max_send_wr, "a send queue overruns");
  if (qp.qp_type == IBV_QPT_UD && request.opcode != IBV_WR_SEND) return EINVAL;
  // `efa_post_send_validate`
  if (profile.link_layer == LinkLayer::efa &&
      (request.send_flags & ~IBV_SEND_INLINE) != IBV_SEND_SIGNALED) {
    return EINVAL;
  }
  if (request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
      request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    require(profile.limits.atomic_cap != IBV_ATOMIC_NONE, "the device has no atomics");
    require(request.num_sge == 1 && request.sg_list->length == 8,
            "an atomic's result is not 8 bytes");
  }
  require(request.opcode != IBV_WR_RDMA_READ || request.num_sge <= profile.limits.max_sge_rd,
          "a read has too many segments");
  return 0;
}

std::vector<std::byte> get_payload(const Qp& qp, const ibv_send_wr& request) {
  if (request.opcode == IBV_WR_BIND_MW || request.opcode == IBV_WR_LOCAL_INV) return {};
  const auto segments = get_segments(request, qp.size.max_send_sge);
  if ((request.send_flags & IBV_SEND_INLINE) == 0) {
    return {std::as_bytes(segments).begin(), std::as_bytes(segments).end()};
  }
  require(request.opcode < IBV_WR_RDMA_READ || request.opcode == IBV_WR_SEND_WITH_INV,
          "a read or an atomic is inline");
  std::vector<std::byte> bytes;
  for (const ibv_sge& segment : segments) {
    const auto* start = reinterpret_cast<const std::byte*>(segment.addr);  // NOLINT(*-int-to-ptr)
    bytes.insert(bytes.end(), start, start + segment.length);
  }
  require(bytes.size() <= qp.size.max_inline_data, "inline data exceeds max_inline_data");
  return bytes;
}

int post_send(ibv_qp* base, ibv_send_wr* list, ibv_send_wr** bad_request) {
  auto& qp = *static_cast<Qp*>(base);
  Context& context = get_context(base);
  const std::lock_guard guard{context.lock};
  for (ibv_send_wr* request = list; request != nullptr; request = request->next) {
    if (const int error = check_send(qp, *request)) {
      *bad_request = request;
      return error;
    }
    command::PostSend post{qp.qp_num, ++qp.sends_posted, {}, {}, 0, 0};
    std::memcpy(&post.request, request, sizeof *request);
    std::vector<std::byte> payload = get_payload(qp, *request);
    AddressHandle* ah_attr = nullptr;
    if (qp.qp_type == IBV_QPT_UD) {
      ah_attr = static_cast<AddressHandle*>(request->wr.ud.ah);
      require(ah_attr->pd == qp.pd, "an address handle is of another protection domain");
      ++ah_attr->users;
      post.ah_attr = ah_attr->ah_attr;
      if (device_model_controls.corrupt_next_datagram.exchange(false)) {
        post.request.send_flags &= ~IBV_SEND_INLINE;
        payload.assign(sizeof(ibv_sge), std::byte{0xff});
      }
    } else if (request->opcode == IBV_WR_BIND_MW) {
      require(request->bind_mw.bind_info.mr != nullptr,
              "a bind names no region, which mlx4 reads even to unbind");
      post.bind_region = request->bind_mw.bind_info.mr->lkey;
      post.bind_window = request->bind_mw.mw->handle;
    }
    reserve_cq_entry(qp.send_cq);
    qp.sends.push_back(ah_attr);
    context.commands.call(post, payload);
  }
  return 0;
}

int bind_window(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  ibv_send_wr request{};
  request.wr_id = bind->wr_id;
  request.opcode = IBV_WR_BIND_MW;
  request.send_flags = bind->send_flags;
  request.bind_mw = {window, ibv_inc_rkey(window->rkey), bind->bind_info};
  ibv_send_wr* bad_request = nullptr;
  const int error = post_send(qp, &request, &bad_request);
  if (error == 0) window->rkey = request.bind_mw.rkey;
  return error;
}

/// Returns how many it has posted.
uint32_t post_receives(Context& context, command::PostReceives queue, const ibv_recv_wr* list,
                       uint32_t max_segment_count) {
  std::vector<ibv_sge> words;
  uint32_t count = 0;
  for (const ibv_recv_wr* request = list; request != nullptr; request = request->next, ++count) {
    const auto segments = get_segments(*request, max_segment_count);
    words.push_back({request->wr_id, static_cast<uint32_t>(segments.size()), 0});
    words.insert(words.end(), segments.begin(), segments.end());
  }
  const auto payload = std::as_bytes(std::span{words});
  require(payload.size() <= max_payload_size, "this model takes no list of receives that long");
  context.commands.call(queue, payload);
  return count;
}

int post_recv(ibv_qp* base, ibv_recv_wr* list, ibv_recv_wr** /*bad_request*/) {
  auto& qp = *static_cast<Qp*>(base);
  const std::lock_guard guard{get_context(base).lock};
  require(qp.state != IBV_QPS_RESET && qp.srq == nullptr, "this queue pair takes no receive");
  const uint32_t count =
      post_receives(get_context(base), {qp.qp_num, false}, list, qp.size.max_recv_sge);
  require((qp.receives += count) <= qp.size.max_recv_wr, "a receive queue overruns");
  for (uint32_t i = 0; i < count; ++i) reserve_cq_entry(qp.recv_cq);
  return 0;
}

int post_srq_recv(ibv_srq* base, ibv_recv_wr* list, ibv_recv_wr** /*bad_request*/) {
  auto& srq = *static_cast<Srq*>(base);
  const std::lock_guard guard{get_context(base).lock};
  srq.receives += post_receives(get_context(base), {srq.handle, true}, list, srq.size.max_sge);
  require(srq.receives <= srq.size.max_wr, "an SRQ overruns");
  return 0;
}

/// Frees the completion's slots. False if its queue pair has been reset or destroyed since, for
/// which mlx4 and mlx5 remove it.
bool release_slots(Context& context, const Completion& entry) {
  const auto found = context.qps.find(entry.wc.qp_num);
  if (found == context.qps.end() || found->second->generation != entry.generation) return false;
  Qp& qp = *found->second;
  if (entry.sequence != 0) {
    retire_sends(qp, qp.sends_posted - entry.sequence);
  } else if (qp.srq != nullptr) {
    --static_cast<Srq*>(qp.srq)->receives;
  } else {
    --qp.receives;
    --static_cast<Cq*>(qp.recv_cq)->reserved_entry_count;
  }
  return true;
}

int poll_cq(ibv_cq* base, int max_count, ibv_wc* completions) {
  auto& cq = *static_cast<Cq*>(base);
  if (cq.consumed == cq.produced) return 0;
  const std::lock_guard guard{get_context(base).lock};
  int count = 0;
  for (; count < max_count && cq.consumed < cq.produced; ++cq.consumed) {
    const Completion entry = cq.ring.get()[cq.consumed % cq.cqe];
    require(cq.produced - cq.consumed <= static_cast<uint64_t>(cq.cqe), "a CQ has overrun");
    if (release_slots(get_context(base), entry)) completions[count++] = entry.wc;
  }
  return count;
}

int arm_cq(ibv_cq* cq, int solicited_only) {
  // `efa_arm_cq`
  if (solicited_only != 0 && get_profile().link_layer == LinkLayer::efa) return EOPNOTSUPP;
  const std::lock_guard guard{get_context(cq).lock};
  get_context(cq).commands.call(command::ArmCq{cq->handle, solicited_only != 0});
  return 0;
}

}  // namespace

void drop_requests(Qp& qp) {
  retire_sends(qp, 0);
  static_cast<Cq*>(qp.recv_cq)->reserved_entry_count -= static_cast<int>(qp.receives);
  qp.receives = 0;
}

void add_data_path(ibv_context_ops& operations) {
  operations.post_send = post_send;
  operations.post_recv = post_recv;
  operations.post_srq_recv = post_srq_recv;
  operations.poll_cq = poll_cq;
  operations.req_notify_cq = arm_cq;
  if (get_profile().allocates_windows) operations.bind_mw = bind_window;
}

}  // namespace device_model
