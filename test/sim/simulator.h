// Hosts that run the real connection manager, on a simulated network and in virtual time.
#pragma once

#include <deque>
#include <format>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "channel/ud/udp_datagrams.h"
#include "config/options.h"
#include "link/multi_rail_link.h"
#include "stack/protocols.h"
#include "stack/shm_path.h"
#include "test/sim/local_peers.h"
#include "test/sim/stream_network.h"

namespace dapple::sim {

class Host;

struct Datagram {
  uint32_t from;
  uint32_t to;
  /// Empty for an ICMP error which reports that the port at `from` is closed.
  std::optional<std::vector<std::byte>> bytes;
  uint8_t rail_index = 0;
};

/// The probability of each fault, for each datagram.
struct FaultRates {
  double loss = 0;
  double duplication = 0;
  double reordering = 0;  ///< Delayed by a few latencies.
  double delay = 0;       ///< Delayed by up to `max_delay`.
  double truncation = 0;
  Duration latency = 20us;
  Duration max_delay = 2s;
  double stream_failure = 0;  ///< A reset or a black hole, for each send on a byte stream.
};

class Simulator {
 public:
  explicit Simulator(uint64_t seed);
  ~Simulator();

  [[nodiscard]] const Time& now() const { return now_; }
  void schedule_after(Duration duration, std::function<void()> action);
  /// Runs until `duration` has passed or a check has failed. True if nothing is left to happen.
  bool run_for(Duration duration);
  /// Runs until nothing is left to happen, and checks that the hosts then have no state.
  void run_until_idle();

  /// Sends a datagram through `packet_filter` and `fault_rates`.
  void transmit(Datagram datagram);
  /// Delivers a datagram without faults.
  void deliver_after(Datagram datagram, Duration duration);

  /// Returns null if no running host has the address.
  [[nodiscard]] Host* find_host(const TransportAddress& peer_address) const;

  uint64_t draw_below(uint64_t limit) { return random() % limit; }
  bool draw_bool(double probability) {
    return probability > 0 && static_cast<double>(random()) < probability * 0x1p64;
  }
  /// As likely to be near any power of two up to `max_value` as near any other.
  uint64_t draw_log_uniform(uint64_t max_value);
  Duration draw_log_uniform(Duration max_value) { return draw_log_uniform(max_value / 1us) * 1us; }
  template <class T>
  T draw_choice(std::initializer_list<T> choices) {
    return choices.begin()[draw_below(choices.size())];
  }

  /// Checks a property that holds whatever comes from the network.
  void require(bool condition, const char* property) {
    if (!condition) fail(property);
  }
  /// Checks a property that holds unless datagrams are forged.
  void expect(bool condition, const char* property) {
    require(condition || allows_forgery, property);
  }
  /// The first property that was violated, if any.
  [[nodiscard]] const std::string& failure() const { return failure_; }

  template <class... Args>
  void trace(std::format_string<Args...> text, Args&&... args) const {
    if (tracing_) print(std::format(text, std::forward<Args>(args)...));
  }

  Random random;
  FaultRates fault_rates;
  StreamNetwork streams;
  /// Is called first for each datagram, and may modify it. Returns false to drop it.
  std::function<bool(Datagram&)> packet_filter;
  /// The job key of every host that starts from now on.
  std::optional<cm::JobKey> key;
  bool allows_forgery = false;
  bool reports_closed_ports = false;
  uint64_t datagrams = 0;

 private:
  friend class Host;
  struct Event {
    Time due;
    uint64_t order;
    std::function<void()> action;
    bool operator<(const Event& other) const {
      return due != other.due ? due > other.due : order > other.order;
    }
  };

  void fail(const char* property);
  void print(const std::string& line) const;
  void deliver(Datagram& datagram);

