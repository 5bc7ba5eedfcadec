#include "link/address_handle_cache.h"

#include <cerrno>

#include "base/log.h"

namespace dapple {
namespace {

// The kernel retries ARP for a second. Caching the failure keeps a dead host from occupying a
// thread continuously, and still finds a host that comes up during a connection attempt.
constexpr Duration failure_cache_time = 2s;
// Responses to unconnected senders create entries that are never erased. This bound is far above
// any job's peer count.
constexpr size_t max_cached_peer_count = 1 << 18;

/// Returns an errno.
int create_handle(ibv_pd& domain, AddressHandleEntry& ah_entry) {
  ibv_ah_attr attributes = ah_entry.attributes;
  errno = 0;
  ah_entry.handle.reset(ibv_create_ah(&domain, &attributes));
  if (ah_entry.handle) return 0;
  return errno != 0 ? errno : EHOSTUNREACH;  // mlx5 sets none when its own ARP fails.
}

}  // namespace

ibv_ah_attr make_ah_attributes(const TransportAddress& peer, const Port& port,
                               const Options& options) {
  ibv_ah_attr attributes{};
  attributes.dlid = peer.lid;
  attributes.sl = port.service_level;
  attributes.port_num = port.number;
  const bool uses_grh = port.needs_grh || peer.needs_grh || options.global_routing;
  if (port.fabric != Fabric::infiniband || (uses_grh && !peer.ip.empty())) {
    attributes.is_global = 1;
    const Ip gid = port.fabric == Fabric::efa ? get_efa_gid(peer.ip) : peer.ip;
    std::ranges::copy(gid.bytes, attributes.grh.dgid.raw);
    attributes.grh.sgid_index = port.gid_index;
    attributes.grh.hop_limit = options.hop_limit;
    attributes.grh.traffic_class = port.traffic_class;
  }
  return attributes;
}

bool may_block(const ibv_ah_attr& attributes, const Port& port) {
  return port.fabric == Fabric::roce && Ip{std::to_array(attributes.grh.dgid.raw)} != port.gid;
}

AddressHandleCache::AddressHandleCache(
    ibv_pd& domain, const Port& port, const Options& options, BlockingCalls& calls,
    std::function<void(const std::shared_ptr<AddressHandleEntry>&)> on_resolved)
    : domain_{domain},
      port_{port},
      options_{options},
      calls_{calls},
      on_resolved_{std::move(on_resolved)} {}

AddressHandleCache::HostKey AddressHandleCache::make_host_key(const ibv_ah_attr& attributes) {
  return {Ip{std::to_array(attributes.grh.dgid.raw)}, attributes.dlid, attributes.grh.sgid_index};
}

const std::shared_ptr<AddressHandleEntry>& AddressHandleCache::find_or_create(
    const TransportAddress& peer) {
  const ibv_ah_attr attributes = make_ah_attributes(peer, port_, options_);
  const auto is_usable = [&](const std::shared_ptr<AddressHandleEntry>& ah_entry) {
    return ah_entry && make_host_key(ah_entry->attributes) == make_host_key(attributes) &&
           (ah_entry->state != AddressHandleEntry::State::failed ||
            Clock::now() < ah_entry->retry_at);
  };
  if (const auto found = by_peer_.find(peer); found != by_peer_.end() && is_usable(found->second)) {
    return found->second;
  }
  if (by_peer_.size() >= max_cached_peer_count) drop_idle_entries();
  if (by_host_.size() > 2 * (by_peer_.size() + failures_.size() + 8)) {
    std::erase_if(by_host_, [](const auto& entry) { return entry.second.expired(); });
  }
  std::shared_ptr<AddressHandleEntry> ah_entry = by_host_[make_host_key(attributes)].lock();
  if (!is_usable(ah_entry))
    by_host_[make_host_key(attributes)] = ah_entry = create_entry(attributes, peer);
  return by_peer_[peer] = std::move(ah_entry);
}

std::shared_ptr<AddressHandleEntry> AddressHandleCache::create_entry(const ibv_ah_attr& attributes,
                                                                     const TransportAddress& peer) {
  const CancelDisableGuard no_cancel;
  auto ah_entry = std::make_shared<AddressHandleEntry>();
  ah_entry->attributes = attributes;
  if (!may_block(attributes, port_)) {
    int error = create_handle(domain_, *ah_entry);
    if (error == ENOMEM) {
      drop_idle_entries();
      error = create_handle(domain_, *ah_entry);
    }
    finish_resolution(ah_entry, error, peer);
    return ah_entry;
  }
  const auto submitted = calls_.submit(
      BlockingCalls::Priority::low,
      [&domain = domain_, ah_entry] { return create_handle(domain, *ah_entry); },
      [table = std::weak_ptr{self_}, ah_entry, peer](int error) {
        const auto self = table.lock();
        if (!self) return;
        // Free handles for the next attempt.
        if (error == ENOMEM) (*self)->drop_idle_entries();
        (*self)->finish_resolution(ah_entry, error, peer);
        if ((*self)->on_resolved_) (*self)->on_resolved_(ah_entry);
      });
  if (!submitted) {
    log::warn("{}", submitted.error().message);
    finish_resolution(ah_entry, EAGAIN, peer);
  }
  return ah_entry;
}

void AddressHandleCache::finish_resolution(const std::shared_ptr<AddressHandleEntry>& ah_entry,
                                           int error, const TransportAddress& peer) {
  ah_entry->state =
      error == 0 ? AddressHandleEntry::State::ready : AddressHandleEntry::State::failed;
  if (error == 0) return;
  // A lack of resources says nothing about the host, so the next datagram tries again.
  if (error != ENOMEM && error != EAGAIN) {
    const Time now = Clock::now();
    ah_entry->retry_at = now + failure_cache_time;
    while (!failures_.empty() && failures_.front()->retry_at <= now) failures_.pop_front();
    failures_.push_back(ah_entry);
  }
  log::warn("{}: no route to {}: {}", port_.device, peer.to_string(), get_errno_text(error));
}

void AddressHandleCache::drop_idle_entries() {
  std::erase_if(by_peer_, [](const auto& entry) {
    return entry.second->state != AddressHandleEntry::State::resolving;
  });
}

void AddressHandleCache::forget_all() {
  by_peer_.clear();
  by_host_.clear();
  failures_.clear();
}

std::vector<Ip> AddressHandleCache::find_gids(uint16_t lid) const {
  std::vector<Ip> gids;
  for (const auto& [host, ah_entry] : by_host_) {
    if (host.lid == lid && !host.gid.empty()) gids.push_back(host.gid);
  }
  return gids;
}

}  // namespace dapple
