#include "test/sim/local_peers.h"

#include "test/sim/simulator.h"

namespace dapple::sim {

LocalPeers::LocalPeer::LocalPeer(Host& owner, Host& peer, uint64_t ring_id,
                                 std::shared_ptr<shm::Layout> memory)
    : host{owner},
      other{peer},
      id{ring_id},
      layout{std::move(memory)},
      session{*layout, static_cast<int>(id % 2), *this, owner.local_peers.budget_,
              soft::Context{owner.scheduler, owner.counters}},
      reads_rings_from{owner.simulator.now() + (id % 2 == 0 ? 5us : 0us)} {
  session.pipe().arm();
}

void LocalPeers::LocalPeer::ring_doorbell() {
  const Duration delay =
      host.simulator.draw_below(other.config().max_doorbell_delay / 1us + 1) * 1us;
  other.schedule_poll_by(host.simulator.now() + 1us + delay);
}
void LocalPeers::LocalPeer::on_datagram(Bytes datagram) {
  host.local_peers.datagrams_.emplace_back(other.local_address(),
                                           std::vector(std::from_range, datagram));
  host.scheduler.post_task(host.local_peers.delivery_);
}
void LocalPeers::LocalPeer::on_corrupt() {
  host.simulator.require(false, "a ring contains only the records that were written");
}

void LocalPeers::attach(const TransportAddress& peer) {
  Host* other = host_.simulator.find_host(peer);
  if (other == nullptr || !other->shares_memory() || !host_.shares_memory() ||
      get_ring_id(peer) != 0)
    return;
  const std::shared_ptr<shm::Layout> layout = shm::map_segment(shm::create_segment());
  const uint64_t id = host_.random() << 2 | 2;
  peers_.emplace_back(host_, *other, id, layout);
  other->local_peers.peers_.emplace_back(*other, host_, id + 1, layout);
}

uint64_t LocalPeers::get_ring_id(const TransportAddress& peer) const {
  const auto found = std::ranges::find(
      peers_, peer, [](const LocalPeer& each) { return each.other.local_address(); });
  return found != peers_.end() ? found->id : 0;
}

bool LocalPeers::has_rings(uint64_t id) {
  return std::ranges::count(peers_, id, &LocalPeer::id) != 0;
}

std::unique_ptr<Channel> LocalPeers::open_channel(uint64_t id, EndpointQueues& queues,
                                                  Channel::Observer& observer,
                                                  soft::ChannelIds ids) {
  const auto found = std::ranges::find(peers_, id, &LocalPeer::id);
  return found != peers_.end() ? found->session.open_channel(queues, observer, ids) : nullptr;
}

bool LocalPeers::is_drained() const {
  return std::ranges::all_of(peers_,
                             [](const LocalPeer& each) { return each.session.is_drained(); });
}

bool LocalPeers::send_datagram(const TransportAddress& peer, Bytes datagram) {
  const auto found = std::ranges::find(peers_, get_ring_id(peer), &LocalPeer::id);
  return host_.is_alive() && found != peers_.end() &&
         host_.simulator.now() >= found->reads_rings_from && found->session.send_datagram(datagram);
}

void LocalPeers::deliver_datagrams() {
  for (const auto& [from, datagram] : std::exchange(datagrams_, {}))
    host_.protocols->demultiplexer.on_datagram(from, datagram);
}

std::optional<uint64_t> LocalPeers::poll() {
  std::optional<uint64_t> bytes;
  for (LocalPeer& each : peers_) {
    shm::Pipe& pipe = each.session.pipe();
    const auto traffic = [&] { return pipe.reader().bytes_read() + pipe.writer().bytes_written(); };
    const uint64_t before = traffic();
    pipe.arm();
    if (!each.session.can_skip_poll() && each.session.poll())
      bytes = bytes.value_or(0) + traffic() - before;
  }
  return bytes;
}

void LocalPeers::hang_up() {
  for (const LocalPeer& each : peers_) {
    each.other.call_after(5us,
                          [&other = each.other, this] { other.local_peers.detach_peer(host_); });
  }
}

void LocalPeers::detach_peer(const Host& other) {
  peers_.remove_if([&](LocalPeer& each) {
    if (&each.other == &other) each.session.read_remaining();
    return &each.other == &other;
  });
  host_.protocols->peers.on_local_peer_hang_up(other.local_address());
}

}  // namespace dapple::sim
