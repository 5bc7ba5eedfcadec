#pragma once

#include "link/byte_stream.h"
#include "runtime/progress.h"

namespace dapple {

class StreamPoller;

/// A ByteStream on a connected, non-blocking TCP socket. No call is a cancellation point.
class TcpStream final : public ByteStream, public ListHook {
 public:
  /// `poller` must outlive the stream.
  TcpStream(FileDescriptor socket, StreamPoller& poller);

  std::optional<size_t> send(std::span<const iovec> buffers) override;
  std::optional<size_t> receive(std::span<const iovec> buffers) override;
  void set_interest(Interest interest, Handler& handler) override;
  [[nodiscard]] Stats get_stats() const override;
  [[nodiscard]] Backlog get_backlog() const override;

  /// Calls the handler, which may destroy the stream. Returns whether it transferred any byte.
  bool poll();
  /// Leaves the poller's list, and has the kernel report readiness instead.
  void wait_in_epoll();

 private:
  std::optional<size_t> transfer(long system_call, std::span<const iovec> buffers);

  FileDescriptor socket_;
  StreamPoller& poller_;
  Handler* handler_ = nullptr;
  Interest interest_;
  Interest epoll_interest_;
  uint32_t idle_poll_count_ = 0;
  FdHandler fd_handler_;
  Timer epoll_retry_timer_{Callback::to<&TcpStream::poll>(this)};
};

/// The streams of one link that are retried in every poll, which is far quicker than epoll while
/// the consumer is polling. The link calls `poll` and `arm` from its own.
class StreamPoller {
 public:
  /// `link` is the source whose polls reach this poller. With null, every stream waits in epoll.
  StreamPoller(Progress& progress, PollSource* link) : progress_{progress}, link_{link} {}

  bool poll() { return !streams_.empty() && poll_streams(); }
  void arm() {
    while (!streams_.empty()) streams_.front().wait_in_epoll();
  }

  /// Lists `stream`. False if nothing polls at present, or if the list is full.
  bool try_add(TcpStream& stream);
  Progress& get_progress() { return progress_; }

 private:
  // Each listed stream costs every poll a system call.
  static constexpr size_t max_stream_count = 4;

  bool poll_streams();

  List<TcpStream> streams_;
  Progress& progress_;
  PollSource* link_;
};

}  // namespace dapple
