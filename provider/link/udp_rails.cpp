#include "link/udp_rails.h"

#include <utility>

#include "base/log.h"
#include "link/multi_rail_link.h"

namespace dapple {

Result<std::unique_ptr<Link>> open_udp_rails(const Port& port, const Options& options,
                                             Progress& progress, Counters& counters) {
  auto primary = UdpLink::open(port, options, progress, counters);
  if (!primary) return forward_error(primary);
  if (port.rails.empty()) return std::move(*primary);

  UdpLink& primary_link = **primary;
  std::vector<MultiRailLink::Member> members;
  uint8_t primary_index = 0;
  for (size_t nic_index = 0; nic_index < port.rails.size(); ++nic_index) {
    const Rail& rail = port.rails[nic_index];
    for (const Ip& ip : {rail.ip, rail.link_local_ip}) {
      // Unnumbered interfaces can share the primary address, which has one link.
      if (ip.empty() || (ip == port.ip && *primary == nullptr)) continue;
      if (ip == port.ip) primary_index = members.size();
      Port rail_port;
      rail_port.interface_index = rail.interface_index;
      rail_port.ip = ip;
      rail_port.ip_mtu = rail.ip_mtu;
      auto link = ip == port.ip
                      ? std::exchange(*primary, nullptr)
                      : UdpLink::open(rail_port, options, progress, counters, &primary_link);
      if (!link) {
        log::info("rail {} does not use {}: {}", rail.interface, ip.to_string(),
                  link.error().message);
        continue;
      }
      members.push_back(
          {std::move(*link), rail.interface, static_cast<uint8_t>(nic_index), rail.prefix_length});
    }
  }
  if (*primary != nullptr) return std::move(*primary);
  return std::make_unique<MultiRailLink>(std::move(members), primary_index, progress.scheduler(),
                                         counters);
}

}  // namespace dapple
