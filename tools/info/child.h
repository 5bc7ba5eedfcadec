#pragma once

#include <functional>
#include <string>
#include <vector>

namespace dapple::info {

struct ChildResult {
  int status = -1;                  ///< What the function returned; -1 if it never did.
  std::string termination_cause;    ///< Why it never did, as in "crashed (Segmentation fault)".
  std::vector<std::string> output;  ///< The lines of its stdout and stderr.
};

/// Runs a function in a child process, so that a crash or hang in it is only a result. An
/// exception's text becomes the last line of output, and the status 1.
ChildResult run_in_child(unsigned seconds, const std::function<int()>& body);

}  // namespace dapple::info
