#include "device/choice.h"

#include <algorithm>
#include <array>
#include <format>
#include <tuple>

#include "device/rails.h"
#include "device/udp_choice.h"

namespace dapple {
namespace {

constexpr uint16_t full_member = 0x8000;

constexpr bool is_same_partition(uint16_t left, uint16_t right) {
  return (left | full_member) == (right | full_member);
}

template <class... Args>
std::unexpected<Error> make_unreachable_error(std::format_string<Args...> text, Args&&... args) {
  return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE, text,
              std::forward<Args>(args)...);
}

void assign_interface(Port& port, const Interface& interface, const Ip& ip) {
  port.interface = interface.name;
  port.interface_index = interface.index;
  port.ip = ip;
  port.ip_mtu = interface.mtu;
}

/// Whether the interface runs over the port, whatever its addresses.
bool is_interface_on_port(const Interface& interface, const DevicePort& port) {
  return std::ranges::any_of(port.gids, [&](const GidEntry& gid) {
    // An EFA GID names no interface, but may be made from the MAC address of one.
    if (port.fabric == Fabric::efa) return interface.hardware_gid == gid.value;
    // IPoIB keeps the subnet prefix that it started with, so only the GUID is compared.
    return owns_gid(interface, gid) ||
           (interface.pkey != 0 && std::equal(gid.value.bytes.begin() + 8, gid.value.bytes.end(),
                                              interface.hardware_gid.bytes.begin() + 8));
  });
}

class PortSelector {
 public:
  PortSelector(const HostInventory& host, const PortFilter& filter, const Options& options)
      : host_{host}, filter_{filter}, options_{options} {}

  Result<Choice> choose() {
    if (filter_.device != nullptr &&
        (options_.link == LinkChoice::udp || options_.link == LinkChoice::tcp)) {
      return make_config_error("{} is an RDMA device, but link={}; name an interface instead",
                               filter_.device->name,
                               options_.link == LinkChoice::udp ? "udp" : "tcp");
    }
    for (const RdmaDevice& device : host_.rdma_devices) {
      if (is_candidate_device(device, filter_, options_)) add_candidate_ports(device);
    }
    if (!candidates_.empty()) return select_verbs_port();

    // An invalid setting fails even where UDP would work, since the user expects RDMA.
    const auto config_error = std::ranges::find(errors_, invalid_setting_code, &Error::code);
    if (config_error != errors_.end()) return std::unexpected{*config_error};
    if (filter_.device != nullptr || options_.link == LinkChoice::verbs)
      return make_no_verbs_port_error();
    return select_udp_port();
  }

 private:
  struct VerbsCandidate {
    Port port;
    uint32_t megabits;
  };

  [[nodiscard]] bool has_named_interfaces() const {
    return !filter_.is_unrestricted && filter_.device == nullptr;
  }
  [[nodiscard]] bool is_on_local_numa_node(int node) const {
    return node >= 0 && node == host_.numa_node;
  }

  void add_candidate_ports(const RdmaDevice& device) {
    if (device.open_error) {
      errors_.push_back(*device.open_error);
      return;
    }
    if (filter_.port > device.ports.size()) {
      errors_.push_back(make_config_error("{} has no port {}; give 1 to {}, or 0 for any",
                                          device.name, filter_.port, device.ports.size())
                            .error());
    }
    for (const DevicePort& state : device.ports) {
      const auto is_on_port = [&](const InterfaceAddresses& allowed_interface) {
        return is_interface_on_port(*allowed_interface.interface, state);
      };
      if (filter_.port != 0 && filter_.port != state.number) continue;
      if (has_named_interfaces() && std::ranges::none_of(filter_.allowed_interfaces, is_on_port))
        continue;
      if (auto port = make_candidate_port(device, state)) {
        candidates_.push_back({std::move(*port), state.megabits});
      } else {
        errors_.push_back(port.error());
      }
    }
  }

