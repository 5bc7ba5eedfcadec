#include "device/udp_choice.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "address/address.h"

namespace dapple {
namespace {

bool is_usable_address(const Interface& interface, const Ip& ip) {
  // A link-local IPv6 address needs a scope, which an IA address has no field for.
  return interface.up && get_address_priority(ip) > 0 &&
         std::ranges::count(interface.tentative, ip) == 0;
}

/// Whether packets that leave by `uplink` come from `ip`, an address of a dummy interface. Where
/// the routes name no source and the uplink has no address, the kernel takes a dummy interface's.
bool sends_from(const Interface& uplink, const Ip& ip) {
  if (uplink.is_dummy || !uplink.up || !uplink.routed || ip.is_loopback()) return false;
  if (!uplink.route_sources.empty()) return std::ranges::count(uplink.route_sources, ip) != 0;
  return std::ranges::all_of(uplink.addresses,
                             [](const InterfaceAddress& own) { return own.ip.is_link_local(); });
}

bool is_reachable(const UdpAddress& address) {
  return has_address_form(Fabric::udp, address.ip) && !address.interface->enslaved;
}

/// Whether `uplink` is stacked on an interface that could serve by itself.
bool depends_on_candidate(const Interface& uplink, const std::vector<UdpAddress>& candidates) {
  return std::ranges::any_of(candidates, [&](const UdpAddress& other) {
    return is_reachable(other) &&
           std::ranges::contains(uplink.lower_interfaces, other.uplink->name);
  });
}

auto get_quality(const UdpAddress& address, const std::vector<UdpAddress>& candidates) {
  const Interface& uplink = *address.uplink;
  return std::tuple{is_reachable(address),
                    !uplink.is_dummy,
                    !uplink.loopback,
                    !is_guest_network(uplink),
                    get_address_priority(address.ip),
                    uplink.megabits,
                    !depends_on_candidate(uplink, candidates),
                    uplink.has_hardware};
}

std::vector<UdpAddress> list_candidates(const HostInventory& host, const PortFilter& filter) {
  std::vector<UdpAddress> candidates;
  for (const auto& [interface, addresses] : filter.allowed_interfaces) {
    for (const Ip& ip : addresses) {
      if (!is_usable_address(*interface, ip)) continue;
      candidates.push_back({ip, interface, interface});
      // An entry that names `lo` is for traffic within this host only.
      if (!interface->is_dummy || !filter.is_unrestricted) continue;
      for (const Interface& uplink : host.interfaces) {
        if (sends_from(uplink, ip)) candidates.push_back({ip, interface, &uplink});
      }
    }
  }
  return candidates;
}

}  // namespace

std::vector<UdpAddress> select_equivalent_addresses(const HostInventory& host,
                                                    const PortFilter& filter) {
  const std::vector<UdpAddress> candidates = list_candidates(host, filter);
  if (candidates.empty()) return {};
  const auto rate = [&](const UdpAddress& each) { return get_quality(each, candidates); };
  const auto best_quality = rate(*std::ranges::max_element(candidates, {}, rate));
  std::vector<UdpAddress> addresses = candidates;
  std::erase_if(addresses, [&](const UdpAddress& each) { return rate(each) != best_quality; });
  return addresses;
}

std::optional<UdpAddress> select_udp_address(const HostInventory& host, const PortFilter& filter) {
  const std::vector<UdpAddress> addresses = select_equivalent_addresses(host, filter);
  if (addresses.empty()) return {};
  return *std::ranges::max_element(addresses, {}, [&](const UdpAddress& each) {
    const Interface& uplink = *each.uplink;
    return std::pair{uplink.numa_node >= 0 && uplink.numa_node == host.numa_node,
                     uplink.default_route};
  });
}

bool is_guest_network(const Interface& interface) {
  constexpr std::array prefixes{"docker", "br-",  "virbr",   "podman", "cni",   "lxc",
                                "lxd",    "cali", "flannel", "veth",   "vmnet", "vboxnet"};
  const auto is_name_prefix = [&](const char* prefix) {
    return interface.name.starts_with(prefix);
  };
  // A bridge with a NIC under it is the host's own uplink.
  if (interface.default_route || (interface.bridge && interface.has_hardware)) return false;
  return interface.bridge || std::ranges::any_of(prefixes, is_name_prefix);
}

}  // namespace dapple
