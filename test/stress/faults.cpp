// Checked traffic under faults: packet loss, invalid datagrams, and peers that stop or die.
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <print>
#include <random>
#include <vector>

#include "test/stress/scenarios.h"
#include "test/stress/traffic.h"

namespace dapple::stress {
namespace {

constexpr std::size_t ip_and_udp_headers = sizeof(iphdr) + sizeof(udphdr);

void send_to_loopback(const Socket& socket, std::uint16_t port, ConstBytes packet) {
  const sockaddr_in to{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  require(sendto(socket.get_fd(), packet.data(), packet.size(), 0,
                 reinterpret_cast<const sockaddr*>(&to), sizeof to) >= 0,
          "sendto: {}", get_errno_text());
}

/// Keeps the first UDP packets of this network, with their IP headers.
class PacketRecorder {
 public:
  PacketRecorder() {
    require(std::getenv("PRIVATE_NETWORK") != nullptr,
            "this scenario captures and drops all UDP traffic; run it through scripts/stress");
  }

  std::vector<Packet> take_packets() {
    std::vector<Packet> packets;
    while (packets.size() < 1000 && is_readable(socket_, 0ms)) {
      packets.push_back(receive_packet(socket_));
    }
    require(packets.size() > 16, "only {} packets were recorded", packets.size());
    return packets;
  }

 private:
  Socket socket_ = make_socket(AF_INET, SOCK_RAW, IPPROTO_UDP);
};

/// Drops all TCP and UDP packets for `duration`, and then until some were dropped and `done`
/// returns true.
void drop_all_packets(ChildProcesses& children, Seconds duration,
                      const std::function<bool()>& done) {
  const auto nft = [](const std::string& rest) {
    return std::system(("nft " + rest).c_str()) == 0;
  };
  require(nft("'table inet outage { chain input { type filter hook input priority 0; "
              "meta l4proto { tcp, udp } counter drop; }; }'"),
          "nft cannot add the drop rule");
  sleep_for(duration);
  children.wait_until(
      "the outage to take effect",
      [&] { return done() && nft("list table inet outage | grep -q 'packets [1-9]'"); },
      Seconds{settings.slack_seconds});
  require(nft("delete table inet outage"), "nft cannot delete the drop rule");
}

/// Sends bad datagrams to one port, in batches of one size, so that replies can be measured.
class PacketMutator {
 public:
  static constexpr int batch_size = 50;

  PacketMutator(std::uint16_t port, std::vector<Packet> samples)
      : port_{port}, samples_{std::move(samples)} {}

  void send_batch() {
    const Packet& sample = samples_[random_() % samples_.size()];
    Packet base{sample.begin() + ip_and_udp_headers, sample.end()};
    const bool is_random = random_() % 2 == 0;
    const std::array<std::size_t, 4> sizes{base.size(), random_() % 32, random_() % 1473,
                                           random_() % 16 == 0 ? 2000 : base.size()};
    base.resize(sizes.at(random_() % sizes.size()));
    for (int i = 0; i < batch_size; ++i) {
      Packet packet = base;
      if (is_random) fill_pattern(packet, random_());
      for (auto changes = 1 + random_() % 3; changes != 0 && !packet.empty(); --changes) {
        const std::size_t header = random_() % 2 == 0 ? 20 : 148;
        packet[random_() % std::min(header, packet.size())] = random_();
      }
      send_to_loopback(socket_, port_, packet);
    }
    check_replies(base.size());
  }

 private:
  /// The response to a ping follows all other replies, so waiting for it also paces the sender.
  void check_replies(std::size_t size) {
    constexpr std::uint8_t wire_version = 2;
    std::array<std::uint8_t, 28> ping{0xd6, 0, 28, 0, 0, 0, 0, 0, wire_version};
    fill_pattern(std::span{ping}.subspan(4, 4), ++pings_);
    send_to_loopback(socket_, port_, ping);
    for (int replies = 1;; ++replies) {
      require(is_readable(socket_, 30s), "the IA did not respond to a ping within 30 s");
      const Packet reply = receive_packet(socket_);
      if (reply.size() == ping.size() && std::memcmp(&reply[4], &ping[4], 4) == 0) return;
      require(reply.size() <= size, "{} bytes got a reply of {}", size, reply.size());
      require(replies <= batch_size, "there are more replies than datagrams");
    }
  }

  Socket socket_ = make_socket(AF_INET, SOCK_DGRAM, 0);
  std::uint16_t port_;
  std::vector<Packet> samples_;
  std::mt19937_64 random_{settings.seed};
  std::uint64_t pings_ = 0;
};

/// Returns the seconds until `worker` has received BROKEN and all its flushed completions.
double wait_until_broken(Traffic& traffic, const WorkerState& worker, Seconds timeout) {
  return traffic.children.wait_until(
      "BROKEN", [&] { return worker.broken_count == 1 && worker.open_count == 0; },
      timeout + Seconds{settings.slack_seconds});
}

double measure_kill_detection(bool listener_dies) {
  Traffic traffic{{.may_break = true}};
  const WorkerState& killed_worker =
      listener_dies ? traffic.state.listener : traffic.state.clients[0];
  const WorkerState& survivor = listener_dies ? traffic.state.clients[0] : traffic.state.listener;
  traffic.transfer_bytes(mib);
  sleep_for(200ms);  // An idle connection has no retransmission to cause an ICMP error.
  traffic.children.kill(killed_worker.process);
  const double elapsed = wait_until_broken(traffic, survivor, Seconds{settings.seconds});
  std::println("detected after {:.3f} s", elapsed);
  traffic.finish();
  return elapsed;
}

}  // namespace

void run_transfer() {
  Traffic traffic{{}};
  traffic.transfer_bytes(settings.count * long{mib});
  traffic.finish();
  std::println("{} data packets",
               traffic.state.listener.data_packets + traffic.state.clients[0].data_packets);
}

void run_traffic_with_churn() {
  constexpr int connection_count = 4;
  const int client_count = std::min(settings.processes, 8);
  const int churn_count = std::max(settings.count / client_count, connection_count);
  Traffic traffic{{.client_count = client_count,
                   .connection_count = connection_count,
                   .churn_count = churn_count,
                   .max_size = 4 * mib}};
  traffic.set_unlimited_quota(true);
  const WorkerState& listener = traffic.state.listener;
  for (int count = 0; count < client_count * churn_count; count = listener.request_count) {
    traffic.children.wait_until("the next connection", [&] {
      ChildProcesses::resume_if_stopped(listener.process, 20ms);
      return listener.request_count > count;
    });
  }
  traffic.children.wait_until("the last connections to close",
                              [&] { return listener.open_count == 0; });
  traffic.finish();
  std::println("{} connections, {} MiB verified", listener.request_count.load(),
               traffic.state.verified_bytes / long{mib});
}

void run_mtu_boundaries() {
  constexpr long total_bytes = 3 * (mib + 200L * 1521 + 200L * 9021);
  for (const bool isolates_listener : {false, true}) {
    Traffic traffic{{.uses_mtu_boundary_sizes = true, .isolates_listener = isolates_listener}};
    traffic.transfer_bytes(total_bytes);
    traffic.finish();
  }
}

void run_outage() {
  constexpr int connections = 16;
  PacketRecorder recorder;
  Traffic traffic{{.connection_count = connections, .max_size = 64 * kib, .may_break = true}};
  const SharedState& state = traffic.state;
  const auto require_broken = [&](int count) {
    require(state.listener.broken_count == count && state.clients[0].broken_count == count,
            "{} and {} connections broke instead of {}", state.listener.broken_count.load(),
            state.clients[0].broken_count.load(), count);
  };
  traffic.transfer_bytes(4 * mib);
  const std::vector<Packet> recorded = recorder.take_packets();

  traffic.set_unlimited_quota(true);
  drop_all_packets(traffic.children, 1s, [] { return true; });
  traffic.transfer_bytes(4 * mib);
  require_broken(0);
  traffic.set_unlimited_quota(true);
  drop_all_packets(traffic.children, Seconds{settings.seconds}, [&] {
    return !settings.expects_break ||
           state.listener.broken_count + state.clients[0].broken_count == 2 * connections;
  });
  if (!settings.expects_break) traffic.transfer_bytes(4 * mib);
  traffic.reconnect();

  traffic.set_unlimited_quota(true);
  const Socket raw = make_socket(AF_INET, SOCK_RAW, IPPROTO_RAW);
  for (Packet packet : recorded) {
    // Loopback leaves the checksum unfinished, and zero means none.
    std::fill_n(&packet[ip_and_udp_headers - 2], 2, 0);
    send_to_loopback(raw, 0, packet);
    sleep_for(100us);
  }
  traffic.transfer_bytes(4 * mib);
  traffic.finish();
  require_broken(settings.expects_break ? connections : 0);
  require(state.listener.request_count == 2 * connections, "a replayed request made an event");
  require(state.listener.dropped_count > 0, "no replayed packet was counted as dropped");
}

void run_garbage() {
  const long total = settings.count * 1000L;
  constexpr long bytes_per_datagram = 68;  // 64 MiB beside a million.
  PacketRecorder recorder;
  Traffic traffic{{.listens_once = true}};
  traffic.transfer_bytes(mib);
  const auto* address = reinterpret_cast<const sockaddr_in6*>(traffic.state.address.get());
  PacketMutator mutator{static_cast<std::uint16_t>(ntohl(address->sin6_flowinfo)),
                        recorder.take_packets()};
  for (long sent = 0; sent < total; sent += PacketMutator::batch_size) {
    if (sent % 1000 == 0) traffic.add_quota(1000 * bytes_per_datagram);
    mutator.send_batch();
  }
  traffic.wait_until_verified();
  traffic.finish();
  const WorkerState& listener = traffic.state.listener;
  std::println("{} of {} counted as dropped; the listener grew by {} KiB",
               listener.dropped_count.load(), total, listener.growth_bytes / 1024);
  // The rest are well-formed requests and resets.
  require(std::cmp_greater(listener.dropped_count.load(), total * 3 / 4),
          "fewer than three quarters of the datagrams were counted as dropped");
  require(listener.growth_bytes < long{16 * mib}, "the listener grew by more than 16 MiB");
}

void run_kill_and_restart() {
  std::mt19937_64 random{settings.seed};
  Traffic traffic{
      {.client_count = 8, .max_size = 128 * kib, .may_break = true, .reconnects = true}};
  SharedState& state = traffic.state;
  const auto restart = [&](WorkerState& worker) {
    traffic.start(worker);
    if (random() % 3 != 0) return;
    sleep_for(random() % 8000 * 1us);  // Somewhere in its open or its handshake.
    traffic.children.kill(worker.process);
    traffic.start(worker);
  };
  double max_detection_time = 0;
  for (int round = 0; round < settings.count; ++round) {
    traffic.set_unlimited_quota(true);
    sleep_for(random() % 20'000 * 1us);
    WorkerState& client = state.clients.at(random() % 8);
    WorkerState& observer = &client == state.clients.data() ? state.clients[1] : state.clients[0];
    const bool kills_listener = random() % 5 == 0;
    const bool kills_client = !kills_listener || random() % 2 == 0;
    const int broken_before = kills_listener ? observer.broken_count : state.listener.broken_count;
    if (kills_listener) traffic.children.kill(state.listener.process);
    if (kills_client) traffic.children.kill(client.process);
    traffic.set_unlimited_quota(false);
    const auto all_detected = [&] {
      if (!kills_listener) return state.listener.broken_count > broken_before;
      return observer.broken_count > broken_before &&
             std::ranges::all_of(traffic.get_clients(), [&](const WorkerState& worker) {
               return worker.connected_count == 0 || (kills_client && &worker == &client);
             });
    };
    max_detection_time =
        std::max(max_detection_time,
                 traffic.children.wait_until("the survivors to detect the kill", all_detected,
                                             5s + Seconds{settings.slack_seconds}));
    if (kills_listener) restart(state.listener);
    if (kills_client) restart(client);
    traffic.wait_until_connected(20s + Seconds{settings.slack_seconds});
    traffic.transfer_bytes(mib);
  }
  traffic.finish();
  std::println("survivors detected each kill within {:.3f} s", max_detection_time);
}

void run_killed_peer() {
  // A stall of the survivor is no fault of the provider, so a loaded machine gets more attempts.
  const int max_attempt_count = settings.slack_seconds != 0 ? 5 : 1;
  for (const bool listener_dies : {false, true}) {
    double elapsed = measure_kill_detection(listener_dies);
    for (int attempt = 1; attempt < max_attempt_count && elapsed > settings.seconds; ++attempt) {
      elapsed = measure_kill_detection(listener_dies);
    }
    require(elapsed <= settings.seconds, "detecting the kill took longer than {} s",
            settings.seconds);
  }
}

void run_unresponsive_peer() {
  Traffic traffic{{.may_break = true}};
  const auto last_traffic_time = Clock::now();
  traffic.transfer_bytes(mib);
  ChildProcesses::stop(traffic.state.clients[0].process);
  const double elapsed =
      wait_until_broken(traffic, traffic.state.listener, Seconds{settings.seconds * 1.05 + 3});
  std::println("dropped after {:.1f} s", elapsed);
  require(get_seconds_since(last_traffic_time) > settings.seconds - 1,
          "the peer was dropped before the keepalive time had passed");
  kill(traffic.state.clients[0].process, SIGCONT);
  wait_until_broken(traffic, traffic.state.clients[0], 5s);
  traffic.finish();
}

void run_stopped_peer() {
  Traffic traffic{{}};
  ChildProcesses::stop(traffic.state.listener.process);
  traffic.add_quota(4 * mib);
  sleep_for(Seconds{settings.seconds});
  kill(traffic.state.listener.process, SIGCONT);
  traffic.wait_until_verified();
  traffic.finish();
}

void run_one_stopped_client() {
  Traffic traffic{{.client_count = 2}};
  const pid_t stopped_pid = traffic.state.clients[0].process;
  traffic.set_unlimited_quota(true);
  sleep_for(50ms);
  ChildProcesses::stop(stopped_pid);
  const long target = traffic.state.verified_bytes + long{32 * mib};
  traffic.children.wait_until(
      "the other client", [&] { return traffic.state.verified_bytes >= target; },
      30s + Seconds{settings.slack_seconds});
  kill(stopped_pid, SIGCONT);
  traffic.finish();
}

void run_suspended_job() {
  Traffic traffic{{.client_count = std::min(settings.processes, 8)}};
  std::vector<pid_t> ranks{traffic.state.listener.process};
  for (const WorkerState& client : traffic.get_clients()) ranks.push_back(client.process);
  traffic.set_unlimited_quota(true);
  sleep_for(50ms);
  for (const pid_t rank : ranks) ChildProcesses::stop(rank);
  traffic.set_unlimited_quota(false);
  sleep_for(Seconds{settings.seconds});
  std::ranges::shuffle(ranks, std::mt19937_64{settings.seed});
  for (const pid_t rank : ranks) {
    kill(rank, SIGCONT);
    sleep_for(500ms);
  }
  traffic.transfer_bytes(8 * mib);
  traffic.finish();
}

}  // namespace dapple::stress
