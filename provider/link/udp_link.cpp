#include "link/udp_link.h"

#include <algorithm>
#include <cerrno>

#include "base/linux.h"
#include "base/log.h"

namespace dapple {
namespace {

// The kernel limits this to net.core.rmem_max, and then doubles it.
constexpr int requested_receive_buffer = 4 << 20;
// The maximum UDP payload of IPv6, less an IPv6 header on loopback.
constexpr uint32_t max_udp_payload = 65'487;
// Every IPv4 path carries this.
constexpr uint32_t min_ip_mtu = 576;
// In empty polls of a ring.
constexpr uint32_t system_call_cost = 32;
// One overflow is normal when a job starts. This many seconds with one are worth a warning.
constexpr uint32_t overflow_seconds_to_warn = 3;

/// Requests a large receive buffer, and returns the size that the kernel has granted.
uint32_t enlarge_receive_buffer(const UdpSocket& socket) {
  socket.set_option(SOL_SOCKET, SO_RCVBUF, requested_receive_buffer);
  int actual_size = 0;
  socklen_t size = sizeof actual_size;
  getsockopt(socket.descriptor().get(), SOL_SOCKET, SO_RCVBUF, &actual_size, &size);
  return actual_size;
}

}  // namespace

Result<std::unique_ptr<UdpLink>> UdpLink::open(const Port& port, const Options& options,
                                               Progress& progress, Counters& counters,
                                               UdpLink* primary) {
  auto sockets = SocketPair::open(port.ip, port.interface_index, options.ports);
  if (!sockets) return forward_error(sockets);
  auto control_socket = sockets->udp.open_control_socket();
  if (!control_socket) return forward_error(control_socket);
  if (primary != nullptr && !control_socket->descriptor().is_within_fd_budget()) {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
                "three quarters of `ulimit -n` are in use");
  }
  if (!sockets->tcp_listener && options.link == LinkChoice::tcp) {
    return fail(
        DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
        "link=tcp, but cannot listen on TCP port {} of {}: {}; widen `ports`, or raise `ulimit -n`",
        sockets->udp.local_address().qpn, port.ip.to_string(), get_errno_text(sockets->tcp_error));
  }
  if (!sockets->tcp_listener) {
    log::info("cannot listen on TCP port {} of {}: {}; this IA uses UDP only",
              sockets->udp.local_address().qpn, port.ip.to_string(),
              get_errno_text(sockets->tcp_error));
  }
  for (const UdpSocket* socket : {&sockets->udp, &*control_socket}) {
    set_socket_traffic_class(socket->descriptor(), port.ip, options.traffic_class);
  }
  auto link = std::make_unique<UdpLink>(std::move(*sockets), std::move(*control_socket), port,
                                        options, progress, counters, primary);
  const int fd = link->socket_.descriptor().get();
  if (primary != nullptr)
    return link->fd_handler_.start(fd).transform([&] { return std::move(link); });
  progress.add(*link);
  progress.sleep_on(fd, *link);
  return link;
}

