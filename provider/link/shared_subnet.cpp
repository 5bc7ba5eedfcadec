#include "link/shared_subnet.h"

#include <net/if.h>

#include <algorithm>

#include "base/log.h"

namespace dapple {
namespace {

// A subnet of IPv6 has more hosts than a cache can store.
constexpr size_t max_cached_host_count = 65'536;

}  // namespace

SharedSubnet::SharedSubnet(const Ip& ip, const RouteEntry& route, bool is_primary)
    : ip_{ip}, route_{route}, is_primary_{is_primary} {
  std::array<char, IF_NAMESIZE> name{};
  if_indextoname(route.interface_index, name.data());
  interface_ = name.data();
  // IPv6 has no such setting.
  has_strict_filter_ = ip.is_v4() && has_strict_rp_filter(interface_);
}

std::optional<SharedSubnet> SharedSubnet::find(const Ip& ip, unsigned interface_index,
                                               bool is_primary) {
  std::vector<RouteEntry> routes = scan_routes();
  std::erase_if(routes,
                [](const RouteEntry& route) { return route.has_gateway || route.is_default; });
  const auto own = std::ranges::find_if(routes, [&](const RouteEntry& route) {
    return route.interface_index == interface_index && route.contains(ip);
  });
  if (own == routes.end()) return {};
  const bool is_shared = std::ranges::any_of(routes, [&](const RouteEntry& route) {
    return route.interface_index != interface_index && own->contains(route.destination);
  });
  return is_shared ? std::optional{SharedSubnet{ip, *own, is_primary}} : std::nullopt;
}

SharedSubnet::Host* SharedSubnet::find_host(const Ip& host) try {
  if (!route_.contains(host)) return nullptr;
  auto entry = hosts_.find(host.bytes);
  if (entry == hosts_.end()) {
    // A site's source-based rules may already select the right interface.
    const auto index = query_route_interface(ip_, host);
    if (!index || hosts_.size() >= max_cached_host_count) return nullptr;
    entry =
        hosts_
            .emplace(host.bytes, Host{*index != 0, *index != 0 && *index != route_.interface_index})
            .first;
  }
  return &entry->second;
} catch (const std::bad_alloc&) {
  return nullptr;
}

SharedSubnet::Host* SharedSubnet::find_misrouted(const Ip& host) {
  Host* state = find_host(host);
  return state != nullptr && state->is_misrouted ? state : nullptr;
}

bool SharedSubnet::needs_override(const Ip& host) {
  const Host* state = find_host(host);
  // The kernel's choice changes when one of the NICs goes down and up again.
  return state != nullptr &&
         (has_strict_filter_ ? state->has_sent_notice && is_primary_ : state->is_remote);
}

SharedSubnet::StreamRoute SharedSubnet::select_stream_route(const Ip& host) try {
  const unsigned index = route_.contains(host) ? query_route_interface(ip_, host).value_or(0) : 0;
  if (index == 0 || index == route_.interface_index) return StreamRoute::kernel;
  if (!has_strict_filter_) return StreamRoute::bound_to_interface;
  // The filter admits the replies only on the other NIC, where a bound socket does not get them.
  return is_primary_ && !needs_override(host) ? StreamRoute::kernel : StreamRoute::none;
} catch (const std::bad_alloc&) {
  return StreamRoute::none;
}

void SharedSubnet::on_notice(const Ip& host) {
  if (Host* state = find_misrouted(host)) state->has_sent_notice = true;
}

void SharedSubnet::warn_if_misrouted(const Ip& host) {
  if (has_warned_ || find_misrouted(host) == nullptr || needs_override(host)) return;
  has_warned_ = true;
  log::warn(
      "UDP traffic to {} leaves by another interface than {}, since both are in one subnet and "
      "rp_filter=1; set rp_filter=2, or add source-based routing for {}",
      host.to_string(), interface_, ip_.to_string());
}

}  // namespace dapple
