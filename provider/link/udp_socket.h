#pragma once

#include <optional>

#include "address/address.h"
#include "base/file_descriptor.h"
#include "config/options.h"

namespace dapple {

/// Returns a non-blocking socket that can be bound to `ip`, or an empty descriptor.
FileDescriptor create_ip_socket(const Ip& ip, int type);
/// Sets an integer option, and returns whether the kernel accepted it.
bool set_socket_option(const FileDescriptor& socket, int level, int name, int value);
/// Sets the DSCP of a socket of `ip`'s family to the upper 6 bits of `traffic_class`.
void set_socket_traffic_class(const FileDescriptor& socket, const Ip& ip, uint8_t traffic_class);

/// A non-blocking UDP socket on one local address. No call is a cancellation point.
class UdpSocket {
 public:
  /// An entry of the socket's error queue, about a datagram that it sent.
  struct IcmpError {
    TransportAddress to;
    int error;
    bool is_prohibited;  ///< The message is "administratively prohibited", from a firewall.
    Bytes start;         ///< The part of the datagram that the ICMP message quotes.
  };

  /// Binds a port from `ports`, trying the highest first, or any port if there is no range.
  static Result<UdpSocket> open(const Ip& ip, unsigned interface_index,
                                std::optional<PortRange> ports);

  /// Makes a socket that sends from the same port, with a send buffer of its own. It receives
  /// nothing, so ICMP errors about its datagrams come to this one.
  [[nodiscard]] Result<UdpSocket> open_control_socket() const;
  /// For a control socket: returns the MTU of the route to `host`, or 0 if there is no route.
  [[nodiscard]] uint32_t query_route_mtu(const Ip& host) const;

  [[nodiscard]] const FileDescriptor& descriptor() const { return fd_; }
  [[nodiscard]] const TransportAddress& local_address() const { return local_address_; }
  [[nodiscard]] unsigned interface_index() const { return interface_index_; }
  [[nodiscard]] sockaddr_in6 get_socket_address(const TransportAddress& peer) const {
    return to_socket_address(peer.ip, peer.qpn, interface_index_);
  }
  bool set_option(int level, int name, int value) const {
    return set_socket_option(fd_, level, name, value);
  }
  /// Selects the interface for outgoing datagrams; 0 lets the kernel's routes decide. Unlike
  /// SO_BINDTODEVICE, it needs no privilege, and datagrams may still arrive on any interface.
  void set_output_interface(unsigned interface_index) const;
  /// Makes a datagram that is too large for its route fail with EMSGSIZE.
  void disable_fragmentation() const;

  /// Returns 0 or an errno, which may be that of an earlier ICMP error.
  [[nodiscard]] int send(const TransportAddress& to, Bytes datagram) const;
  /// Retries once, since a failure may only report an earlier ICMP error.
  void send_or_drop(const TransportAddress& to, Bytes datagram) const {
    if (send(to, datagram) != 0) (void)send(to, datagram);
  }
  /// As `send`, for datagrams that the kernel segments every `size` bytes (UDP_SEGMENT).
  [[nodiscard]] int send_segmented(const TransportAddress& to, Bytes datagrams, size_t size) const;
  /// Sends up to 64 datagrams of `size` bytes in one call. Returns how many were sent.
  [[nodiscard]] size_t send_each(const TransportAddress& to, Bytes datagrams, size_t size) const;
  std::optional<Bytes> receive(Buffer buffer, TransportAddress& from) const;
  [[nodiscard]] bool has_unread_datagram() const;
  [[nodiscard]] std::optional<IcmpError> read_error_queue(Buffer buffer) const;

 private:
  FileDescriptor fd_;
  TransportAddress local_address_;
  unsigned interface_index_ = 0;
};

}  // namespace dapple
