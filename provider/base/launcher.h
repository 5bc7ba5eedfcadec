// What a job launcher tells a process about itself, through the environment.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace dapple {

/// This process's rank in its MPI job, if the launcher has set one of the usual variables.
std::optional<uint32_t> get_launcher_rank();
/// The same for another process, whose environment is a list of "NAME=value".
std::optional<uint32_t> find_launcher_rank(std::span<const std::string_view> environment);

/// The rank among the job's processes on this host.
std::optional<uint32_t> get_launcher_local_rank();

}  // namespace dapple
