#pragma once

#include "link/tcp_fallback.h"

namespace dapple {

/// A UDP socket with a TcpFallback, for a port with little traffic. Every call needs the IA's lock.
class FallbackSocket {
 public:
  /// `tunnel_receiver` gets what arrives by TCP, and may destroy this. All references must outlive
  /// this.
  FallbackSocket(SocketPair sockets, const Options& options, Progress& progress, Counters& counters,
                 Link::Receiver& tunnel_receiver)
      : udp_{std::move(sockets.udp)}, poller_{progress, nullptr} {
    set_socket_traffic_class(udp_.descriptor(), udp_.local_address().ip, options.traffic_class);
    if (!sockets.tcp_listener) return;
    tcp_port_.emplace(std::move(sockets.tcp_listener), udp_, options.traffic_class, progress,
                      counters);
    fallback_.emplace(*tcp_port_, udp_, poller_, tunnel_receiver, counters,
                      options.link == LinkChoice::tcp);
  }

  /// That of the UDP socket.
  [[nodiscard]] const FileDescriptor& descriptor() const { return udp_.descriptor(); }
  [[nodiscard]] const TransportAddress& local_address() const { return udp_.local_address(); }

  void send(const TransportAddress& to, Bytes datagram) {
    if (!fallback_ || !fallback_->send(to, datagram)) udp_.send_or_drop(to, datagram);
  }
  /// Reads one UDP datagram. It is empty if it was meant for the fallback.
  std::optional<Bytes> receive(Buffer buffer, TransportAddress& from) {
    const auto datagram = udp_.receive(buffer, from);
    return datagram && fallback_ && fallback_->on_udp_received(from, *datagram) ? Bytes{}
                                                                                : datagram;
  }
  /// As UdpSocket::read_error_queue, but the error is 0 if the fallback has handled it.
  std::optional<UdpSocket::IcmpError> read_error_queue(Buffer buffer) {
    auto icmp_error = udp_.read_error_queue(buffer);
    if (icmp_error && fallback_ && !fallback_->on_icmp_error(*icmp_error)) icmp_error->error = 0;
    return icmp_error;
  }

 private:
  UdpSocket udp_;
  StreamPoller poller_;
  std::optional<TcpPort> tcp_port_;
  std::optional<TcpFallback> fallback_;
};

}  // namespace dapple
