#include "tools/support/processes.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tools/support/failure.h"

namespace dapple::tool {

std::vector<int> get_default_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    fail("cannot list CPUs: {}", get_errno_text());
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE && cpus.size() < 2; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return {cpus.front(), cpus.back()};
}

void pin_to_cpu(int cpu) {
  cpu_set_t cpu_set;
  CPU_ZERO(&cpu_set);
  CPU_SET(cpu, &cpu_set);
  if (sched_setaffinity(0, sizeof cpu_set, &cpu_set) != 0) {
    fail("cannot run on CPU {}: {}", cpu, get_errno_text());
  }
}

void run_with_peer(const std::function<void(Socket, pid_t, bool)>& run_side) {
  auto sockets = Socket::make_pair();
  const pid_t child = fork();
  if (child < 0) fail("cannot start the peer process: {}", get_errno_text());
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sockets.first = Socket{-1};
    return run_side(std::move(sockets.second), getppid(), false);
  }
  sockets.second = Socket{-1};
  int status = -1;
  try {
    run_side(std::move(sockets.first), child, true);
  } catch (const std::exception&) {
    // The child may have caused the failure, so let it print its own error first.
    waitpid(child, &status, 0);
    throw;
  }
  waitpid(child, &status, 0);
  if (status != 0) fail("the peer process failed");
}

}  // namespace dapple::tool
