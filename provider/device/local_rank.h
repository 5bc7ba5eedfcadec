#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/file_descriptor.h"

namespace dapple {

struct LocalRankClaim {
  FileDescriptor socket;  ///< Its abstract name is the claim, so a process that exits leaves none.
  pid_t process;          ///< A forked child has closed `socket`, and needs a claim of its own.
  uint32_t local_rank;
};

/// A local rank for a process whose launcher gives none: the lowest number that no other process of
/// this user and network namespace has claimed for the same `device_list`. The IAs of a process
/// share one claim. Null if no number can be claimed.
std::shared_ptr<const LocalRankClaim> claim_local_rank(std::string_view device_list);

}  // namespace dapple
