// --check: why an entry does not open, and which settings of this host limit a job.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/port.h"
#include "tools/info/report.h"

namespace dapple::info {

enum class Severity { ok, note, warning, error };

struct Finding {
  Severity severity;
  Cell line;  ///< The number of the registry line that is at fault, if any.
  std::string subject;
  std::string message;  ///< Cause, then remedy.
};

/// With an `entry`, examines only the lines of that name.
std::vector<Finding> check_registry(const std::string& path, const std::string& entry,
                                    unsigned seconds);
/// Whether dapple-run's environment has survived. Empty if dapple-run is not involved.
std::optional<Finding> check_environment();
/// Examines the limits and permissions of this host.
std::vector<Finding> check_host();
/// Whether this host drops a UDP datagram that it sends to its own address on `port`.
bool drops_own_udp(const Port& port, const Options& options);

Findings check_all(const std::string& registry_path, const std::string& entry, unsigned seconds);

}  // namespace dapple::info
