// The stream socket over which two tools exchange addresses before they use DAT.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

namespace dapple::tool {

class Socket {
 public:
  /// Listens on every address of this host.
  static Socket listen(std::uint16_t port);
  /// Retries for 10 s, so that both sides can be started at once.
  static Socket connect(const std::string& host, std::uint16_t port);
  static std::pair<Socket, Socket> make_pair();

  explicit Socket(int fd) : fd_{fd} {}
  Socket(Socket&& other) noexcept : fd_{std::exchange(other.fd_, -1)} {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  [[nodiscard]] std::optional<Socket> accept(std::chrono::milliseconds timeout) const;
  void write(std::span<const char> bytes) const;
  /// Waits for a byte to read, or for the end of the stream.
  [[nodiscard]] bool wait_until_readable() const;
  void read(std::span<char> bytes) const;
  [[nodiscard]] int get_fd() const { return fd_; }

 private:
  void set_option(int level, int option, int value) const;

  int fd_;
};

}  // namespace dapple::tool
