// Two processes on one host, each on its own core.
#pragma once

#include <sys/types.h>

#include <functional>
#include <vector>

#include "tools/support/socket.h"

namespace dapple::tool {

/// The first two CPUs that this process may use, or the only one twice.
std::vector<int> get_default_cpus();
void pin_to_cpu(int cpu);

/// Forks, and runs `run_side` in both processes with a socket between them. It returns in both; in
/// the parent, which is the client, only once the child has ended. The child dies with its parent.
void run_with_peer(const std::function<void(Socket, pid_t peer, bool is_client)>& run_side);

}  // namespace dapple::tool
