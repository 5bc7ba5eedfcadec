#include "link/tcp_handshake.h"

#include <sys/epoll.h>

#include <cerrno>

#include "base/linux.h"

namespace dapple {

int send_tcp_hello(const FileDescriptor& socket, const TcpHello& hello) {
  const long size =
      syscall(SYS_sendto, socket.get(), &hello, sizeof hello, MSG_NOSIGNAL, nullptr, 0);
  if (size < 0) return errno;
  return size == sizeof hello ? 0 : ENOBUFS;
}

TcpHandshake::TcpHandshake(Progress& progress, FileDescriptor socket,
                           std::optional<TcpHello> own_hello, OnDone on_done)
    : scheduler_{progress.scheduler()},
      socket_{std::move(socket)},
      unsent_hello_{own_hello},
      on_done_{std::move(on_done)},
      deadline_{scheduler_.now() + timeout},
      fd_handler_{progress, Callback::to<&TcpHandshake::advance>(this)} {
  scheduler_.schedule_timer(timer_, deadline_);
  wait_for_socket();
}

/// If epoll has no memory for the socket, the timer still ends the handshake.
void TcpHandshake::wait_for_socket() {
  fd_handler_.stop();
  (void)fd_handler_.start(socket_.get(), unsent_hello_ ? EPOLLOUT : EPOLLIN);
}

void TcpHandshake::advance() {
  int error = 0;
  if (unsent_hello_) {
    error = send_tcp_hello(socket_, *unsent_hello_);
    if (error == 0) {
      unsent_hello_.reset();
      wait_for_socket();
    }
  }
  while (error == 0 && received_size_ < received_.size()) {
    const long size = syscall(SYS_recvfrom, socket_.get(), &received_[received_size_],
                              received_.size() - received_size_, 0, nullptr, nullptr);
    if (size > 0) {
      received_size_ += size;
    } else {
      error = size == 0 ? ECONNRESET : errno;
    }
  }
  if (error == EAGAIN && scheduler_.now() < deadline_) return;
  if (error != 0) return finish(std::unexpected{error == EAGAIN ? ETIMEDOUT : error});
  const auto hello = parse_tcp_hello(received_);
  if (!hello) return finish(std::unexpected{EPROTO});
  finish(Connection{std::move(socket_), *hello});
}

/// Reads the socket first, since this process may have been suspended while the hello arrived.
void TcpHandshake::on_timer() {
  // `advance` can run out of memory before it finishes.
  scheduler_.schedule_timer(timer_, scheduler_.now() + timeout);
  advance();
}

void TcpHandshake::finish(Outcome outcome) {
  fd_handler_.stop();
  timer_.cancel();
  socket_ = {};
  std::exchange(on_done_, nullptr)(std::move(outcome));
}

}  // namespace dapple
