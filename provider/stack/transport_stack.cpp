#include "stack/transport_stack.h"

#include <sys/stat.h>

#include "base/file.h"
#include "base/log.h"
#include "channel/ud/verbs_datagrams.h"
#include "link/udp_rails.h"
#include "stack/no_response.h"

namespace dapple {
namespace {

// How long a closing IA waits for its peers' acknowledgements. It allows many retransmissions.
constexpr Duration max_linger_time = 1s;

uint64_t make_seed() { return uint64_t{std::random_device{}()} << 32 | std::random_device{}(); }

/// Returns a nonzero hash of the kernel's boot id and the network namespace. It does not change
/// when a process restarts, so a stored address with a fixed port stays valid.
uint16_t compute_host_tag() {
  struct stat network_namespace{};
  stat("/proc/self/ns/net", &network_namespace);
  const size_t boot_hash =
      std::hash<std::string>{}(read_file_text("/proc/sys/kernel/random/boot_id"));
  return 1 + mix(boot_hash, network_namespace.st_ino) % UINT16_MAX;
}

}  // namespace

TransportStack::TransportStack(Options options, Port port, Lock& lock, Observer& observer)
    : options_{std::move(options)},
      port_{std::move(port)},
      random_{make_seed()},
      progress_{lock, std::chrono::microseconds{options_.spin_microseconds}},
      address_handles_{[this](const TransportAddress& peer) {
        if (verbs_) verbs_->resources().release_address_handles(peer);
      }},
      observer_{observer} {}

TransportStack::~TransportStack() { progress_.stop(); }

Result<void> TransportStack::open() {
  if (!has_address_form(port_.fabric, port_.fabric == Fabric::roce ? port_.gid : port_.ip)) {
    return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED,
                "an IP address that ends in .255.255 has no IA address; give {} another",
                port_.interface);
  }
  if (!options_.key_file.empty()) {
    const auto read = cm::read_key_file(options_.key_file);
    if (!read) return forward_error(read);
    key_ = *read;
  }
  if (auto opened = progress_.open(); !opened) return opened;
  if (auto opened = open_link(); !opened) return opened;

  AtomicUnit* atomics = verbs_ ? verbs_->atomics() : nullptr;
  local_peers_.emplace(progress_, soft::Context{progress_.scheduler(), counters_, atomics}, random_,
                       options_.shm, [this](const TransportAddress& address) {
                         protocols_->peers.on_local_peer_hang_up(address);
                       });
  local_listen_address_ = link_->local_address();
  local_peers_->listen(port_.fabric, local_listen_address_);
  const cm::Lookup::Settings lookup_settings{port_.ip, cm::get_host_user_id(), options_.ports,
                                             key_ ? &*key_ : nullptr};
  lookup_.emplace(
      lookup_sockets_.emplace(progress_, port_, *link_, lookup_settings, options_, counters_),
      lookup_settings, *link_, counters_, random_);
  claim_adapter_qualifier();
  std::vector<cm::DataPath*> paths{&shm_path_.emplace(*local_peers_)};
  if (supports_rc()) paths.push_back(verbs_->rc_path());
  protocols_.emplace(cm::Services{.link = *link_,
                                  .scheduler = progress_.scheduler(),
                                  .counters = counters_,
                                  .random = random_,
                                  .options = options_,
                                  .lookup = &*lookup_,
                                  .key = lookup_settings.key,
                                  .identity = cm::ProcessIdentity::get_current(),
                                  .host_tag = uses_verbs() ? uint16_t{0} : compute_host_tag(),
                                  .explain_no_response =
                                      std::bind_front(&TransportStack::explain_no_response, this)},
                     std::move(paths), atomics);
  protocols_->peers.set_local_peer_queries(
      {std::bind_front(&shm::LocalPeers::is_watched, &*local_peers_),
       std::bind_front(&shm::LocalPeers::has_exited, &*local_peers_)});
  link_->set_local_bypass(std::bind_front(&shm::LocalPeers::send_datagram, &*local_peers_));
  local_peers_->on_datagram =
      std::bind_front(&DatagramDemultiplexer::on_datagram, &protocols_->demultiplexer);
  if (!registers_memory()) {
    qpn_demultiplexer_.emplace(*link_, counters_, random_);
    protocols_->demultiplexer.on_raw_datagram =
        std::bind_front(&ud::QpnDemultiplexer::deliver, &*qpn_demultiplexer_);
  }
  return {};
}

/// If the claim fails, the IA is still reachable by its complete address. A connect to a truncated
/// one is rejected for lack of a listener.
void TransportStack::claim_adapter_qualifier() {
  if (port_.fabric == Fabric::efa || (port_.needs_grh && options_.addr == AddressForm::inet)) {
    lookup_->claim(cm::make_adapter_qualifier(link_->local_address().qpn),
                   cm::LookupTransport::Sharing::between_users);
  }
}

