#include "link/tcp_port.h"

#include <net/if.h>

#include <cerrno>

#include "base/linux.h"
#include "base/log.h"

namespace dapple {
namespace {

// Without `ports`, the number of ephemeral UDP ports that are tried for a free TCP port.
constexpr int max_ephemeral_attempts = 32;
// The kernel limits this to net.core.somaxconn.
constexpr int listen_backlog = 4096;
// Other traffic is served after this many connections.
constexpr int max_accepts_per_call = 64;
// The pause after accept fails for lack of descriptors or memory; the listener stays readable.
constexpr Duration accept_retry_interval = 100ms;

/// Closing the socket resets its connection, which leaves no TIME_WAIT state on the port.
/// Accepted sockets inherit that from their listener.
FileDescriptor create_tcp_socket(const Ip& ip) {
  FileDescriptor fd = create_ip_socket(ip, SOCK_STREAM);
  const linger reset_on_close{.l_onoff = 1, .l_linger = 0};
  if (fd) setsockopt(fd.get(), SOL_SOCKET, SO_LINGER, &reset_on_close, sizeof reset_on_close);
  return fd;
}

bool bind_tcp_socket(const FileDescriptor& socket, const sockaddr_in6& address) {
  return bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

/// Lets this user's tunnels bind the listener's port. SO_REUSEPORT is checked against the listener,
/// and SO_REUSEADDR against connections that are not accepted yet, which have no owner.
void allow_port_sharing(const FileDescriptor& socket) {
  set_socket_option(socket, SOL_SOCKET, SO_REUSEPORT, 1);
  set_socket_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
}

void add_tcp_listener(SocketPair& pair) {
  FileDescriptor listener = create_tcp_socket(pair.udp.local_address().ip);
  if (!listener.is_within_fd_budget()) {
    pair.tcp_error = listener ? EMFILE : errno;
  } else if (!bind_tcp_socket(listener, pair.udp.get_socket_address(pair.udp.local_address())) ||
             listen(listener.get(), listen_backlog) != 0) {
    pair.tcp_error = errno;
  } else {
    // Only now, so that the bind cannot have joined another program's listener.
    allow_port_sharing(listener);
    // A client that has sent nothing stays in the kernel for 1 s, and needs no descriptor.
    set_socket_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, 1);
    pair.tcp_listener = std::move(listener);
  }
}

}  // namespace

bool bind_to_interface(const FileDescriptor& socket, const std::string& interface) {
  return setsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, interface.data(),
                    interface.size()) == 0;
}

bool is_bound_to_interface(const FileDescriptor& socket) {
  std::array<char, IF_NAMESIZE> name{};
  socklen_t size = name.size();
  return getsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, name.data(), &size) == 0 &&
         size != 0;
}

Result<SocketPair> SocketPair::open(const Ip& ip, unsigned interface_index,
                                    std::optional<PortRange> ports) {
  const auto open_pair = [&] {
    return UdpSocket::open(ip, interface_index, ports).transform([](UdpSocket&& udp) {
      SocketPair pair{std::move(udp)};
      add_tcp_listener(pair);
      return pair;
    });
  };
  auto first = open_pair();
  if (!first || first->tcp_error != EADDRINUSE) return first;

  uint32_t port = first->udp.local_address().qpn;
  for (int attempt = 1; ports ? port > ports->low : attempt < max_ephemeral_attempts; ++attempt) {
    if (ports) ports->high = port - 1;
    auto next = open_pair();
    if (!next) break;
    if (next->tcp_listener) return next;
    port = next->udp.local_address().qpn;
  }
  return first;
}

class TcpPort::PendingAccept final : public PendingStream {
 public:
  PendingAccept(TcpPort& port, const StreamToken& token, OnSocket on_socket)
      : port_{port}, token_{token}, on_socket_{std::move(on_socket)} {
    port.pending_accepts_.emplace(token, this);
    Scheduler& scheduler = port.progress_.scheduler();
    scheduler.schedule_timer(timer_, scheduler.now() + accept_timeout);
  }
  ~PendingAccept() override {
    if (on_socket_) port_.pending_accepts_.erase(token_);
  }

  /// The callback may destroy this.
  void finish(std::expected<FileDescriptor, int> socket) {
    port_.pending_accepts_.erase(token_);
    timer_.cancel();
    std::exchange(on_socket_, nullptr)(std::move(socket));
  }

 private:
  void on_timeout() { finish(std::unexpected{ETIMEDOUT}); }

  TcpPort& port_;
  StreamToken token_;
  OnSocket on_socket_;
  Timer timer_{Callback::to<&PendingAccept::on_timeout>(this)};
};

TcpPort::TcpPort(FileDescriptor listener, const UdpSocket& udp, uint8_t traffic_class,
                 Progress& progress, Counters& counters)
    : listener_{std::move(listener)},
      udp_{udp},
      traffic_class_{traffic_class},
      progress_{progress},
      counters_{counters},
      fd_handler_{progress, Callback::to<&TcpPort::accept_connections>(this)},
      interface_fd_handler_{progress, Callback::to<&TcpPort::accept_connections>(this)} {
  // Accepted sockets inherit it.
  set_traffic_class(listener_);
  start_accepting();
}

void TcpPort::set_traffic_class(const FileDescriptor& socket) const {
  set_socket_traffic_class(socket, udp_.local_address().ip, traffic_class_);
}

