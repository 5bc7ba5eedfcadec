// Finds the processes that have a Dapple IA open, through /proc.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dapple::live {

struct Process {
  pid_t pid = 0;
  std::string command;
  std::string user;
  std::string job;                   ///< Empty if no batch system or launcher has set a job id.
  std::optional<int64_t> rank;       ///< From the launcher's variables.
  bool stopped = false;              ///< By a signal or a debugger.
  std::vector<std::string> sockets;  ///< The path to each IA's status socket.
};

/// Throws std::runtime_error if the process does not exist, is not accessible, or has no IA.
Process find_process(pid_t pid);

/// The user's own processes, or all users' for root.
std::vector<Process> find_all_processes();

std::string get_host_name();

/// As in "rank 2 (pid 4711 on node1)". An empty `host` is omitted.
std::string format_process_name(std::optional<int64_t> rank, int64_t pid, std::string_view host);

}  // namespace dapple::live
