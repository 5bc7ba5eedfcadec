#pragma once

#include <sys/socket.h>

#include <array>
#include <memory>
#include <vector>

#include "base/counters.h"
#include "device/port.h"
#include "link/aligned_bytes.h"
#include "link/link.h"
#include "link/receive_capacity.h"
#include "link/tcp_fallback.h"
#include "link/udp_sender.h"
#include "runtime/progress.h"

namespace dapple {

/// Datagrams over one UDP port, in batches where the kernel has UDP_SEGMENT and UDP_GRO, and byte
/// streams over the TCP port of the same number. Where UDP is blocked, that port carries the
/// datagrams too.
class UdpLink final : public Link, public PollSource, private Link::Receiver {
 public:
  /// With `primary`, this opens a further address of that link's IA, which must outlive it. Such a
  /// link waits in epoll, so that it costs the polls of the primary one nothing.
  static Result<std::unique_ptr<UdpLink>> open(const Port& port, const Options& options,
                                               Progress& progress, Counters& counters,
                                               UdpLink* primary = nullptr);
  UdpLink(SocketPair sockets, UdpSocket control_socket, const Port& port, const Options& options,
          Progress& progress, Counters& counters, UdpLink* primary);

  void send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  SendResult try_send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  std::unique_ptr<PendingStream> accept_stream(const StreamToken& token,
                                               OnStream on_stream) override;
  std::unique_ptr<PendingStream> connect_stream(const TransportAddress& peer, uint8_t rail_index,
                                                const StreamToken& token,
                                                OnStream on_stream) override;
  bool is_sent_by_own_nic(const Ip& host) override;
  uint32_t route_mtu(const TransportAddress& peer) override;
  [[nodiscard]] uint32_t mtu_limit() const override { return mtu_limit_; }
  [[nodiscard]] uint32_t capacity(size_t size) const override;
  [[nodiscard]] uint32_t receive_capacity() const override;
  bool poll() override;
  void arm() override;

 private:
  static constexpr size_t buffer_size = 65536;
  static constexpr unsigned batch = 16;

  struct Slot {
    sockaddr_in6 from;
    iovec vector;
    alignas(cmsghdr) std::array<std::byte, 2 * CMSG_SPACE(sizeof(int))> control;
  };

  [[nodiscard]] uint32_t get_payload_size(uint32_t ip_mtu) const;
  TcpPort::OnSocket make_stream_callback(OnStream on_stream);
  bool route_stream(const FileDescriptor& socket, const Ip& host, bool is_accepted);
  bool poll_datagrams();
  void on_socket_ready();
  void deliver(unsigned index, size_t length);
  void reset_slot(unsigned index);
  bool read_icmp_errors();
  bool notify_closed_ports();
  void on_overflow(uint32_t total_drop_count);
  void recover_capacity();
  void on_datagram(const TransportAddress& from, Bytes datagram) override {
    receiver_->on_datagram(from, datagram);
  }
  void on_port_closed(const TransportAddress& peer) override { receiver_->on_port_closed(peer); }

  UdpSocket socket_;
  UdpSender sender_;
  FdHandler fd_handler_;
  StreamPoller own_stream_poller_;
  StreamPoller& stream_poller_;  ///< That of the primary link.
  std::optional<TcpPort> tcp_port_;
  std::optional<TcpFallback> tcp_fallback_;
  Scheduler& scheduler_;
  Counters& counters_;
  uint32_t mtu_limit_;
  ReceiveCapacity receive_capacity_;
  uint32_t drop_count_ = 0;  ///< The kernel's count for the socket, which wraps.
  Timer recovery_timer_{Callback::to<&UdpLink::recover_capacity>(this)};
  uint32_t overflow_seconds_ = 0;  ///< The intervals of `recovery_timer_` that had an overflow.
  bool has_overflowed_ = false;    ///< In the current interval.
  bool has_logged_prohibition_ = false;
  unsigned next_batch_ = 1;
  bool check_error_queue_ = false;
  bool drained_ = true;
  uint32_t empty_wakeups_ = 0;
  std::vector<TransportAddress> closed_ports_;
  std::array<mmsghdr, batch> messages_{};
  std::array<Slot, batch> slots_{};
  AlignedBytes buffers_;
};

}  // namespace dapple
