// The host's devices and interfaces, and the provider's choice among them.
#pragma once

#include <string_view>

#include "tools/info/report.h"

namespace dapple::info {

/// Devices, interfaces, the port that `instance_data` selects, and the options' values.
Findings describe_host_inventory(std::string_view instance_data);

/// Every option with its value, source, default, range and help.
Findings describe_options(std::string_view instance_data);

}  // namespace dapple::info
