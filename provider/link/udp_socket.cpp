#include "link/udp_socket.h"

#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// After <sys/socket.h>, whose timespec it needs.
#include <linux/errqueue.h>

#include <array>
#include <cerrno>

#include "base/linux.h"

namespace dapple {
namespace {

bool is_prohibited(const sock_extended_err& error) {
  if (error.ee_origin == SO_EE_ORIGIN_ICMP6) {
    return error.ee_type == ICMP6_DST_UNREACH && error.ee_code == ICMP6_DST_UNREACH_ADMIN;
  }
  return error.ee_origin == SO_EE_ORIGIN_ICMP && error.ee_type == ICMP_DEST_UNREACH &&
         (error.ee_code == ICMP_NET_ANO || error.ee_code == ICMP_HOST_ANO ||
          error.ee_code == ICMP_PKT_FILTERED);
}

}  // namespace

FileDescriptor create_ip_socket(const Ip& ip, int type) {
  FileDescriptor fd{
      socket(ip.is_v4() ? AF_INET : AF_INET6, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
  // A link-local address is tentative for a second or two after its NIC has come up.
  if (fd && !ip.is_v4() && ip.is_link_local()) set_socket_option(fd, SOL_IP, IP_FREEBIND, 1);
  return fd;
}

bool set_socket_option(const FileDescriptor& socket, int level, int name, int value) {
  return setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

void set_socket_traffic_class(const FileDescriptor& socket, const Ip& ip, uint8_t traffic_class) {
  // The low 2 bits are ECN, which the datagram transport does not react to.
  const int dscp_bits = traffic_class & 0xfc;
  if (dscp_bits == 0) return;
  set_socket_option(socket, ip.is_v4() ? SOL_IP : SOL_IPV6, ip.is_v4() ? IP_TOS : IPV6_TCLASS,
                    dscp_bits);
}

Result<UdpSocket> UdpSocket::open(const Ip& ip, unsigned interface_index,
                                  std::optional<PortRange> ports) {
  UdpSocket udp;
  udp.interface_index_ = interface_index;
  udp.fd_ = create_ip_socket(ip, SOCK_DGRAM);
  if (!udp.fd_) return make_system_error("a UDP socket");
  udp.set_option(ip.is_v4() ? SOL_IP : SOL_IPV6, ip.is_v4() ? IP_RECVERR : IPV6_RECVERR, 1);

  const PortRange range = ports.value_or(PortRange{0, 0});
  for (int port = range.high; port >= range.low; --port) {
    sockaddr_in6 address = to_socket_address(ip, port, interface_index);
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(udp.fd_.get(), generic, size) == 0 &&
        getsockname(udp.fd_.get(), generic, &size) == 0) {
      udp.local_address_ = to_transport_address(address);
      return udp;
    }
    if (errno != EADDRINUSE) {
      return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED,
                  "cannot bind UDP port {} on {}: {}; check the interface and `ports`", port,
                  ip.to_string(), get_errno_text(errno));
    }
  }
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
              "every UDP port in {}-{} on {} is in use; widen `ports`", range.low, range.high,
              ip.to_string());
}

Result<UdpSocket> UdpSocket::open_control_socket() const {
  UdpSocket control_socket;
  control_socket.local_address_ = local_address_;
  control_socket.interface_index_ = interface_index_;
  control_socket.fd_ = create_ip_socket(local_address_.ip, SOCK_DGRAM);
  if (!control_socket.fd_) return make_system_error("a UDP socket");
  // A port can be shared only while all its sockets allow that, so no other process can bind it
  // afterwards.
  const auto allow_sharing = [&](int allowed) {
    set_option(SOL_SOCKET, SO_REUSEADDR, allowed);
    control_socket.set_option(SOL_SOCKET, SO_REUSEADDR, allowed);
  };
  const sockaddr_in6 address = get_socket_address(local_address_);
  allow_sharing(1);
  const bool bound = bind(control_socket.fd_.get(), reinterpret_cast<const sockaddr*>(&address),
                          sizeof address) == 0;
  allow_sharing(0);
  if (!bound || control_socket.query_route_mtu(local_address_.ip) == 0)
    return make_system_error("a second UDP socket");
  control_socket.set_option(SOL_SOCKET, SO_RCVBUF, 0);
  return control_socket;
}

/// A connected socket receives only from its remote address, and can still send to any. Connecting
/// sends no packet, and the discard port sends none.
uint32_t UdpSocket::query_route_mtu(const Ip& host) const {
  constexpr uint32_t discard_port = 9;
  const sockaddr_in6 address = get_socket_address({host, discard_port});
  const bool v4 = local_address_.ip.is_v4();
  // Emulators such as qemu-user do not report the MTU. This is the minimum for IPv6.
  int mtu = 1280;
  socklen_t size = sizeof mtu;
  if (syscall(SYS_connect, fd_.get(), &address, sizeof address) != 0) return 0;
  getsockopt(fd_.get(), v4 ? SOL_IP : SOL_IPV6, v4 ? IP_MTU : IPV6_MTU, &mtu, &size);
  return mtu;
}

void UdpSocket::set_output_interface(unsigned interface_index) const {
  const bool v4 = local_address_.ip.is_v4();
  set_option(v4 ? SOL_IP : SOL_IPV6, v4 ? IP_UNICAST_IF : IPV6_UNICAST_IF,
             static_cast<int>(htonl(interface_index)));
}

void UdpSocket::disable_fragmentation() const {
  if (local_address_.ip.is_v4()) {
    set_option(SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
  } else {
    set_option(SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
  }
}

int UdpSocket::send(const TransportAddress& to, Bytes datagram) const {
  const sockaddr_in6 address = get_socket_address(to);
  const long sent =
      syscall(SYS_sendto, fd_.get(), datagram.data(), datagram.size(), 0, &address, sizeof address);
  return sent < 0 ? errno : 0;
}

int UdpSocket::send_segmented(const TransportAddress& to, Bytes datagrams, size_t size) const {
  sockaddr_in6 address = get_socket_address(to);
  iovec vector{const_cast<std::byte*>(datagrams.data()), datagrams.size()};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(uint16_t))> control{};
  store(control.data(), cmsghdr{CMSG_LEN(sizeof(uint16_t)), SOL_UDP, UDP_SEGMENT});
  store(control.data() + CMSG_LEN(0), static_cast<uint16_t>(size));
  const msghdr message{&address, sizeof address, &vector, 1, control.data(), control.size(), 0};
  return syscall(SYS_sendmsg, fd_.get(), &message, 0) < 0 ? errno : 0;
}

[[gnu::noinline]] size_t UdpSocket::send_each(const TransportAddress& to, Bytes datagrams,
                                              size_t size) const {
  sockaddr_in6 address = get_socket_address(to);
  std::array<iovec, 64> vectors;     // NOLINT(*-member-init)
  std::array<mmsghdr, 64> messages;  // NOLINT(*-member-init)
  size_t count = 0;
  for (; count < vectors.size() && !datagrams.empty(); ++count) {
    vectors[count] = {const_cast<std::byte*>(datagrams.data()), std::min(size, datagrams.size())};
    messages[count] = {{&address, sizeof address, &vectors[count], 1, nullptr, 0, 0}, 0};
    datagrams = datagrams.subspan(vectors[count].iov_len);
  }
  return std::max(syscall(SYS_sendmmsg, fd_.get(), messages.data(), count, 0), 0L);
}

std::optional<Bytes> UdpSocket::receive(Buffer buffer, TransportAddress& from) const {
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  const long received_size =
      syscall(SYS_recvfrom, fd_.get(), buffer.data(), buffer.size(), 0, &address, &size);
  if (received_size < 0) return {};
  from = to_transport_address(address);
  return buffer.first(received_size);
}

bool UdpSocket::has_unread_datagram() const {
  int size = 0;
  return ioctl(fd_.get(), FIONREAD, &size) == 0 && size != 0;
}

std::optional<UdpSocket::IcmpError> UdpSocket::read_error_queue(Buffer buffer) const {
  sockaddr_in6 address{};
  iovec vector{buffer.data(), buffer.size()};
  alignas(cmsghdr) std::array<std::byte, 256> control{};
  msghdr message{&address, sizeof address, &vector, 1, control.data(), control.size(), 0};
  const long received_size = syscall(SYS_recvmsg, fd_.get(), &message, MSG_ERRQUEUE);
  if (received_size < 0) return {};

  IcmpError icmp_error{to_transport_address(address), 0, false, buffer.first(received_size)};
  for (cmsghdr* item = CMSG_FIRSTHDR(&message); item != nullptr;
       item = CMSG_NXTHDR(&message, item)) {
    if ((item->cmsg_level == SOL_IP && item->cmsg_type == IP_RECVERR) ||
        (item->cmsg_level == SOL_IPV6 && item->cmsg_type == IPV6_RECVERR)) {
      const auto* data = reinterpret_cast<const std::byte*>(CMSG_DATA(item));
      const auto extended = load<sock_extended_err>(data);
      icmp_error.error = static_cast<int>(extended.ee_errno);
      icmp_error.is_prohibited = is_prohibited(extended);
    }
  }
  return icmp_error;
}

}  // namespace dapple
