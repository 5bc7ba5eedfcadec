#include "tools/support/address.h"

#include <arpa/inet.h>

#include <cstdio>
#include <cstring>
#include <format>

#include "tools/support/failure.h"

namespace dapple::tool {

Address::Address(const sockaddr* address) {
  if (address == nullptr) fail("the provider reported no address");
  std::memcpy(&storage_, address,
              address->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in));
}

Address::Address(std::uint32_t qpn, std::uint16_t lid) {
  storage_.sin6_family = AF_INET6;
  storage_.sin6_port = htons(lid);
  storage_.sin6_flowinfo = htonl(qpn);
}

sockaddr_in Address::ipv4() const {
  sockaddr_in address{};
  std::memcpy(&address, &storage_, sizeof address);
  return address;
}

std::string Address::to_string() const {
  std::array<char, INET6_ADDRSTRLEN> ip{};
  if (storage_.sin6_family == AF_INET) {
    const sockaddr_in address = ipv4();
    std::string text =
        std::format("AF_INET {}", inet_ntop(AF_INET, &address.sin_addr, ip.data(), ip.size()));
    // Dapple keeps the LID and the QPN in the padding, and dapple-info --ping needs them.
    const auto& padding = address.sin_zero;
    if (const int qpn = padding[2] << 16 | padding[3] << 8 | padding[4])
      text += std::format(" QPN {}", qpn);
    if (const int lid = padding[0] << 8 | padding[1]) text += std::format(" LID {:#x}", lid);
    return text;
  }
  if (storage_.sin6_family != AF_INET6) return std::format("family {}", storage_.sin6_family);
  return std::format("AF_INET6 {} QPN {:#x} LID {:#x}",
                     inet_ntop(AF_INET6, &storage_.sin6_addr, ip.data(), ip.size()),
                     ntohl(storage_.sin6_flowinfo), ntohs(storage_.sin6_port));
}

// LID, QPN and IP address are printed without byte-order conversion, and the scope id byte-swapped.
PeerInfo::Wire PeerInfo::encode() const {
  const bool is_ipv4 = address.storage_.sin6_family == AF_INET;
  const sockaddr_in6 ipv6 = is_ipv4 ? sockaddr_in6{} : address.storage_;
  const std::string text = std::format("{:04x}:{:08x}:{:08x}:{:08x}:{}", ipv6.sin6_port,
                                       ipv6.sin6_flowinfo, htonl(ipv6.sin6_scope_id),
                                       is_ipv4 ? address.ipv4().sin_addr.s_addr : 0, provider);
  // OFA's tools read the name into 64 bytes without looking at its length.
  if (provider.size() >= 64) fail("provider name '{}' is too long to send: 63 bytes fit", provider);
  Wire wire{};
  text.copy(wire.data(), wire.size());
  return wire;
}

PeerInfo PeerInfo::decode(Wire wire) {
  wire.back() = 0;
  sockaddr_in6 ipv6{};
  sockaddr_in ipv4{};
  int name_start = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the widths bound each number.
  std::sscanf(wire.data(), "%4hx:%8x:%8x:%8x:%n", &ipv6.sin6_port, &ipv6.sin6_flowinfo,
              &ipv6.sin6_scope_id, &ipv4.sin_addr.s_addr, &name_start);
  if (name_start == 0) fail("the peer sent no address; is it a tool of the dtest family?");
  const std::string name = wire.data() + name_start;

  if (ipv4.sin_addr.s_addr != 0) {
    ipv4.sin_family = AF_INET;
    return {Address{reinterpret_cast<sockaddr*>(&ipv4)}, name};
  }
  if (ipv6.sin6_port == 0 || ipv6.sin6_flowinfo == 0) {
    fail("the peer's address has a zero LID or QPN: provider '{}' cannot work on its port", name);
  }
  ipv6.sin6_family = AF_INET6;
  ipv6.sin6_scope_id = ntohl(ipv6.sin6_scope_id);
  return {Address{reinterpret_cast<sockaddr*>(&ipv6)}, name};
}

}  // namespace dapple::tool
