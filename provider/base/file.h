#pragma once

#include <string>

namespace dapple {

/// Returns the contents of a small file, such as one in /sys, or "" if it cannot be read.
std::string read_file_text(const std::string& path);

}  // namespace dapple