  [[nodiscard]] Result<Port> make_candidate_port(const RdmaDevice& device,
                                                 const DevicePort& state) const {
    if (const auto active = check_active(device.name, state); !active) return forward_error(active);
    Port port;
    port.device = device.name;
    port.number = state.number;
    port.fabric = state.fabric;
    port.numa_node = device.numa_node;
    port.pkey = static_cast<uint16_t>(options_.pkey);

    std::vector<GidEntry> gids = state.gids;
    if (options_.gid) std::erase_if(gids, [&](auto& gid) { return gid.index != *options_.gid; });
    if (options_.gid && gids.empty()) {
      std::vector<int> present;
      for (const GidEntry& gid : state.gids) present.push_back(gid.index);
      return make_config_error("{} port {} has no GID at index {}; use gid=auto or one of: {}",
                               device.name, state.number, *options_.gid, join(present, ", "));
    }
    const auto gid = state.fabric == Fabric::roce  ? select_roce_gid(port, gids)
                     : state.fabric == Fabric::efa ? select_efa_gid(port, gids)
                                                   : select_infiniband_gid(port, state, gids);
    if (!gid) return forward_error(gid);
    adopt_port_state(port, state, *gid, options_);
    return port;
  }

  [[nodiscard]] Result<GidEntry> select_roce_gid(Port& port,
                                                 const std::vector<GidEntry>& gids) const {
    std::vector<std::pair<GidEntry, const Interface*>> usable_gids;
    for (const GidEntry& gid : gids) {
      for (const auto& [interface, addresses] : filter_.allowed_interfaces) {
        // A link-local GID is used only on request: a port with no other is unconfigured.
        const bool allowed = options_.gid || filter_.device != nullptr ||
                             (std::ranges::count(addresses, gid.value) > 0 &&
                              (gid.value.is_v4() || !gid.value.is_link_local()));
        if (allowed && interface->up && owns_gid(*interface, gid)) {
          usable_gids.emplace_back(gid, interface);
        }
      }
    }
    if (usable_gids.empty()) {
      return make_unreachable_error(
          "{} port {} has no {} on an interface that is up in this network namespace; give its "
          "interface an IP address here",
          port.device, port.number,
          options_.gid ? std::format("GID {}", *options_.gid) : "routable GID");
    }
    const auto [gid, interface] = *std::ranges::max_element(usable_gids, {}, [](const auto& each) {
      const auto& [value, index, type, interface_index] = each.first;
      return std::tuple{!value.is_link_local(), type == IBV_GID_TYPE_ROCE_V2,
                        get_address_priority(value)};
    });
    assign_interface(port, *interface, gid.value);
    return gid;
  }

  [[nodiscard]] Result<GidEntry> select_infiniband_gid(Port& port, const DevicePort& state,
                                                       const std::vector<GidEntry>& gids) const {
    if (gids.empty()) {
      return make_unreachable_error("{} port {} has no GID; check the subnet manager", port.device,
                                    port.number);
    }
    std::vector<const InterfaceAddresses*> allowed_interfaces;
    for (const InterfaceAddresses& allowed_interface : filter_.allowed_interfaces) {
      if (is_interface_on_port(*allowed_interface.interface, state))
        allowed_interfaces.push_back(&allowed_interface);
    }
    const auto has_ip_address = [](const InterfaceAddresses* allowed_interface) {
      return allowed_interface->interface->up && !allowed_interface->addresses.empty() &&
             get_address_priority(allowed_interface->addresses[0]) > 0;
    };
    const auto best = std::ranges::max_element(
        allowed_interfaces, {}, [&](const InterfaceAddresses* allowed_interface) {
          return std::pair{has_ip_address(allowed_interface),
                           is_same_partition(allowed_interface->interface->pkey, port.pkey)};
        });
    if (best == allowed_interfaces.end()) return gids.front();
    if (has_ip_address(*best)) assign_interface(port, *(*best)->interface, (*best)->addresses[0]);
    if (port.pkey == 0 && has_named_interfaces()) port.pkey = (*best)->interface->pkey;
    return gids.front();
  }

  /// A peer needs the GID. A program that truncates an address to 16 bytes keeps the GID's second
  /// half, which is trusted if it ends in a MAC address. Otherwise the peer looks the GID up at the
  /// local IPv4 address.
  [[nodiscard]] Result<GidEntry> select_efa_gid(Port& port,
                                                const std::vector<GidEntry>& gids) const {
    if (gids.empty() || !gids[0].value.is_link_local() ||
        get_efa_gid(gids[0].value) != gids[0].value) {
      return make_unreachable_error(
          "{} is an EFA device without a link-local GID, which Dapple cannot address", port.device);
    }
    const auto udp = select_udp_port();
    if (udp && udp->port.ip.is_v4() && !udp->port.ip.is_loopback() &&
        has_address_form(Fabric::udp, udp->port.ip)) {
      port.interface = udp->port.interface;
      port.interface_index = udp->port.interface_index;
      port.ip = udp->port.ip;
      port.ip_mtu = udp->port.ip_mtu;
    } else if (filter_.device == nullptr && !ends_in_mac(gids[0].value)) {
      return make_unreachable_error(
          "an MPI would truncate the EFA address of {}, and this host has no IPv4 address at which "
          "to look it up; name the device if your program passes whole addresses",
          port.device);
    }
    return gids.front();
  }

