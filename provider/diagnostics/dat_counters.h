// The counters of DAT's InfiniBand extension, for one IA, EP or EVD.
#pragma once

#include <span>

#include "base/dat.h"
#include "base/error.h"

namespace dapple {

/// `selector` is the index of one counter, or the number of counters to select all. Counter i is
/// stored in out[i].
Result<void> query_counters(std::span<uint64_t> counters, int selector, DAT_UINT64* out,
                            bool reset);
Result<void> print_counters(std::span<uint64_t> counters, int selector, bool reset);

}  // namespace dapple
