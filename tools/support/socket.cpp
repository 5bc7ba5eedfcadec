#include "tools/support/socket.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <thread>

#include "tools/support/failure.h"

namespace dapple::tool {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList resolve(const char* host, std::uint16_t port, int family) {
  addrinfo hints{};
  hints.ai_flags = AI_PASSIVE;
  hints.ai_family = family;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host, std::to_string(port).c_str(), &hints, &list)) {
    fail("cannot resolve '{}': {}", host != nullptr ? host : "*", gai_strerror(error));
  }
  return {list, freeaddrinfo};
}

}  // namespace

Socket::~Socket() {
  if (fd_ >= 0) close(fd_);
}

void Socket::set_option(int level, int option, int value) const {
  setsockopt(fd_, level, option, &value, sizeof value);
}

Socket Socket::listen(std::uint16_t port) {
  for (const int family : {AF_INET6, AF_INET}) {
    Socket listener{socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    if (listener.fd_ < 0) continue;
    listener.set_option(SOL_SOCKET, SO_REUSEADDR, 1);
    listener.set_option(IPPROTO_TCP, TCP_NODELAY, 1);
    if (family == AF_INET6) listener.set_option(IPPROTO_IPV6, IPV6_V6ONLY, 0);
    const AddressList any = resolve(nullptr, port, family);
    if (bind(listener.fd_, any->ai_addr, any->ai_addrlen) == 0 && ::listen(listener.fd_, 1) == 0) {
      return listener;
    }
  }
  fail("cannot listen on TCP port {}: {}", port, get_errno_text());
}

Socket Socket::connect(const std::string& host, std::uint16_t port) {
  using namespace std::chrono_literals;
  const AddressList list = resolve(host.c_str(), port, AF_UNSPEC);
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  for (;; std::this_thread::sleep_for(20ms)) {
    std::string cause;
    for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
      Socket stream{socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0)};
      stream.set_option(IPPROTO_TCP, TCP_NODELAY, 1);
      if (::connect(stream.fd_, entry->ai_addr, entry->ai_addrlen) == 0) return stream;
      cause = get_errno_text();
    }
    if (std::chrono::steady_clock::now() > deadline) {
      fail("cannot reach TCP port {} on {}: {}; is the server running?", port, host, cause);
    }
  }
}

std::pair<Socket, Socket> Socket::make_pair() {
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
    fail("cannot make a socket pair: {}", get_errno_text());
  }
  return {Socket{sockets[0]}, Socket{sockets[1]}};
}

std::optional<Socket> Socket::accept(std::chrono::milliseconds timeout) const {
  pollfd listener{fd_, POLLIN, 0};
  if (poll(&listener, 1, static_cast<int>(timeout.count())) <= 0) return std::nullopt;
  const int stream = accept4(fd_, nullptr, nullptr, SOCK_CLOEXEC);
  if (stream < 0) fail("cannot accept a TCP connection: {}", get_errno_text());
  return Socket{stream};
}

void Socket::write(std::span<const char> bytes) const {
  while (!bytes.empty()) {
    const auto count = TEMP_FAILURE_RETRY(send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (count < 0) fail("the connection to the peer was lost: {}", get_errno_text());
    bytes = bytes.subspan(count);
  }
}

bool Socket::wait_until_readable() const {
  char byte = 0;
  return TEMP_FAILURE_RETRY(recv(fd_, &byte, 1, MSG_PEEK)) > 0;
}

void Socket::read(std::span<char> bytes) const {
  while (!bytes.empty()) {
    const auto count = TEMP_FAILURE_RETRY(recv(fd_, bytes.data(), bytes.size(), 0));
    if (count <= 0)
      fail("the connection to the peer was lost: {}",
           count < 0 ? get_errno_text() : "see its output");
    bytes = bytes.subspan(count);
  }
}

}  // namespace dapple::tool
