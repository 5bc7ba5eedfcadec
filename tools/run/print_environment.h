// The output of --print-env.
#pragma once

#include <string>
#include <vector>

#include "tools/run/environment.h"

namespace dapple::run {

/// Commands for a Bourne shell.
std::string format_shell_commands(const std::vector<Variable>& variables);

/// Commands for a Tcl module file. It keeps what the user who loads it has set, and also adds
/// Dapple's directories to PATH and MANPATH.
std::string format_module_commands(const std::vector<Variable>& variables);

}  // namespace dapple::run
