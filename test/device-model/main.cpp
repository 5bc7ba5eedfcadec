// device-model COMMAND...: emulates the hardware while the command runs, and exits with its
// status. As the command's ancestor, it may reach the memory of all the processes that the command
// starts.
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>

#include "hardware.h"

namespace device_model {
namespace {

template <class T>
T exit_if_failed(T result, const char* what) {
  if (result >= 0) return result;
  std::perror(what);
  std::exit(2);
}

class Server {
 public:
  Server() {
    const sockaddr_un address = get_hardware_address();
    exit_if_failed(bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof address),
                   "device-model: bind (each needs a network namespace of its own)");
    exit_if_failed(listen(listener_, SOMAXCONN), "device-model: listen");
    add_to_epoll(listener_, 0);
  }

  /// Serves the pending commands, or waits briefly for one.
  void poll_once() {
    // The longer wait only bounds how late the end of the command is noticed.
    const int milliseconds = hardware_.retry_waiting() ? 1 : 20;
    std::array<epoll_event, 16> ready{};
    const int count = epoll_wait(epoll_, ready.data(), ready.size(), milliseconds);
    for (const epoll_event& event : std::span{ready}.first(std::max(count, 0))) {
      const auto socket = static_cast<Number>(event.data.u64 >> 32);
      socket == 0 ? accept_client() : serve_command(socket, static_cast<int>(event.data.u64));
    }
  }

 private:
  void add_to_epoll(int descriptor, Number socket) const {
    epoll_event event{EPOLLIN, {.u64 = uint64_t{socket} << 32 | static_cast<uint32_t>(descriptor)}};
    exit_if_failed(epoll_ctl(epoll_, EPOLL_CTL_ADD, descriptor, &event), "device-model: epoll_ctl");
  }

  void accept_client() {
    const int descriptor =
        exit_if_failed(accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC), "device-model: accept");
    ucred peer{};
    socklen_t size = sizeof peer;
    exit_if_failed(getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size),
                   "device-model: SO_PEERCRED");
    add_to_epoll(descriptor, hardware_.add_socket(descriptor, peer.pid));
  }

  void serve_command(Number socket, int descriptor) {
    const ssize_t size = recv(descriptor, message_.data(), message_.size(), 0);
    if (size < static_cast<ssize_t>(sizeof(Command))) {
      hardware_.remove_socket(socket);
      close(descriptor);
      return;
    }
    Command command;
    std::memcpy(static_cast<void*>(&command), message_.data(), sizeof command);
    const int64_t response =
        hardware_.execute(socket, command, std::span{message_}.first(size).subspan(sizeof command));
    send(descriptor, &response, sizeof response, MSG_NOSIGNAL);
  }

  Hardware hardware_;
  int epoll_ = exit_if_failed(epoll_create1(EPOLL_CLOEXEC), "device-model: epoll_create1");
  int listener_ =
      exit_if_failed(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "device-model: socket");
  std::array<std::byte, sizeof(Command) + max_payload_size> message_{};
};

}  // namespace
}  // namespace device_model

int main(int argc, char** argv) {
  if (argc < 2) {
    std::fputs("usage: DEVICE_MODEL_PROFILE=NAME device-model COMMAND...\n", stderr);
    return 2;
  }
  device_model::Server server;
  pid_t command = 0;
  if (const int error = posix_spawnp(&command, argv[1], nullptr, nullptr, argv + 1, environ)) {
    std::fprintf(stderr, "device-model: %s: %s\n", argv[1], std::strerror(error));
    return 2;
  }
  // Each IA of each process has several sockets.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  int status = 0;
  while (waitpid(command, &status, WNOHANG) == 0) server.poll_once();
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
