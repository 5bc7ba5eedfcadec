// Peers that die or stall, fork, and how the library behaves inside the consumer's process.
#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <thread>

#include "peer.h"

namespace conformance {
namespace {

class OtherProcess : public testing::Test {
 protected:
  /// Connects `endpoint` to `peer`, and returns the peer's memory.
  DAT_RMR_TRIPLET connect_to_peer(const Peer& peer, bool by_ip_address = false) {
    const PeerInfo info = peer.read_info();
    const DAT_RMR_TRIPLET target = memory.remote();
    endpoint.connect(by_ip_address ? adapter.get_ip_address() : info.address, qualifier,
                     {reinterpret_cast<const char*>(&target), sizeof target});
    endpoint.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
    return info.memory;
  }

  void expect_readable(DAT_RMR_TRIPLET source) const {
    memory.fill(peer_seed + 1);
    endpoint.read(memory.local(), source, 1);
    endpoint.requests.expect_completion(1);
    expect_equal_bytes(memory.view(), expected_memory.view());
  }

  /// The peer exits as soon as it has received a message.
  void expect_last_send_succeeds(Role role) {
    Peer peer{role, qualifier};
    endpoint.receive(memory.local(), 1);
    connect_to_peer(peer);
    if (role == Role::abrupt_exit_after_receive && endpoint.get_data_path() != "shm") {
      GTEST_SKIP() << "over a network, _exit usually loses the last acknowledgement";
    }
    endpoint.receives.expect_completion(1);
    endpoint.send(memory.local(0, 8), 2);
    EXPECT_EQ(peer.finish(), 0);
    endpoint.requests.expect_completion(2);
  }

