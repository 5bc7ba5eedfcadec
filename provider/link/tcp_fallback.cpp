#include "link/tcp_fallback.h"

#include <cerrno>

#include "base/linux.h"
#include "base/log.h"

namespace dapple {
namespace {

// A tunnel is tried once a request has been sent this often, over this time, with no response. The
// handshake retransmits at least once a second, so a lookup and a handshake take under 3 s
// together.
constexpr uint32_t min_unacknowledged_request_count = 3;
constexpr Duration no_response_time = 300ms;
// Requests that are closer together than this may be different ones, and not retransmissions.
constexpr Duration min_retry_interval = 20ms;
// A last request that needed no response is forgotten after this time.
constexpr Duration request_lifetime = 3s;
// The pause after a failed attempt, while UDP is not known to be blocked.
constexpr Duration reconnect_interval = 1s;
// An attempt that is older than this is probably to a dead or stopped peer, and may be evicted.
constexpr Duration stalled_connect_time = 250ms;

// A tunnel that has received nothing yet is not evicted sooner. Otherwise a burst of peers would
// evict each other before any had a response.
constexpr Duration min_tunnel_lifetime = 1s;

// UDP probes are sent at doubling intervals. Each waits for the echo of the last, since time alone
// cannot tell a firewall from a busy peer.
constexpr Duration first_probe_interval = 10ms;
constexpr Duration max_probe_interval = 10s;
// UDP counts as blocked, and then is worth a warning, after this many echoes in a row at which
// neither end is overloaded.
constexpr uint32_t blocked_echo_count = 3;
constexpr uint32_t warning_echo_count = 6;
// Other peers may overload a socket for ever, so UDP also counts as blocked from this interval on.
constexpr Duration blocked_probe_interval = 256 * first_probe_interval;
// Once UDP works, a tunnel stays open this long for the frames that are still in transit.
constexpr Duration tunnel_drain_time = 2s;
// Longer than the keep-alive's interval, so only a tunnel without connections is closed.
constexpr Duration tunnel_idle_timeout = 30s;
// A new connection recovers from an outage sooner than TCP's exponential backoff does.
constexpr int tunnel_user_timeout_ms = 5000;
constexpr size_t max_tracked_peer_count = 65'536;

}  // namespace

/// A tunnel to one peer, from the start of its connect.
class TcpFallback::Connection final : public ListHook, private ByteStream::Handler {
 public:
  Connection(TcpFallback& owner, const TransportAddress& address, Peer& peer)
      : owner{owner}, address{address}, peer{peer}, last_active_time{owner.scheduler_.now()} {}

  [[nodiscard]] bool is_udp_usable() const { return has_received_probe && is_probe_acknowledged; }

  TcpFallback& owner;
  const TransportAddress address;
  Peer& peer;
  std::unique_ptr<PendingStream> pending;
  DatagramTunnel tunnel{*this};
  /// The latest request by UDP, which is repeated through the tunnel if UDP proves to be blocked.
  std::vector<std::byte> last_request;
  bool has_received_probe = false;
  bool is_probe_acknowledged = false;
  bool has_received_datagram = false;
  bool is_echo_pending = false;
  bool has_probe_timer_expired = false;  ///< The timer has expired while the echo was pending.
  uint32_t echo_count = 0;               ///< Since either end was last overloaded.
  Duration probe_interval = first_probe_interval;
  Time last_active_time;
  Timer timer{Callback::to<&Connection::on_timer>(this)};

