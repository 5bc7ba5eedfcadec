#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <format>
#include <fstream>

#include "base/strings.h"
#include "config/option_table.h"
#include "tools/info/check.h"

namespace dapple::info {
namespace {

/// The file's contents; empty if it cannot be read.
std::string read_process_file(pid_t pid, std::string_view name) {
  std::ifstream file{std::format("/proc/{}/{}", pid, name)};
  std::string text;
  for (std::string part; std::getline(file, part);) text += part + '\n';
  return text;
}

/// A wrapper such as `env -i` also removes the marker, but an ancestor may still have it.
bool has_ancestor_under_dapple_run() {
  constexpr int max_depth = 64;
  const std::string assignment = std::format("{}{}=", '\0', run_marker_variable);
  pid_t pid = getppid();
  for (int depth = 0; depth < max_depth && pid > 1; ++depth) {
    if (('\0' + read_process_file(pid, "environ")).contains(assignment)) return true;
    // The fields after the command's name are the state and the parent's id.
    const std::string status = read_process_file(pid, "stat");
    const auto fields = split_words(std::string_view{status}.substr(status.rfind(')') + 1));
    pid = fields.size() > 1 ? static_cast<pid_t>(parse_integer(fields[1]).value_or(0)) : 0;
  }
  return false;
}

bool variable_contains(const char* name, std::string_view text) {
  const char* value = std::getenv(name);
  return value != nullptr && std::string_view{value}.contains(text);
}

}  // namespace

std::optional<Finding> check_environment() {
  const bool has_marker = std::getenv(std::string{run_marker_variable}.c_str()) != nullptr;
  if (variable_contains("LD_PRELOAD", "libdapple-preload-")) {
    return Finding{
        Severity::ok, {}, "environment", "programs that start here are under dapple-run"};
  }
  if (!has_marker && !has_ancestor_under_dapple_run()) return std::nullopt;
  if (variable_contains("LD_LIBRARY_PATH", "/dapple/dat2")) {
    return Finding{Severity::warning,
                   {},
                   "environment",
                   "a wrapper has removed Dapple from LD_PRELOAD, so a program with its own DAT "
                   "library will not use Dapple; put dapple-run inside the wrapper"};
  }
  return Finding{Severity::error,
                 {},
                 "environment",
                 "dapple-run's LD_PRELOAD and LD_LIBRARY_PATH have been removed, by a wrapper or "
                 "by a set-user-ID or set-group-ID program such as sg or sudo; put dapple-run "
                 "inside that program"};
}

}  // namespace dapple::info
