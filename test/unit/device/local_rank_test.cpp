#include "device/local_rank.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <string>

namespace dapple {
namespace {

/// Claims a local rank in a chain of `depth` nested children, and returns that of the last one.
int claim_in_nested_children(const std::string& device_list, int depth) {
  const pid_t child = fork();
  if (child == 0) {
    const auto claim = claim_local_rank(device_list);
    if (!claim || claim_local_rank(device_list) != claim) _exit(255);
    _exit(depth == 1 ? static_cast<int>(claim->local_rank)
                     : claim_in_nested_children(device_list, depth - 1));
  }
  int status = -1;
  waitpid(child, &status, 0);
  return WEXITSTATUS(status);
}

TEST(LocalRank, LiveProcessesGetConsecutiveNumbersThatAreFreedAtExit) {
  const std::string device_list = "eth0:eth" + std::to_string(getpid());
  EXPECT_EQ(claim_in_nested_children(device_list, 1), 0);
  EXPECT_EQ(claim_in_nested_children(device_list, 4), 3);
  EXPECT_EQ(claim_in_nested_children(device_list, 2), 1);
}

}  // namespace
}  // namespace dapple
