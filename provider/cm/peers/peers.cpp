// Pairing, lookup and removal of peer records. keepalive.cpp decides when a peer is dead.
#include "cm/peers/peers.h"

#include <algorithm>

namespace dapple::cm {
namespace {

// An address has more than one record only just after a restart.
constexpr ptrdiff_t max_records_per_address = 4;

/// A probe, its response or a reset. `id` has the offset of the session id in a data packet.
struct ControlPacket {
  static constexpr uint8_t finished_flag = 1;  ///< Makes a response a finish notice.

  PacketType type;
  uint8_t flags;
  std::array<uint8_t, 2> reserved;
  Le32 id;
};
static_assert(offsetof(ControlPacket, id) == offsetof(rud::PacketHeader, session));

}  // namespace

Peers::Peers(Link& link, Scheduler& scheduler, Counters& counters, Random& random,
             const Options& options)
    : context_{link, scheduler, counters, options.is_completion_buffered},
      random_{random},
      keepalive_timeout_{options.keepalive_seconds * 1s} {}

Peer& Peers::create(const TransportAddress& peer_address) {
  if (by_id_.size() >= max_peer_count) throw std::bad_alloc{};
  const Time now = context_.scheduler.now();
  const uint32_t id = random_.draw_unused_id(by_id_);
  Peer& peer = by_id_.try_emplace(id, *this, peer_address, id, now).first->second;
  // This comes first, so that the record expires even if the next allocation fails.
  schedule_check(peer, now);
  by_address_.emplace(peer_address, &peer);
  return peer;
}

Peer& Peers::find_or_create(const TransportAddress& peer_address) {
  const Time now = context_.scheduler.now();
  const auto records = find_records(peer_address);
  // There are several records after a restart, and the one with the latest packet is current.
  const auto newest = std::ranges::min_element(
      records, {}, [&](const auto& entry) { return entry.second->liveness.get_idle_time(now); });
  if (newest == records.end()) return create(peer_address);
  newest->second->unused_since_ = never;
  return *newest->second;
}

Peer* Peers::pair(const TransportAddress& peer_address, uint32_t remote_id, uint32_t local_id,
                  uint32_t packet_size) {
  const auto [first, last] = by_address_.equal_range(peer_address);
  Peer* unpaired = nullptr;
  for (auto entry = first; entry != last; ++entry) {
    Peer& peer = *entry->second;
    if (local_id != 0 && local_id != peer.local_id) continue;
    if (peer.remote_id == remote_id) return pair(peer, remote_id, packet_size) ? &peer : nullptr;
    if (peer.remote_id == 0) unpaired = &peer;
  }
  if (unpaired == nullptr && local_id != 0) {
    send_control_packet(PacketType::reset, peer_address, local_id);
    return nullptr;
  }
  if (unpaired == nullptr) {
    // Either the older records of this address are dead, or the message is stale. A probe shows
    // which.
    for (auto entry = first; entry != last; ++entry) {
      send_control_packet(PacketType::probe, peer_address, entry->second->remote_id);
    }
    if (std::distance(first, last) >= max_records_per_address) return nullptr;
    unpaired = &create(peer_address);
  }
  return pair(*unpaired, remote_id, packet_size) ? unpaired : nullptr;
}

bool Peers::pair(Peer& peer, uint32_t remote_id, uint32_t packet_size) {
  if (remote_id == 0 || packet_size < rud::min_packet_size) return false;
  if (peer.remote_id == 0) {
    peer.remote_id = remote_id;
    peer.packet_size = std::min(packet_size, context_.link.mtu());
  }
  if (peer.remote_id != remote_id) return false;
  peer.liveness.on_packet_received(context_.scheduler.now());
  peer.unused_since_ = never;
  return true;
}

rud::Session& Peers::get_session(Peer& peer, AtomicUnit* atomics) {
  if (!peer.session) {
    const rud::SessionParameters parameters{peer.peer_address, peer.local_id, peer.remote_id,
                                            peer.packet_size};
    context_.link.add_session(peer.peer_address, peer.local_id, peer.remote_id);
    peer.session = std::make_unique<rud::Session>(context_, parameters, atomics);
  }
  return *peer.session;
}

void Peers::send_control_packet(PacketType type, const TransportAddress& to, uint32_t id,
                                uint8_t flags) {
  context_.link.send_single(to, bytes_of(ControlPacket{type, flags, {}, id}));
}

bool Peers::receive(const TransportAddress& from, Bytes packet) {
  if (packet.size() < sizeof(ControlPacket)) return false;
  const auto [type, flags, reserved, id] = load<ControlPacket>(packet.data());
  if (type == PacketType::reset) {
    on_reset(from, id);
    return true;
  }

  if (cached_peer_ == nullptr || cached_peer_->local_id != id) {
    const auto found = by_id_.find(id);
    cached_peer_ = found == by_id_.end() ? nullptr : &found->second;
  }
  if (cached_peer_ == nullptr || cached_peer_->peer_address != from) {
    ++context_.counters.dropped_unknown_connection;
    if (cached_peer_ == nullptr && type != PacketType::alive)
      send_control_packet(PacketType::reset, from, id);
    return true;
  }
  Peer& peer = *cached_peer_;
  peer.liveness.on_packet_received(context_.scheduler.now());
  if (type == PacketType::data || type == PacketType::ack) {
    // If there is no session, the reply that creates it has yet to arrive.
    return !peer.session || peer.session->receive(packet);
  }
  if (type == PacketType::probe && peer.remote_id != 0) {
    send_control_packet(PacketType::alive, from, peer.remote_id);
  }
  if (type == PacketType::alive && (flags & ControlPacket::finished_flag) != 0) {
    peer.has_finished = true;
  }
  return true;
}

void Peers::on_reset(const TransportAddress& from, uint32_t id) {
  for (const auto& [peer_address, peer] : find_records(from)) {
    if (peer->remote_id != id) continue;
    // This is the response of an unpaired IA to a probe, and shows that it is alive.
    if (id == 0) return peer->liveness.on_packet_received(context_.scheduler.now());
    return remove(*peer, PeerObserver::LossReason::session_reset);
  }
}

void Peers::remove(Peer& peer, PeerObserver::LossReason loss) {
  const auto [first, last] = by_address_.equal_range(peer.peer_address);
  const auto entry = std::find_if(first, last, [&](const auto& e) { return e.second == &peer; });
  if (entry != last) by_address_.erase(entry);
  context_.counters.peers_lost += peer.keepalive_user_count != 0 ? 1 : 0;
  while (!peer.observers.empty()) {
    PeerObserver& observer = peer.observers.front();
    observer.unlink();
    observer.on_peer_lost(loss);
  }
  context_.link.remove_session(peer.local_id);
  context_.link.forget_peer(peer.peer_address);
  cached_peer_ = nullptr;
  by_id_.erase(peer.local_id);
}

void Peers::remove_all(PeerObserver::LossReason loss) {
  for (auto next = by_id_.begin(); next != by_id_.end();) remove((next++)->second, loss);
}

bool Peers::is_drained() const {
  return std::ranges::all_of(by_id_, [](const auto& entry) {
    return !entry.second.session || entry.second.session->is_drained();
  });
}

void Peers::send_reset(const Peer& peer) {
  if (peer.remote_id != 0) send_control_packet(PacketType::reset, peer.peer_address, peer.local_id);
}

void Peers::reset_all_peers() {
  for (const auto& [id, peer] : by_id_) send_reset(peer);
}

void Peers::send_finish_notices() {
  for (const auto& [id, peer] : by_id_) {
    if (peer.remote_id == 0 || peer.observers.empty()) continue;
    send_control_packet(PacketType::alive, peer.peer_address, peer.remote_id,
                        ControlPacket::finished_flag);
  }
}

}  // namespace dapple::cm
