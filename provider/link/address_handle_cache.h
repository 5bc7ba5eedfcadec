// Address handles (AHs) and their attributes.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>

#include "address/address.h"
#include "device/port.h"
#include "link/blocking_calls.h"

namespace dapple {

ibv_ah_attr make_ah_attributes(const TransportAddress& peer, const Port& port,
                               const Options& options);

/// Whether a verbs call with these attributes may wait for ARP (`rdma_addr_find_l2_eth_by_grh`).
bool may_block(const ibv_ah_attr& attributes, const Port& port);

/// The address handle for one host. All peers on that host share it, since a device may have few:
/// Omni-Path has 65,535 for all its users together.
struct AddressHandleEntry {
  enum class State { resolving, ready, failed };

  ibv_ah_attr attributes;
  State state = State::resolving;
  /// Set when ready. A sender keeps a reference to the entry until its send completes.
  AddressHandle handle;
  Time retry_at{};  ///< Set when failed.
};

/// The address handles of one protection domain. Every member needs the IA's lock, and none blocks.
class AddressHandleCache {
 public:
  /// `on_resolved` is called when a resolving entry becomes ready or fails. `domain` must outlive
  /// the blocking calls that this submits, which may end after the cache is destroyed.
  AddressHandleCache(
      ibv_pd& domain, const Port& port, const Options& options, BlockingCalls& calls,
      std::function<void(const std::shared_ptr<AddressHandleEntry>&)> on_resolved = {});

  /// Finds or creates the entry for the host of `peer`. A failure is cached for
  /// `failure_cache_time`.
  const std::shared_ptr<AddressHandleEntry>& get_entry(const TransportAddress& peer) {
    const auto found = by_peer_.find(peer);
    const bool is_ready = found != by_peer_.end() &&
                          found->second->state == AddressHandleEntry::State::ready &&
                          !peer.needs_grh;
    return is_ready ? found->second : find_or_create(peer);
  }
  /// A host's address handle is freed once all its peers are forgotten and no send uses it.
  void forget(const TransportAddress& peer) { by_peer_.erase(peer); }
  /// Must follow a change of the port's own address, on which every handle depends.
  void forget_all();

  /// The GIDs of the cached hosts with this LID.
  [[nodiscard]] std::vector<Ip> find_gids(uint16_t lid) const;

 private:
  struct HostKey {
    bool operator==(const HostKey&) const = default;
    struct Hash {
      size_t operator()(const HostKey& key) const {
        return TransportAddress{key.gid, key.lid}.hash();
      }
    };

    Ip gid;  ///< Empty where there is no global route header.
    uint16_t lid;
    uint8_t local_gid_index;
  };
  static HostKey make_host_key(const ibv_ah_attr& attributes);

  const std::shared_ptr<AddressHandleEntry>& find_or_create(const TransportAddress& peer);
  std::shared_ptr<AddressHandleEntry> create_entry(const ibv_ah_attr& attributes,
                                                   const TransportAddress& peer);
  void finish_resolution(const std::shared_ptr<AddressHandleEntry>& ah_entry, int error,
                         const TransportAddress& peer);
  void drop_idle_entries();

  ibv_pd& domain_;
  const Port& port_;
  const Options& options_;
  BlockingCalls& calls_;
  std::function<void(const std::shared_ptr<AddressHandleEntry>&)> on_resolved_;
  std::unordered_map<TransportAddress, std::shared_ptr<AddressHandleEntry>, TransportAddress::Hash>
      by_peer_;
  std::unordered_map<HostKey, std::weak_ptr<AddressHandleEntry>, HostKey::Hash> by_host_;
  /// Keeps failed entries alive until `retry_at`, oldest first.
  std::deque<std::shared_ptr<AddressHandleEntry>> failures_;
  /// A blocking call has a weak copy of this, which expires when the cache is destroyed.
  std::shared_ptr<AddressHandleCache*> self_ = std::make_shared<AddressHandleCache*>(this);
};

}  // namespace dapple
