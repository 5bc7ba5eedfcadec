#include "stack/no_response.h"

#include <ifaddrs.h>

#include <algorithm>
#include <bit>
#include <format>

#include "address/address.h"

namespace dapple {
namespace {

Ip apply_mask(Ip ip, const Ip& mask) {
  for (size_t i = 0; i < ip.bytes.size(); ++i) ip.bytes[i] &= mask.bytes[i];
  return ip;
}

bool contains(const Subnet& subnet, const Ip& ip) {
  return ip.is_v4() == subnet.address.is_v4() &&
         apply_mask(ip, subnet.mask) == apply_mask(subnet.address, subnet.mask);
}

/// Such as "10.1.0.0/24".
std::string format_subnet(const Subnet& subnet) {
  const Ip& mask = subnet.mask;
  int length = 0;
  for (const uint8_t byte : std::span{mask.bytes}.last(subnet.address.is_v4() ? 4 : 16)) {
    length += std::popcount(byte);
  }
  return std::format("{}/{}", apply_mask(subnet.address, mask).to_string(), length);
}

}  // namespace

std::vector<Subnet> get_local_subnets() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list{first, freeifaddrs};
  std::vector<Subnet> subnets;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    const auto address = read_socket_address(entry->ifa_addr);
    const auto mask = read_socket_address(entry->ifa_netmask);
    if (address && mask) subnets.push_back({entry->ifa_name, address->ip, mask->ip});
  }
  return subnets;
}

std::string explain_no_response(const Port& port, const Ip& peer, std::span<const Subnet> subnets) {
  if (peer.empty() || (port.fabric != Fabric::udp && peer.is_v4() != port.ip.is_v4())) {
    return std::format(
        "this IA is on {} port {}; check that the peer runs, on {}, and in the same subnet and "
        "partition",
        port.device, port.number, get_fabric_name(port.fabric));
  }
  const auto local_subnet = std::ranges::find(subnets, port.ip, &Subnet::address);
  const std::string local_description = std::format(
      "this IA is on {} ({}{})", port.interface, port.ip.to_string(),
      local_subnet != subnets.end() ? " in " + format_subnet(*local_subnet) : std::string{});
  constexpr std::string_view remedy = "in dat.conf or DAPPLE_DEVICES";
  if (local_subnet == subnets.end() || contains(*local_subnet, peer) || peer.is_loopback()) {
    return std::format(
        "{}, and the peer on the same network; check that it runs, is on {} too, and is not behind "
        "a firewall",
        local_description, get_fabric_name(port.fabric));
  }
  const auto other =
      std::ranges::find_if(subnets, [&](const Subnet& subnet) { return contains(subnet, peer); });
  if (other != subnets.end()) {
    return std::format("{}, but the peer is on the network {}, which is {} here; name {} {}",
                       local_description, format_subnet(*other), other->interface, other->interface,
                       remedy);
  }
  return std::format(
      "{}, but the peer ({}) is on a network that this host has no interface on; name one network "
      "for all ranks {}, or check that UDP is routed both ways between the two",
      local_description, peer.to_string(), remedy);
}

}  // namespace dapple
