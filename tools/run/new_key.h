#pragma once

#include <string>

namespace dapple::run {

/// Writes a random job key to a new file that only its owner can read. It never replaces a file,
/// since a running job may depend on it. Throws std::runtime_error with the cause.
void write_new_key(const std::string& path);

}  // namespace dapple::run
