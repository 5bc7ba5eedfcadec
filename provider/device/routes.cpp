#include "device/routes.h"

#include <arpa/inet.h>
#include <linux/rtnetlink.h>
#include <sys/socket.h>

#include <algorithm>
#include <format>

#include "base/bytes.h"
#include "base/file.h"
#include "base/file_descriptor.h"
#include "base/no_cancel.h"
#include "base/strings.h"

namespace dapple {
namespace {

// A host with a route to every other host repeats the same few uplinks in all of them.
constexpr size_t max_route_count = 4096;

/// Calls `visit` with each header and its body, in a netlink list whose items start with a length.
template <class Header, class Length>
void for_each_item(Bytes list, auto visit) {
  while (list.size() >= sizeof(Header)) {
    const size_t length = load<Length>(list.data());
    if (length < sizeof(Header) || length > list.size()) return;
    visit(load<Header>(list.data()), list.subspan(sizeof(Header), length - sizeof(Header)));
    list = list.subspan(std::min<size_t>(NLMSG_ALIGN(length), list.size()));
  }
}

std::optional<Ip> parse_ip_attribute(Bytes value) {
  if (value.size() == sizeof(Be32)) return Ip::from_v4(load<Be32>(value.data()));
  if (value.size() == sizeof(Ip)) return load<Ip>(value.data());
  return {};
}

/// Adds a unicast route. A dump is limited to the main table, but the result of a query is not.
void add_route(Bytes message, bool is_dump, std::vector<RouteEntry>& routes) {
  if (message.size() < sizeof(rtmsg)) return;
  const auto route = load<rtmsg>(message.data());
  if ((is_dump && route.rtm_table != RT_TABLE_MAIN) || route.rtm_type != RTN_UNICAST) return;
  bool has_gateway = false;
  std::optional<Ip> source;
  std::optional<Ip> target;
  std::vector<unsigned> interfaces;
  for_each_item<rtattr, uint16_t>(
      message.subspan(sizeof route), [&](rtattr attribute, Bytes value) {
        if (attribute.rta_type == RTA_PREFSRC) source = parse_ip_attribute(value);
        has_gateway |= attribute.rta_type == RTA_GATEWAY || attribute.rta_type == RTA_MULTIPATH;
        if (attribute.rta_type == RTA_DST) target = parse_ip_attribute(value);
        if (attribute.rta_type == RTA_OIF && value.size() == sizeof(unsigned)) {
          interfaces.push_back(load<unsigned>(value.data()));
        }
        if (attribute.rta_type != RTA_MULTIPATH) return;
        for_each_item<rtnexthop, uint16_t>(
            value, [&](rtnexthop hop, Bytes /*more*/) { interfaces.push_back(hop.rtnh_ifindex); });
      });
  if (target && target->is_link_local()) return;
  for (const unsigned index : interfaces) {
    routes.push_back({index, route.rtm_dst_len == 0, source, has_gateway, target.value_or(Ip{}),
                      route.rtm_dst_len});
  }
}

/// Sends RTM_GETROUTE with `body`, and returns the routes of the response.
std::optional<std::vector<RouteEntry>> request_routes(Bytes body, bool is_dump) {
  const CancelDisableGuard no_cancel;
  const FileDescriptor kernel{socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_ROUTE)};
  std::vector<std::byte> buffer(32 << 10);
  const uint32_t request_size = sizeof(nlmsghdr) + body.size();
  const uint16_t flags = NLM_F_REQUEST | (is_dump ? NLM_F_DUMP : 0);
  store(buffer.data(), nlmsghdr{request_size, RTM_GETROUTE, flags, 1, 0});
  std::ranges::copy(body, &buffer[sizeof(nlmsghdr)]);
  if (send(kernel.get(), buffer.data(), request_size, 0) < 0) return {};

  // The kernel generates each part of the dump during the previous read, so no read has to block.
  std::vector<RouteEntry> routes;
  for (bool done = false; !done && routes.size() < max_route_count;) {
    const auto size = recv(kernel.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (size <= 0) break;
    for_each_item<nlmsghdr, uint32_t>(Bytes{buffer}.first(size), [&](nlmsghdr header, Bytes item) {
      done |= header.nlmsg_type != RTM_NEWROUTE;
      if (!done) add_route(item, is_dump, routes);
    });
  }
  return routes;
}

/// The address as netlink carries it: 4 or 16 bytes.
Bytes get_address_bytes(const Ip& ip) { return bytes_of(ip).last(ip.is_v4() ? 4 : sizeof ip); }

}  // namespace

bool has_strict_rp_filter(std::string_view interface) {
  const auto read_setting = [](std::string_view name) {
    const std::string text =
        read_file_text(std::format("/proc/sys/net/ipv4/conf/{}/rp_filter", name));
    return parse_integer(trim_whitespace(text)).value_or(0);
  };
  // The kernel applies the larger value.
  return std::max(read_setting("all"), read_setting(interface)) == 1;
}

std::vector<RouteEntry> scan_routes() {
  return request_routes(bytes_of(rtmsg{}), /*is_dump=*/true).value_or(std::vector<RouteEntry>{});
}

std::optional<unsigned> query_route_interface(const Ip& source, const Ip& destination) {
  rtmsg query{};
  query.rtm_family = source.is_v4() ? AF_INET : AF_INET6;
  query.rtm_src_len = query.rtm_dst_len = 8 * get_address_bytes(source).size();
  std::vector<std::byte> body{std::from_range, bytes_of(query)};
  const auto add_address = [&](uint16_t type, Bytes address) {
    body.append_range(bytes_of(rtattr{static_cast<uint16_t>(RTA_LENGTH(address.size())), type}));
    body.append_range(address);
  };
  add_address(RTA_SRC, get_address_bytes(source));
  add_address(RTA_DST, get_address_bytes(destination));
  return request_routes(body, /*is_dump=*/false).transform([](const auto& routes) {
    return routes.empty() ? 0 : routes.front().interface_index;
  });
}

}  // namespace dapple