void TcpPort::listen_on_interface(const std::string& interface) {
  FileDescriptor listener = create_socket();
  allow_port_sharing(listener);
  if (!listener.is_within_fd_budget() || !bind_to_interface(listener, interface) ||
      !bind_tcp_socket(listener, udp_.get_socket_address(udp_.local_address())) ||
      listen(listener.get(), listen_backlog) != 0) {
    return;
  }
  set_socket_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, 1);
  set_traffic_class(listener);
  interface_listener_ = std::move(listener);
  start_accepting();
}

void TcpPort::pause_accepting() {
  fd_handler_.stop();
  interface_fd_handler_.stop();
  Scheduler& scheduler = progress_.scheduler();
  scheduler.schedule_timer(retry_timer_, scheduler.now() + accept_retry_interval);
}

void TcpPort::start_accepting() {
  pause_accepting();
  if (fd_handler_.start(listener_.get()) &&
      (!interface_listener_ || interface_fd_handler_.start(interface_listener_.get()))) {
    retry_timer_.cancel();
  }
}

void TcpPort::accept_connections() {
  if (!accept_from(listener_) || (interface_listener_ && !accept_from(interface_listener_))) {
    pause_accepting();
  }
}

bool TcpPort::accept_from(const FileDescriptor& listener) {
  for (int count = 0; count < max_accepts_per_call; ++count) {
    sockaddr_in6 address{};
    socklen_t size = sizeof address;
    FileDescriptor socket{static_cast<int>(
        syscall(SYS_accept4, listener.get(), &address, &size, SOCK_NONBLOCK | SOCK_CLOEXEC))};
    if (socket) {
      read_hello(std::move(socket), to_transport_address(address));
    } else if (errno == EAGAIN) {
      break;
    } else if (errno != ECONNABORTED) {
      return false;
    }
  }
  return true;
}

void TcpPort::read_hello(FileDescriptor socket, const TransportAddress& peer) {
  const size_t max_count = socket.is_within_fd_budget() ? max_half_open_count : 0;
  // The entry joins `half_open_` only once nothing can throw.
  HalfOpenList created(1);
  const auto entry = created.begin();
  entry->emplace(progress_, std::move(socket), std::nullopt,
                 [this, entry, peer](TcpHandshake::Outcome outcome) {
                   half_open_.erase(entry);
                   on_hello(peer, std::move(outcome));
                 });
  half_open_.splice(half_open_.end(), created);
  const size_t count = half_open_.size();
  (*entry)->advance();
  if (half_open_.size() == count && count > max_count) {
    half_open_.erase(max_count == 0 ? entry : half_open_.begin());
    ++counters_.dropped_tcp_connections;
  }
}

void TcpPort::on_hello(const TransportAddress& peer, TcpHandshake::Outcome outcome) {
  using enum TcpHello::Kind;
  if (!outcome) return count_rejection(peer, get_errno_text(outcome.error()));
  auto& [socket, hello] = *outcome;
  if (hello.kind == tunnel && on_tunnel) {
    if (send_tcp_hello(socket, hello) == 0) on_tunnel(peer, std::move(socket));
    return;
  }
  const auto found = pending_accepts_.find(hello.token);
  if (hello.kind != stream_request || found == pending_accepts_.end()) {
    return count_rejection(peer, "its hello has no expected token");
  }
  const int error = !socket.is_within_fd_budget() ? EMFILE
                    : is_stream_allowed && !is_stream_allowed(socket, peer.ip)
                        ? ENETUNREACH
                        : send_tcp_hello(socket, {.kind = stream_reply, .token = hello.token});
  if (error == 0) return found->second->finish(std::move(socket));
  found->second->finish(std::unexpected{error});
}

void TcpPort::count_rejection(const TransportAddress& peer, std::string_view reason) {
  ++counters_.dropped_tcp_connections;
  log::debug("dropped a TCP connection from {}: {}", peer.describe(Fabric::udp), reason);
}

std::unique_ptr<PendingStream> TcpPort::accept_stream(const StreamToken& token,
                                                      OnSocket on_socket) {
  if (pending_accepts_.contains(token)) return nullptr;
  return std::make_unique<PendingAccept>(*this, token, std::move(on_socket));
}

FileDescriptor TcpPort::create_socket() const { return create_tcp_socket(udp_.local_address().ip); }

std::expected<std::unique_ptr<PendingStream>, int> TcpPort::connect(FileDescriptor socket,
                                                                    const TransportAddress& peer,
                                                                    const TcpHello& hello,
                                                                    OnSocket on_socket) {
  using enum TcpHello::Kind;
  TransportAddress source = udp_.local_address();
  if (hello.kind == tunnel) {
    allow_port_sharing(socket);
  } else {
    source.qpn = 0;
  }
  set_traffic_class(socket);
  const sockaddr_in6 target = udp_.get_socket_address(peer);
  if (!bind_tcp_socket(socket, udp_.get_socket_address(source)) ||
      (syscall(SYS_connect, socket.get(), &target, sizeof target) != 0 && errno != EINPROGRESS)) {
    return std::unexpected{errno};
  }
  const TcpHello expected_reply{.kind = hello.kind == tunnel ? tunnel : stream_reply,
                                .token = hello.token};
  return std::make_unique<TcpHandshake>(
      progress_, std::move(socket), hello,
      [expected_reply, on_socket = std::move(on_socket)](TcpHandshake::Outcome outcome) {
        if (!outcome) return on_socket(std::unexpected{outcome.error()});
        if (outcome->hello != expected_reply) return on_socket(std::unexpected{EPROTO});
        on_socket(std::move(outcome->socket));
      });
}

}  // namespace dapple
