#include "cm/lookup/lookup_sockets.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <format>

#include "base/file.h"
#include "base/strings.h"
#include "channel/soft/shm/local_socket.h"
#include "link/fallback_socket.h"

namespace dapple::cm {
namespace {

// A limit that keeps a flood of lookups from starving other traffic.
constexpr int max_lookups_per_poll = 256;
// Longer than any lookup packet, so that an oversized datagram is detected.
using LookupBuffer = std::array<std::byte, 64>;

std::string get_shared_name(const Ip& ip, uint64_t qualifier) {
  return std::format("dapple/qualifier/{}/{}", ip.to_string(), qualifier);
}

std::string get_user_name(const Ip& ip, uint64_t qualifier, uint32_t user) {
  return std::format("{}/{}", get_shared_name(ip, qualifier), user);
}

/// The address of an abstract Unix socket. Binding to an empty name lets the kernel choose one.
struct AbstractAddress {
  explicit AbstractAddress(std::string_view name = {}) {
    const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
    size = offsetof(sockaddr_un, sun_path) + (length != 0 ? 1 + length : 0);
  }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t size;
};

FileDescriptor open_unix_socket() {
  return FileDescriptor{socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
}

}  // namespace

/// A socket that passes what it receives to a Lookup, and sends the responses.
class LookupSocket : public std::enable_shared_from_this<LookupSocket> {
 public:
  LookupSocket(Progress& progress, Lookup& lookup)
      : lookup_{lookup}, handler_{progress, Callback::to<&LookupSocket::on_readable>(this)} {}

 protected:
  ~LookupSocket() = default;
  /// Processes one datagram or ICMP error. Returns false if none is queued.
  virtual bool receive(Buffer buffer) = 0;

  Lookup& lookup_;
  /// A derived class must stop it before it closes the descriptor.
  FdHandler handler_;

 private:
  void on_readable() {
    const CancelDisableGuard no_cancel;
    const auto self = shared_from_this();
    LookupBuffer buffer{};
    for (int count = 0; count < max_lookups_per_poll && receive(buffer);) ++count;
  }
};

uint32_t get_host_user_id() {
  const int64_t inner = geteuid();
  const std::string map = read_file_text("/proc/self/uid_map");
  const auto words = split_words(map, " \n");
  // Each line has the first id inside the namespace, the first outside, and how many follow.
  for (size_t i = 0; i + 2 < words.size(); i += 3) {
    const int64_t offset = inner - parse_integer(words[i]).value_or(0);
    if (offset >= 0 && offset < parse_integer(words[i + 2]).value_or(0)) {
      return parse_integer(words[i + 1]).value_or(0) + offset;
    }
  }
  return inner;
}

class LookupSockets::UdpPort final : public LookupSocket, private Link::Receiver {
 public:
  UdpPort(Progress& progress, Lookup& lookup, SocketPair sockets, const Options& options,
          Counters& counters)
      : LookupSocket{progress, lookup},
        udp_{std::move(sockets), options, progress, counters, *this} {}
  ~UdpPort() { handler_.stop(); }

  Result<void> start() { return handler_.start(udp_.descriptor().get()); }
  [[nodiscard]] const TransportAddress& local_address() const { return udp_.local_address(); }
  void send(const TransportAddress& to, Bytes datagram) { udp_.send(to, datagram); }

 private:
  void on_datagram(const TransportAddress& from, Bytes datagram) override {
    const CancelDisableGuard no_cancel;
    const auto self = shared_from_this();
    if (const Bytes response = lookup_.on_datagram(from, datagram); !response.empty())
      send(from, response);
  }
  void on_port_closed(const TransportAddress& peer) override {
    const auto self = shared_from_this();
    lookup_.on_port_closed(peer);
  }

  bool receive(Buffer buffer) override {
    TransportAddress from;
    if (const auto datagram = udp_.receive(buffer, from)) {
      if (!datagram->empty()) on_datagram(from, *datagram);
      return true;
    }
    const auto icmp_error = udp_.read_error_queue(buffer);
    if (icmp_error && icmp_error->error == ECONNREFUSED)
      lookup_.on_port_closed(icmp_error->to, icmp_error->start);
    return icmp_error.has_value();
  }

  FallbackSocket udp_;
};

class LookupSockets::LocalPort final : public LookupSocket {
 public:
  LocalPort(Progress& progress, Lookup& lookup, FileDescriptor socket)
      : LookupSocket{progress, lookup}, socket_{std::move(socket)} {}
  ~LocalPort() { handler_.stop(); }

  Result<void> start() { return handler_.start(socket_.get()); }
  bool send(AbstractAddress to, Bytes datagram) const {
    return sendto(socket_.get(), datagram.data(), datagram.size(), MSG_NOSIGNAL, to.get(),
                  to.size) >= 0;
  }

 private:
  bool receive(Buffer buffer) override {
    AbstractAddress from;
    from.size = sizeof from.address;
    const ssize_t size =
        recvfrom(socket_.get(), buffer.data(), buffer.size(), 0, from.get(), &from.size);
    if (size < 0) return false;
    const Bytes response = lookup_.on_datagram({}, buffer.first(size));
    if (!response.empty()) send(from, response);
    return true;
  }

