#pragma once

#include "cm/data_path.h"
#include "cm/peers/peers.h"

namespace dapple {

/// The software engine over shared-memory rings, to IAs of this user on this host.
///
/// `LocalPeerTable` finds those IAs and owns the rings. It is shm::LocalPeers, or the simulation's
/// class with the same members.
template <class LocalPeerTable>
class ShmPath final : public cm::DataPath {
 public:
  explicit ShmPath(LocalPeerTable& local_peers)
      : cm::DataPath{{.id = Path::shm,
                      .name = "shm",
                      .connections = &Counters::connections_shm,
                      .reports_death = true}},
        local_peers_{local_peers} {}

  /// A local peer is attached even if no channel will use the rings. They also carry single
  /// datagrams, and its socket reports its death at once.
  void attach_peer(cm::Peer& peer) override {
    if (!std::exchange(peer.is_local_attach_attempted, true))
      local_peers_.attach(peer.peer_address);
  }

  bool add_to_offer(const LocalEnd& local, cm::Peer& peer) override {
    local.offer.ring_id = local_peers_.get_ring_id(peer.peer_address);
    return local.offer.ring_id != 0 && !cm::is_srq_on_device(local.queues);
  }

  Suitability get_suitability(const EndpointQueues& queues, const cm::Offer& request) override {
    const bool is_usable =
        !cm::is_srq_on_device(queues) && local_peers_.has_rings(get_local_ring_id(request));
    return is_usable ? Suitability::possible : Suitability::impossible;
  }

  Result<Opened> open(const LocalEnd& local, const RemoteEnd& remote,
                      OpenObserver& /*opener*/) override {
    const uint64_t ring_id =
        local.is_active_side ? local.offer.ring_id : get_local_ring_id(remote.offer);
    local.channel.reset();
    local.channel =
        local_peers_.open_channel(ring_id, local.queues, local.observer, {local.id, remote.id});
    if (!local.channel) return fail(DAT_INVALID_STATE, DAT_NO_SUBTYPE, "the local peer has exited");
    return Opened::now;
  }

  bool can_reach(const TransportAddress& peer_address) override {
    local_peers_.attach(peer_address);
    return local_peers_.get_ring_id(peer_address) != 0;
  }

  [[nodiscard]] bool is_drained() const override { return local_peers_.is_drained(); }

 private:
  /// The ids of the two ends of a pair of rings differ in the last bit.
  static uint64_t get_local_ring_id(const cm::Offer& request) { return request.ring_id ^ 1; }

  LocalPeerTable& local_peers_;
};

}  // namespace dapple
