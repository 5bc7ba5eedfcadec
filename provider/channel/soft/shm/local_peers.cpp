#include "channel/soft/shm/local_peers.h"

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <format>
#include <optional>

#include "base/log.h"
#include "base/scope_exit.h"
#include "channel/soft/shm/local_socket.h"

namespace dapple::shm {
namespace {

// With more active peers than this, the idle ones are no longer polled. Each costs a poll 1 ns.
constexpr size_t max_always_polled_count = 8;
// The maximum delay of a record whose writer read `doorbell_armed` just before it was set.
constexpr Duration recheck_interval = 2ms;
// A shortage of in-flight descriptors, of listen backlog or of socket buffers ends when another
// process runs, which takes about a scheduler time slice.
constexpr Duration retry_interval = 10ms;
// Half of Open MPI's connect timeout, which leaves time to connect over the link instead.
constexpr Duration attach_timeout = 5s;
// As many as the connection requests that can be outstanding to one peer.
constexpr size_t max_deferred_datagram_count = 128;
constexpr Duration listen_retry_interval = 1s;

/// The first message on a socket. The segment, if any, is attached to it.
struct Hello {
  Le64 id;
  Ip ip;
  Le32 qpn;
  Le16 lid;
};

struct DatagramHeader {
  TransportAddress source;
  uint32_t size;
};

/// Logs that peers on this host use the link, because `operation` has failed with errno `error`.
void log_shm_fallback(std::string_view operation, int error) {
  if (error == EPERM && operation.ends_with("socket")) {
    return log::info("a peer on this host belongs to another user, and uses the link");
  }
  std::string cause = get_errno_text(error);
  if (error == EMFILE || error == ETOOMANYREFS) cause += "; raise `ulimit -n`";
  if (error == EFBIG) cause += "; raise `ulimit -f`";
  if (error == EDQUOT) cause = "three quarters of `ulimit -n` are in use; raise it";
  if (error == EOVERFLOW) cause = "user 65534 cannot be distinguished from an unmapped user";
  log::warn_once(
      std::format("peers on this host may use the link instead of shared memory: cannot {}: {}",
                  operation, cause));
}

/// Null on failure, which is logged.
Mapping map_or_log(const FileDescriptor& segment) {
  Mapping mapping = map_segment(segment);
  if (!mapping) log_shm_fallback("map a segment", errno);
  return mapping;
}

}  // namespace

struct LocalPeers::LocalPeer final : Session::Observer {
  LocalPeer(LocalPeers& local_peers, FileDescriptor fd)
      : owner{local_peers}, socket{std::move(fd)} {}
  void on_socket_ready() { owner.on_socket_ready(*this); }

  void ring_doorbell() override {
    const char doorbell = 0;
    const long result =
        syscall(SYS_sendto, socket.get(), &doorbell, 1, MSG_NOSIGNAL | MSG_DONTWAIT, nullptr, 0);
    // A full socket is readable already, and a closed one reports a hang-up. After any other error
    // the peer would sleep for ever, because its request for a doorbell has been cleared.
    if (result < 0 && (errno == ENOBUFS || errno == ENOMEM)) [[unlikely]] {
      Scheduler& scheduler = owner.context_.scheduler;
      scheduler.schedule_if_earlier(doorbell_retry_timer, scheduler.now() + retry_interval);
    }
  }
  [[gnu::noinline]] void on_datagram(Bytes datagram) override try {
    reads_rings = true;
    std::vector<std::byte>& queue = owner.received_datagrams_;
    const size_t start = queue.size();
    queue.resize(start + sizeof(DatagramHeader) + datagram.size());
    store(&queue[start], DatagramHeader{address, static_cast<uint32_t>(datagram.size())});
    std::ranges::copy(datagram, &queue[start] + sizeof(DatagramHeader));
    owner.context_.scheduler.post_task(owner.delivery_task_);
  } catch (const std::bad_alloc&) {
    ++owner.context_.counters.dropped_no_room;
  }
  void on_corrupt() override {
    ++owner.context_.counters.dropped_malformed;
    shutdown(socket.get(), SHUT_RDWR);
  }

