// Parses the first word of the instance data.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/host_inventory.h"

namespace dapple {

/// An interface with the addresses on it that may be used, best first.
struct InterfaceAddresses {
  const Interface* interface{};
  std::vector<Ip> addresses;
};

/// The devices and interfaces that an entry allows. It points into the `HostInventory`.
struct PortFilter {
  std::string reason;
  const RdmaDevice* device{};  ///< The named device, which allows no fallback.
  uint32_t port{};             ///< 0 allows any.
  bool is_unrestricted{};      ///< Nothing was named, so a port needs no interface.
  std::vector<InterfaceAddresses> allowed_interfaces;  ///< Every interface, unless some were named.
};

/// Classifies the selector by what exists on `host`, not by its syntax. The devices need not be
/// open. `item_index` selects an item of `devices` in place of the local rank.
Result<PortFilter> make_port_filter(const HostInventory& host, const Options& options,
                                    std::optional<uint32_t> item_index = {});

/// Whether `filter` and `options` allow `device`. Opening a device takes milliseconds.
bool is_candidate_device(const RdmaDevice& device, const PortFilter& filter,
                         const Options& options);

/// Higher is better: routable IPv4, routable IPv6, link-local IPv4, link-local IPv6.
int get_address_priority(const Ip& ip);

}  // namespace dapple