  Adapter adapter;
  Endpoint endpoint = adapter.create_endpoint();
  Region memory = adapter.allocate_region(peer_memory_size);
  Region expected_memory = adapter.allocate_region(peer_memory_size).fill(peer_seed);
  const DAT_CONN_QUAL qualifier = allocate_qualifier();
};

TEST_F(OtherProcess, ServesReadsWritesAndAtomicsWhileItSleeps) {
  const Peer peer{Role::idle, qualifier};
  const DAT_RMR_TRIPLET remote_target = connect_to_peer(peer);
  expect_readable(remote_target);
  endpoint.write(expected_memory.fill(7).local(), remote_target, 1);
  endpoint.requests.expect_completion(1);
  DAT_LMR_TRIPLET prior = memory.local(0, 8);
  const DAT_RMR_TRIPLET word{remote_target.virtual_address, 8, remote_target.rmr_context};
  skip_if_device_lacks("atomics");
  assert_success(dat_ib_post_fetch_and_add(endpoint, 5, &prior, make_cookie(2), &word, 0));
  endpoint.requests.expect_completion(2);
  expected_memory.word(0) += 5;
  expect_readable(remote_target);
}

TEST_F(OtherProcess, ThatExitsRightAfterDisconnectingLeavesItsMessageAndNoError) {
  Peer peer{Role::exit_after_disconnect, qualifier};
  endpoint.receive(memory.local(), 1);
  connect_to_peer(peer);
  EXPECT_EQ(peer.finish(), 0);
  endpoint.receives.expect_completion(1);
  expect_equal_bytes(memory.view(), expected_memory.view());
  endpoint.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
}

TEST_F(OtherProcess, ThatCallsExitAsSoonAsItHasAMessageLetsTheSendSucceed) {
  expect_last_send_succeeds(Role::exit_after_receive);
}

TEST_F(OtherProcess, ThatSkipsItsExitHandlersLetsASendOverSharedMemorySucceed) {
  expect_last_send_succeeds(Role::abrupt_exit_after_receive);
}

TEST_F(OtherProcess, OpensUnderAStackLimitThatNoThreadCouldHave) {
  rlimit before{};
  getrlimit(RLIMIT_STACK, &before);
  const rlimit huge{rlim_t{256} << 30, before.rlim_max};
  if (setrlimit(RLIMIT_STACK, &huge) != 0) GTEST_SKIP() << "the hard limit is lower";
  const Peer peer{Role::idle, qualifier};
  setrlimit(RLIMIT_STACK, &before);
  expect_readable(connect_to_peer(peer));
}

TEST_F(OtherProcess, ThatIsKilledBreaksTheConnectionAndFailsWhatWasPosted) {
  const Peer peer{Role::idle, qualifier};
  expect_readable(connect_to_peer(peer));
  endpoint.receive(memory.local(), 1);
  endpoint.send(memory.local(0, 8), 2);
  peer.signal(SIGKILL);
  endpoint.expect_final_event(DAT_CONNECTION_EVENT_BROKEN);
  endpoint.receives.expect_failure(1);
  endpoint.requests.expect_failure(2);
}

TEST_F(OtherProcess, ThatDiesMidWriteCanBeReplacedOnTheSameQualifier) {
  Peer first{Role::continuous_writer, qualifier};
  connect_to_peer(first, /*by_ip_address=*/true);
  wait_until([&] { return std::atomic_ref{memory.word(0)}.load() != 0; });
  first.signal(SIGKILL);
  first.finish();
  const Peer second{Role::idle, qualifier};
  endpoint.expect_final_event(DAT_CONNECTION_EVENT_BROKEN);
  assert_success(dat_lmr_free(memory.lmr));
  memory = adapter.allocate_region(peer_memory_size);
  assert_success(dat_ep_reset(endpoint));
  expect_readable(connect_to_peer(second, /*by_ip_address=*/true));
}

TEST_F(OtherProcess, ThatIsStoppedForAWhileLosesNothing) {
  const Peer peer{Role::idle, qualifier};
  const DAT_RMR_TRIPLET remote_target = connect_to_peer(peer);
  expect_readable(remote_target);
  peer.signal(SIGSTOP);
  endpoint.write(expected_memory.fill(7).local(), remote_target, 2);
  endpoint.read(memory.local(), remote_target, 3);
  assert_success(dat_ep_disconnect(endpoint, DAT_CLOSE_GRACEFUL_FLAG));
  std::this_thread::sleep_for(300ms);
  peer.signal(SIGCONT);
  endpoint.requests.expect_completion(2);
  endpoint.requests.expect_completion(3);
  expect_equal_bytes(memory.view(), expected_memory.view());
  endpoint.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
}

TEST_F(OtherProcess, CompletesEarlierWritesWhenTheRegionOfAHalfSentOneIsFreed) {
  const Peer peer{Role::idle, qualifier};
  const DAT_RMR_TRIPLET remote_target = connect_to_peer(peer);
  if (endpoint.is_offloaded()) GTEST_SKIP() << "an RDMA device sends without its host";
  peer.signal(SIGSTOP);
  for (const uint64_t id : {1, 2}) endpoint.write(expected_memory.local(0, 8), remote_target, id);
  endpoint.write(memory.local(0, 60 * kib), remote_target, 3);
  endpoint.requests.expect_no_event();
  assert_success(dat_lmr_free(memory.lmr));
  peer.signal(SIGCONT);
  for (const uint64_t id : {1, 2}) endpoint.requests.expect_completion(id);
  EXPECT_EQ(get_dto_data(endpoint.requests.wait_for_event()).user_cookie.as_64, 3U);
}

TEST_F(OtherProcess, ThatNeverRespondsToADisconnectDoesNotBlockIt) {
  const Peer peer{Role::idle, qualifier};
  expect_readable(connect_to_peer(peer));
  peer.signal(SIGSTOP);
  assert_success(dat_ep_disconnect(endpoint, DAT_CLOSE_ABRUPT_FLAG));
  endpoint.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
  peer.signal(SIGCONT);
}

class UnresponsiveProcess : private ScopedEnvironmentVariable, public OtherProcess {
 protected:
  UnresponsiveProcess() : ScopedEnvironmentVariable{"DAPPLE_KEEPALIVE", "2"} {}
};

TEST_F(UnresponsiveProcess, EndsAGracefulDisconnectThatWaitsForItsAcknowledgements) {
  const Peer peer{Role::idle, qualifier};
  connect_to_peer(peer);
  peer.signal(SIGSTOP);
  endpoint.send(memory.local(), 1);
  assert_success(dat_ep_disconnect(endpoint, DAT_CLOSE_GRACEFUL_FLAG));
  endpoint.requests.expect_failure(1);
  endpoint.expect_broken_or_disconnected();
  peer.signal(SIGKILL);
}

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream{path}.rdbuf();
  return text.str();
}

TEST(Registry, ShippedWithDappleListsItFirst) {
  EXPECT_EQ(Peer(Role::first_entry, 0, DAPPLE_SHIPPED_REGISTRY).finish(), 0);
}

TEST(Registry, EntryMayAlsoBeThreadsafe) {
  std::string text = read_file(std::getenv("DAT_OVERRIDE"));
  for (size_t at = 0; (at = text.find("nonthreadsafe")) != std::string::npos;) text.erase(at, 3);
  const std::string path = testing::TempDir() + "dapple-threadsafe-" + std::to_string(getpid());
  std::ofstream{path} << text;
  EXPECT_EQ(Peer(Role::threadsafe, 0, path).finish(), 0);
  std::filesystem::remove(path);
}

using HostProcess = Connected;

TEST_F(HostProcess, CanForkAChildThatAllocatesWritesAndExits) {
  std::vector<char> heap(320);
  const Region small = server.register_memory(heap.data(), heap.size());
  server_ep.receive(small.local(), 1);
  std::fflush(nullptr);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    const std::string text(4000, 'x');
    std::FILE* file = fdopen(memfd_create("child", 0), "w");
    std::exit(file != nullptr && std::fputs(text.c_str(), file) >= 0 ? 0 : 1);
  }
  EXPECT_EQ(wait_for_exit(child), 0);
  client_ep.send(client_memory.local(0, 320), 2);
  server_ep.receives.expect_completion(1);
  expect_equal_bytes(small.view(), client_memory.view(0, 320));
  assert_success(dat_lmr_free(small.lmr));
  connect_pair(client.create_endpoint(), server.create_endpoint());
}

