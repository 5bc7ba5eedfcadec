// --binary: which MPI and DAT version a program uses, and whether dapple-run can reach it.
#pragma once

#include <string>

#include "tools/info/report.h"

namespace dapple::info {

/// Executes nothing. A `name` without a slash that is not a file is searched for in PATH. The
/// result has a failure unless dapple-run can reach the program. Throws if it cannot be read.
Findings inspect_binary(const std::string& name);

}  // namespace dapple::info