  Choice select_verbs_port() {
    // RoCE beside InfiniBand is usually the management network.
    VerbsCandidate& best =
        *std::ranges::max_element(candidates_, {}, [&](const VerbsCandidate& each) {
          return std::tuple{each.port.fabric == Fabric::infiniband, each.megabits,
                            is_on_local_numa_node(each.port.numa_node)};
        });
    best.port.reason =
        std::format("{}: {}{}", filter_.reason,
                    candidates_.size() == 1
                        ? "the one active RDMA port that fits"
                        : std::format("the best of {} active RDMA ports", candidates_.size()),
                    candidates_.size() > 1 && is_on_local_numa_node(best.port.numa_node)
                        ? ", on the caller's NUMA node"
                        : "");
    return {std::move(best.port), {}};
  }

  [[nodiscard]] std::unexpected<Error> make_no_verbs_port_error() const {
    if (!errors_.empty()) return std::unexpected{errors_.front()};
    return fail(
        DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
        "link=verbs, but {}; use link=auto to allow UDP",
        host_.rdma_devices.empty() || filter_.allowed_interfaces.empty()
            ? "this host has no RDMA device"
            : std::format("no RDMA port serves {}", filter_.allowed_interfaces[0].interface->name));
  }

  [[nodiscard]] Result<Choice> select_udp_port() const {
    const auto found = select_udp_address(host_, filter_);
    if (!found) return make_no_udp_port_error();
    const UdpAddress& best = *found;

    Choice choice;
    choice.port.fabric = Fabric::udp;
    choice.port.numa_node = best.uplink->numa_node;
    assign_interface(choice.port, *best.interface, best.ip);
    choice.port.reason = filter_.reason;
    if (filter_.is_unrestricted) choice.port.reason += ": " + explain_udp_choice(best);
    for (const Error& error : errors_) {
      choice.warnings.push_back(
          std::format("using UDP on {} and not RDMA: {} (link=udp silences this)",
                      best.interface->name, error.message));
    }
    return choice;
  }

  [[nodiscard]] std::string explain_udp_choice(const UdpAddress& chosen) const {
    return std::format("{}, and {}",
                       options_.link == LinkChoice::udp   ? "link=udp"
                       : options_.link == LinkChoice::tcp ? "link=tcp"
                       : host_.rdma_devices.empty()       ? "there is no RDMA device"
                                                          : "no RDMA port is usable",
                       chosen.uplink->loopback ? "only loopback is up"
                       : is_guest_network(*chosen.uplink)
                           ? "only container or VM networks are up"
                           : "this is the best interface that is up");
  }

  [[nodiscard]] std::unexpected<Error> make_no_udp_port_error() const {
    if (filter_.is_unrestricted || filter_.allowed_interfaces.empty()) {
      return make_unreachable_error(
          "no interface is up with an IP address; for one host, `ip link set lo up`");
    }
    const Interface& interface = *filter_.allowed_interfaces[0].interface;
    if (!interface.up) {
      return make_unreachable_error(
          "interface {0} is down; check its cable, or `ip link set {0} up`", interface.name);
    }
    if (!interface.tentative.empty()) {
      return make_unreachable_error(
          "the IPv6 address of {0} is tentative or a duplicate; see `ip address show {0}`",
          interface.name);
    }
    return make_unreachable_error(
        "UDP on interface {} needs an IPv4 or a routable IPv6 address; add one, or "
        "use auto",
        interface.name);
  }

  const HostInventory& host_;
  const PortFilter& filter_;
  const Options& options_;
  std::vector<VerbsCandidate> candidates_;
  std::vector<Error> errors_;
};

}  // namespace

