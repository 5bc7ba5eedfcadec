#pragma once

#include "base/dat.h"

namespace dapple::dat2 {

/// Sets `table` to the provider's functions for an adapter name, which stay valid until exit. The
/// first call reads dat.conf and loads Dapple. A failure is logged with its cause. Thread-safe.
[[gnu::visibility("hidden")]] DAT_RETURN find_provider(const char* name, DAT_BOOLEAN thread_safe,
                                                       const DAT_PROVIDER*& table);

}  // namespace dapple::dat2