  Time now_{1h};
  uint64_t next_order_ = 0;
  std::vector<Event> events_;
  std::vector<Host*> hosts_;  ///< The running hosts, by address.
  std::string failure_;
  bool tracing_;
};

/// Whether the consumer polls, so that the provider may defer work to its next poll. With
/// `sometimes` it also stops polling at times, and deferred work then waits for the progress
/// thread.
enum class PollingMode { never, always, sometimes };

struct HostConfig {
  uint32_t mtu = 1472;
  uint32_t queue_length = 4096;  ///< The capacity of the receive queue, in datagrams.
  PollingMode polling_mode = PollingMode::sometimes;
  /// Makes the first ids, which number the first packets and requests, lie just below 2^32.
  bool near_wrap = false;
  /// Hosts with this set are processes on one machine, and connect through rings.
  bool shm = false;
  /// The time that the host may take to poll after a doorbell, as a thread does that has to wake.
  Duration max_doorbell_delay = 0us;
  uint32_t keepalive_seconds = 60;
  /// Whether large payloads may be sent on byte streams, as they do on TCP.
  bool has_streams = false;
  /// The number of NICs. Each is in the subnet of the NIC with its index on every other host.
  uint8_t rail_count = 1;
  bool is_completion_buffered = false;
};

/// One process with one IA. It takes the address over from any earlier host.
class Host final : public Link, private cm::Listener {
 public:
  static constexpr uint64_t qualifier = 0x10000;

  Host(Simulator& owner, uint32_t address, const HostConfig& config = {});
  ~Host() override;

  static TransportAddress get_transport_address(uint32_t address, uint8_t rail_index = 0);
  [[nodiscard]] uint32_t address() const { return address_; }
  [[nodiscard]] bool is_alive() const { return alive_; }
  [[nodiscard]] bool shares_memory() const { return config_.shm; }
  [[nodiscard]] const HostConfig& config() const { return config_; }
  [[nodiscard]] bool has_state();

  /// Runs the consumer's code, as one DAT call would, unless the host has died by then.
  void call_after(Duration duration, std::function<void()> action);
  void stop_for(Duration duration) {
    busy_until_ = std::max(busy_until_, simulator.now() + duration);
  }
  void kill();
  /// Makes the host poll by `due`, if `polls_on_demand` is set.
  void schedule_poll_by(Time due);
  /// Runs one iteration of the progress loop. Returns whether it found work.
  bool poll();
  /// When the last poll, or a stop, ends.
  [[nodiscard]] Time busy_until() const { return busy_until_; }

  using Link::send;
  void send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  [[nodiscard]] uint32_t capacity(size_t /*size*/) const override { return config_.queue_length; }
  std::unique_ptr<PendingStream> accept_stream(const StreamToken& token,
                                               OnStream on_stream) override;
  std::unique_ptr<PendingStream> connect_stream(const TransportAddress& peer, uint8_t rail_index,
                                                const StreamToken& token,
                                                OnStream on_stream) override;

  Simulator& simulator;
  Scheduler scheduler{&simulator.now()};
  Counters counters;
  /// Replaces this link if there are several NICs.
  std::optional<MultiRailLink> multi_rail_link;
  Random random;
  Options options;
  Regions regions;
  Zone zone;
  LocalPeers local_peers{*this};
  ShmPath<LocalPeers> shm_path{local_peers};
  ud::QpnDemultiplexer qpn_demultiplexer{*this, counters, random};
  std::optional<Protocols> protocols;
  std::function<bool(cm::Connection&)> on_connection_request;
  uint64_t overrun_count = 0;
  /// Unless a test polls it by hand, a host polls whenever it has something to do.
  bool polls_on_demand = true;

 private:
  friend class Simulator;
  class NicLink;

  Link& open_link();
  void send_on_rail(uint8_t rail_index, const TransportAddress& to, Bytes datagrams, size_t size);
  bool on_request(cm::Connection& request) override;
  void enqueue(Datagram&& datagram);
  void schedule_next_poll();
  StreamNetwork::Host get_stream_host();

  uint32_t address_;
  HostConfig config_;
  bool alive_ = true;
  Time busy_until_{};
  Time next_poll_time_ = never;
  bool had_ring_traffic_ = false;
  bool has_consumer_stopped_polling_ = false;
  std::deque<Datagram> queue_;
  std::vector<NicLink*> nic_links_;
};

/// An lkey that covers all memory.
inline constexpr uint32_t local_key = 1;

}  // namespace dapple::sim
