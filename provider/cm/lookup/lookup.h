// Finding an IA from an IP address and a qualifier. docs/wire.md describes the protocol.
#pragma once

#include <list>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/counters.h"
#include "cm/auth/job_key.h"
#include "config/options.h"
#include "link/link.h"

namespace dapple::cm {

class Lookup;

/// Returns the UDP ports at which a qualifier's listener may respond, the most likely first.
std::vector<uint16_t> get_lookup_ports(uint64_t qualifier, const std::optional<PortRange>& range);

/// An IA whose address may be truncated before its GID claims this qualifier, so that it can be
/// found by its QPN even if it shares the consumer's qualifier with another IA.
constexpr uint64_t make_adapter_qualifier(uint32_t qpn) { return uint64_t{0xdadadada} << 32 | qpn; }

/// The I/O of a Lookup: it registers claims with the host, sends queries, and passes what it
/// receives to the Lookup. Each call is made with the IA's lock held.
class LookupTransport {
 public:
  /// Whether a qualifier may be claimed although another user has it at the same IP address.
  enum class Sharing { exclusive, between_users };
  enum class ClaimResult {
    claimed,
    claimed_locally,  ///< No UDP port is free, so only this user on this host can look it up.
    taken,
    impossible,  ///< The IA has no IP address, or no free descriptor.
  };

  virtual ClaimResult claim(uint64_t qualifier, Sharing sharing) = 0;
  virtual void release(uint64_t qualifier) = 0;
  /// Whether an IA of `user` has claimed the qualifier at the local IP address.
  virtual bool is_claimed_by(uint32_t user, uint64_t qualifier) = 0;

  /// Sends a query to this user's listener on this host, over a Unix socket. Returns false if there
  /// is none, or its queue is full.
  virtual bool send_local_query(const Ip& host, uint64_t qualifier, Bytes query) = 0;
  /// Opens the socket for `send_query`, and returns its address.
  virtual Result<TransportAddress> open_query_socket() = 0;
  virtual void send_query(const TransportAddress& to, Bytes query) = 0;
  /// Closes the sockets that queries have opened.
  virtual void close_query_sockets() = 0;

  void set_lookup(Lookup& lookup) { lookup_ = &lookup; }

 protected:
  ~LookupTransport() = default;

  Lookup* lookup_ = nullptr;
};

/// Both sides of the lookup protocol, for one IA. Each call needs the IA's lock.
///
/// Each user can listen on the same qualifier at the same IP address. The listener of the querying
/// user responds, and another user's only if that user has none there.
class Lookup {
 public:
  /// Receives the result of `start_query`. It may call `cancel` from any of these.
  class Client {
   public:
    virtual void on_listener_found(const Target& target) = 0;
    /// Every candidate port has responded that it has no listener on the qualifier.
    virtual void on_listener_not_found() = 0;
    virtual void on_mismatch(Mismatch mismatch) = 0;

   protected:
    ~Client() = default;
  };

  /// The settings that all lookups of an IA share.
  struct Settings {
    Ip ip;  ///< Empty on InfiniBand without IPoIB.
    uint32_t user;
    std::optional<PortRange> ports;
    const JobKey* key;
  };

  Lookup(LookupTransport& transport, const Settings& settings, const Link& link, Counters& counters,
         Random& random);

  LookupTransport::ClaimResult claim(uint64_t qualifier, LookupTransport::Sharing sharing);
  void release(uint64_t qualifier);

  /// Sends one round of queries. The client repeats the call until it has a result, and then
  /// cancels. If `peer_address` has a QPN, as a truncated address may, the query is for that IA.
  Result<void> start_query(Client& client, const TransportAddress& peer_address,
                           uint64_t qualifier);
  void cancel(Client& client);

  /// Processes a query or a response. `from` is empty for one from a Unix socket. Returns the
  /// response to send, if any, which is valid until the next call.
  Bytes on_datagram(const TransportAddress& from, Bytes datagram);
  /// An ICMP error reports that the port at `peer_address` is closed. `original_datagram` is the
  /// query, if the error quotes it.
  void on_port_closed(const TransportAddress& peer_address, Bytes original_datagram = {});

 private:
  struct LookupPacket {
    PacketType type;
    uint8_t status;  ///< Only in a response.
    Be16 lid;
    Be32 token;
    Be64 qualifier;
    Be32 qpn;  ///< In a query: the sender's user id plus one.
    Ip gid;
  };
  struct SignedPacket {
    LookupPacket packet;
    Signature signature;
  };
  struct Query {
    uint64_t qualifier;
    uint32_t qpn;       ///< 0 for any IA.
    size_t fanout = 0;  ///< The number of addresses that the last round queried.
    std::vector<TransportAddress> pending_addresses{};  ///< Those with no negative response yet.
    std::vector<TransportAddress> rejected_addresses{};
    std::list<Client*> clients{};  ///< All that look up this host and qualifier, the oldest first.
  };
  struct Subscription {
    uint64_t key = 0;    ///< A hash of the host and the qualifier.
    uint32_t token = 0;  ///< 0 until the client is in its query's list.
    std::list<Client*>::iterator position{};
  };

  uint32_t subscribe(Client& client, const TransportAddress& peer_address, uint64_t qualifier);
  static void notify_clients(const Query& query, std::invocable<Client&> auto notify);

  Bytes sign(const LookupPacket& packet, const TransportAddress& sender);
  [[nodiscard]] std::optional<Mismatch> find_mismatch(Bytes datagram,
                                                      const TransportAddress& sender) const;
  Result<void> send_udp_queries(Query& query, const LookupPacket& packet,
                                std::span<const Ip> hosts);
  Bytes make_response(const TransportAddress& from, const LookupPacket& query,
                      std::optional<Mismatch> mismatch);
  void on_response(const TransportAddress& from, const LookupPacket& response, bool is_authentic);
  static void on_negative_response(Query& query, const TransportAddress& from);

  LookupTransport& transport_;
  Settings settings_;
  const Link& link_;
  Counters& counters_;
  Random& random_;
  std::unordered_set<uint64_t> claims_;
  std::unordered_map<uint32_t, Query> queries_;
  std::unordered_map<uint64_t, uint32_t> tokens_;  ///< By `Subscription::key`.
  std::unordered_map<Client*, Subscription> subscriptions_;
  SignedPacket outgoing_{};
};

}  // namespace dapple::cm