  Mapping mapping;
  std::optional<Session> session;
  /// A peer may ignore the segment that it is passed, for `shm=off` or a lack of descriptors.
  bool reads_rings = false;
  bool is_active = false;
  bool is_recently_used = false;  ///< Since the last `recheck_active_peers`.
  LocalPeers& owner;
  std::list<LocalPeer>::iterator iterator;
  FileDescriptor socket;
  FdHandler socket_handler{owner.progress_, Callback::to<&LocalPeer::on_socket_ready>(this)};
  Timer doorbell_retry_timer{Callback::to<&LocalPeer::ring_doorbell>(this)};
  uint64_t id = 0;  ///< 0 until the Hello has been sent or received.
  TransportAddress address;
};

/// A peer whose Hello has not been sent yet.
struct LocalPeers::PendingAttach {
  TransportAddress address;
  uint64_t id;
  Time deadline;
  FileDescriptor socket{};
  /// A connection request that overtook the Hello would be accepted on the link, and would stay
  /// there.
  std::vector<std::vector<std::byte>> deferred_datagrams{};
};

LocalPeers::LocalPeers(Progress& progress, const soft::Context& context, Random& random,
                       bool is_shm_enabled, DetachCallback on_detached)
    : PollSource{1},
      progress_{progress},
      context_{context},
      random_{random},
      is_shm_enabled_{is_shm_enabled},
      on_detached_{std::move(on_detached)} {}

LocalPeers::~LocalPeers() = default;

std::string LocalPeers::get_socket_name(const TransportAddress& address) const {
  // The 3 is the version of Hello, of the rings' layout and of the records.
  return std::format("dapple/3/{}/{}", get_fabric_name(fabric_), address.to_string());
}

void LocalPeers::listen(Fabric fabric, const TransportAddress& local_address) {
  fabric_ = fabric;
  local_address_ = local_address;
  listener_handler_.stop();
  listener_ = bind_abstract_name(get_socket_name(local_address));
  // The kernel lowers the backlog to net.core.somaxconn.
  if (listener_ && ::listen(listener_.get(), INT_MAX) == 0) return resume_listening();
  listener_ = {};
  log_shm_fallback("listen for local peers", errno);
}

void LocalPeers::resume_listening() {
  listener_handler_.stop();
  context_.scheduler.schedule_timer(listen_retry_timer_,
                                    context_.scheduler.now() + listen_retry_interval);
  if (listener_handler_.start(listener_.get())) listen_retry_timer_.cancel();
}

void LocalPeers::accept_all() {
  for (int count = 0; listener_ && count < 4096; ++count) {
    if (FileDescriptor socket = accept_own_user(listener_)) {
      if (LocalPeer* peer = add_peer(std::move(socket))) on_socket_ready(*peer);
      continue;
    }
    const int error = errno;
    if (error == EAGAIN) return;
    log_shm_fallback("accept a Unix socket", error);
    if (error == EPERM || error == EOVERFLOW || error == EDQUOT) continue;
    // Without descriptors the listener would stay readable, and the polling thread would spin.
    listener_handler_.stop();
    return context_.scheduler.schedule_timer(listen_retry_timer_,
                                             context_.scheduler.now() + listen_retry_interval);
  }
}

LocalPeers::LocalPeer* LocalPeers::add_peer(FileDescriptor socket) {
  std::list<LocalPeer> node;
  LocalPeer& peer = node.emplace_front(*this, std::move(socket));
  peer.iterator = node.begin();
  if (!peer.socket_handler.start(peer.socket.get())) {
    log_shm_fallback("add a socket to epoll", errno);
    return nullptr;
  }
  peers_.splice(peers_.begin(), node);
  return &peer;
}

void LocalPeers::attach(const TransportAddress& address) {
  if (peers_by_address_.contains(address) ||
      std::ranges::contains(pending_attaches_, address, &PendingAttach::address))
    return;
  accept_all();  // The peer may have connected first.
  if (peers_by_address_.contains(address)) return;
  const Time now = context_.scheduler.now();
  PendingAttach pending{address, random_() | 1, now + attach_timeout};
  if (try_attach(pending)) return;
  pending_attaches_.push_back(std::move(pending));
  context_.scheduler.schedule_if_earlier(attach_retry_timer_, now + retry_interval);
}

/// Returns false after a temporary failure, and true once the attempt has succeeded or ended.
bool LocalPeers::try_attach(PendingAttach& pending) {
  const bool may_retry = is_shm_enabled_ && context_.scheduler.now() < pending.deadline;
  if (!pending.socket) pending.socket = connect_to_own_user(get_socket_name(pending.address));
  if (!pending.socket) {
    // EAGAIN: the peer's listen backlog is full. ECONNREFUSED: the peer is not on this host.
    if (errno == EAGAIN && may_retry) return false;
    if (errno != ECONNREFUSED && is_shm_enabled_) log_shm_fallback("connect a Unix socket", errno);
    return true;
  }

  // Each attempt creates its own segment, so that a pending peer costs only one descriptor.
  const FileDescriptor segment = is_shm_enabled_ ? create_segment() : FileDescriptor{};
  if (is_shm_enabled_ && !segment) log_shm_fallback("create a segment", errno);
  Mapping mapping = segment ? map_or_log(segment) : Mapping{};
  const Hello hello{pending.id, local_address_.ip, local_address_.qpn, local_address_.lid};
  if (mapping && send_with_fd(pending.socket, bytes_of(hello), segment)) {
    is_fd_passing_blocked_ = false;
  } else if (mapping) {
    // ETOOMANYREFS: this user's processes have more descriptors in flight than RLIMIT_NOFILE.
    const int error = errno;
    if (error == ETOOMANYREFS && may_retry && !is_fd_passing_blocked_) return false;
    if (error == EPIPE || error == ECONNRESET) return true;
    is_fd_passing_blocked_ |= error == ETOOMANYREFS;
    log_shm_fallback("pass a segment's descriptor", error);
    mapping.reset();
  }
  // Without a segment, the socket still reports the peer's exit.
  if (!mapping && !send_with_fd(pending.socket, bytes_of(hello), {})) return true;

  LocalPeer* peer = add_peer(std::move(pending.socket));
  if (peer == nullptr) return true;
  register_peer(*peer, pending.id, pending.address, std::move(mapping), 0);
  // The connection manager retransmits any that are dropped here.
  for (const auto& datagram : pending.deferred_datagrams) {
    if (peer->session) peer->session->send_datagram(datagram);
  }
  return true;
}

void LocalPeers::retry_pending_attaches() {
  // The timer is set first, because an attempt can throw std::bad_alloc.
  context_.scheduler.schedule_timer(attach_retry_timer_, context_.scheduler.now() + retry_interval);
  for (auto pending = pending_attaches_.begin(); pending != pending_attaches_.end();) {
    if (try_attach(*pending)) {
      pending = pending_attaches_.erase(pending);
    } else if (pending->socket) {
      return;  // The limit on descriptors in flight applies to the other peers too.
    } else {
      ++pending;
    }
  }
  if (pending_attaches_.empty()) attach_retry_timer_.cancel();
}

/// Two IAs that attach to each other simultaneously have two entries in `peers_`, but one address.
void LocalPeers::publish_peer_count() {
  progress_.yield_policy().set_local_peer_count(peers_by_address_.size() -
                                                peers_by_address_.count(local_address_));
}

void LocalPeers::register_peer(LocalPeer& peer, uint64_t id, const TransportAddress& address,
                               Mapping mapping, int side) {
  peer.id = id;
  peer.address = address;
  peers_by_address_[address] = &peer;
  publish_peer_count();
  if (!mapping) return;
  // An IA that connects to itself has both ends, so the two ends have different ids.
  const uint64_t ring_id = id ^ static_cast<uint64_t>(side);
  if (peers_by_ring_id_.contains(ring_id)) return;
  active_peers_.reserve(peers_.size());
  peers_by_ring_id_[ring_id] = &peer;
  const ScopeExit rollback{[&] {
    if (!peer.session) peers_by_ring_id_.erase(ring_id);
  }};
  peer.mapping = std::move(mapping);
  peer.session.emplace(*peer.mapping, side, peer, budget_, context_);
  peer.id = ring_id;
  if (side == 1) {
    // The first doorbell confirms to the peer that its segment is mapped here.
    peer.reads_rings = true;
    peer.ring_doorbell();
  }
  if (!std::exchange(is_poll_source_added_, true)) progress_.add(*this);
  // Another thread may already be asleep, and would not arm this doorbell.
  peer.session->pipe().arm();
  activate_peer(peer);
}

void LocalPeers::receive_hello(LocalPeer& peer) {
  Hello hello{};
  const auto [size, segment, is_fd_dropped] =
      receive_with_fd(peer.socket, std::as_writable_bytes(std::span{&hello, 1}));
  if (size < 0 && errno == EAGAIN) return;
  if (size != sizeof hello || hello.id <= 1) return detach_peer(peer);
  if (is_shm_enabled_ && is_fd_dropped) log_shm_fallback("receive a segment's descriptor", EMFILE);
  register_peer(peer, hello.id, {hello.ip, hello.qpn, hello.lid},
                is_shm_enabled_ && segment ? map_or_log(segment) : Mapping{}, 1);
}

void LocalPeers::on_socket_ready(LocalPeer& peer) {
  if (peer.id == 0) return receive_hello(peer);
  std::array<char, 64> doorbells{};
  const long size = recv(peer.socket.get(), doorbells.data(), doorbells.size(), 0);
  if (size == 0 || (size < 0 && errno != EAGAIN)) return detach_peer(peer);
  peer.reads_rings |= size > 0;
  if (peer.session) activate_peer(peer);
}

void LocalPeers::detach_peer(LocalPeer& peer) {
  if (peer.session) {
    peer.session->read_remaining();
    std::erase(active_peers_, &peer);
    peers_by_ring_id_.erase(peer.id);
  }
  const bool is_registered = peer.id != 0;
  const TransportAddress address = peer.address;
  if (const auto found = peers_by_address_.find(address);
      found != peers_by_address_.end() && found->second == &peer) {
    peers_by_address_.erase(found);
  }
  peers_.erase(peer.iterator);
  publish_peer_count();
  if (is_registered) on_detached_(address);
}

bool LocalPeers::has_exited(const TransportAddress& address) const {
  return !connect_to_own_user(get_socket_name(address)) && errno == ECONNREFUSED;
}

LocalPeers::LocalPeer* LocalPeers::find_peer_with_session(const TransportAddress& address) const {
  const auto found = peers_by_address_.find(address);
  return found != peers_by_address_.end() && found->second->session ? found->second : nullptr;
}

uint64_t LocalPeers::get_ring_id(const TransportAddress& address) const {
  if (const LocalPeer* peer = find_peer_with_session(address)) return peer->id;
  const auto pending = std::ranges::find(pending_attaches_, address, &PendingAttach::address);
  return pending != pending_attaches_.end() ? pending->id : 0;
}

bool LocalPeers::has_rings(uint64_t id) {
  if (peers_by_ring_id_.contains(id)) return true;
  accept_all();
  for (auto next = peers_.begin(); next != peers_.end() && !peers_by_ring_id_.contains(id);) {
    if (LocalPeer& peer = *next++; peer.id == 0) receive_hello(peer);
  }
  return peers_by_ring_id_.contains(id);
}

std::unique_ptr<Channel> LocalPeers::open_channel(uint64_t id, EndpointQueues& queues,
                                                  Channel::Observer& observer,
                                                  soft::ChannelIds ids) {
  const auto found = peers_by_ring_id_.find(id);
  if (found == peers_by_ring_id_.end()) return nullptr;
  return found->second->session->open_channel(queues, observer, ids);
}

bool LocalPeers::is_drained() const {
  return std::ranges::all_of(peers_by_ring_id_,
                             [](const auto& entry) { return entry.second->session->is_drained(); });
}

const Session* LocalPeers::find_session(const TransportAddress& address) const {
  const LocalPeer* peer = find_peer_with_session(address);
  return peer != nullptr ? &*peer->session : nullptr;
}

bool LocalPeers::send_datagram(const TransportAddress& address, Bytes datagram) try {
  if (const auto pending = std::ranges::find(pending_attaches_, address, &PendingAttach::address);
      pending != pending_attaches_.end()) [[unlikely]] {
    if (pending->deferred_datagrams.size() < max_deferred_datagram_count)
      pending->deferred_datagrams.emplace_back(std::from_range, datagram);
    return true;
  }
  LocalPeer* peer = find_peer_with_session(address);
  return peer != nullptr && peer->reads_rings && peer->session->send_datagram(datagram);
} catch (const std::bad_alloc&) {
  return false;
}

void LocalPeers::deliver_datagrams() {
  // `on_datagram` can read rings, and so append to the queue.
  std::vector<std::byte> batch = std::exchange(received_datagrams_, {});
  for (Bytes remaining{batch}; !remaining.empty();) {
    const auto [source, size] = load<DatagramHeader>(remaining.data());
    if (on_datagram) on_datagram(source, remaining.subspan(sizeof(DatagramHeader), size));
    remaining = remaining.subspan(sizeof(DatagramHeader) + size);
  }
  batch.clear();
  if (received_datagrams_.empty()) received_datagrams_ = std::move(batch);
}

[[gnu::flatten]] bool LocalPeers::poll() {
  for (auto next = active_peers_.begin(); next != active_peers_.end(); ++next) {
    if (!(*next)->session->can_skip_poll()) return poll_peers(next);
  }
  return false;
}

/// Polls the active peers from `first` on, which must not be the end.
[[gnu::noinline, gnu::flatten]] bool LocalPeers::poll_peers(
    std::vector<LocalPeer*>::iterator first) {
  bool has_worked = false;
  do {
    LocalPeer& peer = **first;
    if (peer.session->poll()) has_worked = peer.is_recently_used = true;
  } while (++first != active_peers_.end());
  return has_worked;
}

void LocalPeers::activate_peer(LocalPeer& peer) {
  peer.is_recently_used = true;
  if (!std::exchange(peer.is_active, true)) active_peers_.push_back(&peer);
  if (!recheck_timer_.is_linked()) schedule_recheck();
}

void LocalPeers::arm() {
  bool has_armed_any = false;
  for (LocalPeer* peer : active_peers_) {
    if (peer->session->pipe().is_armed()) continue;
    peer->session->pipe().arm();
    has_armed_any = peer->is_recently_used = true;
  }
  // Only the recheck after the last arming is needed, unless there are peers to deactivate.
  if (has_armed_any &&
      (!recheck_timer_.is_linked() || active_peers_.size() <= max_always_polled_count)) {
    schedule_recheck();
  }
}

void LocalPeers::schedule_recheck() {
  context_.scheduler.schedule_timer(recheck_timer_, context_.scheduler.now() + recheck_interval);
}

/// A writer reads `doorbell_armed` without a fence, so it can miss a request that is made just as
/// it publishes a record. This polls each ring once more after it was armed. If many peers are
/// active, it also deactivates those that have been armed and idle for a whole interval.
void LocalPeers::recheck_active_peers() {
  // The timer is set first, because a poll can throw std::bad_alloc.
  schedule_recheck();
  poll();
  const bool should_deactivate = active_peers_.size() > max_always_polled_count;
  bool needs_recheck = false;
  std::erase_if(active_peers_, [&](LocalPeer* peer) {
    const bool is_armed = peer->session->pipe().is_armed();
    if (std::exchange(peer->is_recently_used, false)) {
      needs_recheck |= is_armed || should_deactivate;
    } else if (should_deactivate && !is_armed) {
      peer->session->pipe().arm();
      needs_recheck = true;
    } else if (should_deactivate) {
      peer->is_active = false;
    }
    return !peer->is_active;
  });
  if (!needs_recheck) recheck_timer_.cancel();
}

}  // namespace dapple::shm
