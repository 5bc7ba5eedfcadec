// IAs whose datagrams the test delivers one by one, for what the simulation's hosts do not have:
// a data path that opens asynchronously, other wire versions and keys, pings and lookups.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <set>

#include "config/option_table.h"
#include "stack/protocols.h"

namespace dapple::unit::handshake {

using cm::CmOpcode;
using cm::Mismatch;
using cm::Outcome;

inline constexpr uint64_t qualifier = 7;
inline constexpr uint16_t host_tag = 0x1234;
inline constexpr PortRange ia_ports{4001, 4003};

struct Packet {
  TransportAddress from;
  TransportAddress to;
  std::vector<std::byte> bytes;

  [[nodiscard]] std::optional<cm::ParsedMessage> parsed() const {
    return cm::parse(bytes, Fabric::udp);
  }
  [[nodiscard]] bool is(CmOpcode opcode) const {
    return parsed() && parsed()->message.get_opcode() == opcode;
  }
};

/// A path whose channels carry nothing, and are open only when the test says so.
class DeferredPath final : public cm::DataPath {
 public:
  DeferredPath() : DataPath{{Path::rc, "late", &Counters::connections_rc}} {}

  bool add_to_offer(const LocalEnd& /*local*/, cm::Peer& /*peer*/) override { return enabled; }
  Suitability get_suitability(const EndpointQueues& /*queues*/,
                              const cm::Offer& /*request*/) override {
    return Suitability::possible;
  }
  Result<Opened> open(const LocalEnd& local, const RemoteEnd& /*remote*/,
                      OpenObserver& observer) override {
    local.channel = std::make_unique<Idle>(*this);
    waiting = &observer;
    return Opened::later;
  }
  void finish(const Result<void>& result = {}) {
    ASSERT_NE(waiting, nullptr);
    std::exchange(waiting, nullptr)->on_opened(result);
  }

  bool enabled = false;
  OpenObserver* waiting = nullptr;

 private:
  struct Idle final : Channel {
    explicit Idle(DeferredPath& owner) : path{owner} {}
    ~Idle() override { path.waiting = nullptr; }
    int post_request(WorkRequest& /*work*/) override { return 0; }
    int post_receive(WorkRequest& /*work*/) override { return 0; }
    DeferredPath& path;
  };
};

/// The state that the IAs of one test share: the time, the datagrams in flight, and the users that
/// listen.
struct TestNetwork {
  Time now{1h};
  uint64_t seeds = 0;
  std::deque<Packet> wire;
  std::set<uint32_t> listening_users;
};

struct NodeSettings {
  std::optional<char> secret{};  ///< The value of every byte of the job key.
  uint32_t user = 1000;
};

/// An IA with one endpoint. Its lookups go through its link, as they do within `ports`.
class Node final : public Link,
                   public cm::LookupTransport,
                   public cm::EndpointCallbacks,
                   public cm::Listener {
 public:
  Node(TestNetwork& network, uint32_t port, const NodeSettings& settings)
      : scheduler{&network.now}, network_{network}, user_{settings.user}, random_{++network.seeds} {
    local_address_ = {Ip::from_v4(0x0a000001), port};
    mtu_ = 1472;
    if (settings.secret)
      key_.emplace(std::as_bytes(std::span<const char>{std::string(32, *settings.secret)}));
    const cm::JobKey* key = key_ ? &*key_ : nullptr;
    lookup_.emplace(*this, cm::Lookup::Settings{local_address_.ip, user_, ia_ports, key}, *this,
                    counters_, random_);
    protocols_.emplace(
        cm::Services{.link = *this,
                     .scheduler = scheduler,
                     .counters = counters_,
                     .random = random_,
                     .options = options,

                     .lookup = &*lookup_,
                     .key = key,
                     .identity = {cm::ProcessIdentity::shorten_host_name("node"), port, 0},
                     .host_tag = host_tag},
        std::vector<cm::DataPath*>{&deferred_path});
  }

  void listen() {
    protocols_->manager.listen(qualifier, *this);
    lookup_->claim(qualifier, Sharing::between_users);
  }
  void connect(const Target& target, Duration timeout = Duration::max()) {
    connection = protocols_->manager.connect(*this, target, qualifier, timeout, {}).value();
  }
  void connect(const Node& peer, Duration timeout = Duration::max()) {
    connect({Target::Kind::adapter, peer.local_address(), Fabric::udp}, timeout);
  }
  void connect_by_ip() { connect({Target::Kind::host, {local_address_.ip}, Fabric::udp}); }
  Protocols& protocols() { return *protocols_; }
  [[nodiscard]] std::string_view state() const { return connection->state_name(); }

  Scheduler scheduler;
  Options options = parse_configuration("", {}).value().options;
  DeferredPath deferred_path;
  cm::Connection* connection = nullptr;
  int requests = 0;
  bool established = false;
  std::optional<Outcome> outcome;

 private:
  void send(const TransportAddress& to, Bytes datagram, size_t /*size*/) override {
    network_.wire.push_back({local_address_, to, {datagram.begin(), datagram.end()}});
  }
  [[nodiscard]] uint32_t capacity(size_t /*size*/) const override { return 64; }

  ClaimResult claim(uint64_t /*qualifier*/, Sharing /*sharing*/) override {
    return network_.listening_users.insert(user_).second ? ClaimResult::claimed
                                                         : ClaimResult::taken;
  }
  void release(uint64_t /*qualifier*/) override { network_.listening_users.erase(user_); }
  bool is_claimed_by(uint32_t user, uint64_t /*qualifier*/) override {
    return network_.listening_users.contains(user);
  }
  bool send_local_query(const Ip& /*host*/, uint64_t /*qualifier*/, Bytes /*query*/) override {
    return false;
  }
  Result<TransportAddress> open_query_socket() override { return local_address_; }
  void send_query(const TransportAddress& to, Bytes query) override {
    send(to, query, query.size());
  }
  void close_query_sockets() override {}

  bool on_request(cm::Connection& request) override {
    ++requests;
    connection = &request;
    return true;
  }
  EndpointQueues& queues() override { return queues_; }
  void on_established(cm::Connection& /*connection*/, Bytes /*data*/) override {
    established = true;
  }
  void on_ended(cm::Connection& /*connection*/, Outcome result, Bytes /*data*/) override {
    outcome = result;
    connection = nullptr;
  }

  TestNetwork& network_;
  uint32_t user_;
  Random random_;
  Counters counters_;

  Regions regions_;
  EndpointQueues queues_{regions_};
  std::optional<cm::JobKey> key_;
  std::optional<cm::Lookup> lookup_;
  std::optional<Protocols> protocols_;
};

class TwoIas : public testing::Test {
 protected:
  /// Starts an IA on a port, in place of any that was there.
  Node& start(uint32_t port, const NodeSettings& settings = {}) {
    return nodes_.at(port - ia_ports.low).emplace(network, port, settings);
  }
  void start_pair(const NodeSettings& active_settings = {},
                  const NodeSettings& passive_settings = {}) {
    active = &start(4001, active_settings);
    listener = &start(4002, passive_settings);
    listener->listen();
  }

