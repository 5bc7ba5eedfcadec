#pragma once

#include <boost/range/iterator_range_core.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "base/random.h"
#include "channel/soft/rud/session.h"
#include "cm/identity.h"
#include "cm/peers/handshake_window.h"
#include "cm/peers/liveness.h"
#include "config/options.h"

namespace dapple::cm {

/// A connection that uses a peer's record.
class PeerObserver : public ListHook {
 public:
  enum class LossReason { unresponsive, stalled, port_closed, session_reset, address_lost };
  /// Called before the record is destroyed, and after this observer has been unlinked from it.
  virtual void on_peer_lost(LossReason loss) = 0;
  /// The socket of a local peer has hung up, and the channels on its rings have just been broken.
  virtual void on_peer_hang_up() {}

 protected:
  ~PeerObserver() = default;
};

class Peers;

/// The state for one remote IA. Each side identifies the session by a random id, so a restart or a
/// dropped record on the other side is detected at once.
struct Peer {
  Peer(Peers& owner, const TransportAddress& address, uint32_t id, Time now)
      : peer_address{address},
        local_id{id},
        liveness{now},
        owner_{owner},

        unused_since_{now} {}

  TransportAddress peer_address;
  uint32_t local_id;
  uint32_t remote_id = 0;  ///< 0 until a Dapple message has arrived, and always for OFA's provider.
  uint32_t packet_size = 0;
  uint32_t keepalive_user_count = 0;  ///< Connections that depend on keep-alive.
  uint32_t rep_sent_count = 0;        ///< Accepted connections whose handshake has yet to end.
  uint32_t half_open_count = 0;       ///< Its requests that are undecided or recently rejected.
  Time last_mra_time{};               ///< When it last acknowledged a connection request.
  bool is_local_attach_attempted = false;
  bool has_finished = false;  ///< It has sent a finish notice, so its exit is not a failure.
  bool is_break_logged = false;
  Liveness liveness;
  uint64_t cookie = 0;  ///< The newest that the peer has issued. See CmAuthenticator.
  ProcessIdentity identity;
  List<PeerObserver> observers;
  HandshakeWindow handshake_window;
  std::unique_ptr<rud::Session> session;

 private:
  friend class Peers;
  /// A node in one of the lists of Peers.
  struct ListEntry : ListHook {
    explicit ListEntry(Peer& owner) : peer{owner} {}
    Peer& peer;
  };
  void on_timer();

  Peers& owner_;
  Time stall_counted_until_ = never;  ///< The end of `stall_duration_`; `never` while idle.
  Time unused_since_;                 ///< `never` while it is in use.
  Duration stall_duration_{};         ///< How long it has responded without acknowledging data.
  uint32_t oldest_packet_ = 0;  ///< The oldest unacknowledged sequence number at the last check.
  rud::SteadyLoss steady_loss_;
  ListEntry probe_queue_{*this};
  ListEntry unreachable_entry_{*this};
  Timer timer_{Callback::to<&Peer::on_timer>(this)};
};

/// The peers of one IA: their pairing, their reliable sessions and their keep-alive. Every call
/// needs the IA's lock. A Peer lasts until its observers get `on_peer_lost`, or for a minute after
/// the last has detached.
class Peers {
 public:
  /// More than the ranks of the largest jobs, and a bound on the memory that forged requests can
  /// take.
  static constexpr size_t max_peer_count = 1 << 18;

  /// Queries about the IAs on this host, which need no packet.
  struct LocalPeerQueries {
    /// Whether the peer's death will be reported through `on_local_peer_hang_up`.
    std::function<bool(const TransportAddress&)> is_watched = [](const TransportAddress&) {
      return false;
    };
    /// Whether the kernel confirms that no IA of this host has that address.
    std::function<bool(const TransportAddress&)> has_ended = [](const TransportAddress&) {
      return true;
    };
  };

  Peers(Link& link, Scheduler& scheduler, Counters& counters, Random& random,
        const Options& options);
  void set_local_peer_queries(LocalPeerQueries queries) {
    local_peer_queries_ = std::move(queries);
  }

  /// Returns the record for connecting to `peer_address`. Throws std::bad_alloc, also if the table
  /// is full.
  Peer& find_or_create(const TransportAddress& peer_address);
  /// Returns the record for a handshake message from a Dapple peer. If `local_id` names a record
  /// that no longer exists, sends a reset and returns null.
  Peer* pair(const TransportAddress& peer_address, uint32_t remote_id, uint32_t local_id,
             uint32_t packet_size);
  /// False if `peer` is paired with another id.
  bool pair(Peer& peer, uint32_t remote_id, uint32_t packet_size);
  rud::Session& get_session(Peer& peer, AtomicUnit* atomics);

  /// Processes data, acknowledgements, probes and resets. Returns false if `packet` is malformed.
  bool receive(const TransportAddress& from, Bytes packet);
  /// Records an ICMP "port unreachable" error for `peer_address`, which a probe then verifies.
  void on_port_closed(const TransportAddress& peer_address);
  /// Records that the socket of a local peer has hung up, which probes then verify.
  void on_local_peer_hang_up(const TransportAddress& peer_address);
  void remove_all(PeerObserver::LossReason loss);

  [[nodiscard]] size_t size() const { return by_id_.size(); }
  void each(std::invocable<const Peer&> auto visit) const {
    for (const auto& [id, peer] : by_id_) visit(peer);
  }
  /// Whether every peer has acknowledged all that there was to send.
  [[nodiscard]] bool is_drained() const;
  /// Sends a reset to every peer, so that it drops the session.
  void reset_all_peers();
  /// Tells every connected peer that the consumer has finished, and may exit without disconnecting.
  /// That changes only the level at which the peer logs the broken connections.
  void send_finish_notices();

 private:
  friend struct Peer;

  Peer& create(const TransportAddress& peer_address);
  void on_reset(const TransportAddress& from, uint32_t id);
  void remove(Peer& peer, PeerObserver::LossReason loss);
  void send_reset(const Peer& peer);
  void send_control_packet(PacketType type, const TransportAddress& to, uint32_t id,
                           uint8_t flags = 0);
  [[nodiscard]] auto find_records(const TransportAddress& peer_address) const {
    const auto [first, last] = by_address_.equal_range(peer_address);
    return boost::make_iterator_range(first, last);
  }

  void check(Peer& peer);
  [[nodiscard]] std::optional<PeerObserver::LossReason> check_liveness(Peer& peer, Time now);
  [[nodiscard]] bool is_stalled(Peer& peer, Time now) const;
  void schedule_check(Peer& peer, Time now);
  [[nodiscard]] bool needs_keepalive(const Peer& peer) const;
  [[nodiscard]] Duration get_probe_interval(const Peer& peer) const;
  [[nodiscard]] Time get_next_keepalive_time(const Peer& peer) const;
  void probe(Peer& peer, Time now);
  void send_probe_batch();

  rud::StreamContext context_;
  Random& random_;
  Duration keepalive_timeout_;  ///< Zero disables keep-alive.
  LocalPeerQueries local_peer_queries_;
  Peer* cached_peer_ = nullptr;
  List<Peer::ListEntry> probe_queue_;
  List<Peer::ListEntry> unreachable_peers_;
  std::unordered_map<uint32_t, Peer> by_id_;
  std::unordered_multimap<TransportAddress, Peer*, TransportAddress::Hash> by_address_;
  Timer batch_timer_{Callback::to<&Peers::send_probe_batch>(this)};
};

}  // namespace dapple::cm
