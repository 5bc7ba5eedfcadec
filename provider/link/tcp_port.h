#pragma once

#include <list>
#include <map>

#include "base/counters.h"
#include "link/tcp_handshake.h"
#include "link/udp_socket.h"

namespace dapple {

/// A UDP socket, and a TCP listener on the same address and port number.
struct SocketPair {
  /// Binds a port that is free for both protocols, as UdpSocket::open does for one. If there is no
  /// such port, `tcp_listener` is empty and `tcp_error` has the errno.
  static Result<SocketPair> open(const Ip& ip, unsigned interface_index,
                                 std::optional<PortRange> ports);

  UdpSocket udp;
  FileDescriptor tcp_listener{};
  int tcp_error = 0;
};

/// Makes `socket` send and receive only on `interface`. Before Linux 5.7 that needs a privilege.
bool bind_to_interface(const FileDescriptor& socket, const std::string& interface);
bool is_bound_to_interface(const FileDescriptor& socket);

/// The TCP side of a SocketPair: accepts and makes connections, and exchanges their hellos. Every
/// call needs the IA's lock, none blocks, and none is a cancellation point.
class TcpPort {
 public:
  /// The limit on accepted connections whose hello is incomplete. One more evicts the oldest.
  static constexpr size_t max_half_open_count = 64;
  /// Longer than the connecting side's timeout, which starts later.
  static constexpr Duration accept_timeout = TcpHandshake::timeout + 2s;

  /// Receives a socket on which both hellos have been sent, or an errno. Called once.
  using OnSocket = std::function<void(std::expected<FileDescriptor, int>)>;

  /// `listener` has the address of `udp`. All references must outlive this, and this must outlive
  /// every PendingStream that it returns.
  TcpPort(FileDescriptor listener, const UdpSocket& udp, uint8_t traffic_class, Progress& progress,
          Counters& counters);

  /// Waits for one connection whose hello has `token`. Null if that token is already expected.
  /// Throws std::bad_alloc.
  std::unique_ptr<PendingStream> accept_stream(const StreamToken& token, OnSocket on_socket);

  /// Returns an unconnected socket for `connect`, or an empty descriptor.
  [[nodiscard]] FileDescriptor create_socket() const;
  /// Connects `socket` to `peer` and sends `hello`. A tunnel connects from this port's own number,
  /// so the peer learns the source address from the kernel, as it does for a datagram. Throws
  /// std::bad_alloc.
  std::expected<std::unique_ptr<PendingStream>, int> connect(FileDescriptor socket,
                                                             const TransportAddress& peer,
                                                             const TcpHello& hello,
                                                             OnSocket on_socket);

  /// Adds a listener for the connections that arrive on `interface`, and binds those to it. It does
  /// nothing where `bind_to_interface` fails.
  void listen_on_interface(const std::string& interface);

  /// Takes each accepted tunnel. While this is empty, tunnels are rejected.
  std::function<void(const TransportAddress& peer, FileDescriptor socket)> on_tunnel;
  /// If set, a stream from a host for which this returns false is rejected.
  std::function<bool(const FileDescriptor& socket, const Ip& host)> is_stream_allowed;

 private:
  class PendingAccept;
  using HalfOpenList = std::list<std::optional<TcpHandshake>>;

  void start_accepting();
  void pause_accepting();
  void accept_connections();
  /// Returns false if accept has failed.
  bool accept_from(const FileDescriptor& listener);
  void read_hello(FileDescriptor socket, const TransportAddress& peer);
  void on_hello(const TransportAddress& peer, TcpHandshake::Outcome outcome);
  void count_rejection(const TransportAddress& peer, std::string_view reason);
  void set_traffic_class(const FileDescriptor& socket) const;

  FileDescriptor listener_;
  FileDescriptor interface_listener_;
  const UdpSocket& udp_;
  uint8_t traffic_class_;
  Progress& progress_;
  Counters& counters_;
  std::map<StreamToken, PendingAccept*> pending_accepts_;
  HalfOpenList half_open_;  ///< The oldest first.
  FdHandler fd_handler_;
  FdHandler interface_fd_handler_;
  Timer retry_timer_{Callback::to<&TcpPort::start_accepting>(this)};
};

}  // namespace dapple
