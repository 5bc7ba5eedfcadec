// The Unix socket over which two IAs on one host set up shared memory.
#include <sys/socket.h>
#include <sys/un.h>

#include <csignal>
#include <cstring>
#include <fstream>

#include "test/stress/scenarios.h"
#include "test/stress/traffic.h"

namespace dapple::stress {
namespace {

/// The abstract name on which the only IA in this network namespace listens.
std::string find_listening_socket_name() {
  std::ifstream sockets{"/proc/self/net/unix"};
  for (std::string line; std::getline(sockets, line);) {
    const std::size_t start = line.find("@dapple/");
    if (start != std::string::npos && line.contains("/UDP/")) return line.substr(start + 1);
  }
  fail("the listener has no Unix socket");
}

bool try_connect(const Socket& socket, const std::string& name) {
  sockaddr_un address{AF_UNIX, {}};
  const std::size_t size = offsetof(sockaddr_un, sun_path) + 1 +
                           name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return connect(socket.get_fd(), reinterpret_cast<sockaddr*>(&address), size) == 0;
}

/// Passes `socket`'s own descriptor over it. False on failure, with errno set.
bool try_pass_fd(const Socket& socket) {
  const int fd = socket.get_fd();
  char byte = 0;
  iovec payload{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof fd)> control{};
  msghdr message{nullptr, 0, &payload, 1, control.data(), control.size(), 0};
  const cmsghdr header{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(control.data(), &header, sizeof header);
  std::memcpy(control.data() + CMSG_LEN(0), &fd, sizeof fd);
  return sendmsg(fd, &message, MSG_DONTWAIT) == 1;
}

/// Starts a client, and returns after `settings.seconds` in which it has been trying to connect.
void add_client_and_wait(Traffic& traffic) {
  traffic.add_client();
  traffic.children.wait_until("the client",
                              [&] { return traffic.state.clients[0].open_count != 0; });
  sleep_for(Seconds{settings.seconds});
}

void transfer_and_finish(Traffic& traffic) {
  traffic.wait_until_connected();
  traffic.transfer_bytes(mib);
  traffic.finish();
}

}  // namespace

void run_other_user() {
  Traffic traffic{{.client_count = 0, .isolates_listener = settings.confinement == "unmapped"}};
  const std::string name = find_listening_socket_name();
  const auto is_disconnected = [&](std::chrono::milliseconds timeout) {
    const Socket socket = make_socket(AF_UNIX, SOCK_STREAM, 0);
    require(try_connect(socket, name), "connect: {}", get_errno_text());
    return is_readable(socket, timeout) && receive_packet(socket).empty();
  };
  // A listener whose own user is unmapped cannot distinguish users, so it must reject every peer.
  if (settings.confinement == "unmapped") {
    settings.confinement = "user";
  } else {
    require(!is_disconnected(300ms), "the listener closed a socket of its own user");
  }
  traffic.children.start([&] {
    run_isolated(
        [&] { require(is_disconnected(30s), "the listener kept a socket of another user"); });
  });
  traffic.children.join(1);
  traffic.finish();
}

void run_fds_in_flight() {
  // The kernel compares the user's total with the sender's limit, so other tests are not affected.
  // This test exceeds the limit by itself, whatever they have in flight.
  constexpr int fd_limit = 64;
  const auto [sender, receiver] = Socket::make_pair();
  for (int count = 0; count <= fd_limit; ++count) {
    require(try_pass_fd(sender), "sendmsg: {}", get_errno_text());
  }
  set_fd_limit(fd_limit);
  Traffic traffic{{.client_count = 0}};
  require(!try_pass_fd(sender), "this user has no limit on descriptors in flight");
  require(errno == ETOOMANYREFS, "sendmsg: {}", get_errno_text());
  add_client_and_wait(traffic);
  // A receive without a control buffer closes the descriptors.
  while (is_readable(receiver, 0ms)) receive_packet(receiver);
  transfer_and_finish(traffic);
}

void run_full_backlog() {
  Traffic traffic{{.client_count = 0}};
  const std::string name = find_listening_socket_name();
  ChildProcesses::stop(traffic.state.listener.process);
  // A closed socket stays in the backlog until it is accepted.
  while (try_connect(make_socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), name)) {
  }
  require(errno == EAGAIN, "connect: {}", get_errno_text());
  add_client_and_wait(traffic);
  kill(traffic.state.listener.process, SIGCONT);
  transfer_and_finish(traffic);
}

}  // namespace dapple::stress
