// The job that a process belongs to, from the variables of its batch system and launcher.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace dapple {

/// Returns the value of an environment variable, or an empty string if it is not set.
using VariableLookup = std::function<std::string_view(const char* name)>;

struct JobIdentity {
  std::string id;  ///< The batch system's job id, else the launcher's. Empty if neither sets one.
  std::optional<uint32_t> rank_count;
};

JobIdentity read_job_identity(const VariableLookup& get_variable);

}  // namespace dapple