UdpLink::UdpLink(SocketPair sockets, UdpSocket control_socket, const Port& port,
                 const Options& options, Progress& progress, Counters& counters, UdpLink* primary)
    : PollSource{system_call_cost},
      socket_{std::move(sockets.udp)},
      sender_{socket_, std::move(control_socket), counters,
              SharedSubnet::find(port.ip, port.interface_index, primary == nullptr)},
      fd_handler_{progress, Callback::to<&UdpLink::on_socket_ready>(this)},
      own_stream_poller_{progress, this},
      stream_poller_{primary != nullptr ? primary->stream_poller_ : own_stream_poller_},
      scheduler_{progress.scheduler()},
      counters_{counters},
      mtu_limit_{max_udp_payload},
      receive_capacity_{enlarge_receive_buffer(socket_)},
      buffers_{batch * buffer_size} {
  local_address_ = socket_.local_address();
  if (options.mtu != 0) mtu_limit_ = get_payload_size(std::max(options.mtu, min_ip_mtu));
  mtu_ = get_payload_size(port.ip_mtu);
  truesize_ = ReceiveCapacity::truesize;

  if (options.offload) {
    socket_.set_option(SOL_UDP, UDP_GRO, 1);
    // A kernel without the option would ignore the control message and send one large datagram.
    segments_ = socket_.set_option(SOL_UDP, UDP_SEGMENT, 0);
  }
  socket_.set_option(SOL_SOCKET, SO_RXQ_OVFL, 1);

  if (sockets.tcp_listener) {
    tcp_port_.emplace(std::move(sockets.tcp_listener), socket_, options.traffic_class, progress,
                      counters);
    const SharedSubnet* subnet = sender_.get_shared_subnet();
    if (subnet != nullptr && !subnet->has_strict_filter()) {
      tcp_port_->listen_on_interface(subnet->get_interface());
    }
    tcp_port_->is_stream_allowed = [this](const FileDescriptor& socket, const Ip& host) {
      return route_stream(socket, host, /*is_accepted=*/true);
    };
    tcp_fallback_.emplace(*tcp_port_, socket_, stream_poller_, static_cast<Link::Receiver&>(*this),
                          counters, options.link == LinkChoice::tcp);
    tcp_fallback_->has_recent_overflow = [this] { return has_recent_overflow_; };
  }
  for (unsigned i = 0; i < batch; ++i) reset_slot(i);
  if (port.rails.size() > 1 || primary != nullptr) sender_.disable_send_warning();
}

uint32_t UdpLink::get_payload_size(uint32_t ip_mtu) const {
  const uint32_t headers = local_address_.ip.is_v4() ? 28 : 48;
  // A packet must fit its own headers, whatever MTU the interface reports.
  return std::min(std::max(ip_mtu, min_ip_mtu - 24) - headers, mtu_limit_);
}

bool UdpLink::is_sent_by_own_nic(const Ip& host) try {
  // The scope of a link-local IPv6 address selects the NIC.
  return (!host.is_v4() && host.is_link_local()) || sender_.overrides_route(host) ||
         query_route_interface(local_address_.ip, host) == socket_.interface_index();
} catch (const std::bad_alloc&) {
  return false;
}

/// Returns false if a stream with `host` on `socket` would leave by another NIC than datagrams do.
bool UdpLink::route_stream(const FileDescriptor& socket, const Ip& host, bool is_accepted) {
  using enum SharedSubnet::StreamRoute;
  SharedSubnet* subnet = sender_.get_shared_subnet();
  const auto route = subnet != nullptr ? subnet->select_stream_route(host) : kernel;
  if (route != bound_to_interface) return route == kernel;
  return is_accepted ? is_bound_to_interface(socket)
                     : bind_to_interface(socket, subnet->get_interface());
}

uint32_t UdpLink::route_mtu(const TransportAddress& peer) {
  const uint32_t ip_mtu = sender_.route_mtu(peer.ip);
  return ip_mtu != 0 ? get_payload_size(ip_mtu) : mtu_;
}

uint32_t UdpLink::capacity(size_t size) const {
  return receive_capacity_.get_base_size() / truesize_(size);
}

uint32_t UdpLink::receive_capacity() const { return receive_capacity_.get_size(); }

void UdpLink::send(const TransportAddress& to, Bytes datagrams, size_t size) {
  expect_traffic();
  for (size_t at = 0; at < datagrams.size(); at += size) {
    const Bytes datagram = datagrams.subspan(at, std::min(size, datagrams.size() - at));
    if (!tcp_fallback_ || !tcp_fallback_->send(to, datagram)) sender_.send(to, datagram);
  }
}

Link::SendResult UdpLink::try_send(const TransportAddress& to, Bytes datagrams, size_t size) {
  expect_traffic();
  if (tcp_fallback_) {
    if (const auto result = tcp_fallback_->try_send(to, datagrams, size)) return *result;
  }
  const SendResult result = sender_.try_send(to, datagrams, size, segments_);
  if (sender_.cannot_segment()) segments_ = false;
  return result;
}