Result<Choice> choose_port(const HostInventory& host, const PortFilter& filter,
                           const Options& options) {
  auto choice = PortSelector{host, filter, options}.choose();
  if (!choice || choice->port.fabric != Fabric::udp) return choice;
  Port& port = choice->port;
  port.rails = select_rails(host, options, port);
  if (options.devices.contains(':') && has_strict_rail(host, port.rails) &&
      port.interface != port.rails.front().interface) {
    const Rail& first = port.rails.front();
    const auto interface = std::ranges::find(host.interfaces, first.interface, &Interface::name);
    assign_interface(port, *interface, first.ip);
    port.numa_node = interface->numa_node;
    port.reason =
        "the first item of the devices list, since rp_filter=1 drops the packets between ranks on "
        "different items";
  }
  return choice;
}

bool owns_gid(const Interface& interface, const GidEntry& gid) {
  return gid.may_be_on(interface.index) &&
         (interface.hardware_gid == gid.value ||
          std::ranges::count(interface.addresses, gid.value, &InterfaceAddress::ip) > 0);
}

Result<void> check_active(std::string_view device, const DevicePort& port) {
  const bool active = port.state == IBV_PORT_ACTIVE || port.state == IBV_PORT_ACTIVE_DEFER;
  if (active && (port.fabric != Fabric::infiniband || port.lid != 0)) return {};
  if (port.fabric == Fabric::infiniband && port.state >= IBV_PORT_INIT) {
    return make_unreachable_error(
        "{} port {} has a link but is not configured; start a subnet manager", device, port.number);
  }
  return make_unreachable_error(
      "{} port {} is down; check its cable{}", device, port.number,
      port.fabric == Fabric::roce ? ", and that its interface is up" : " and switch");
}

void adopt_port_state(Port& port, const DevicePort& state, const GidEntry& gid,
                      const Options& options) {
  port.lid = state.lid;
  port.needs_grh = state.needs_grh;
  port.max_message = state.max_message;
  port.gid = gid.value;
  port.gid_index = gid.index;
  port.gid_type = gid.type;

  // A VLAN may have a lower MTU than the port under it.
  constexpr uint32_t roce_headers = 96;
  const auto too_large = [&](uint32_t bytes) {
    return (options.mtu != 0 && bytes > options.mtu) ||
           (port.fabric == Fabric::roce && bytes + roce_headers > port.ip_mtu);
  };
  port.mtu = state.mtu;
  while (port.mtu > IBV_MTU_256 && too_large(mtu_to_bytes(port.mtu))) {
    port.mtu = static_cast<ibv_mtu>(port.mtu - 1);
  }
}

Result<uint16_t> find_pkey_index(const Port& port, std::span<const uint16_t> table) {
  const auto is_valid_pkey = [](uint16_t pkey) { return !is_same_partition(pkey, 0); };
  const uint16_t preferred = port.pkey != 0 ? port.pkey : port.active_pkey;
  for (const int requested : {preferred | full_member, preferred & ~full_member}) {
    const auto entry = std::ranges::find(table, requested);
    if (entry != table.end() && is_valid_pkey(*entry)) {
      return static_cast<uint16_t>(entry - table.begin());
    }
  }
  if (port.pkey == 0) {
    const auto best = std::ranges::max_element(table, {}, [&](uint16_t pkey) {
      return std::pair{is_valid_pkey(pkey), pkey > full_member};
    });
    return static_cast<uint16_t>(best - table.begin());
  }
  std::vector<uint16_t> present;
  std::ranges::copy_if(table, std::back_inserter(present), is_valid_pkey);
  return make_config_error(
      "{} port {} is not in partition {:#06x}; set pkey (DAPL_IB_PKEY) to one of: {}", port.device,
      port.number, port.pkey, join(present, ", ", "{:#06x}"));
}

std::string describe_rails(const Port& port) {
  std::vector<std::string> names;
  for (const Rail& rail : port.rails) names.push_back(rail.interface);
  return names.size() > 1 ? " with the rails " + join(names, ", ") : "";
}

std::string describe_port(const Port& port) {
  const std::string address = port.ip.empty()
                                  ? "no IP address"
                                  : std::format("{} on {}", port.ip.to_string(), port.interface);
  if (port.fabric == Fabric::udp) return std::format("UDP ({})", address);
  if (port.fabric == Fabric::efa) return std::format("{} (EFA, {})", port.device, address);
  return std::format("{} port {} ({}, {})", port.device, port.number,
                     port.fabric == Fabric::roce ? std::format("RoCE, GID {}", port.gid_index)
                                                 : std::format("InfiniBand, LID {}", port.lid),
                     address);
}

}  // namespace dapple
