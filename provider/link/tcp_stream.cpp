#include "link/tcp_stream.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/bytes.h"
#include "base/linux.h"
#include "link/udp_socket.h"

namespace dapple {
namespace {

// Later messages to the peer wait behind the data that the kernel has yet to send, so it takes no
// more than this. Linux 3.10 lacks the option, and fills the whole send buffer.
constexpr int max_unsent_bytes = 512 << 10;
// A stream that has stalled for about a millisecond stops costing each poll a system call.
constexpr uint32_t max_idle_poll_count = 1024;
// For a stream that epoll has no memory for.
constexpr Duration epoll_retry_interval = 1ms;

}  // namespace

TcpStream::TcpStream(FileDescriptor socket, StreamPoller& poller)
    : socket_{std::move(socket)},
      poller_{poller},
      fd_handler_{poller.get_progress(), Callback::to<&TcpStream::poll>(this)} {
  set_socket_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  set_socket_option(socket_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, max_unsent_bytes);
}

std::optional<size_t> TcpStream::send(std::span<const iovec> buffers) {
  return transfer(SYS_sendmsg, buffers);
}

std::optional<size_t> TcpStream::receive(std::span<const iovec> buffers) {
  return transfer(SYS_recvmsg, buffers);
}

std::optional<size_t> TcpStream::transfer(long system_call, std::span<const iovec> buffers) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(buffers.data());
  message.msg_iovlen = buffers.size();
  const long size = syscall(system_call, socket_.get(), &message, MSG_NOSIGNAL);
  if (size > 0) {
    idle_poll_count_ = 0;
    return size;
  }
  if (size < 0 && errno == EAGAIN) return 0;
  return std::nullopt;
}

void TcpStream::set_interest(Interest interest, Handler& handler) {
  handler_ = &handler;
  interest_ = interest;
  if (interest == Interest{}) {
    unlink();
  } else if (idle_poll_count_ >= max_idle_poll_count || !poller_.try_add(*this)) {
    return wait_in_epoll();
  }
  fd_handler_.stop();
  epoll_interest_ = {};
}

void TcpStream::wait_in_epoll() {
  unlink();
  if (interest_ == epoll_interest_) return;
  fd_handler_.stop();
  epoll_interest_ = {};
  const uint32_t events =
      (interest_.receive ? uint32_t{EPOLLIN} : 0) | (interest_.send ? uint32_t{EPOLLOUT} : 0);
  Scheduler& scheduler = poller_.get_progress().scheduler();
  scheduler.schedule_timer(epoll_retry_timer_, scheduler.now() + epoll_retry_interval);
  if (events != 0 && !fd_handler_.start(socket_.get(), events)) return;
  epoll_retry_timer_.cancel();
  epoll_interest_ = interest_;
}

bool TcpStream::poll() {
  ++idle_poll_count_;
  return handler_->on_stream_ready();
}

ByteStream::Stats TcpStream::get_stats() const {
  // The tcp_info of old C libraries ends before tcpi_min_rtt, which stays at its maximum here on a
  // kernel that lacks it.
  constexpr size_t min_rtt_offset = 148;
  std::array<std::byte, std::max(sizeof(tcp_info), min_rtt_offset + sizeof(uint32_t))> bytes{};
  store(&bytes[min_rtt_offset], UINT32_MAX);
  socklen_t size = bytes.size();
  getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, bytes.data(), &size);
  const auto info = load<tcp_info>(bytes.data());
  return {.retransmitted_bytes = uint64_t{info.tcpi_total_retrans} * info.tcpi_snd_mss,
          .round_trip = info.tcpi_rtt * 1us,
          .min_round_trip = load<uint32_t>(&bytes[min_rtt_offset]) * 1us,
          .ack_wait_time = info.tcpi_unacked != 0 ? info.tcpi_last_ack_recv * 1ms : 0ms};
}

ByteStream::Backlog TcpStream::get_backlog() const {
  const auto query_size = [this](unsigned long request) {
    unsigned size = 0;
    ioctl(socket_.get(), request, &size);
    return size;
  };
  const unsigned unacknowledged_size = query_size(SIOCOUTQ);
  return {unacknowledged_size, unacknowledged_size != 0 ? query_size(SIOCOUTQNSD) : 0};
}

bool StreamPoller::try_add(TcpStream& stream) {
  if (link_ == nullptr || !progress_.scheduler().is_caller_polling()) return false;
  if (!stream.is_linked()) {
    if (streams_.size() >= max_stream_count) return false;
    streams_.push_back(stream);
  }
  link_->expect_traffic();
  return true;
}

[[gnu::noinline]] bool StreamPoller::poll_streams() {
  bool has_transferred = false;
  // A handler can unlink or destroy any stream, so no iterator is kept across its call.
  for (size_t count = streams_.size(); count != 0 && !streams_.empty(); --count) {
    TcpStream& stream = streams_.front();
    stream.unlink();
    streams_.push_back(stream);
    has_transferred |= stream.poll();
  }
  return has_transferred;
}

}  // namespace dapple
