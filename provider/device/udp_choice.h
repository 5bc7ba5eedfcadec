#pragma once

#include <optional>

#include "device/port_filter.h"

namespace dapple {

/// An address for an IA on UDP. The pointers are into the `HostInventory`.
struct UdpAddress {
  Ip ip;
  const Interface* interface;  ///< The interface that has the address.
  const Interface* uplink;     ///< The egress interface, which differs on a routed host.
};

/// The best address that `filter` allows, or nothing if none is usable. docs/configuration.md gives
/// the order.
std::optional<UdpAddress> select_udp_address(const HostInventory& host, const PortFilter& filter);

/// That address and those that are as good but for their NUMA node or route, in the order of their
/// interfaces.
std::vector<UdpAddress> select_equivalent_addresses(const HostInventory& host,
                                                    const PortFilter& filter);

/// Whether an interface leads to this host's containers or virtual machines, and not to other
/// hosts.
bool is_guest_network(const Interface& interface);

}  // namespace dapple
