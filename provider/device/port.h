#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "address/address.h"
#include "base/error.h"
#include "base/log.h"
#include "config/options.h"
#include "device/capabilities.h"
#include "device/local_rank.h"

namespace dapple {

constexpr uint32_t mtu_to_bytes(ibv_mtu mtu) { return 128U << mtu; }

/// One of the NICs over which an IA on UDP spreads its traffic.
struct Rail {
  std::string interface;
  unsigned interface_index;
  Ip ip;
  uint8_t prefix_length;
  uint32_t ip_mtu;
  /// Set if another NIC is in the subnet of `ip`. Unlike `ip`, it selects this NIC on every kernel.
  Ip link_local_ip;
};

/// The RDMA port or network interface that an IA uses.
struct Port {
  Fabric fabric{};
  std::string reason;                 ///< Why this port was chosen, for dapple-info and the log.
  std::vector<std::string> warnings;  ///< Why a faster port was not used.
  int numa_node = -1;
  std::shared_ptr<const LocalRankClaim>
      local_rank_claim;  ///< Set if the launcher gave no local rank.

  // The network interface. InfiniBand without IPoIB has none, and then `ip` is empty.
  std::string interface;
  unsigned interface_index{};
  Ip ip;
  uint32_t ip_mtu{};
  /// On UDP: all its NICs, including `interface`. Empty if `ip` is the only address that it uses.
  std::vector<Rail> rails;

  // The rest is set on a verbs port only.
  DeviceContext context;
  std::string device;
  ibv_device_attr limits{};
  DeviceCapabilities capabilities;
  bool needs_grh{};  ///< See `TransportAddress::needs_grh`.
  uint8_t number{};
  uint16_t lid{};  ///< On InfiniBand only.
  Ip gid;
  uint8_t gid_index{};
  ibv_gid_type gid_type{};
  uint16_t pkey{};  ///< The requested partition; 0 for any.
  uint16_t pkey_index{};
  uint16_t active_pkey{};  ///< The table's entry at `pkey_index`.
  uint8_t traffic_class{};
  uint8_t service_level{};
  ibv_mtu mtu{};  ///< The active MTU, lowered to the `mtu` option.
  uint32_t max_message{};
};

/// The errors of RDMA devices that failed to initialize, by device name.
using DeviceFailures = std::map<std::string, Error>;

/// Finds and opens the port that `options` names. A device that fails, now or in `failed`, is
/// replaced by the next best choice that `options` allows. Never waits on a name server.
Result<Port> open_port(const Options& options, const DeviceFailures& failed = {});

/// The address of the queue pair or socket with the number `qpn` on `port`.
TransportAddress make_transport_address(const Port& port, uint32_t qpn);

/// Reads a verbs port again after an async event. Its GID is found by value, since the index may
/// move. Fails while the port is down or its GID is gone, and then leaves `port` as it was.
Result<void> refresh_port(Port& port, const Options& options);

}  // namespace dapple
