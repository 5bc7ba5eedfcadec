#pragma once

#include <unordered_map>

#include "cm/handshake/connection.h"
#include "cm/handshake/time_wait.h"

namespace dapple::cm {

/// Receives the requests for a qualifier. It must call `stop_listening` before it is destroyed.
class Listener {
 public:
  /// Takes a request, which stays valid until it is accepted or rejected. Returns false if it lacks
  /// the resources.
  virtual bool on_request(Connection& request) = 0;

 protected:
  ~Listener() = default;
};

/// The connection manager (CM) of one IA: it owns the connections, and passes each handshake
/// message to its connection or listener. Every call needs the IA's lock.
class Manager final : private Connection::Owner {
 public:
  /// The limit on requests that are undecided or recently rejected: one from each rank of the
  /// largest jobs, in about 50 MB.
  static constexpr int max_half_open_count = 1 << 17;
  /// Beyond that limit, this many more are taken from peers that have under
  /// `max_half_open_count_for_reserve`, so that one peer cannot lock the others out.
  static constexpr int reserved_half_open_count = max_half_open_count / 8;
  static constexpr size_t max_half_open_count_for_reserve = 128;

  /// All arguments must outlive it.
  Manager(const Services& services, Peers& peers, const DataPaths& paths);
  ~Manager();

  /// False if the qualifier is taken.
  bool listen(uint64_t qualifier, Listener& listener);
  void stop_listening(uint64_t qualifier) { listeners_.erase(qualifier); }
  [[nodiscard]] Listener* find_listener(uint64_t qualifier) const;

  /// Starts a connection attempt, which ends in a call to `endpoint`. The connection is valid until
  /// it has ended.
  Result<Connection*> connect(EndpointCallbacks& endpoint, const Target& target, uint64_t qualifier,
                              Duration timeout, Bytes private_data);

  /// Processes a handshake message. Returns false if `datagram` is malformed.
  bool receive(const TransportAddress& from, Bytes datagram);
  /// Whether every close and all data have been acknowledged.
  [[nodiscard]] bool is_drained() const;
  [[nodiscard]] size_t get_connection_count() const { return connections_.size(); }
  [[nodiscard]] size_t get_time_wait_count() const { return time_wait_.size(); }

 private:
  struct OwnedConnection {
    OwnedConnection(Connection::Context& context, uint32_t id, uint64_t qualifier)
        : connection{context, id, qualifier} {}
    Connection connection;
    uint64_t request_key = 0;  ///< On the passive side: the key in `by_request_`.
  };

  OwnedConnection& create_connection(uint64_t qualifier);
  void on_finished(Connection& connection, bool was_established) override;

  void on_request(const TransportAddress& from, const ParsedMessage& parsed);
  void on_mismatch(const TransportAddress& from, const Message& message, Mismatch mismatch);
  void on_unknown_connection(const TransportAddress& from, const Message& message);
  Connection* find_connection(const TransportAddress& from, const Message& message);
  Listener* match_listener(const Message& request, uint64_t& qualifier) const;
  void expire_time_wait();

  const Services& services_;
  Peers& peers_;
  const DataPaths& paths_;
  CmAuthenticator authenticator_{services_};

  Connection::Context context_{services_, authenticator_, peers_, paths_, *this};
  std::unordered_map<uint64_t, Listener*> listeners_;
  std::unordered_map<uint64_t, Connection*> by_request_;
  std::unordered_map<uint32_t, OwnedConnection> connections_;
  TimeWait time_wait_;
  Timer time_wait_timer_{Callback::to<&Manager::expire_time_wait>(this)};
  uint16_t last_port_ = 0;
};

}  // namespace dapple::cm
