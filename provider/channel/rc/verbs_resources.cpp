#include "channel/rc/verbs_resources.h"

#include <array>

#include "channel/rc/verbs_channel.h"
#include "resource/regions.h"

namespace dapple::rc {
namespace {

// Sixteen completions are 768 bytes of stack, and spread the cost of a call to the driver.
constexpr int poll_batch = 16;
// This is enough for the queues of the first few endpoints of an MPI rank.
constexpr uint32_t min_cq_depth = 4096;

}  // namespace

VerbsResources::VerbsResources(const Port& port, const Options& options, Progress& progress,
                               DeviceEvents& events, BlockingCalls& calls)
    : PollSource{1},
      port_{port},
      options_{options},
      progress_{progress},
      events_{events},
      calls_{calls},
      verified_shapes_{{port.capabilities.send_depth, 1}},
      channel_{progress},
      destroy_queue_{progress.scheduler(), calls} {}

Result<void> VerbsResources::check_send_queue(uint32_t depth, uint32_t segments) {
  const QueueShape requested{depth + reserved_send_slots, std::max(segments, 1U)};
  const auto covers = [&](const QueueShape& verified) {
    return verified.depth >= requested.depth && verified.segments >= requested.segments;
  };
  if (std::ranges::any_of(verified_shapes_, covers)) return {};
  if (is_queue_pair_unsupported(*port_.context, IBV_QPT_RC,
                                {requested.depth, 1, requested.segments, 1, 0})) {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEP,
                "{} has no send queue for {} requests of {} segments each; lower max_request_dtos "
                "or max_request_iov",
                port_.device, depth, segments);
  }
  verified_shapes_.push_back(requested);
  return {};
}

AddressHandleCache& VerbsResources::get_ah_cache(const Zone& zone) {
  return ah_caches_.try_emplace(&zone, *zone.domain, port_, options_, calls_).first->second;
}

void VerbsResources::release_address_handles(const TransportAddress& peer) {
  for (auto& [zone, cache] : ah_caches_) cache.forget(peer);
}

void VerbsResources::clear_ah_caches() {
  for (auto& [zone, cache] : ah_caches_) cache.forget_all();
}

Result<VerbsResources::Queue*> VerbsResources::find_or_create_cq(uint32_t entries) {
  auto found = std::ranges::find_if(
      queues_, [&](const Queue& queue) { return queue.depth - queue.reserved >= entries; });
  if (found == queues_.end()) {
    const auto max_depth = static_cast<uint32_t>(port_.limits.max_cqe);
    if (entries > max_depth) {
      return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEVD,
                  "{}: an endpoint needs {} completions and the maximum CQ depth is {}; lower its "
                  "queue depths",
                  port_.device, entries, max_depth);
    }
    // Doubling keeps the CQs, and so the cost of a poll, few.
    const uint32_t doubled_depth = queues_.empty() ? min_cq_depth : 2 * queues_.back().depth;
    Queue& queue = queues_.emplace_back();
    queue.depth = std::clamp(doubled_depth - 1, entries, max_depth);
    if (auto created = channel_.create(queue, static_cast<int>(queue.depth)); !created) {
      queues_.pop_back();
      return forward_error(created);
    }
    if (queues_.size() == 1) progress_.add(*this);
    found = std::prev(queues_.end());
  }
  return &*found;
}

VerbsChannel* VerbsResources::find_channel(uint32_t qpn) const {
  const auto found = by_qpn_.find(qpn);
  return found == by_qpn_.end() ? nullptr : found->second;
}

int VerbsResources::poll(Queue& queue) {
  std::array<ibv_wc, poll_batch> completions;  // NOLINT(*-member-init)
  const int count = ibv_poll_cq(queue.cq.get(), poll_batch, completions.data());
  // A latency-bound program gets one completion per poll, which needs no loop.
  if (count == 1) {
    VerbsChannel::dispatch(*this, completions[0]);
    return 1;
  }
  if (count > 1) dispatch_batch(std::span{completions}.first(count));
  return count;
}

[[gnu::noinline, gnu::flatten]] void VerbsResources::dispatch_batch(
    std::span<const ibv_wc> completions) {
  for (const ibv_wc& completion : completions) VerbsChannel::dispatch(*this, completion);
}

[[gnu::flatten]] bool VerbsResources::poll() {
  return queues_.size() == 1 ? queues_.front().reserved != 0 && poll(queues_.front()) > 0
                             : poll_several();
}

[[gnu::noinline, gnu::flatten]] bool VerbsResources::poll_several() {
  bool worked = false;
  for (Queue& queue : queues_) worked |= queue.reserved != 0 && poll(queue) > 0;
  return worked;
}

void VerbsResources::drain(Queue& queue) {
  // Other queue pairs may keep it busy, but what was there at the start fits its depth.
  for (uint32_t taken = 0; taken <= queue.depth && poll(queue) == poll_batch;) taken += poll_batch;
}

void VerbsResources::arm() {
  for (Queue& queue : queues_) queue.arm();
}

}  // namespace dapple::rc
