#pragma once

#include <list>
#include <memory>
#include <vector>

#include "address/address.h"
#include "channel/soft/shm/session.h"

namespace dapple::sim {

class Host;

/// Replaces shm::LocalPeers, with the real sessions and rings but no socket. A simulated host polls
/// only when something wakes it, so a missing doorbell shows as a hang.
class LocalPeers {
 public:
  explicit LocalPeers(Host& host) : host_{host} {}

  // For ShmPath.
  void attach(const TransportAddress& peer);
  [[nodiscard]] uint64_t get_ring_id(const TransportAddress& peer) const;
  bool has_rings(uint64_t id);
  std::unique_ptr<Channel> open_channel(uint64_t id, EndpointQueues& queues,
                                        Channel::Observer& observer, soft::ChannelIds ids);
  [[nodiscard]] bool is_drained() const;
  /// The link's local bypass.
  bool send_datagram(const TransportAddress& peer, Bytes datagram);

  /// Returns the bytes that have passed through the rings, or nothing if there was no work.
  std::optional<uint64_t> poll();
  /// Notifies each local peer, after a short delay, that this process has ended.
  void hang_up();

 private:
  struct LocalPeer final : shm::Session::Observer {
    LocalPeer(Host& owner, Host& peer, uint64_t ring_id, std::shared_ptr<shm::Layout> memory);
    void ring_doorbell() override;
    void on_datagram(Bytes datagram) override;
    void on_corrupt() override;

    Host& host;
    Host& other;
    uint64_t id;
    std::shared_ptr<shm::Layout> layout;
    shm::Session session;
    /// The side that has offered the rings learns after a short delay that the peer reads them.
    Time reads_rings_from;
  };

  void deliver_datagrams();
  void detach_peer(const Host& other);

  Host& host_;
  shm::RingBudget budget_;
  std::list<LocalPeer> peers_;
  std::vector<std::pair<TransportAddress, std::vector<std::byte>>> datagrams_;
  Task delivery_{Callback::to<&LocalPeers::deliver_datagrams>(this)};
};

}  // namespace dapple::sim