std::unique_ptr<PendingStream> UdpLink::accept_stream(const StreamToken& token,
                                                      OnStream on_stream) try {
  if (!tcp_port_) return nullptr;
  return tcp_port_->accept_stream(token, make_stream_callback(std::move(on_stream)));
} catch (const std::bad_alloc&) {
  return nullptr;
}

std::unique_ptr<PendingStream> UdpLink::connect_stream(const TransportAddress& peer,
                                                       uint8_t /*rail_index*/,
                                                       const StreamToken& token,
                                                       OnStream on_stream) try {
  if (!tcp_port_) return nullptr;
  FileDescriptor socket = tcp_port_->create_socket();
  if (!socket.is_within_fd_budget() || !route_stream(socket, peer.ip, /*is_accepted=*/false)) {
    return nullptr;
  }
  return tcp_port_
      ->connect(std::move(socket), peer, {.kind = TcpHello::Kind::stream_request, .token = token},
                make_stream_callback(std::move(on_stream)))
      .value_or(nullptr);
} catch (const std::bad_alloc&) {
  return nullptr;
}

TcpPort::OnSocket UdpLink::make_stream_callback(OnStream on_stream) {
  return [this, on_stream = std::move(on_stream)](std::expected<FileDescriptor, int> socket) {
    // `on_stream` must be called even if there is no memory for the stream.
    on_stream(std::unique_ptr<ByteStream>{
        socket ? new (std::nothrow) TcpStream{std::move(*socket), stream_poller_} : nullptr});
  };
}

void UdpLink::reset_slot(unsigned index) {
  Slot& slot = slots_[index];
  slot.vector = {buffers_.get() + index * buffer_size, buffer_size};
  messages_[index].msg_hdr = {
      &slot.from, sizeof slot.from, &slot.vector, 1, slot.control.data(), slot.control.size(), 0};
}

bool UdpLink::poll() {
  const bool has_datagrams = poll_datagrams();
  return stream_poller_.poll() || has_datagrams;
}

[[gnu::always_inline]] inline bool UdpLink::poll_datagrams() {
  const int fd = socket_.descriptor().get();
  long count = 0;
  if (next_batch_ > 1) {
    count = syscall(SYS_recvmmsg, fd, messages_.data(), next_batch_, 0, nullptr);
  } else if (const long received_size = syscall(SYS_recvmsg, fd, &messages_[0].msg_hdr, 0);
             received_size >= 0) {
    messages_[0].msg_len = received_size;
    count = 1;
  }
  if (count <= 0) {
    next_batch_ = 1;
    drained_ = true;
    if (errno != EAGAIN || sender_.take_failure() || check_error_queue_) return read_icmp_errors();
    return !closed_ports_.empty() && notify_closed_ports();
  }
  // Two successful reads in a row mean that datagrams are queueing. GRO batches are read singly, to
  // stay in the cache.
  const bool has_queued_datagrams = !std::exchange(drained_, false);
  empty_wakeups_ = 0;
  next_batch_ = has_queued_datagrams && messages_[count - 1].msg_len <= 16384 ? batch : 1;
  scheduler_.run_with_cached_time([&] {
    for (unsigned i = 0; i < count; ++i) deliver(i, messages_[i].msg_len);
  });
  return true;
}

void UdpLink::on_socket_ready() {
  unsigned read_count = 0;
  while (read_count < batch && poll_datagrams()) ++read_count;
  // Only an entry in the error queue makes an empty socket ready.
  if (read_count == 0) read_icmp_errors();
  if (!closed_ports_.empty() && read_count < batch) poll_datagrams();
}