TEST_F(HostProcess, ReceivesItsSignalsWithoutTheProviderHandlingThem) {
  for (const int number : {SIGINT, SIGTERM, SIGPIPE, SIGCHLD, SIGUSR1, SIGIO}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    EXPECT_TRUE(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) << number;
  }
  // A thread of the provider that had not blocked this signal would end the process.
  sigset_t one{};
  sigset_t before{};
  sigemptyset(&one);
  sigaddset(&one, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &one, &before);
  kill(getpid(), SIGUSR1);
  expect_message_delivered(client_ep, server_ep);
  const timespec now{};
  EXPECT_EQ(sigtimedwait(&one, nullptr, &now), SIGUSR1);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

TEST_F(HostProcess, SeesOnlyTheEntryPointsAndNoCallOfAlignedAlloc) {
  Dl_info library{};
  ASSERT_NE(
      dladdr(reinterpret_cast<void*>(DAT_HANDLE_TO_PROVIDER(client.pz)->pz_free_func), &library),
      0);
  const std::string file = read_file(library.dli_fname);
  const auto at = [&]<class T>(size_t offset, T value) {
    file.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
    return value;
  };
  const auto header = at(0, ElfW(Ehdr){});
  const auto section = [&](size_t i) {
    return at(header.e_shoff + i * header.e_shentsize, ElfW(Shdr){});
  };

  std::set<std::string> exported;
  for (size_t i = 0; i < header.e_shnum; ++i) {
    const auto table = section(i);
    if (table.sh_type != SHT_DYNSYM) continue;
    for (size_t entry = table.sh_info; entry < table.sh_size / table.sh_entsize; ++entry) {
      const auto symbol = at(table.sh_offset + entry * table.sh_entsize, ElfW(Sym){});
      const std::string name = &file.at(section(table.sh_link).sh_offset + symbol.st_name);
      EXPECT_NE(name, "aligned_alloc") << "MVAPICH2 replaces free, but not this";
      if (symbol.st_shndx != SHN_UNDEF && symbol.st_shndx != SHN_ABS) exported.insert(name);
    }
  }
  exported.erase("dapl_extensions");
  EXPECT_EQ(exported, (std::set<std::string>{"dat_provider_fini", "dat_provider_init"}));
}

ptrdiff_t count_directory_entries(const char* directory) {
  return std::distance(std::filesystem::directory_iterator{directory}, {});
}

TEST(Unloading, LeavesNoThreadOrDescriptorHoweverOften) {
  std::thread{[] {}}.join();  // A sanitizer may start a thread of its own with the first.
  const ptrdiff_t threads = count_directory_entries("/proc/self/task");
  const ptrdiff_t descriptors = count_directory_entries("/proc/self/fd");
  const ScopedFdLimit low_limit{50};
  for (int i = 0; i < select_size(400, 15); ++i) {
    Adapter adapter;
    adapter.listen();
    EXPECT_GT(count_directory_entries("/proc/self/task"), 1);
    assert_success(adapter.close());
    wait_until([&] { return count_directory_entries("/proc/self/task") <= threads; });
  }
  EXPECT_EQ(count_directory_entries("/proc/self/fd"), descriptors);
}

}  // namespace
}  // namespace conformance