Result<void> TransportStack::open_link() {
  if (uses_verbs()) {
    VerbsStack& verbs =
        verbs_.emplace(port_, options_, progress_, counters_, static_cast<Observer&>(*this));
    return verbs.open().transform([&] { link_ = &verbs.link(); });
  }
  return open_udp_rails(port_, options_, progress_, counters_).transform([this](auto&& udp) {
    udp_ = std::forward<decltype(udp)>(udp);
    link_ = udp_.get();
  });
}

sockaddr_in6 TransportStack::make_ia_address(TransportAddress address) const {
  // The IPoIB address of an InfiniBand peer is not known, and the hint does not need it.
  const bool is_local = link_ != nullptr && address == link_->local_address();
  if (is_local && is_open()) address.host_tag = protocols_->services.get_published_host_tag();
  const Ip ip = is_local                      ? port_.ip
                : port_.fabric == Fabric::efa ? get_efa_host(address.ip)
                                              : address.ip;
  if (options_.addr == AddressForm::inet && (ip.is_v4() || address.lid != 0)) {
    return make_inet_address(port_.fabric, address, ip.is_v4() ? ip : Ip::from_v4(0));
  }
  return make_inet6_address(port_.fabric, address, options_.sl);
}

Result<Target> TransportStack::read_address(const sockaddr* address) const {
  return dapple::read_address(address, port_.fabric, link_->local_address(), [this](uint16_t lid) {
    return verbs_->link().get_ah_cache().find_gids(lid);
  });
}

std::string TransportStack::explain_no_response(const TransportAddress& peer) const {
  return dapple::explain_no_response(port_, peer.lid != 0 ? Ip{} : peer.ip, get_local_subnets());
}

uint32_t TransportStack::get_max_datagram_size() const {
  if (port_.fabric == Fabric::efa)
    return mtu_to_bytes(port_.mtu) - sizeof(Ip) - ud::raw_header_size;
  return uses_verbs() ? mtu_to_bytes(port_.mtu) : ud::max_udp_message_size;
}

Result<std::unique_ptr<Channel>> TransportStack::open_datagrams(EndpointQueues& queues,
                                                                Channel::Observer& observer,
                                                                uint32_t& qpn) {
  if (!registers_memory()) {
    auto channel =
        std::make_unique<ud::UdpDatagrams>(*qpn_demultiplexer_, queues, address_handles_);
    qpn = channel->qpn();
    return channel;
  }
  if (queues.shared != nullptr && queues.shared->used_by_software) {
    return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE,
                "a UD endpoint cannot share an SRQ with reliable-UD connections; give it its own");
  }
  auto channel =
      std::make_unique<ud::VerbsDatagrams>(verbs_->resources(), queues, observer, address_handles_);
  if (auto opened = channel->open(); !opened) return forward_error(opened);
  qpn = channel->qpn();
  return channel;
}

void TransportStack::wait_unlocked(LockGuard& guard, Time deadline,
                                   const std::function<bool()>& is_done) {
  // The sleep starts short, since most waits end within a round trip, and grows so that a long wait
  // costs little.
  for (Duration pause = 20us; !is_done() && Clock::now() < deadline;
       pause = std::min<Duration>(2 * pause, 2ms)) {
    run_unlocked(guard, [pause] { std::this_thread::sleep_for(pause); });
  }
}

void TransportStack::wait_for_unlocked_calls(LockGuard& guard) {
  wait_unlocked(guard, never, [this] { return unlocked_call_count_ == 0; });
}

bool TransportStack::wait_for_acknowledgement(LockGuard& guard, cm::Connection& connection) {
  cm::ConnectStatus status;
  connection.set_connect_status(status);
  wait_unlocked(guard, never, [&] {
    if (status.is_pending) progress_.poll();
    return !status.is_pending;
  });
  return !status.has_failed;
}

void TransportStack::linger(LockGuard& guard) {
  wait_unlocked(guard, Clock::now() + max_linger_time, [this] {
    progress_.poll();
    return manager().is_drained();
  });
  protocols_->peers.reset_all_peers();
}

void TransportStack::on_address_lost() {
  if (link_->local_address() != local_listen_address_) {
    local_listen_address_ = link_->local_address();
    local_peers_->listen(port_.fabric, local_listen_address_);
    claim_adapter_qualifier();
  }
  protocols_->peers.remove_all(cm::PeerObserver::LossReason::address_lost);
  progress_.scheduler().run_pending_tasks();
  observer_.on_address_lost();
}

void TransportStack::on_device_lost() {
  protocols_->peers.remove_all(cm::PeerObserver::LossReason::address_lost);
  progress_.scheduler().run_pending_tasks();
  observer_.on_device_lost();
}

}  // namespace dapple
