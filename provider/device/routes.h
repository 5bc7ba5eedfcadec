#pragma once

#include <optional>
#include <vector>

#include "address/ip.h"

namespace dapple {

/// A next hop from the kernel's main routing table.
struct RouteEntry {
  [[nodiscard]] bool contains(const Ip& ip) const {
    return is_in_subnet(ip, destination, prefix_length);
  }

  unsigned interface_index{};
  bool is_default{};
  std::optional<Ip> source;  ///< The route's preferred source address.
  bool has_gateway{};
  Ip destination{};
  unsigned prefix_length{};
};

/// The IPv4 and IPv6 routes, except link-local ones. A route with several next hops has an entry
/// for each. Empty if the netlink request fails.
std::vector<RouteEntry> scan_routes();

/// The index of the interface by which the kernel sends from `source` to `destination`, or 0 if the
/// packet does not leave this host. Nothing if the netlink request fails. Not a cancellation point.
std::optional<unsigned> query_route_interface(const Ip& source, const Ip& destination);

/// Whether `interface` drops an IPv4 packet unless the route to its source leaves by `interface`.
bool has_strict_rp_filter(std::string_view interface);

}  // namespace dapple
