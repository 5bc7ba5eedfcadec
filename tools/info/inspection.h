// --pid: the status of a running process.
#pragma once

#include <sys/types.h>

#include "tools/info/report.h"

namespace dapple::info {

/// Throws if the process does not exist, is not accessible, or has no IA open.
Findings inspect_process(pid_t pid, unsigned seconds);

}  // namespace dapple::info
