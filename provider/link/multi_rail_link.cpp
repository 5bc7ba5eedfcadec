#include "link/multi_rail_link.h"

#include "base/log.h"

namespace dapple {
namespace {

// The list is retransmitted at intervals that double from PathTable::round_interval to 3.2 s.
constexpr uint8_t max_list_backoff_count = 6;

}  // namespace

/// Waits on every link, since the side that connects selects the path.
class MultiRailLink::StreamAcceptor final : public PendingStream {
 public:
  explicit StreamAcceptor(OnStream on_stream) : on_stream_{std::move(on_stream)} {}

  void add(Link& link, const StreamToken& token) {
    auto attempt = link.accept_stream(token, [this](std::unique_ptr<ByteStream> stream) {
      attempts_.clear();
      std::exchange(on_stream_, nullptr)(std::move(stream));
    });
    if (attempt) attempts_.push_back(std::move(attempt));
  }
  [[nodiscard]] bool empty() const { return attempts_.empty(); }

 private:
  OnStream on_stream_;
  std::vector<std::unique_ptr<PendingStream>> attempts_;
};

MultiRailLink::MultiRailLink(std::vector<Member> members, uint8_t primary_index,
                             Scheduler& scheduler, Counters& counters)
    : members_{std::move(members)},
      primary_index_{primary_index},
      primary_{*members_[primary_index].link},
      scheduler_{scheduler},
      counters_{counters} {
  local_address_ = primary_.local_address();
  mtu_ = primary_.mtu();
  truesize_ = primary_.truesize();
  segments_ = primary_.segments();
  for (const Member& member : members_) {
    const TransportAddress& address = member.link->local_address();
    member.link->set_receiver(receivers_.emplace_back(*this, addresses_.size()));
    addresses_.push_back(
        {address.ip, static_cast<uint16_t>(address.qpn), member.nic_index, member.prefix_length});
  }
}

MultiRailLink::~MultiRailLink() {
  for (Member& member : members_) {
    if (member.link.get() != &primary_) member.link.reset();
  }
}

MultiRailLink::Peer* MultiRailLink::find_peer(const TransportAddress& address) const {
  if (cached_peer_ != nullptr && cached_peer_->address == address) return cached_peer_;
  const auto found = peers_by_address_.find(address);
  if (found == peers_by_address_.end()) return nullptr;
  if (found->second->address == address) cached_peer_ = found->second;
  return found->second;
}

MultiRailLink::Peer* MultiRailLink::find_multipath_peer(const TransportAddress& address) const {
  Peer* peer = find_peer(address);
  return peer != nullptr && peer->paths && peer->address == address ? peer : nullptr;
}

void MultiRailLink::add_session(const TransportAddress& peer, uint32_t local_id,
                                uint32_t remote_id) {
  // Traffic within a host uses no NIC.
  if (std::ranges::contains(addresses_, peer.ip, &RailAddress::ip)) return;
  Peer& added = peers_.try_emplace(local_id, *this, peer, local_id, remote_id).first->second;
  cached_peer_ = nullptr;
  peers_by_address_[peer] = &added;
  scheduler_.schedule_timer(added.timer, scheduler_.now());
}

void MultiRailLink::remove_session(uint32_t local_id) {
  const auto found = peers_.find(local_id);
  if (found == peers_.end()) return;
  const Peer& peer = found->second;
  const auto erase_address = [&](const TransportAddress& address) {
    const auto entry = peers_by_address_.find(address);
    if (entry != peers_by_address_.end() && entry->second == &peer) peers_by_address_.erase(entry);
  };
  erase_address(peer.address);
  if (peer.paths) {
    for (const RailPath& path : peer.paths->get_paths()) erase_address(path.remote_address);
    for (size_t rail_index = 0; rail_index < max_rail_count; ++rail_index) {
      if (!peer.is_failure_logged[rail_index]) continue;
      --failed_peer_counts_[get_member(*peer.paths, rail_index).nic_index];
    }
  }
  cached_peer_ = nullptr;
  peers_.erase(found);
}

MultiRailLink::Route MultiRailLink::select_route(Peer* peer, const TransportAddress& to) {
  if (peer == nullptr || peer->paths->uses_primary_path()) return {primary_, to};
  if (peer->paths->is_reprobe_due(scheduler_.now())) start_probing(*peer, /*is_induced=*/false);
  const RailPath& path = peer->paths->get_datagram_path();
  return {*members_[path.local_index].link, path.remote_address};
}

void MultiRailLink::send(const TransportAddress& to, Bytes datagrams, size_t size) {
  Peer* peer = find_multipath_peer(to);
  if (peer != nullptr && expects_response(datagrams)) {
    peer->is_response_pending = true;
    if (!peer->timer.is_linked()) {
      scheduler_.schedule_timer(peer->timer, scheduler_.now() + PathTable::round_interval);
    }
  }
  const Route route = select_route(peer, to);
  route.link.send(route.address, datagrams, size);
}

Link::SendResult MultiRailLink::try_send(const TransportAddress& to, Bytes datagrams, size_t size) {
  const Route route = select_route(find_multipath_peer(to), to);
  if (!segments_) route.link.stop_segmenting();
  const SendResult result = route.link.try_send(route.address, datagrams, size);
  segments_ = primary_.segments() && segments_;
  return result;
}

uint32_t MultiRailLink::route_mtu(const TransportAddress& peer) {
  const Route route = select_route(find_multipath_peer(peer), peer);
  return route.link.route_mtu(route.address);
}

std::unique_ptr<PendingStream> MultiRailLink::accept_stream(const StreamToken& token,
                                                            OnStream on_stream) try {
  auto acceptor = std::make_unique<StreamAcceptor>(std::move(on_stream));
  for (const Member& member : members_) acceptor->add(*member.link, token);
  return acceptor->empty() ? nullptr : std::move(acceptor);
} catch (const std::bad_alloc&) {
  return nullptr;
}

std::unique_ptr<PendingStream> MultiRailLink::connect_stream(const TransportAddress& peer,
                                                             uint8_t rail_index,
                                                             const StreamToken& token,
                                                             OnStream on_stream) {
  const Peer* found = find_multipath_peer(peer);
  if (found == nullptr) return primary_.connect_stream(peer, 0, token, std::move(on_stream));
  const RailPath* path = found->paths->find_stream_path(rail_index);
  if (path == nullptr) return nullptr;
  return members_[path->local_index].link->connect_stream(path->remote_address, 0, token,
                                                          std::move(on_stream));
}

const MultiRailLink::Member& MultiRailLink::get_member(const PathTable& paths,
                                                       uint8_t rail_index) const {
  const auto path = std::ranges::find(paths.get_paths(), rail_index, &RailPath::rail_index);
  return members_[path->local_index];
}

RailStatuses MultiRailLink::get_rails(const TransportAddress& peer) const {
  RailStatuses rails;
  const Peer* found = find_multipath_peer(peer);
  if (found == nullptr) return rails;
  const PathTable& paths = *found->paths;
  for (size_t rail_index = 0; rail_index < paths.get_rail_count(); ++rail_index) {
    const PathTable::Path* path = paths.find_stream_path(rail_index);
    const Member& member =
        path != nullptr ? members_[path->local_index] : get_member(paths, rail_index);
    const auto path_id = static_cast<uint8_t>(
        path != nullptr ? RailStatus::primary_path_id + (path - paths.get_paths().data()) : 0);
    rails.push_back({member.interface, path_id, paths.has_failed(rail_index)});
  }
  return rails;
}

void MultiRailLink::probe_rails(const TransportAddress& peer, bool has_stalled) {
  Peer* found = find_multipath_peer(peer);
  if (found != nullptr && (has_stalled || found->paths->is_reprobe_due(scheduler_.now()))) {
    start_probing(*found, /*is_induced=*/false);
  }
}

void MultiRailLink::on_datagram(uint8_t member_index, const TransportAddress& from,
                                Bytes datagram) {
  const auto type = datagram.empty() ? PacketType{} : static_cast<PacketType>(datagram[0]);
  if (type == PacketType::rail_list || type == PacketType::rail_probe) [[unlikely]] {
    if (!on_rail_packet(member_index, from, datagram)) ++counters_.dropped_malformed;
    return;
  }
  has_recent_overflow_ = members_[member_index].link->has_recent_overflow();
  if (Peer* peer = find_peer(from)) {
    peer->is_response_pending = false;
    // The call may destroy `peer`.
    const TransportAddress address = peer->address;
    receiver_->on_datagram(address, datagram);
  } else if (member_index == primary_index_) {
    receiver_->on_datagram(from, datagram);
  } else {
    ++counters_.dropped_unknown_connection;
  }
}

/// A closed port on a path that is not in use may be a firewall's response to a probe.
void MultiRailLink::on_port_closed(uint8_t member_index, const TransportAddress& from) {
  const Peer* peer = find_peer(from);
  if (peer == nullptr || !peer->paths) {
    if (member_index == primary_index_) receiver_->on_port_closed(from);
    return;
  }
  const RailPath& path = peer->paths->get_datagram_path();
  if (path.local_index != member_index || path.remote_address != from) return;
  const TransportAddress address = peer->address;
  receiver_->on_port_closed(address);
}

/// Returns false if `packet` is malformed.
bool MultiRailLink::on_rail_packet(uint8_t member_index, const TransportAddress& from,
                                   Bytes packet) try {
  if (packet.size() < sizeof(RailHeader)) return false;
  const auto header = load<RailHeader>(packet.data());
  const auto found = peers_.find(header.receiver_id);
  if (found == peers_.end() || found->second.remote_id != header.sender_id) {
    // A peer on this host never gets a session here. Any other retransmits until it has one.
    if (header.type == PacketType::rail_list && member_index == primary_index_ &&
        std::ranges::contains(addresses_, from.ip, &RailAddress::ip)) {
      decline_rail_list(primary_, from, packet);
    }
    return true;
  }
  Peer& peer = found->second;
  if (header.type == PacketType::rail_list) {
    return from == peer.address && on_list(peer, header, packet.subspan(sizeof header));
  }
  if (!peer.paths) return true;
  for (PathTable::Path& path : peer.paths->get_paths()) {
    if (path.local_index == member_index && path.remote_address == from) {
      on_probe(peer, path, header);
    }
  }
  return true;
} catch (const std::bad_alloc&) {
  ++counters_.dropped_no_room;
  return true;
}

bool MultiRailLink::on_list(Peer& peer, const RailHeader& header, Bytes body) {
  const std::optional<RailAddresses> remote_addresses = parse_rail_addresses(body);
  if (!remote_addresses) return false;
  if (!peer.has_list) {
    const auto paths = match_rails(addresses_, primary_index_, *remote_addresses, peer.address);
    if (paths.size() > 1) peer.paths.emplace(paths);
    peer.has_list = true;
    peer.timer.cancel();
  }
  if ((header.flags & RailHeader::flag_reply) == 0) send_list(peer, RailHeader::flag_reply);
  return true;
}

void MultiRailLink::send_list(const Peer& peer, uint8_t flags) {
  struct {
    RailHeader header;
    std::array<RailAddress, RailAddresses::static_capacity> addresses;
  } packet{{PacketType::rail_list, flags, 0, peer.remote_id, peer.local_id}, {}};
  std::ranges::copy(addresses_, packet.addresses.begin());
  const size_t size = sizeof(RailHeader) + addresses_.size() * sizeof(RailAddress);
  primary_.send(peer.address, bytes_of(packet).first(size));
}

void MultiRailLink::on_probe(Peer& peer, PathTable::Path& path, const RailHeader& header) {
  // Only now, so that a list alone cannot redirect the datagrams of another address.
  peers_by_address_.try_emplace(path.remote_address, &peer);
  const Time now = scheduler_.now();
  if ((header.flags & RailHeader::flag_reply) != 0) {
    peer.has_overflow = (header.flags & RailHeader::flag_overflow) != 0;
    peer.paths->on_reply(path, header.round_number, now);
    return log_changes(peer);
  }
  if (!is_routed(path)) return;
  // The peer may be missing this side's ACKs, which no timeout on this side would show.
  if ((header.flags & RailHeader::flag_induced) == 0 && !peer.paths->has_recent_round(now)) {
    start_probing(peer, /*is_induced=*/true);
  }
  RailHeader reply = header.make_reply();
  if (has_local_overflow()) reply.flags |= RailHeader::flag_overflow;
  members_[path.local_index].link->send(path.remote_address, bytes_of(reply));
}

bool MultiRailLink::has_local_overflow() const {
  return std::ranges::any_of(
      members_, [](const Member& member) { return member.link->has_recent_overflow(); });
}

/// The route is queried until it is right, since a NIC has none while it is down.
bool MultiRailLink::is_routed(PathTable::Path& path) {
  if (!path.is_routed) {
    path.is_routed = members_[path.local_index].link->is_sent_by_own_nic(path.remote_address.ip);
  }
  return path.is_routed;
}

void MultiRailLink::start_probing(Peer& peer, bool is_induced) {
  if (std::exchange(peer.is_probing, true)) return;
  peer.is_induced = is_induced;
  send_probes(peer);
}

void MultiRailLink::send_probes(Peer& peer) {
  const Time now = scheduler_.now();
  scheduler_.schedule_timer(peer.timer, now + PathTable::round_interval);
  const RailHeader probe{PacketType::rail_probe,
                         peer.is_induced ? RailHeader::flag_induced : uint8_t{0},
                         peer.paths->begin_round(now), peer.remote_id, peer.local_id};
  for (PathTable::Path& path : peer.paths->get_paths()) {
    if (!is_routed(path)) continue;
    members_[path.local_index].link->send(path.remote_address, bytes_of(probe));
  }
}

void MultiRailLink::on_timer(Peer& peer) {
  if (!peer.has_list) {
    scheduler_.schedule_timer(
        peer.timer, scheduler_.now() + PathTable::round_interval * (1 << peer.list_count));
    if (peer.list_count < max_list_backoff_count) ++peer.list_count;
    return send_list(peer, 0);
  }
  if (peer.is_probing) {
    peer.is_probing = peer.paths->end_round();
    log_changes(peer);
    if (peer.is_probing) return send_probes(peer);
  }
  if (std::exchange(peer.is_response_pending, false)) start_probing(peer, /*is_induced=*/false);
}

/// A NIC's failure is logged for the first peer, and its return for the last.
void MultiRailLink::log_changes(Peer& peer) {
  for (size_t rail_index = 0; rail_index < peer.paths->get_rail_count(); ++rail_index) {
    const bool has_failed = peer.paths->has_failed(rail_index);
    if (has_failed == peer.is_failure_logged[rail_index]) continue;
    if (has_failed && (peer.has_overflow || has_local_overflow())) continue;
    peer.is_failure_logged.flip(rail_index);
    const Member& member = get_member(*peer.paths, rail_index);
    uint32_t& failed_peer_count = failed_peer_counts_[member.nic_index];
    if (has_failed) ++counters_.rail_failures;
    if (has_failed && ++failed_peer_count == 1) {
      log::warn(
          "rail {} to {} is down, so its traffic uses the other rails; check the NICs, cables and "
          "switch ports of both hosts",
          member.interface, peer.address.describe(fabric_));
    } else if (!has_failed && --failed_peer_count == 0) {
      log::warn("rail {} to {} is up again", member.interface, peer.address.describe(fabric_));
    }
  }
}

}  // namespace dapple
