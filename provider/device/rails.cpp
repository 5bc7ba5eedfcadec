#include "device/rails.h"

#include <algorithm>

#include "base/strings.h"
#include "device/udp_choice.h"

namespace dapple {
namespace {

/// Whether the two interfaces share a NIC, as two VLANs or a VLAN and its parent do.
bool shares_nic(const Interface& left, const Interface& right) {
  const auto is_under_right = [&](const std::string& name) {
    return name == right.name || std::ranges::contains(right.lower_interfaces, name);
  };
  return is_under_right(left.name) || std::ranges::any_of(left.lower_interfaces, is_under_right);
}

bool is_subnet_shared(const HostInventory& host, const Rail& rail) {
  return std::ranges::any_of(host.interfaces, [&](const Interface& other) {
    return other.index != rail.interface_index && !other.is_dummy && !other.enslaved &&
           std::ranges::any_of(other.addresses, [&](const InterfaceAddress& address) {
             return is_in_subnet(address.ip, rail.ip, rail.prefix_length);
           });
  });
}

Rail make_rail(const HostInventory& host, const Interface& interface, const Ip& ip) {
  const auto address = std::ranges::find(interface.addresses, ip, &InterfaceAddress::ip);
  Rail rail{interface.name, interface.index, ip, address->prefix_length, interface.mtu, {}};
  const auto link_local = std::ranges::find_if(interface.addresses, [](const auto& each) {
    return !each.ip.is_v4() && each.ip.is_link_local();
  });
  if (link_local != interface.addresses.end() && is_subnet_shared(host, rail)) {
    rail.link_local_ip = link_local->ip;
  }
  return rail;
}

}  // namespace

std::vector<Rail> select_rails(const HostInventory& host, const Options& options,
                               const Port& port) {
  const auto primary = std::ranges::find(host.interfaces, port.interface, &Interface::name);
  if (primary == host.interfaces.end() || primary->is_dummy) return {};

  std::vector<Rail> rails;
  std::vector<const Interface*> interfaces{&*primary};
  bool has_primary = false;
  const size_t item_count = std::max(split_words(options.devices, ":").size(), 1UZ);
  for (uint32_t item_index = 0; item_index < item_count; ++item_index) {
    const auto filter = make_port_filter(host, options, item_index);
    if (!filter || filter->device != nullptr) continue;
    for (const UdpAddress& address : select_equivalent_addresses(host, *filter)) {
      const Interface& interface = *address.interface;
      const auto is_same_nic = [&](const Interface* other) {
        return shares_nic(interface, *other);
      };
      if (&interface == &*primary) {
        if (!std::exchange(has_primary, true)) rails.push_back(make_rail(host, interface, port.ip));
      } else if (!interface.is_dummy && interfaces.size() < max_rail_count &&
                 std::ranges::none_of(interfaces, is_same_nic)) {
        interfaces.push_back(&interface);
        rails.push_back(make_rail(host, interface, address.ip));
      }
    }
  }
  if (!has_primary || (rails.size() == 1 && rails.front().link_local_ip.empty())) rails.clear();
  return rails;
}

bool has_strict_rail(const HostInventory& host, const std::vector<Rail>& rails) {
  return std::ranges::any_of(rails, [&](const Rail& rail) {
    return rail.ip.is_v4() &&
           std::ranges::find(host.interfaces, rail.interface, &Interface::name)->has_strict_filter;
  });
}

}  // namespace dapple