  /// Delivers all datagrams, and lets the time pass.
  void run_for(Duration duration = 1ms) {
    for (const Time end = network.now + duration; network.now < end;
         network.now += std::min<Duration>(duration, 50ms)) {
      do {
        for (std::optional<Node>& node : nodes_) {
          if (!node) continue;
          node->scheduler.run_pending_tasks();
          node->scheduler.run_timers();
        }
      } while (deliver_one());
    }
  }

  /// Runs a handshake to its end.
  void establish() {
    active->connect(*listener);
    run_for();
    ASSERT_TRUE(listener->connection != nullptr && listener->connection->accept(*listener, {}));
    run_for();
    ASSERT_TRUE(active->established && listener->established);
  }

  /// Replays all recorded requests, and returns how many reach the consumer.
  int replay_requests(std::optional<TransportAddress> from = {}) {
    const int before = listener->requests;
    for (const Packet& sent : recorded) {
      if (sent.is(CmOpcode::req))
        network.wire.push_back({from.value_or(sent.from), sent.to, sent.bytes});
    }
    EXPECT_FALSE(network.wire.empty());
    run_for();
    return listener->requests - before;
  }

  [[nodiscard]] ptrdiff_t count(CmOpcode opcode) const {
    return std::ranges::count_if(recorded, [&](const Packet& sent) { return sent.is(opcode); });
  }

  std::optional<cm::PingService::Pong> ping() {
    std::optional<cm::PingService::Pong> pong;
    cm::PingService& ping_service = active->protocols().ping_service;
    ping_service.on_pong = [&](const cm::PingService::Pong& response) { pong = response; };
    std::array<std::byte, cm::PingService::min_ping_size> packet{};
    ping_service.send_ping(listener->local_address(), packet, 1);
    run_for();
    ping_service.on_pong = nullptr;
    return pong;
  }

  TestNetwork network;
  Node* active = nullptr;
  Node* listener = nullptr;
  std::vector<Packet> recorded;
  std::function<void(Packet&)> mutate_packet;

 private:
  bool deliver_one() {
    if (network.wire.empty()) return false;
    Packet sent = std::move(network.wire.front());
    network.wire.pop_front();
    if (mutate_packet) mutate_packet(sent);
    recorded.push_back(sent);
    if (std::optional<Node>& node = nodes_.at(sent.to.qpn - ia_ports.low)) {
      node->protocols().demultiplexer.on_datagram(sent.from, sent.bytes);
    }
    return true;
  }

  std::array<std::optional<Node>, 3> nodes_;
};

}  // namespace dapple::unit::handshake