void UdpLink::deliver(unsigned index, size_t length) {
  const Slot& slot = slots_[index];
  size_t size = length;
  msghdr& message = messages_[index].msg_hdr;
  for (cmsghdr* item = CMSG_FIRSTHDR(&message); item != nullptr;
       item = CMSG_NXTHDR(&message, item)) {
    const auto value = load<uint32_t>(reinterpret_cast<const std::byte*>(CMSG_DATA(item)));
    if (item->cmsg_level == SOL_UDP) {  // UDP_GRO
      size = value;
    } else if (value != drop_count_) {  // SO_RXQ_OVFL
      on_overflow(value);
    }
  }
  reset_slot(index);
  const TransportAddress from = to_transport_address(slot.from);
  const Bytes datagrams{static_cast<const std::byte*>(slot.vector.iov_base), length};
  sender_.on_received_from(from.ip);
  if (length == 1 && datagrams[0] == bytes_of(PacketType::route_notice)[0]) [[unlikely]] {
    return sender_.on_route_notice(from.ip);
  }
  if (tcp_fallback_ && tcp_fallback_->on_udp_received(from, datagrams)) return;
  uint32_t count = 0;
  size_t at = 0;
  do {
    ++count;
    ++counters_.packets_received;
    receiver_->on_datagram(from, datagrams.subspan(at, std::min(size, length - at)));
    at += size;
  } while (at < length);
  receive_capacity_.on_read(length, count);
}

[[gnu::noinline]] void UdpLink::on_overflow(uint32_t total_drop_count) {
  // Datagrams that different cores have queued can carry their counts out of order.
  const auto new_count = static_cast<int32_t>(total_drop_count - drop_count_);
  if (new_count < 0) return;
  drop_count_ = total_drop_count;
  counters_.dropped_socket_overflow += new_count;
  const Time now = scheduler_.now();
  receive_capacity_.on_overflow(now);
  has_recent_overflow_ = true;
  scheduler_.schedule_if_earlier(recovery_timer_, now + ReceiveCapacity::recovery_interval);
  if (std::exchange(has_overflowed_, true) || ++overflow_seconds_ != overflow_seconds_to_warn)
    return;
  log::warn(
      "the UDP receive buffer of {} keeps overflowing ({} drops so far), which slows the job; "
      "raise "
      "net.core.rmem_max to {} on this host",
      local_address().describe(Fabric::udp), counters_.dropped_socket_overflow,
      requested_receive_buffer);
}

void UdpLink::recover_capacity() {
  const Time now = scheduler_.now();
  has_overflowed_ = false;
  receive_capacity_.recover(now);
  has_recent_overflow_ = receive_capacity_.is_reduced();
  if (has_recent_overflow_)
    scheduler_.schedule_timer(recovery_timer_, now + ReceiveCapacity::recovery_interval);
}

void UdpLink::arm() {
  stream_poller_.arm();
  // An entry left in the error queue would keep the socket ready, and prevent any sleep.
  if (++empty_wakeups_ > 1) check_error_queue_ = true;
}

bool UdpLink::read_icmp_errors() {
  check_error_queue_ = false;
  bool any = false;
  while (const auto icmp_error = socket_.read_error_queue({})) {
    any = true;
    if (icmp_error->is_prohibited && !std::exchange(has_logged_prohibition_, true)) {
      log::warn(
          "a firewall rejects UDP from {} to {} (ICMP \"administratively prohibited\"){}; allow "
          "the range of `ports` in the firewall",
          local_address().describe(Fabric::udp), icmp_error->to.describe(Fabric::udp),
          tcp_fallback_ ? ", so this IA tries TCP" : "");
    }
    if (tcp_fallback_ ? tcp_fallback_->on_icmp_error(*icmp_error)
                      : icmp_error->error == ECONNREFUSED) {
      closed_ports_.push_back(icmp_error->to);
    }
  }
  return any || !closed_ports_.empty();
}

bool UdpLink::notify_closed_ports() {
  for (const TransportAddress& peer_address : std::exchange(closed_ports_, {}))
    receiver_->on_port_closed(peer_address);
  return true;
}

}  // namespace dapple
