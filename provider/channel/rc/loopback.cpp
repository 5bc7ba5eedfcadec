#include "channel/rc/loopback.h"

#include <cerrno>

#include "base/log.h"

namespace dapple::rc {
namespace {

// A device takes two or three microseconds. After this time, a later poll takes the completion.
constexpr Duration max_completion_spin_time = 50us;
// A channel has one atomic running, and a thread one bind. Half of the queue is kept for binds,
// which cannot wait for a free slot.
constexpr uint32_t loopback_depth = 64;

}  // namespace

Result<Loopback::ZoneQueue*> Loopback::find_or_create_queue(const Zone& zone) {
  if (const auto found = zone_queues_.find(&zone); found != zone_queues_.end())
    return &found->second;
  const CancelDisableGuard no_cancel;
  const Port& port = resources_.port();
  ZoneQueue queue;
  auto results = RegisteredBuffer::make(*zone.domain, loopback_depth * sizeof(uint64_t));
  if (!results) return forward_error(results);
  queue.results = std::move(*results);
  queue.cq.reset(ibv_create_cq(port.context.get(), loopback_depth, nullptr, nullptr, 0));
  if (!queue.cq) return make_verbs_error("cannot create a completion queue", errno);
  ibv_qp_init_attr attributes{};
  attributes.send_cq = attributes.recv_cq = queue.cq.get();
  attributes.cap = {loopback_depth, 1, 1, 1, 0};
  attributes.qp_type = IBV_QPT_RC;
  auto qp = make_queue_pair(*zone.domain, attributes);
  if (!qp) return forward_error(qp);
  queue.qp = std::move(*qp);
  const RemoteQueuePair self_as_remote{make_transport_address(port, 0), queue.qp->qp_num,
                                       resources_.mtu(), resources_.reads_in()};
  if (const int error =
          connect_queue_pair(*queue.qp, make_connection_attributes(resources_, self_as_remote))) {
    return make_verbs_error("cannot connect the loopback queue pair", error);
  }
  return &zone_queues_.emplace(&zone, std::move(queue)).first->second;
}

void Loopback::advance(const Zone& zone, const Atomic& atomic,
                       const std::shared_ptr<DeviceOperation>& operation) {
  if (operation->state == DeviceOperation::State::unstarted) {
    if (const auto started = start_atomic(zone, atomic, operation); !started) {
      log::warn("an atomic failed: {}", started.error().message);
      operation->state = DeviceOperation::State::rejected;
    }
  }
  poll(zone, *operation);
}

/// Leaves the operation unstarted while the queue is full.
Result<void> Loopback::start_atomic(const Zone& zone, const Atomic& atomic,
                                    const std::shared_ptr<DeviceOperation>& operation) {
  const auto made = find_or_create_queue(zone);
  if (!made) return forward_error(made);
  ZoneQueue& queue = **made;
  if (queue.running.size() >= loopback_depth / 2) return {};
  Running running{operation};
  if (atomic.key == 0) {
    const CancelDisableGuard no_cancel;
    running.word.reset(register_program_memory(zone.domain, memory_at(atomic.address),
                                               sizeof(uint64_t),
                                               IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC));
    if (!running.word) return make_verbs_error("cannot register memory", errno);
  }
  const size_t slot = (queue.finished + queue.running.size()) % loopback_depth;
  ibv_sge result = queue.results.segment(slot * sizeof(uint64_t), sizeof(uint64_t));
  ibv_send_wr request{};
  request.sg_list = &result;
  request.num_sge = 1;
  request.opcode =
      atomic.op == Op::fetch_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
  request.send_flags = IBV_SEND_SIGNALED;
  request.wr.atomic = {atomic.address, atomic.operand, atomic.swap,
                       running.word ? running.word->rkey : atomic.key};
  queue.running.push_back(std::move(running));
  ibv_send_wr* bad_request = nullptr;
  if (const int error = ibv_post_send(queue.qp.get(), &request, &bad_request)) {
    queue.running.pop_back();
    return make_verbs_error("cannot use the loopback queue pair", error);
  }
  operation->state = DeviceOperation::State::running;
  return {};
}

Result<std::shared_ptr<DeviceOperation>> Loopback::start_bind(const Zone& zone,
                                                              const Binding& binding) {
  const auto made = find_or_create_queue(zone);
  if (!made) return forward_error(made);
  ZoneQueue& queue = **made;
  auto operation =
      std::make_shared<DeviceOperation>(DeviceOperation{DeviceOperation::State::running});
  queue.running.push_back({operation});
  const int error =
      queue.running.size() > loopback_depth ? ENOMEM : post_bind(*queue.qp, binding, 0, 0);
  if (error == 0) return operation;
  queue.running.pop_back();
  return make_verbs_error("cannot use the loopback queue pair", error);
}

void Loopback::poll(const Zone& zone, const DeviceOperation& awaited) {
  const auto found = zone_queues_.find(&zone);
  if (found == zone_queues_.end()) return;
  ZoneQueue& queue = found->second;
  const Time limit = Clock::now() + max_completion_spin_time;
  while (!awaited.finished() && !queue.running.empty()) {
    ibv_wc completion{};
    if (ibv_poll_cq(queue.cq.get(), 1, &completion) <= 0) {
      if (Clock::now() > limit) return;
      continue;
    }
    const CancelDisableGuard no_cancel;
    if (completion.status != IBV_WC_SUCCESS) {
      log::warn("the loopback queue pair has failed with status {}", int{completion.status});
      return forget(zone);
    }
    const size_t slot = queue.finished++ % loopback_depth;
    *queue.running.front().operation = {
        DeviceOperation::State::done,
        load<uint64_t>(queue.results.data() + slot * sizeof(uint64_t))};
    queue.running.pop_front();
  }
}

void Loopback::forget(const Zone& zone) {
  const auto removed = zone_queues_.extract(&zone);
  if (removed.empty()) return;
  for (const Running& each : removed.mapped().running)
    each.operation->state = DeviceOperation::State::rejected;
}

}  // namespace dapple::rc
