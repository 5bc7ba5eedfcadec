#pragma once

#include <unordered_map>

#include "link/datagram_tunnel.h"
#include "link/tcp_port.h"
#include "link/tcp_stream.h"

namespace dapple {

/// Moves the datagrams for a peer from a UDP socket to a TCP tunnel while UDP does not pass in both
/// directions. A tunnel may drop datagrams as UDP does, so the layers above need not know of it.
///
/// 1. Requests to a peer get no response, or an ICMP error: this connects a tunnel.
/// 2. Each end sends UDP probes, and acknowledges the other's through the tunnel.
/// 3. If three echoes through the tunnel return before both probes have arrived, both ends use the
///    tunnel until they do.
///
/// So a peer that was only slow to respond stays on UDP. Every call needs the IA's lock.
class TcpFallback {
 public:
  /// The limit on tunnels that are still connecting.
  static constexpr size_t max_connecting_count = 64;
  /// Beyond this many, tunnels stay within the descriptor budget: a new one evicts the least
  /// recently used, which reconnects when it is next needed.
  static constexpr size_t min_tunnel_count = 8;

  /// All references must outlive this. `receiver` may destroy this from its calls. With
  /// `is_forced`, every datagram uses a tunnel.
  TcpFallback(TcpPort& port, const UdpSocket& udp, StreamPoller& poller, Link::Receiver& receiver,
              Counters& counters, bool is_forced);
  TcpFallback(const TcpFallback&) = delete;
  TcpFallback& operator=(const TcpFallback&) = delete;
  ~TcpFallback();

  /// As Link::send, for one datagram. Returns false if the caller must send it by UDP.
  bool send(const TransportAddress& to, Bytes datagram);
  /// As Link::try_send. Returns nothing if the caller must send the datagrams by UDP.
  std::optional<Link::SendResult> try_send(const TransportAddress& to, Bytes datagrams,
                                           size_t size) {
    if (peers_.empty() && !is_forced_) [[likely]] {
      return {};
    }
    return try_send_by_tunnel(to, datagrams, size);
  }

  /// Must be called for each UDP read. Returns true for a UDP probe, which is not to be delivered.
  bool on_udp_received(const TransportAddress& from, Bytes datagram) {
    if (peers_.empty() && datagram.size() != sizeof(PacketType)) [[likely]] {
      return false;
    }
    return record_udp_arrival(from, datagram);
  }
  /// Must be called for each ICMP error. Returns whether `error` means that the peer's port is
  /// closed, and not that a firewall rejects UDP.
  bool on_icmp_error(const UdpSocket::IcmpError& error);

  /// If set, returns whether the UDP socket has dropped datagrams recently.
  std::function<bool()> has_recent_overflow;

 private:
  class Connection;
  /// As List, for an incomplete type.
  using ConnectionList = boost::intrusive::list<Connection, boost::intrusive::base_hook<ListHook>,
                                                boost::intrusive::constant_time_size<false>>;
  struct Peer {
    std::unique_ptr<Connection> connection;
    /// The requests since the last response. Those within `min_retry_interval` count as one.
    uint32_t request_count = 0;
    bool is_udp_blocked = false;
    Time first_request_time{};
    Time last_request_time{};
    Time next_connect_time{};
  };

  std::optional<Link::SendResult> try_send_by_tunnel(const TransportAddress& to, Bytes datagrams,
                                                     size_t size);
  bool record_udp_arrival(const TransportAddress& from, Bytes datagram);
  Peer* find_peer(const TransportAddress& address);
  Peer* find_or_add_peer(const TransportAddress& address);
  void remove_stale_peers();
  void on_request(const TransportAddress& to, Peer& peer, Bytes datagram);
  bool enqueue(const TransportAddress& to, Peer& peer, Bytes datagrams, size_t size);

  void connect(const TransportAddress& to, Peer& peer);
  void on_accepted(const TransportAddress& from, FileDescriptor socket);
  void on_connected(Connection& connection, std::expected<FileDescriptor, int> socket);
  bool reserve_descriptor(FileDescriptor& socket);
  void close(Connection& connection);
  void on_timer(Connection& connection);
  void switch_to_tcp(Connection& connection);
  void switch_to_udp_if_usable(Connection& connection);
  [[nodiscard]] bool is_overloaded() const;
  void on_control_frame(Connection& connection, TunnelControl control);
  bool receive_frames(Connection& connection);

  TcpPort& port_;
  const UdpSocket& udp_;
  StreamPoller& poller_;
  Link::Receiver& receiver_;
  Counters& counters_;
  Scheduler& scheduler_;
  bool is_forced_;
  bool has_blocked_peer_ = false;  ///< A firewall has blocked UDP to some peer.
  bool has_warned_ = false;

  /// The peers with an outstanding request, a connection or blocked UDP.
  std::unordered_map<TransportAddress, Peer, TransportAddress::Hash> peers_;
  ConnectionList connecting_;  ///< The oldest first.
  ConnectionList open_;        ///< The least recently used first.
  /// Shared with `receive_frames`, which learns from it whether this has been destroyed.
  std::shared_ptr<DatagramTunnel::ReceiveBuffer> receive_buffer_;
  Timer stale_peer_timer_{Callback::to<&TcpFallback::remove_stale_peers>(this)};
};

}  // namespace dapple
