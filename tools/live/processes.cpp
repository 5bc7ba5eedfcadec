#include "tools/live/processes.h"

#include <pwd.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/file.h"
#include "base/job.h"
#include "base/launcher.h"
#include "base/status_protocol.h"
#include "base/strings.h"
#include "tools/info/report.h"

namespace dapple::live {
namespace {

namespace fs = std::filesystem;

/// Calls `visit` for each entry of a directory that may be removed at any time. Returns the error,
/// if any.
std::error_code for_each_entry(const fs::path& directory, auto visit) {
  std::error_code error;
  for (fs::directory_iterator entry{directory, error}; !error && entry != fs::directory_iterator{};
       entry.increment(error)) {
    visit(entry->path());
  }
  return error;
}

std::error_code find_sockets(Process& process) {
  std::error_code permission_error;
  const auto error =
      for_each_entry(std::format("/proc/{}/fd", process.pid), [&](const fs::path& link) {
        std::error_code link_error;
        const std::string target = fs::read_symlink(link, link_error);
        if (link_error == std::errc::permission_denied) permission_error = link_error;
        if (target.contains(status::socket_name) && target.ends_with(" (deleted)")) {
          process.sockets.push_back(link);
        }
      });
  return error ? error : permission_error;
}

/// The name of the process's user, or the numeric id if it has no name.
std::string get_user_name(pid_t pid) {
  struct stat status{};
  if (stat(std::format("/proc/{}", pid).c_str(), &status) != 0) return {};
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  getpwuid_r(status.st_uid, &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_name : std::to_string(status.st_uid);
}

void read_details(Process& process) {
  // The line is "PID (COMMAND) STATE ...", and the command may contain any character.
  const std::string stat = read_file_text(std::format("/proc/{}/stat", process.pid));
  const size_t open = stat.find('(');
  const size_t close = stat.rfind(')');
  if (open < close && close != std::string::npos && close + 2 < stat.size()) {
    process.command = log::escape_control_characters(stat.substr(open + 1, close - open - 1));
    process.stopped = stat[close + 2] == 'T' || stat[close + 2] == 't';
  }
  const std::string environment = read_file_text(std::format("/proc/{}/environ", process.pid));
  const std::vector<std::string_view> variables = split_words(environment, {"\0", 1});
  process.rank = find_launcher_rank(variables);
  process.job =
      read_job_identity([&](const char* name) {
        const std::string prefix = std::string{name} + '=';
        const auto found = std::ranges::find_if(
            variables, [&](std::string_view variable) { return variable.starts_with(prefix); });
        return found != variables.end() ? found->substr(prefix.size(), status::max_text_length)
                                        : "";
      }).id;
  process.user = get_user_name(process.pid);
}

}  // namespace

Process find_process(pid_t pid) {
  Process process;
  process.pid = pid;
  const std::error_code error = find_sockets(process);
  if (error == std::errc::no_such_file_or_directory) tool::fail("there is no process {}", pid);
  if (error == std::errc::permission_denied) {
    tool::fail("process {} is another user's, or is protected; run this as its user or as root",
               pid);
  }
  if (error) tool::fail("cannot inspect process {}: {}", pid, error.message());
  if (process.sockets.empty()) tool::fail("process {} has no Dapple IA open", pid);
  read_details(process);
  return process;
}

std::vector<Process> find_all_processes() {
  std::vector<Process> found;
  const std::error_code error = for_each_entry("/proc", [&](const fs::path& directory) {
    Process process;
    process.pid = static_cast<pid_t>(parse_integer(directory.filename().string()).value_or(0));
    if (process.pid == 0 || find_sockets(process) || process.sockets.empty()) return;
    read_details(process);
    found.push_back(std::move(process));
  });
  if (error) tool::fail("cannot read /proc: {}", error.message());
  return found;
}

std::string get_host_name() {
  utsname system{};
  uname(&system);
  return log::escape_control_characters(system.nodename);
}

std::string format_process_name(std::optional<int64_t> rank, int64_t pid, std::string_view host) {
  const std::string process = std::format("pid {}{}{}", pid, host.empty() ? "" : " on ", host);
  return rank ? std::format("rank {} ({})", *rank, process) : process;
}

}  // namespace dapple::live
