#pragma once

#include <bitset>
#include <deque>
#include <string>
#include <unordered_map>

#include "base/counters.h"
#include "link/path_table.h"
#include "runtime/scheduler.h"

namespace dapple {

/// Combines one link for each address of a host's NICs. The layers above see only the *primary*
/// link's address, and peers only by theirs. A peer's datagrams take one path at a time, and its
/// streams one path on each rail. Paths are probed only before bulk data, after a timeout, and
/// while a better one may return. Every call needs the IA's lock.
class MultiRailLink final : public Link {
 public:
  struct Member {
    std::unique_ptr<Link> link;
    std::string interface;
    uint8_t nic_index;
    uint8_t prefix_length;
  };

  /// `members` are in the order of their NICs, and no more than the capacity of RailAddresses. The
  /// other links may depend on the one at `primary_index`.
  MultiRailLink(std::vector<Member> members, uint8_t primary_index, Scheduler& scheduler,
                Counters& counters);
  ~MultiRailLink() override;

  using Link::send;
  void send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  SendResult try_send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  std::unique_ptr<PendingStream> accept_stream(const StreamToken& token,
                                               OnStream on_stream) override;
  std::unique_ptr<PendingStream> connect_stream(const TransportAddress& peer, uint8_t rail_index,
                                                const StreamToken& token,
                                                OnStream on_stream) override;
  void add_session(const TransportAddress& peer, uint32_t local_id, uint32_t remote_id) override;
  void remove_session(uint32_t local_id) override;
  [[nodiscard]] RailStatuses get_rails(const TransportAddress& peer) const override;
  void probe_rails(const TransportAddress& peer, bool has_stalled) override;
  uint32_t route_mtu(const TransportAddress& peer) override;
  [[nodiscard]] uint32_t capacity(size_t size) const override { return primary_.capacity(size); }
  [[nodiscard]] uint32_t receive_capacity() const override { return primary_.receive_capacity(); }
  [[nodiscard]] uint32_t mtu_limit() const override { return primary_.mtu_limit(); }

 private:
  struct Peer {
    Peer(MultiRailLink& owner, const TransportAddress& address, uint32_t local_id,
         uint32_t remote_id)
        : owner{owner}, address{address}, local_id{local_id}, remote_id{remote_id} {}
    void on_timer() { owner.on_timer(*this); }

    MultiRailLink& owner;
    TransportAddress address;
    uint32_t local_id;
    uint32_t remote_id;
    std::optional<PathTable> paths;  ///< Only if there is more than one.
    std::bitset<max_rail_count> is_failure_logged;
    uint8_t list_count = 0;  ///< How often the local list has been sent, up to a limit.
    bool has_list = false;
    bool is_probing = false;  ///< The timer ends a round.
    bool is_induced = false;
    bool has_overflow = false;         ///< As RailHeader::flag_overflow, in the last reply.
    bool is_response_pending = false;  ///< Nothing has arrived since a request was sent.
    Timer timer{Callback::to<&Peer::on_timer>(this)};
  };

  class MemberReceiver final : public Receiver {
   public:
    MemberReceiver(MultiRailLink& owner, uint8_t index) : owner_{owner}, index_{index} {}
    void on_datagram(const TransportAddress& from, Bytes datagram) override {
      owner_.on_datagram(index_, from, datagram);
    }
    void on_port_closed(const TransportAddress& from) override {
      owner_.on_port_closed(index_, from);
    }

   private:
    MultiRailLink& owner_;
    uint8_t index_;
  };
  class StreamAcceptor;

  struct Route {
    Link& link;
    const TransportAddress& address;
  };

  /// `address` is the peer's IA address, or that of a path on which it has sent a valid probe.
  [[nodiscard]] Peer* find_peer(const TransportAddress& address) const;
  /// The same, but only for an IA address, and for a peer with several paths.
  [[nodiscard]] Peer* find_multipath_peer(const TransportAddress& address) const;
  Route select_route(Peer* peer, const TransportAddress& to);
  [[nodiscard]] bool has_local_overflow() const;
  bool is_routed(PathTable::Path& path);

  void on_datagram(uint8_t member_index, const TransportAddress& from, Bytes datagram);
  void on_port_closed(uint8_t member_index, const TransportAddress& from);
  bool on_rail_packet(uint8_t member_index, const TransportAddress& from, Bytes packet);
  bool on_list(Peer& peer, const RailHeader& header, Bytes body);
  void on_probe(Peer& peer, PathTable::Path& path, const RailHeader& header);
  void on_timer(Peer& peer);

  void send_list(const Peer& peer, uint8_t flags);
  void start_probing(Peer& peer, bool is_induced);
  void send_probes(Peer& peer);
  void log_changes(Peer& peer);
  [[nodiscard]] const Member& get_member(const PathTable& paths, uint8_t rail_index) const;

  std::vector<Member> members_;
  std::deque<MemberReceiver> receivers_;
  RailAddresses addresses_;  ///< Of `members_`.
  uint8_t primary_index_;
  Link& primary_;
  Scheduler& scheduler_;
  Counters& counters_;
  /// For each NIC, the number of peers to which its rail has been logged as down.
  std::array<uint32_t, max_rail_count> failed_peer_counts_{};
  std::unordered_map<uint32_t, Peer> peers_;  ///< By local session id.
  std::unordered_map<TransportAddress, Peer*, TransportAddress::Hash> peers_by_address_;
  mutable Peer* cached_peer_ = nullptr;
};

}  // namespace dapple
