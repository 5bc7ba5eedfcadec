// Selects the NICs over which an IA on UDP spreads its traffic. Pure functions of the inventory.
#pragma once

#include <vector>

#include "device/host_inventory.h"

namespace dapple {

/// Returns the value for `port.rails`: each item of `devices`, or else the entry's network,
/// contributes its best interface and those that are as fast. All ranks of a host get one order.
std::vector<Rail> select_rails(const HostInventory& host, const Options& options, const Port& port);

/// Whether a strict rp_filter would drop the packets between IAs on different `rails`, which arrive
/// on another NIC than the route to their source.
bool has_strict_rail(const HostInventory& host, const std::vector<Rail>& rails);

}  // namespace dapple
