#include "peer.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>
#include <utility>

namespace conformance {
namespace {

/// Where a peer writes its PeerInfo.
constexpr int info_fd = 3;

std::vector<char*> make_argv(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& word : strings) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

bool reports_thread_safety() {
  DAT_EVD_HANDLE async{};
  DAT_IA_HANDLE ia{};
  DAT_PROVIDER_ATTR provider{};
  assert_success(dat_ia_openv(get_entry_name(), 8, &async, &ia, 2, 0, DAT_TRUE));
  assert_success(dat_ia_query(ia, nullptr, 0, nullptr, DAT_PROVIDER_FIELD_ALL, &provider));
  assert_success(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG));
  return provider.is_thread_safe == DAT_TRUE;
}

bool lists_dapple_first() {
  std::array<DAT_PROVIDER_INFO, 64> entries{};
  std::array<DAT_PROVIDER_INFO*, entries.size()> list{};
  for (size_t i = 0; i < list.size(); ++i) list[i] = &entries[i];
  DAT_COUNT count = 0;
  assert_success(dat_registry_list_providers(list.size(), &count, list.data()));
  return std::string_view{entries[0].ia_name} == "dapple";
}

[[noreturn]] void run_peer_role(Role role, DAT_CONN_QUAL qualifier) {
  Adapter adapter;
  const Region memory = adapter.allocate_region(peer_memory_size).fill(peer_seed);
  const Endpoint endpoint = adapter.create_endpoint();
  const Listener listener = adapter.listen(qualifier);
  const PeerInfo info{adapter.address, memory.remote()};
  if (write(info_fd, &info, sizeof info) != sizeof info)
    fail_test("cannot write the PeerInfo to the parent");

  DAT_CR_HANDLE request = listener.wait_for_request();
  DAT_RMR_TRIPLET target{};
  get_private_data(request).copy(reinterpret_cast<char*>(&target), sizeof target);
  endpoint.accept(request);
  endpoint.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED);

  if (role == Role::exit_after_disconnect) {
    endpoint.send(memory.local(), 1);
    endpoint.requests.expect_completion(1);
    assert_success(dat_ep_disconnect(endpoint, DAT_CLOSE_ABRUPT_FLAG));
    _exit(0);
  }
  if (role == Role::exit_after_receive || role == Role::abrupt_exit_after_receive) {
    endpoint.receive(memory.local(), 1);
    endpoint.send(memory.local(0, 8), 2);
    DAT_EVENT event;
    wait_until([&] { return dat_evd_dequeue(endpoint.receives, &event) == DAT_SUCCESS; });
    if (role == Role::exit_after_receive) std::exit(get_dto_data(event).status);
    _exit(get_dto_data(event).status);
  }
  const auto deadline = std::chrono::steady_clock::now() + 3 * test_timeout;
  while (role == Role::continuous_writer && std::chrono::steady_clock::now() < deadline) {
    endpoint.write(memory.local(), target, 1);
    endpoint.requests.expect_completion(1);
  }
  std::this_thread::sleep_until(deadline);
  fail_test("the test never ended this peer");
}

}  // namespace

int wait_for_exit(pid_t child) {
  const auto deadline = std::chrono::steady_clock::now() + test_timeout;
  int status = -1;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) kill(child, SIGKILL);
    std::this_thread::sleep_for(2ms);
  }
  return status;
}

Peer::Peer(Role role, DAT_CONN_QUAL qualifier, const std::string& registry) {
  std::vector<std::string> arguments{std::filesystem::read_symlink("/proc/self/exe"), "--peer",
                                     std::to_string(int(role)), std::to_string(qualifier)};
  // A program for another processor cannot start a copy of itself without its emulator.
  if (const char* emulator = std::getenv("DAPPLE_TEST_EMULATOR")) {
    arguments.insert(arguments.begin(), emulator);
  }
  std::vector<std::string> environment;
  if (!registry.empty()) environment.push_back("DAT_OVERRIDE=" + registry);  // The first counts.
  for (char** each = environ; *each != nullptr; ++each) environment.emplace_back(*each);

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_test("pipe2 failed");
  output_ = ends[0];
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], info_fd);
  const int error = posix_spawn(&pid_, arguments[0].c_str(), &actions, nullptr,
                                make_argv(arguments).data(), make_argv(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) fail_test(std::string{"cannot start a peer: "} + std::strerror(error));
}

Peer::~Peer() {
  close(output_);
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  finish();
}

PeerInfo Peer::read_info() const {
  PeerInfo info{};
  pollfd readable{output_, POLLIN, 0};
  if (poll(&readable, 1, test_timeout_us / 1000) != 1 ||
      read(output_, &info, sizeof info) != sizeof info) {
    fail_test("the peer did not start");
  }
  return info;
}

void Peer::signal(int number) const {
  if (pid_ == 0) fail_test("the peer has ended");
  kill(pid_, number);
  siginfo_t ignored{};
  if (number == SIGSTOP) waitid(P_PID, pid_, &ignored, WSTOPPED | WEXITED | WNOWAIT);
}

int Peer::finish() { return wait_for_exit(std::exchange(pid_, 0)); }

int run_peer(Role role, DAT_CONN_QUAL qualifier) try {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (role == Role::threadsafe) return reports_thread_safety() ? 0 : 1;
  if (role == Role::first_entry) return lists_dapple_first() ? 0 : 1;
  run_peer_role(role, qualifier);
} catch (const std::exception& error) {
  std::fprintf(stderr, "peer: %s\n", error.what());
  return 1;
}

}  // namespace conformance
