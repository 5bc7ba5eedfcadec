// Hosts and the connections between them, with a check that each outcome has its cause.
#pragma once

#include "test/sim/endpoint.h"

namespace dapple::sim {

class Cluster;

/// The behaviour of both ends of one connection.
struct ConnectionConfig {
  enum class Response { accept, reject, drop, no_listener };

  Duration start_delay = 0us;
  Duration timeout = Duration::max();
  Response response = Response::accept;
  Duration response_delay = 0us;
  EndpointConfig active{.close_mode = EndpointConfig::CloseMode::abrupt};
  EndpointConfig passive{};
};

/// The current host at an address, and the faults that have occurred there.
struct AddressState {
  Host* host = nullptr;
  SharedPool* srq = nullptr;
  Time down_until{};
  Time stale_messages_until{};  ///< Messages of a previous host may arrive until then.
  Time failures_allowed_until{};
};

class TestConnection final : private Endpoint::Owner {
 public:
  TestConnection(Cluster& cluster, uint32_t number, Host& from, uint32_t to,
                 const ConnectionConfig& connection_config);
  virtual ~TestConnection() = default;

  Endpoint active;
  std::optional<Endpoint> passive;
  uint32_t request_event_count = 0;
  Time established_time = never;  ///< When both ends were established.

 private:
  friend class Cluster;

  void on_request(Host& host, cm::Connection& request);
  void respond(Host& host, cm::Connection& request);
  void on_established(Endpoint& end, Bytes private_data) override;
  void on_ended(Endpoint& end, cm::Outcome outcome, Bytes private_data) override;
  [[nodiscard]] bool has_network_fault() const override;
  [[nodiscard]] bool was_started_by(Time AddressState::* limit) const;
  [[nodiscard]] bool has_cause(const Endpoint& end, cm::Outcome outcome) const;
  [[nodiscard]] Bytes get_response_data() const {
    return get_random_bytes(number_ % 251, number_ * 37 % 197);
  }

  Cluster& cluster_;
  uint32_t number_;
  uint32_t to_;
  ConnectionConfig config_;
  Time connect_time_ = never;
  const Host* request_host_ = nullptr;  ///< The last host that received the request.
  bool has_responded_ = false;
};

class Cluster : public Simulator {
 public:
  /// No request is longer than `max_length`, which is at least 8.
  Cluster(uint64_t seed, uint32_t max_length) : Simulator{seed}, max_length_{max_length} {}
  ~Cluster();

  /// Starts a host, or starts it again.
  Host& start_host(uint32_t address, const HostConfig& config = {}, uint32_t srq_depth = 0);
  Host& host(uint32_t address) { return *address_states_[address].host; }
  void kill(uint32_t address);
  void stop(uint32_t address, Duration duration);
  /// Allows connections of this host to fail, if they start before `duration` has passed.
  void allow_failures(uint32_t address, Duration duration);
  TestConnection& connect(uint32_t from, uint32_t to, const ConnectionConfig& connection_config);
  /// Stops the network's faults, runs for `timeout`, and checks that all requests that had been
  /// posted have completed. Hosts that are stopped must resume within `timeout`.
  void check_liveness(Duration timeout);
  /// Runs to the end, and returns the first property that was violated, if any.
  const std::string& finish();

  std::deque<TestConnection>& connections() { return connections_; }

 private:
  friend class TestConnection;

  bool on_request(Host& host, cm::Connection& request);

  uint32_t max_length_;
  Time stopped_until_{};
  std::vector<AddressState> address_states_;
  std::deque<Host> hosts_;
  std::deque<SharedPool> srqs_;
  std::deque<TestConnection> connections_;
};

}  // namespace dapple::sim
