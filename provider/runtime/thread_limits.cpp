#include "runtime/thread_limits.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <optional>

#include "base/file.h"
#include "base/format.h"
#include "base/strings.h"

namespace dapple {
namespace {

bool can_map_stack(size_t size) {
  void* stack = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return stack != MAP_FAILED && munmap(stack, size) == 0;
}

/// Returns the directory of this process's cgroup, or of an ancestor, that has reached pids.max.
std::optional<std::string> find_full_cgroup() {
  const std::string memberships = read_file_text("/proc/self/cgroup");
  // Each line is ID:CONTROLLERS:PATH, with no controllers in version 2.
  for (std::string_view line : split_words(memberships, "\n")) {
    line.remove_prefix(line.find(':') + 1);
    const bool is_version_1 = line.starts_with("pids:");
    if (!is_version_1 && !line.starts_with(':')) continue;
    for (std::string_view path = line.substr(line.find(':') + 1);;) {
      std::string directory = std::format("/sys/fs/cgroup{}{}", is_version_1 ? "/pids" : "", path);
      const auto read_count = [&](const char* name) {
        return parse_integer(trim_whitespace(read_file_text(directory + name)));
      };
      const auto max_count = read_count("/pids.max");
      if (max_count && read_count("/pids.current") >= max_count) return directory;
      if (!path.contains('/')) break;
      path = path.substr(0, path.rfind('/'));
    }
  }
  return std::nullopt;
}

}  // namespace

std::string describe_thread_limit(size_t stack_size) {
  if (!can_map_stack(stack_size)) {
    return "its stack cannot be mapped; raise `ulimit -v` and `ulimit -d`, or free some memory";
  }
  if (const auto cgroup = find_full_cgroup()) {
    return std::format(
        "the cgroup {} has reached its pids.max; raise the batch system's or container's limit on "
        "tasks",
        *cgroup);
  }
  rlimit limit{};
  if (getrlimit(RLIMIT_NPROC, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    return "check kernel.threads-max, and the pids.max of the cgroups above this one";
  }
  return std::format("raise `ulimit -u`, which allows this user {} processes and threads in all",
                     limit.rlim_cur);
}

}  // namespace dapple
