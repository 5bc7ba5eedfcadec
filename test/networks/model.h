// rud::Stream on a simulated network, in virtual time: NICs, switch queues, delay and socket
// buffers.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <vector>

#include "channel/soft/rud/stream.h"

namespace dapple::networks {

/// The network between any two hosts. A test may change it while traffic flows.
struct Conditions {
  /// Each host has a switch port that leads to it, with this rate and queue.
  double gigabits = 10;
  size_t queue = 4 << 20;
  double nic_gigabits = 25;  ///< The rate of a host's NIC, which drains its send buffer.
  Duration delay = 10us;     ///< One way.
  Duration jitter{};         ///< The maximum extra delay. It does not reorder packets.
  double loss = 0;
  double reorder_ratio = 0;  ///< The fraction of packets that are delayed by `reorder_delay`.
  Duration reorder_delay = 200us;
  uint32_t interface_mtu = 1472;     ///< This and the next two count UDP's payload.
  uint32_t route_mtu = 65'487;       ///< The route MTU in the hosts' kernels.
  uint32_t black_hole_mtu = 65'487;  ///< Larger packets are dropped, with no ICMP message.
  uint32_t receive_buffer = 6 << 20;
  bool drops_gso_batches = false;  ///< The segmentation offload is broken.
};

class Model;

/// One IA's link, with a send buffer and a receive buffer.
class Node final : public Link {
 public:
  Node(Model& model, uint32_t address);

  using Link::send;
  void send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  SendResult try_send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  uint32_t route_mtu(const TransportAddress& peer) override;
  [[nodiscard]] uint32_t capacity(size_t size) const override;

  /// Deschedules the receiving process for `span`.
  void stop_for(Duration span);

  Counters counters;
  rud::StreamContext context;
  uint64_t overflow_count = 0;      ///< Packets that found the receive buffer full.
  uint64_t blocked_send_count = 0;  ///< Calls of `try_send` that found the send buffer full.

 private:
  friend class Model;
  using Packet = std::vector<std::byte>;

  void transmit(uint32_t to, Bytes datagram);
  void forward_through_switch(uint32_t from, Packet packet);
  void receive_packet(uint32_t from, Packet packet);

  Model& model_;
  Time nic_free_time_{};
  Time port_free_time_{};
  Time last_arrival_{};
  Time reader_free_time_{};
  uint32_t unread_bytes_ = 0;
};

/// One end of a stream. It sends a byte pattern, and verifies what it receives.
class StreamEnd {
 public:
  StreamEnd(Node& node, const TransportAddress& peer);

  /// Sends `bytes` more.
  void write(uint64_t bytes);
  void receive(Bytes packet);

  rud::Stream stream;
  uint64_t received = 0;
  bool is_intact = true;  ///< All bytes have arrived once and in order, in well-formed packets.
  std::function<void()> on_bytes;

 private:
  void send_pending();

  Scheduler& scheduler_;
  uint64_t written_ = 0;
  uint64_t total_size_ = 0;
  Task after_packets_{Callback::to<&StreamEnd::send_pending>(this)};
};

class Model {
 public:
  explicit Model(const Conditions& initial, uint32_t hosts = 2);

  Node& get_node(uint32_t address) { return nodes_[address]; }
  /// The end at `host` of its stream with `peer`. Both ends are made on first use.
  StreamEnd& get_end(uint32_t host, uint32_t peer);

  [[nodiscard]] Time now() const { return now_; }
  void schedule(Time due, std::function<void()> action) { events_.emplace(due, std::move(action)); }
  void run_for(Duration span);
  [[nodiscard]] bool is_intact() const;

  Conditions conditions;
  uint64_t queue_drops = 0;
  uint64_t lost_data_packets = 0;  ///< By `Conditions::loss` and `black_hole_mtu`.
  uint64_t fragmented = 0;         ///< Datagrams that IP would have fragmented.

 private:
  friend class Node;
  bool draw_with_probability(double probability) {
    return probability > 0 && std::bernoulli_distribution{probability}(random_);
  }

  Time now_{1h};
  Scheduler scheduler_{&now_};
  std::mt19937 random_{1};  // NOLINT(*-msc*): every run is to be the same.
  std::multimap<Time, std::function<void()>> events_;
  std::deque<Node> nodes_;
  std::map<std::pair<uint32_t, uint32_t>, StreamEnd> ends_;
};

}  // namespace dapple::networks
