// Explains why a peer may not be responding, from its address and this host's subnets.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/port.h"

namespace dapple {

/// One address of this host, with its interface and netmask.
struct Subnet {
  std::string interface;
  Ip address;
  Ip mask;
};

/// Returns an empty list if getifaddrs fails.
std::vector<Subnet> get_local_subnets();

/// Names the interface of the IA on `port`, the peer's subnet and the remedy. `peer` is empty if
/// InfiniBand routes by LID.
std::string explain_no_response(const Port& port, const Ip& peer, std::span<const Subnet> subnets);

}  // namespace dapple
