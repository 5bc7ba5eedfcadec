// Finds entries in the registry, dat.conf. Each function throws if it cannot.
#pragma once

#include "dat_compat/registry/adapters.h"

namespace dapple::info {

std::vector<RegistryLine> read_registry(const std::string& path);

/// What Dapple's own libdat2 makes of a name, as a line without text.
RegistryLine make_own_libdat_entry(const Adapters& adapters, const std::string& name);

/// The Dapple entry with this name; with an empty name, the first.
RegistryLine find_dapple_entry(const std::string& path, const std::string& name);

}  // namespace dapple::info
