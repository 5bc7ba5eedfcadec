#pragma once

#include <expected>
#include <functional>

#include "link/tcp_wire.h"
#include "runtime/progress.h"

namespace dapple {

/// The exchange of hellos on a new, non-blocking TCP socket. It reads no byte beyond the peer's
/// hello. Destroying it closes the socket.
class TcpHandshake final : public PendingStream {
 public:
  /// Covers one lost SYN, which TCP retransmits after 1 s.
  static constexpr Duration timeout = 3s;

  struct Connection {
    FileDescriptor socket;
    TcpHello hello;  ///< The peer's.
  };
  /// The error is an errno: EPROTO for an invalid hello, and ETIMEDOUT after `timeout`.
  using Outcome = std::expected<Connection, int>;
  /// Called once. It may destroy the handshake.
  using OnDone = std::function<void(Outcome)>;

  /// Sends `own_hello`, if there is one, as soon as `socket` has connected.
  TcpHandshake(Progress& progress, FileDescriptor socket, std::optional<TcpHello> own_hello,
               OnDone on_done);

  /// Sends and receives as much of the hellos as it can without blocking. It may call `on_done`.
  void advance();

 private:
  void wait_for_socket();
  void on_timer();
  void finish(Outcome outcome);

  Scheduler& scheduler_;
  FileDescriptor socket_;
  std::optional<TcpHello> unsent_hello_;
  OnDone on_done_;
  std::array<std::byte, sizeof(TcpHello)> received_{};
  size_t received_size_ = 0;
  Time deadline_;
  FdHandler fd_handler_;
  Timer timer_{Callback::to<&TcpHandshake::on_timer>(this)};
};

/// Returns 0, or an errno. A new connection's empty send buffer takes the whole hello.
int send_tcp_hello(const FileDescriptor& socket, const TcpHello& hello);

}  // namespace dapple
