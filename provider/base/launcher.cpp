#include "base/launcher.h"

#include <array>
#include <cstdlib>
#include <utility>

#include "base/strings.h"

namespace dapple {
namespace {

// Slurm comes last: an mpirun inside an allocation inherits Slurm's numbers for its own daemons.
constexpr std::array rank_variables{
    "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK",    "PMIX_RANK",
    "MPIRUN_RANK",          "MPI_RANKID",          "SLURM_PROCID"};
constexpr std::array local_rank_variables{"OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK",
                                          "MPI_LOCALRANKID"};

std::optional<uint32_t> find_first_rank(std::span<const char* const> variables, auto get_value) {
  for (const char* variable : variables) {
    const auto rank = parse_integer(get_value(variable));
    if (rank && std::in_range<uint32_t>(*rank)) return static_cast<uint32_t>(*rank);
  }
  return std::nullopt;
}

std::string_view get_own_variable(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

std::optional<uint32_t> get_launcher_rank() {
  return find_first_rank(rank_variables, get_own_variable);
}

std::optional<uint32_t> find_launcher_rank(std::span<const std::string_view> environment) {
  return find_first_rank(rank_variables, [&](std::string_view name) {
    for (const std::string_view entry : environment) {
      if (entry.starts_with(name) && entry.substr(name.size()).starts_with('=')) {
        return entry.substr(name.size() + 1);
      }
    }
    return std::string_view{};
  });
}

std::optional<uint32_t> get_launcher_local_rank() {
  if (const auto given = find_first_rank(local_rank_variables, get_own_variable)) return given;
  // Where Slurm's rank is not this process's, its numbers are those of a launcher's daemon.
  const auto slurm_rank = find_first_rank(std::array{"SLURM_PROCID"}, get_own_variable);
  if (slurm_rank && slurm_rank != get_launcher_rank()) return std::nullopt;
  return find_first_rank(std::array{"SLURM_LOCALID"}, get_own_variable);
}

}  // namespace dapple
