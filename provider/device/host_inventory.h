// An inventory of the host's interfaces and RDMA devices. Port selection reads nothing else.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "address/ip.h"
#include "base/error.h"
#include "device/port.h"

namespace dapple {

struct InterfaceAddress {
  Ip ip;
  std::string label;  ///< The interface's name, or an alias such as "eth0:1".
  uint8_t prefix_length{};
};

struct Interface {
  std::string name;
  unsigned index{};
  std::vector<InterfaceAddress> addresses;
  bool up{};  ///< Enabled, and with a carrier.
  bool loopback{};
  bool bridge{};
  /// It has no link, like `lo` and a dummy interface, so its addresses are reached through others.
  bool is_dummy{};
  bool has_hardware{};  ///< It is a NIC, or is stacked on one.
  bool enslaved{};      ///< A bond, bridge or VRF takes its packets.
  bool routed{};        ///< Some route leads through it.
  bool default_route{};
  bool has_strict_filter{};  ///< Its rp_filter is 1, and it is not the only interface.
  /// The interfaces that it is stacked on, directly or not, as a VLAN or VXLAN is.
  std::vector<std::string> lower_interfaces;
  std::vector<Ip> tentative;  ///< IPv6 addresses that are still being checked, or are duplicates.
  std::vector<Ip> route_sources;  ///< The preferred source addresses of its routes.
  uint32_t mtu{};
  uint32_t megabits{};  ///< 0 when unknown.
  int numa_node = -1;
  /// The GID that the hardware address implies: the port's on IPoIB, the link-local one on
  /// Ethernet.
  Ip hardware_gid;
  uint16_t pkey{};  ///< Nonzero on IPoIB only.
};

struct GidEntry {
  /// The `interface_index` on a kernel that does not report it.
  static constexpr unsigned unknown_interface = ~0U;

  /// Whether the entry may belong to the interface with that index.
  [[nodiscard]] bool may_be_on(unsigned interface) const {
    return interface_index == interface || interface_index == unknown_interface;
  }

  Ip value;
  uint8_t index{};
  ibv_gid_type type{};
  unsigned
      interface_index{};  ///< In the interface's own network namespace, which may not be this one.
};

struct DevicePort {
  uint8_t number{};
  Fabric fabric{};
  ibv_port_state state{};
  uint16_t lid{};
  ibv_mtu mtu{};
  uint32_t max_message{};
  uint32_t megabits{};
  std::vector<GidEntry> gids;
  bool needs_grh{};
};

struct RdmaDevice {
  std::string name;
  int numa_node = -1;
  std::optional<Error> open_error;  ///< Why it cannot be opened.
  std::vector<DevicePort> ports;    ///< Empty until it is opened.
};

/// A line of /etc/hosts that names one of this host's addresses.
struct LocalName {
  std::string name;
  Ip ip;
};

struct HostInventory {
  std::string host_name;
  std::vector<LocalName> local_names;
  std::vector<Interface> interfaces;
  std::vector<RdmaDevice> rdma_devices;
  int numa_node = -1;  ///< The node that the caller is bound to, if it is bound to one.
  std::optional<uint32_t> local_rank;
};

/// Reads the inventory from the kernel and local files. It lists the RDMA devices, and opens none.
Result<HostInventory> scan_host();

}  // namespace dapple
