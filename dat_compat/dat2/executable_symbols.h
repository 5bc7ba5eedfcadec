#pragma once

#include <string>

#pragma GCC visibility push(hidden)

namespace dapple::dat2 {

/// Returns the names in the running executable's symbol table, each followed by a null character.
/// It is empty if the executable is stripped or unreadable. Throws std::bad_alloc.
std::string read_executable_symbol_names();

}  // namespace dapple::dat2

#pragma GCC visibility pop
