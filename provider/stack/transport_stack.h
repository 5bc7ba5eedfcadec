#pragma once

#include <optional>

#include "base/scope_exit.h"
#include "channel/soft/shm/local_peers.h"
#include "channel/ud/udp_datagrams.h"
#include "cm/lookup/lookup_sockets.h"
#include "stack/protocols.h"
#include "stack/shm_path.h"
#include "stack/verbs_stack.h"

namespace dapple {

/// Assembles and owns all layers of an IA below the DAT objects, for one port. Calls need the IA's
/// lock, except those that only read the options or the kind of port.
class TransportStack final : private VerbsStack::Observer {
 public:
  /// Is notified of the port's failures, after the connections over the link have broken.
  using Observer = VerbsStack::Observer;

  TransportStack(Options options, Port port, Lock& lock, Observer& observer);
  ~TransportStack();
  /// Opens the link and starts to respond to peers. After a failure, the stack can only be
  /// destroyed.
  Result<void> open();

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const Port& port() const { return port_; }
  Counters& counters() { return counters_; }
  [[nodiscard]] const Counters& counters() const { return counters_; }
  Random& random() { return random_; }
  Progress& progress() { return progress_; }
  /// The address handles of raw UD endpoints.
  ud::AddressHandleTable& address_handles() { return address_handles_; }

  /// An IA that is only queried is never opened. The rest of this group needs an open one.
  [[nodiscard]] bool is_open() const { return protocols_.has_value(); }
  [[nodiscard]] const TransportAddress& local_address() const { return link_->local_address(); }
  /// The maximum datagram size of the port, and of the route to a peer.
  [[nodiscard]] uint32_t mtu() const { return link_->mtu(); }
  uint32_t get_route_mtu(const TransportAddress& peer) { return link_->route_mtu(peer); }
  [[nodiscard]] RailStatuses get_rails(const TransportAddress& peer) const {
    return link_->get_rails(peer);
  }
  Protocols& protocols() { return *protocols_; }
  cm::Manager& manager() { return protocols_->manager; }
  cm::Lookup& lookup() { return *lookup_; }
  /// Sets up shared memory with the IA at `peer`, if that is on this host and of this user.
  void attach_local_peer(const TransportAddress& peer) { local_peers_->attach(peer); }
  /// Null unless this IA shares memory with `peer`.
  [[nodiscard]] const shm::Session* find_shm_session(const TransportAddress& peer) const {
    return local_peers_->find_session(peer);
  }

  [[nodiscard]] bool uses_verbs() const { return port_.fabric != Fabric::udp; }
  /// Whether `open` has failed because of the RDMA device, so that another device or UDP may work.
  [[nodiscard]] bool has_device_open_failed() const { return verbs_ && link_ == nullptr; }
  /// Whether the RDMA device accesses the consumer's memory, which must then be registered with it.
  /// On EFA the device carries only the link.
  [[nodiscard]] bool registers_memory() const {
    return uses_verbs() && port_.fabric != Fabric::efa;
  }
  /// Whether connections may use RC, so that the device must provide the keys and run the atomics.
  [[nodiscard]] bool supports_rc() const { return port_.capabilities.rc; }
  /// Returns the IA address for `address`, in the form that the option `addr` selects.
  [[nodiscard]] sockaddr_in6 make_ia_address(TransportAddress address) const;
  [[nodiscard]] Result<Target> read_address(const sockaddr* address) const;
  [[nodiscard]] uint32_t get_max_datagram_size() const;
  /// Returns the likely reason why the IA at `peer` does not respond, and the remedy.
  [[nodiscard]] std::string explain_no_response(const TransportAddress& peer) const;

  /// Creates the channel of a raw UD endpoint, and sets `qpn`.
  Result<std::unique_ptr<Channel>> open_datagrams(EndpointQueues& queues,
                                                  Channel::Observer& observer, uint32_t& qpn);
  /// Null on UDP, and before `open`.
  VerbsStack* verbs_stack() { return verbs_ ? &*verbs_ : nullptr; }

  /// Runs `slow_call` on the caller's thread without the IA's lock, so that traffic goes on. The
  /// caller must keep the objects that it needs in use. The IA does not close meanwhile.
  auto run_unlocked(LockGuard& guard, auto slow_call) {
    progress_.scheduler().run_pending_tasks();
    ++unlocked_call_count_;
    guard.unlock();
    const ScopeExit relock{[&] {
      guard.lock();
      --unlocked_call_count_;
    }};
    return slow_call();
  }
  /// Tests `is_done` under the lock, and sleeps without it, until it returns true or `deadline`
  /// passes.
  void wait_unlocked(LockGuard& guard, Time deadline, const std::function<bool()>& is_done);
  /// Waits without the lock until the peer's IA has acknowledged the request of `connection`, or
  /// the
  /// attempt has ended. Returns false if it has failed.
  bool wait_for_acknowledgement(LockGuard& guard, cm::Connection& connection);
  /// Waits for all calls of `run_unlocked` to return. The IA must already reject new DAT calls.
  void wait_for_unlocked_calls(LockGuard& guard);
  /// Waits a short time for peers to acknowledge the last disconnects, then resets all sessions.
  void linger(LockGuard& guard);

 private:
  Result<void> open_link();
  void claim_adapter_qualifier();
  void on_address_lost() override;
  void on_device_lost() override;

  // Each member is destroyed before those that it depends on.
  const Options options_;
  Port port_;
  Counters counters_;
  Random random_;
  Progress progress_;
  std::unique_ptr<Link> udp_;
  std::optional<VerbsStack> verbs_;
  Link* link_ = nullptr;  ///< That of `udp_` or of `verbs_`, once it is open.
  std::optional<shm::LocalPeers> local_peers_;
  std::optional<cm::JobKey> key_;
  std::optional<cm::LookupSockets> lookup_sockets_;
  std::optional<cm::Lookup> lookup_;
  std::optional<ud::QpnDemultiplexer> qpn_demultiplexer_;
  ud::AddressHandleTable address_handles_;
  std::optional<ShmPath<shm::LocalPeers>> shm_path_;
  std::optional<Protocols> protocols_;

  Observer& observer_;
  uint32_t unlocked_call_count_ = 0;
  TransportAddress local_listen_address_;  ///< The address under which local peers find the IA.
};

}  // namespace dapple
