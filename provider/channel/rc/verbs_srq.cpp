#include "channel/rc/verbs_srq.h"

#include <cerrno>

#include "channel/rc/verbs_channel.h"

namespace dapple::rc {

VerbsSrq::VerbsSrq(SharedReceives& shared, VerbsResources& resources, uint32_t depth)
    : shared_{shared},
      resources_{resources},
      depth_{depth},
      stride_{sizeof(Slot) + shared.waiting.max_segment_count() * sizeof(Segment)},
      slots_{std::make_unique_for_overwrite<std::byte[]>(depth * stride_)} {
  free_.reserve(depth);
  for (uint32_t i = 0; i < depth; ++i) free_.push_back(&slot(i));
}

/// Queue pairs in the destroy queue still reference the SRQ, and may complete its buffers.
VerbsSrq::~VerbsSrq() {
  for (uint32_t i = 0; i < depth_; ++i) slot(i).srq = nullptr;
  resources_.destroy_queue().release(std::move(srq_));
  resources_.destroy_queue().release(std::move(slots_));
}

std::shared_ptr<VerbsResources::Reservation> VerbsSrq::reserve_cq_entries(
    VerbsResources::Queue& queue) {
  std::shared_ptr<VerbsResources::Reservation> reservation = reservations_[&queue].lock();
  if (!reservation)
    reservations_[&queue] = reservation =
        std::make_shared<VerbsResources::Reservation>(queue, depth_);
  return reservation;
}

Result<VerbsSrq*> VerbsSrq::get_or_create(SharedReceives& shared, VerbsResources& resources) {
  const Port& port = resources.port();
  if (!shared.device_srq) {
    // A small SRQ gets extra capacity for a resize. Half of a CQ is left for requests.
    const uint32_t depth = std::min<uint32_t>({std::max(shared.waiting.depth(), 256U),
                                               static_cast<uint32_t>(port.limits.max_srq_wr),
                                               static_cast<uint32_t>(port.limits.max_cqe) / 2});
    auto srq = std::make_unique<VerbsSrq>(shared, resources, depth);
    ibv_srq_init_attr attributes{nullptr,
                                 {depth, std::max(shared.waiting.max_segment_count(), 1U), 0}};
    srq->srq_.reset(ibv_create_srq(shared.zone->domain, &attributes));
    if (!srq->srq_) return make_verbs_error("cannot create a shared receive queue", errno);
    shared.device_srq = std::move(srq);
    shared.device_srq->refill();
  }
  return static_cast<VerbsSrq*>(shared.device_srq.get());
}

bool VerbsSrq::post(Slot& slot) {
  ibv_recv_wr request{make_wr_id(&slot, Origin::shared), nullptr, slot.work.segments(),
                      slot.work.count};
  ibv_recv_wr* bad_request = nullptr;
  return ibv_post_srq_recv(srq_.get(), &request, &bad_request) == 0;
}

void VerbsSrq::refill() {
  while (!free_.empty() && !shared_.waiting.empty()) {
    Slot& slot = *free_.back();
    const WorkRequest& buffer = shared_.waiting.front();
    slot.srq = this;
    std::memcpy(&slot.work, &buffer, buffer.size_in_bytes());
    if (!post(slot)) return;
    free_.pop_back();
    shared_.waiting.pop();
  }
}

void VerbsSrq::release(Slot& slot) {
  free_.push_back(&slot);
  refill();
  shared_.check_low_mark();
}

void VerbsSrq::repost(Slot& slot) {
  if (!post(slot)) release(slot);
}

}  // namespace dapple::rc