  FileDescriptor socket_;
};

LookupSockets::LookupSockets(Progress& progress, const Port& port, Link& link,
                             const Lookup::Settings& settings, const Options& options,
                             Counters& counters)
    : progress_{progress},
      port_{port},
      link_{link},
      options_{options},
      counters_{counters},
      user_{settings.user},
      ports_{settings.ports} {}

LookupSockets::~LookupSockets() = default;

Result<std::shared_ptr<LookupSockets::UdpPort>> LookupSockets::open_udp(
    std::optional<PortRange> ports) {
  auto sockets = SocketPair::open(port_.ip, port_.interface_index, ports);
  if (!sockets) return forward_error(sockets);
  auto port =
      std::make_shared<UdpPort>(progress_, *lookup_, std::move(*sockets), options_, counters_);
  return port->start().transform([&] { return port; });
}

/// Returns the single UDP port that an IA on an RDMA device binds within `ports`.
Result<std::shared_ptr<LookupSockets::UdpPort>> LookupSockets::get_port_in_range() {
  if (auto port = in_range_.lock()) return port;
  auto opened = open_udp(ports_);
  if (opened) in_range_ = *opened;
  return opened;
}

/// Returns the first of the qualifier's ports that this IA has or can bind, or null.
std::shared_ptr<LookupSockets::UdpPort> LookupSockets::get_port_for_qualifier(uint64_t qualifier) {
  const std::vector<uint16_t> numbers = get_lookup_ports(qualifier, {});
  if (by_port_number_.size() > 2 * claims_.size() + numbers.size()) {
    std::erase_if(by_port_number_, [](const auto& entry) { return entry.second.expired(); });
  }
  for (const uint16_t number : numbers) {
    std::weak_ptr<UdpPort>& cached_port = by_port_number_[number];
    std::shared_ptr<UdpPort> port = cached_port.lock();
    if (!port) cached_port = port = open_udp(PortRange{number, number}).value_or(nullptr);
    if (port) return port;
  }
  return nullptr;
}

/// Null on failure, with errno EADDRINUSE if another socket has the name.
std::shared_ptr<LookupSockets::LocalPort> LookupSockets::open_local(std::string_view name) {
  errno = 0;
  FileDescriptor socket = open_unix_socket();
  AbstractAddress address{name};
  if (!socket.is_within_fd_budget() || bind(socket.get(), address.get(), address.size) != 0)
    return nullptr;
  auto port = std::make_shared<LocalPort>(progress_, *lookup_, std::move(socket));
  return port->start() ? port : nullptr;
}

LookupTransport::ClaimResult LookupSockets::claim(uint64_t qualifier, Sharing sharing) {
  const auto classify_errno = [] {
    return errno == EADDRINUSE ? ClaimResult::taken : ClaimResult::impossible;
  };
  Claim new_claim;
  new_claim.local = open_local(get_user_name(port_.ip, qualifier, user_));
  if (!new_claim.local) return classify_errno();
  new_claim.shared_name = shm::bind_abstract_name(get_shared_name(port_.ip, qualifier));
  if (!new_claim.shared_name && sharing == Sharing::exclusive) return classify_errno();

  if (!uses_link())
    new_claim.udp =
        ports_ ? get_port_in_range().value_or(nullptr) : get_port_for_qualifier(qualifier);
  const uint32_t number = new_claim.udp ? new_claim.udp->local_address().qpn
                          : uses_link() ? link_.local_address().qpn
                                        : 0;
  const bool is_queried_port = std::ranges::count(get_lookup_ports(qualifier, ports_), number) != 0;
  claims_.emplace(qualifier, std::move(new_claim));
  return is_queried_port ? ClaimResult::claimed : ClaimResult::claimed_locally;
}

bool LookupSockets::is_claimed_by(uint32_t user, uint64_t qualifier) {
  const FileDescriptor probe = open_unix_socket();
  AbstractAddress address{get_user_name(port_.ip, qualifier, user)};
  // If the test fails, assume a claim, so that the querying user is not sent to the wrong listener.
  return !probe || connect(probe.get(), address.get(), address.size) == 0 || errno != ECONNREFUSED;
}

bool LookupSockets::send_local_query(const Ip& host, uint64_t qualifier, Bytes query) {
  if (!local_query_socket_) local_query_socket_ = open_local({});
  return local_query_socket_ &&
         local_query_socket_->send(AbstractAddress{get_user_name(host, qualifier, user_)}, query);
}

Result<TransportAddress> LookupSockets::open_query_socket() {
  if (uses_link()) return link_.local_address();
  if (!udp_query_socket_) {
    auto opened = ports_ ? get_port_in_range() : open_udp({});
    if (!opened) return forward_error(opened);
    udp_query_socket_ = std::move(*opened);
  }
  return udp_query_socket_->local_address();
}

void LookupSockets::send_query(const TransportAddress& to, Bytes query) {
  if (uses_link()) return link_.send(to, query);
  udp_query_socket_->send(to, query);
}

void LookupSockets::close_query_sockets() {
  udp_query_socket_.reset();
  local_query_socket_.reset();
}

}  // namespace dapple::cm