 private:
  bool on_stream_ready() override { return owner.receive_frames(*this); }
  void on_timer() { owner.on_timer(*this); }
};

TcpFallback::TcpFallback(TcpPort& port, const UdpSocket& udp, StreamPoller& poller,
                         Link::Receiver& receiver, Counters& counters, bool is_forced)
    : port_{port},
      udp_{udp},
      poller_{poller},
      receiver_{receiver},
      counters_{counters},
      scheduler_{poller.get_progress().scheduler()},
      is_forced_{is_forced} {
  port.on_tunnel = std::bind_front(&TcpFallback::on_accepted, this);
}

TcpFallback::~TcpFallback() { port_.on_tunnel = nullptr; }

TcpFallback::Peer* TcpFallback::find_peer(const TransportAddress& address) {
  const auto found = peers_.find(address);
  return found != peers_.end() ? &found->second : nullptr;
}

/// Returns null if memory is short.
TcpFallback::Peer* TcpFallback::find_or_add_peer(const TransportAddress& address) try {
  if (Peer* peer = find_peer(address)) return peer;
  if (peers_.size() >= max_tracked_peer_count) {
    std::erase_if(peers_, [](const auto& entry) { return !entry.second.connection; });
  }
  if (!stale_peer_timer_.is_linked()) {
    scheduler_.schedule_timer(stale_peer_timer_, scheduler_.now() + request_lifetime);
  }
  Peer& peer = peers_[address];
  peer.is_udp_blocked = is_forced_;
  return &peer;
} catch (const std::bad_alloc&) {
  return nullptr;
}

/// A blocked peer is kept, since a raw UD message to it would get no response to wait for.
void TcpFallback::remove_stale_peers() {
  const Time now = scheduler_.now();
  std::erase_if(peers_, [&](const auto& entry) {
    const Peer& peer = entry.second;
    if (peer.connection || (peer.is_udp_blocked && !is_forced_)) return false;
    if (now - peer.last_request_time >= request_lifetime) return true;
    scheduler_.schedule_if_earlier(stale_peer_timer_, now + request_lifetime);
    return false;
  });
  if (peers_.empty()) peers_ = decltype(peers_){};
}

bool TcpFallback::send(const TransportAddress& to, Bytes datagram) {
  const bool is_request = expects_response(datagram);
  Peer* peer = is_request || is_forced_ ? find_or_add_peer(to) : find_peer(to);
  if (peer == nullptr) return is_forced_;
  if (!peer->is_udp_blocked) {
    if (is_request) on_request(to, *peer, datagram);
    return false;
  }
  if (!enqueue(to, *peer, datagram, datagram.size())) ++counters_.dropped_send_failed;
  // Until the tunnel is open, a request tries UDP too: the firewall may have changed.
  return is_forced_ || !is_request || (peer->connection && peer->connection->tunnel.is_open());
}

[[gnu::noinline]] std::optional<Link::SendResult> TcpFallback::try_send_by_tunnel(
    const TransportAddress& to, Bytes datagrams, size_t size) {
  Peer* peer = is_forced_ ? find_or_add_peer(to) : find_peer(to);
  if (!is_forced_ && (peer == nullptr || !peer->is_udp_blocked)) return {};
  if (peer != nullptr && enqueue(to, *peer, datagrams, size)) return {{datagrams.size()}};
  // `buffer_full` would block the senders to all other peers too.
  return {{0, Link::SendResult::Status::queue_full}};
}

bool TcpFallback::enqueue(const TransportAddress& to, Peer& peer, Bytes datagrams, size_t size) {
  if (!peer.connection) connect(to, peer);
  Connection* connection = peer.connection.get();
  if (connection == nullptr || !connection->tunnel.send(datagrams, size)) return false;
  counters_.packets_sent += (datagrams.size() + size - 1) / size;
  if (connection->tunnel.is_open()) {
    connection->last_active_time = scheduler_.now();
    connection->unlink();
    open_.push_back(*connection);
  }
  return true;
}

void TcpFallback::on_request(const TransportAddress& to, Peer& peer, Bytes datagram) try {
  const Time now = scheduler_.now();
  if (peer.request_count == 0) peer.first_request_time = now;
  if (peer.request_count == 0 || now - peer.last_request_time >= min_retry_interval) {
    peer.last_request_time = now;
    ++peer.request_count;
  }
  const bool is_unresponsive = has_blocked_peer_
                                   ? peer.request_count > 1
                                   : peer.request_count >= min_unacknowledged_request_count &&
                                         now - peer.first_request_time >= no_response_time;
  if (is_unresponsive && !peer.connection && now >= peer.next_connect_time) connect(to, peer);
  if (peer.connection) peer.connection->last_request.assign_range(datagram);
} catch (const std::bad_alloc&) {
  log_out_of_memory();
}

[[gnu::noinline]] bool TcpFallback::record_udp_arrival(const TransportAddress& from,
                                                       Bytes datagram) {
  const bool is_probe = std::ranges::equal(datagram, bytes_of(PacketType::udp_probe));
  Peer* peer = is_forced_ ? nullptr : find_peer(from);
  if (peer == nullptr) return is_probe;
  Connection* connection = peer->connection.get();
  if (connection == nullptr || !connection->tunnel.is_open()) {
    // A probe can overtake the peer's hello.
    if (!is_probe) peers_.erase(from);
    if (peers_.empty()) stale_peer_timer_.cancel();
    return is_probe;
  }
  if (!is_probe) peer->request_count = 0;
  // Any datagram proves what a probe would, and a full socket may drop every probe.
  if (!connection->has_received_probe && connection->tunnel.send(TunnelControl::udp_probe_ack)) {
    connection->has_received_probe = true;
    switch_to_udp_if_usable(*connection);
  }
  return is_probe;
}

bool TcpFallback::on_icmp_error(const UdpSocket::IcmpError& error) {
  if (error.error != ECONNREFUSED && !error.is_prohibited) return false;
  if (Peer* peer = find_peer(error.to)) {
    if (peer->is_udp_blocked || (peer->connection && peer->connection->tunnel.is_open())) {
      return false;
    }
    // "Port unreachable" is also the default of firewalls that reject packets.
    if (!peer->connection && scheduler_.now() >= peer->next_connect_time) connect(error.to, *peer);
  }
  return error.error == ECONNREFUSED;
}

/// Sets `peer.connection`, unless a limit is reached. The caller's next datagram tries again.
void TcpFallback::connect(const TransportAddress& to, Peer& peer) try {
  const Time now = scheduler_.now();
  if (connecting_.size() >= max_connecting_count) {
    if (now - connecting_.front().last_active_time < stalled_connect_time) return;
    close(connecting_.front());
  }
  FileDescriptor socket = port_.create_socket();
  if (!reserve_descriptor(socket)) return;
  if (!socket) socket = port_.create_socket();
  if (!socket) return;

  auto connection = std::make_unique<Connection>(*this, to, peer);
  auto pending =
      port_.connect(std::move(socket), to, {.kind = TcpHello::Kind::tunnel},
                    std::bind_front(&TcpFallback::on_connected, this, std::ref(*connection)));
  if (pending) {
    connection->pending = std::move(*pending);
  } else {
    // The peer's own connection has the same addresses, and may be waiting to be accepted.
    scheduler_.schedule_timer(connection->timer, now + stalled_connect_time);
  }
  connecting_.push_back(*connection);
  peer.connection = std::move(connection);
} catch (const std::bad_alloc&) {
  log_out_of_memory();
}

/// If `socket` is empty or beyond the budget, closes one tunnel and gives `socket` the descriptor
/// that this frees. Returns false if no tunnel can be evicted, so that `socket` must not be used.
bool TcpFallback::reserve_descriptor(FileDescriptor& socket) {
  if (socket.is_within_fd_budget() || connecting_.size() + open_.size() < min_tunnel_count) {
    return true;
  }
  const Time now = scheduler_.now();
  if (!connecting_.empty() && now - connecting_.front().last_active_time >= stalled_connect_time) {
    close(connecting_.front());
  } else if (!open_.empty() && (open_.front().has_received_datagram ||
                                now - open_.front().last_active_time >= min_tunnel_lifetime)) {
    close(open_.front());
  } else {
    return false;
  }
  if (socket) socket = FileDescriptor{fcntl(socket.get(), F_DUPFD_CLOEXEC, 0)};
  return true;
}

void TcpFallback::on_accepted(const TransportAddress& from, FileDescriptor socket) {
  Peer* peer = reserve_descriptor(socket) && socket ? find_or_add_peer(from) : nullptr;
  if (peer == nullptr) return;
  // A connection that has not opened keeps its queued frames.
  if (!peer->connection || peer->connection->tunnel.is_open()) {
    peer->connection = std::make_unique<Connection>(*this, from, *peer);
  }
  on_connected(*peer->connection, std::move(socket));
}

void TcpFallback::on_connected(Connection& connection, std::expected<FileDescriptor, int> socket) {
  const Time now = scheduler_.now();
  connection.pending.reset();
  if (!socket) {
    const TransportAddress address = connection.address;
    const bool is_port_closed = socket.error() == ECONNREFUSED && connection.peer.is_udp_blocked;
    connection.peer.next_connect_time = now + reconnect_interval;
    close(connection);
    if (is_port_closed) receiver_.on_port_closed(address);
    return;
  }
  // First, so that the timer closes the connection if an allocation fails.
  scheduler_.schedule_timer(connection.timer, now);
  if (!receive_buffer_) receive_buffer_ = std::make_shared<DatagramTunnel::ReceiveBuffer>();
  set_socket_option(*socket, IPPROTO_TCP, TCP_USER_TIMEOUT, tunnel_user_timeout_ms);
  connection.tunnel.open(std::make_unique<TcpStream>(std::move(*socket), poller_));
  connection.last_active_time = now;
  connection.unlink();
  open_.push_back(connection);
}

/// Destroys `connection`. Its Peer remains until the next `remove_stale_peers`, so references to it
/// stay valid.
void TcpFallback::close(Connection& connection) {
  Peer& peer = connection.peer;
  const bool is_unused = connection.tunnel.is_open() && !connection.has_received_datagram;
  if (is_unused && !has_blocked_peer_) peer.is_udp_blocked = is_forced_;
  scheduler_.schedule_if_earlier(stale_peer_timer_, scheduler_.now() + request_lifetime);
  peer.connection.reset();
}

void TcpFallback::on_timer(Connection& connection) {
  const Time now = scheduler_.now();
  if (!connection.tunnel.is_open()) return on_connected(connection, std::unexpected{EIO});
  if (connection.is_udp_usable()) return close(connection);
  if (now - connection.last_active_time >= tunnel_idle_timeout) {
    counters_.dropped_tcp_connections += connection.has_received_datagram ? 0 : 1;
    return close(connection);
  }
  connection.has_probe_timer_expired = connection.is_echo_pending;
  if (connection.has_probe_timer_expired) {
    return scheduler_.schedule_timer(connection.timer,
                                     connection.last_active_time + tunnel_idle_timeout);
  }
  const Duration interval = is_forced_ ? max_probe_interval : connection.probe_interval;
  scheduler_.schedule_timer(connection.timer, now + interval);
  if (is_forced_) return;

  connection.probe_interval = std::min(2 * interval, max_probe_interval);
  if (!connection.is_probe_acknowledged)
    udp_.send_or_drop(connection.address, bytes_of(PacketType::udp_probe));
  if (connection.echo_count >= blocked_echo_count || interval >= blocked_probe_interval) {
    switch_to_tcp(connection);
  }
  connection.is_echo_pending = connection.tunnel.send(TunnelControl::echo_request);
  if (connection.echo_count >= warning_echo_count && connection.has_received_datagram &&
      !std::exchange(has_warned_, true)) {
    log::warn(
        "UDP does not pass between {} and {}, so their packets use TCP, which is slower; allow UDP "
        "in the firewall, or set link=tcp on both; other such peers are not logged",
        udp_.local_address().describe(Fabric::udp), connection.address.describe(Fabric::udp));
  }
}

void TcpFallback::switch_to_tcp(Connection& connection) {
  if (connection.is_udp_usable() || std::exchange(connection.peer.is_udp_blocked, true)) return;
  ++counters_.udp_blocked_peers;
  const std::vector<std::byte> request = std::exchange(connection.last_request, {});
  if (!request.empty()) connection.tunnel.send(request, request.size());
}

void TcpFallback::switch_to_udp_if_usable(Connection& connection) {
  if (!connection.is_udp_usable()) return;
  connection.peer.is_udp_blocked = false;
  connection.peer.request_count = 0;
  scheduler_.schedule_timer(connection.timer, scheduler_.now() + tunnel_drain_time);
}

bool TcpFallback::is_overloaded() const {
  return (has_recent_overflow && has_recent_overflow()) || udp_.has_unread_datagram();
}

void TcpFallback::on_control_frame(Connection& connection, TunnelControl control) {
  using enum TunnelControl;
  if (control == echo_request) {
    connection.tunnel.send(is_overloaded() ? overloaded_echo_reply : echo_reply);
  } else if (control != udp_probe_ack) {
    connection.echo_count =
        control == echo_reply && !is_overloaded() ? connection.echo_count + 1 : 0;
    connection.is_echo_pending = false;
    if (std::exchange(connection.has_probe_timer_expired, false) && !connection.is_udp_usable()) {
      scheduler_.schedule_timer(connection.timer, scheduler_.now());
    }
  } else if (!std::exchange(connection.is_probe_acknowledged, true)) {
    switch_to_udp_if_usable(connection);
  }
}

/// Returns whether a frame has arrived.
bool TcpFallback::receive_frames(Connection& connection) {
  const auto buffer = receive_buffer_;
  if (!connection.tunnel.transfer(*buffer)) {
    counters_.dropped_tcp_connections += connection.tunnel.has_invalid_frame() ? 1 : 0;
    close(connection);
    return false;
  }
  for (const TunnelFrame& frame : buffer->frames) {
    if (!frame.datagrams.empty()) {
      connection.has_received_datagram = true;
      connection.last_active_time = scheduler_.now();
      connection.unlink();
      open_.push_back(connection);
      switch_to_tcp(connection);
      has_blocked_peer_ |= connection.peer.is_udp_blocked;
    } else {
      on_control_frame(connection, static_cast<TunnelControl>(frame.segment_size));
    }
  }

  // The receiver may close `connection`, and may destroy this object.
  const TransportAddress from = connection.address;
  for (const TunnelFrame& frame : buffer->frames) {
    for (size_t offset = 0; offset < frame.datagrams.size(); offset += frame.segment_size) {
      if (buffer.use_count() == 1) return true;
      ++counters_.packets_received;
      const Bytes tail = frame.datagrams.subspan(offset);
      receiver_.on_datagram(from, tail.first(std::min(frame.segment_size, tail.size())));
    }
  }
  return !buffer->frames.empty();
}

}  // namespace dapple
