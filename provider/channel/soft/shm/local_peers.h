#pragma once

#include <functional>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/random.h"
#include "channel/soft/shm/session.h"
#include "runtime/progress.h"

namespace dapple::shm {

/// The IAs of this user on this host. Each has a Unix socket, whose hang-up reports its exit, and a
/// session if both sides enable shared memory. Every call needs the IA's lock, and none blocks.
class LocalPeers final : public PollSource {
 public:
  using DetachCallback = std::function<void(const TransportAddress&)>;

  /// `on_detached` is called when a peer's socket has closed.
  LocalPeers(Progress& progress, const soft::Context& context, Random& random, bool is_shm_enabled,
             DetachCallback on_detached);
  ~LocalPeers();

  /// Accepts sockets from local peers for the IA at `local_address`.
  void listen(Fabric fabric, const TransportAddress& local_address);

  /// Connects to the IA at `address` and passes it a segment, if it is a local peer. Retries for a
  /// few seconds while the kernel reports a temporary shortage, and logs any other failure.
  void attach(const TransportAddress& address);
  /// Whether a socket to the peer is open, whose hang-up will report its exit.
  [[nodiscard]] bool is_watched(const TransportAddress& address) const {
    return peers_by_address_.contains(address);
  }
  /// Whether the kernel confirms that no IA on this host has that address.
  [[nodiscard]] bool has_exited(const TransportAddress& address) const;
  /// The id of the rings that are shared with the peer, or that `attach` is still passing to it.
  /// 0 if there are none.
  [[nodiscard]] uint64_t get_ring_id(const TransportAddress& address) const;
  /// Whether the rings that a peer has named in a connection request have been received.
  bool has_rings(uint64_t id);
  /// Null if the peer of those rings has been detached.
  std::unique_ptr<Channel> open_channel(uint64_t id, EndpointQueues& queues,
                                        Channel::Observer& observer, soft::ChannelIds ids);
  /// Whether no session has output waiting to be written.
  [[nodiscard]] bool is_drained() const;

  /// Sends a datagram through the rings to a peer. False if there are none, if they are full, or if
  /// the peer has not confirmed that it reads them.
  bool send_datagram(const TransportAddress& address, Bytes datagram);
  /// Receives the datagrams that local peers send. It runs in a task, so it may call any member.
  std::function<void(const TransportAddress& source, Bytes datagram)> on_datagram;

  /// The session with a peer, for its statistics. Null if there is none.
  [[nodiscard]] const Session* find_session(const TransportAddress& address) const;

  bool poll() override;
  void arm() override;

 private:
  struct LocalPeer;
  struct PendingAttach;

  [[nodiscard]] std::string get_socket_name(const TransportAddress& address) const;
  [[nodiscard]] LocalPeer* find_peer_with_session(const TransportAddress& address) const;
  void accept_all();
  void resume_listening();
  bool try_attach(PendingAttach& pending);
  void retry_pending_attaches();
  LocalPeer* add_peer(FileDescriptor socket);
  void publish_peer_count();
  void register_peer(LocalPeer& peer, uint64_t id, const TransportAddress& address, Mapping mapping,
                     int side);
  void receive_hello(LocalPeer& peer);
  void on_socket_ready(LocalPeer& peer);
  void detach_peer(LocalPeer& peer);
  bool poll_peers(std::vector<LocalPeer*>::iterator first);
  void activate_peer(LocalPeer& peer);
  void deliver_datagrams();
  void schedule_recheck();
  void recheck_active_peers();

  /// The peers whose rings each poll reads. The others have their doorbell armed.
  std::vector<LocalPeer*> active_peers_;
  Progress& progress_;
  soft::Context context_;
  Random& random_;
  bool is_shm_enabled_;
  DetachCallback on_detached_;
  bool is_poll_source_added_ = false;
  /// Passing a descriptor has failed for a whole `attach_timeout`, and has not succeeded since.
  bool is_fd_passing_blocked_ = false;
  RingBudget budget_;
  Fabric fabric_{};
  TransportAddress local_address_;

  FileDescriptor listener_;
  FdHandler listener_handler_{progress_, Callback::to<&LocalPeers::accept_all>(this)};
  Timer listen_retry_timer_{Callback::to<&LocalPeers::resume_listening>(this)};
  Timer attach_retry_timer_{Callback::to<&LocalPeers::retry_pending_attaches>(this)};
  Timer recheck_timer_{Callback::to<&LocalPeers::recheck_active_peers>(this)};
  /// Received datagrams that await delivery, each after a DatagramHeader.
  std::vector<std::byte> received_datagrams_;
  Task delivery_task_{Callback::to<&LocalPeers::deliver_datagrams>(this)};
  std::list<PendingAttach> pending_attaches_;
  std::list<LocalPeer> peers_;
  std::unordered_map<TransportAddress, LocalPeer*, TransportAddress::Hash> peers_by_address_;
  std::unordered_map<uint64_t, LocalPeer*> peers_by_ring_id_;  ///< Those that have a session.
};

}  // namespace dapple::shm
