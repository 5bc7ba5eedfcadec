// Port selection: a pure function of the host's inventory and the options.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/port_filter.h"

namespace dapple {

struct Choice {
  /// Lacks the fields that need an open device, such as `context` and `pkey_index`.
  Port port;
  /// After a fallback to UDP: why each candidate RDMA device is unusable.
  std::vector<std::string> warnings;
};

/// Each device that `is_candidate_device` must have its `ports` or `open_error` set.
Result<Choice> choose_port(const HostInventory& host, const PortFilter& filter,
                           const Options& options);

/// Whether `gid` is one of the interface's. An index alone may be from another namespace.
bool owns_gid(const Interface& interface, const GidEntry& gid);

/// Fails, with the cause and the remedy, unless the port can carry traffic now.
Result<void> check_active(std::string_view device, const DevicePort& port);

/// Copies what may change while a port is open. The port's `ip_mtu` must be set.
void adopt_port_state(Port& port, const DevicePort& state, const GidEntry& gid,
                      const Options& options);

/// Finds `port.pkey` in the port's table. The membership bit need not match; a full member wins.
/// For a `pkey` of 0, it keeps the partition of `active_pkey` if that is still there. Otherwise it
/// takes the first full member, since two limited members cannot communicate, or else the first
/// valid entry.
Result<uint16_t> find_pkey_index(const Port& port, std::span<const uint16_t> table);

/// As in "mlx5_0 port 1 (RoCE, GID 3, 10.0.0.1 on eth2)" or "UDP (10.0.0.1 on eth0)".
std::string describe_port(const Port& port);
/// As in " with the rails eth0, eth1". Empty unless `port` has several.
std::string describe_rails(const Port& port);

}  // namespace dapple
