// Fork on a kernel before Linux 5.12, which $DEVICE_MODEL_OLD_KERNEL selects. Each `ForkSetup` test
// needs a process of its own, since the protection is set up once per process.
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "ranks.h"

namespace device_model {
namespace {

constexpr size_t message_size = 256;
constexpr int command_status = 42;

/// A receive buffer in one page with a command that the child needs.
struct alignas(512) SharedPage {
  std::array<char, 64> command{"exit 42"};
  std::array<char, message_size> buffer{};
};
SharedPage page_in_data;

int wait_for_status(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

/// Returns the wait status of a forked child that exits with what `body` returns.
int run_in_child(const std::function<int()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body());
  return wait_for_status(child);
}

/// Each runs a shell command, and returns its wait status.
struct SpawnMethod {
  const char* name;
  int (*run)(const char* command);
};
// NOLINTBEGIN(cert-env33-c,bugprone-command-processor)
const std::array<SpawnMethod, 4> spawn_methods{{
    {"ForkThenExec",
     [](const char* command) {
       return run_in_child([command] { return execl("/bin/sh", "sh", "-c", command, nullptr); });
     }},
    {"System", [](const char* command) { return std::system(command); }},
    {"Popen", [](const char* command) { return pclose(popen(command, "r")); }},
    {"PosixSpawn",
     [](const char* command) {
       const std::array<const char*, 4> arguments{"sh", "-c", command, nullptr};
       pid_t child = 0;
       const int error = posix_spawn(&child, "/bin/sh", nullptr, nullptr,
                                     const_cast<char* const*>(arguments.data()), environ);
       return error == 0 ? wait_for_status(child) : -1;
     }},
}};
// NOLINTEND(cert-env33-c,bugprone-command-processor)

struct ConnectedRanks {
  Region register_memory(void* address, size_t size) const {
    return receiver.adapter.register_memory(static_cast<char*>(address), size);
  }
  /// Whether a message that is sent now becomes visible at the start of `region`.
  bool receives_message(const Region& region) {
    link.server.receive(region.local(0, message_size), 1);
    link.client.send(sender.memory.fill(++seed).local(0, message_size), 2);
    link.server.receives.expect_completion(1);
    link.client.requests.expect_completion(2);
    return region.view(0, message_size) == sender.memory.view(0, message_size);
  }

  Rank sender{1};
  Rank receiver{2};
  Link link{sender, receiver};
  uint32_t seed = 0;
};

class Spawn : public testing::TestWithParam<SpawnMethod>, protected ConnectedRanks {
 protected:
  void expect_command_and_message(SharedPage& page) {
    const Region region = register_memory(page.buffer.data(), page.buffer.size());
    EXPECT_EQ(GetParam().run(page.command.data()), W_EXITCODE(command_status, 0));
    EXPECT_TRUE(receives_message(region));
    assert_success(dat_lmr_free(region.lmr));
  }

  /// Leaves a registration below the caller's frame, as an MPI's registration cache does.
  [[gnu::noinline]] void register_expired_frame() const {
    std::array<char, 64 * kib> array{};
    register_memory(array.data(), array.size());
  }
};
INSTANTIATE_TEST_SUITE_P(Fork, Spawn, testing::ValuesIn(spawn_methods),
                         [](const auto& each) { return each.param.name; });

TEST_P(Spawn, WorksWithABufferOnTheStack) {
  SharedPage page;
  expect_command_and_message(page);
}

TEST_P(Spawn, WorksWithABufferOnTheHeap) {
  expect_command_and_message(*std::make_unique<SharedPage>());
}

TEST_P(Spawn, WorksWithABufferInTheDataSegment) { expect_command_and_message(page_in_data); }

TEST_P(Spawn, WorksFromARegisteredStackFrame) {
  register_expired_frame();
  EXPECT_EQ(GetParam().run("exit 42"), W_EXITCODE(command_status, 0));
}

TEST_P(Spawn, WorksWithARegisteredEnvironmentAndStream) {
  const ScopedEnvironmentVariable variable{"FORK_TEST_STATUS", "42"};
  FILE* stream = fdopen(memfd_create("stream", MFD_CLOEXEC), "w");
  register_memory(stream, sizeof(FILE));
  register_memory(static_cast<void*>(environ), sizeof(char*));
  EXPECT_EQ(GetParam().run("exit $FORK_TEST_STATUS"), W_EXITCODE(command_status, 0));
  // This reaches the stream only if it is in glibc's list again.
  std::fputs("x", stream);
  std::fflush(nullptr);
  EXPECT_EQ(lseek(fileno(stream), 0, SEEK_END), 1);
  std::fclose(stream);
}

class Fork : public testing::Test, protected ConnectedRanks {};

TEST_F(Fork, GivesTheChildAPrivateCopyOfRegisteredMemory) {
  const Region region = receiver.adapter.allocate_region(mib).fill();
  const std::string expected{region.view()};
  const auto compare_and_overwrite = [&] {
    const bool is_equal = region.view() == expected;
    region.fill(2);
    return is_equal ? run_in_child([&] { return region.view() == expected ? 1 : 0; }) : 1;
  };
  EXPECT_EQ(run_in_child(compare_and_overwrite), 0);
  expect_equal_bytes(region.view(), expected);
  EXPECT_TRUE(receives_message(region));
}

TEST_F(Fork, LeavesASharedMappingShared) {
  void* page = mmap(nullptr, 4 * kib, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const Region region = register_memory(page, 4 * kib);
  EXPECT_EQ(run_in_child([&] { return (region.word(0) = 7) == 7 ? 0 : 1; }), 0);
  EXPECT_EQ(region.word(0), 7U);
  EXPECT_TRUE(receives_message(region));
}

TEST_F(Fork, SkipsRegisteredPagesThatAreNoLongerAccessible) {
  const Region region = receiver.adapter.allocate_region(16 * kib).fill();
  ASSERT_EQ(munmap(region.bytes + 4 * kib, 4 * kib), 0);
  ASSERT_EQ(mprotect(region.bytes + 8 * kib, 4 * kib, PROT_NONE), 0);
  const std::string expected{region.view(12 * kib)};
  EXPECT_EQ(run_in_child([&] { return region.view(12 * kib) == expected ? 0 : 1; }), 0);
}

TEST_F(Fork, ProtectsAPageUntilItsLastRegionIsFreed) {
  char* page = receiver.adapter.map_pages(4 * kib);
  const Region region = register_memory(page, message_size);
  assert_success(dat_lmr_free(register_memory(page, message_size).lmr));
  const auto read_page = [page] { return page[kib]; };
  EXPECT_EQ(run_in_child(read_page), 0);
  EXPECT_TRUE(receives_message(region));
  assert_success(dat_lmr_free(region.lmr));
  EXPECT_EQ(run_in_child(read_page), 0);
}

TEST_F(Fork, RegistersPartOfAHugePage) {
  constexpr size_t huge_page_size = 2 * mib;
  char* pages = receiver.adapter.map_pages(2 * huge_page_size);
  pages += -reinterpret_cast<uintptr_t>(pages) % huge_page_size;
  const ScopedControl huge_pages{get_controls().huge_page_size, huge_page_size};
  const Region region = register_memory(pages + 5 * kib, message_size);
  EXPECT_EQ(run_in_child([pages] { return pages[0]; }), 0);
  EXPECT_TRUE(receives_message(region));
}

TEST_F(Fork, SystemKeepsItsContract) {
  // NOLINTBEGIN(cert-env33-c,bugprone-command-processor)
  EXPECT_NE(std::system(nullptr), 0);
  EXPECT_EQ(std::system("kill -INT $PPID; kill -QUIT $PPID"), 0) << "the caller ignores these";
  EXPECT_EQ(WTERMSIG(std::system("kill -TERM $$")), SIGTERM);
  // NOLINTEND(cert-env33-c,bugprone-command-processor)
}

TEST(ForkSetup, LosesReceivedDataWithForkSafeOff) {
  const ScopedEnvironmentVariable option{"DAPPLE_FORK_SAFE", "off"};
  ConnectedRanks ranks;
  EXPECT_TRUE(ranks.receives_message(ranks.receiver.memory));
  EXPECT_EQ(run_in_child([] { return 0; }), 0);
  EXPECT_FALSE(ranks.receives_message(ranks.receiver.memory));
}

TEST(ForkSetup, WarnsAtAForkIfADeviceWasOpenedEarlier) {
  {
    const ScopedEnvironmentVariable option{"DAPPLE_FORK_SAFE", "off"};
    const Rank earlier{1};
  }
  const Rank later{1};
  const OutputCapture errors{STDERR_FILENO};
  const int status = run_in_child([] { return 0; });
  const std::string output = errors.finish();
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(output.contains("set RDMAV_FORK_SAFE=1")) << output;
}

}  // namespace
}  // namespace device_model
