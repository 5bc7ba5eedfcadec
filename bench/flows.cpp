// The traffic of bench/networks: one hub and its peers, over Dapple or TCP. It prints the p99 round
// trip of 4 KiB messages in microseconds, and then the goodput of all peers together in MB/s.
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <print>
#include <vector>

#include "tools/support/command_line.h"
#include "tools/support/objects.h"
#include "tools/support/socket.h"

namespace dapple::tool {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t message_size = 4096;
// Each peer has this many writes of this size posted, which is about what TCP's send buffer holds.
constexpr std::size_t write_size = 512 << 10;
constexpr int queue_depth = 8;
constexpr auto warm_up_time = 150ms;
constexpr std::size_t max_round_trip_count = 2000;

struct Settings {
  std::string transport = "dapple";
  std::string remote_namespace;
  std::string hub_address;
  int peers = 1;
  int milliseconds = 500;
  int latency_milliseconds = 500;
  std::uint16_t port = 5000;
  bool is_outbound = false;
};

struct Period {
  Clock::time_point begin;
  Clock::time_point end;
  [[nodiscard]] bool contains(Clock::time_point time) const { return time >= begin && time < end; }
};

template <class T>
void send_value(const Socket& socket, const T& value) {
  socket.write({reinterpret_cast<const char*>(&value), sizeof value});
}

template <class T>
T receive_value(const Socket& socket) {
  T value{};
  socket.read({reinterpret_cast<char*>(&value), sizeof value});
  return value;
}

/// One process's connections: to each peer on the hub, and to the hub on a peer.
class Flows {
 public:
  virtual ~Flows() = default;
  /// These two use the first connection. A message carries only whether another follows.
  virtual void send_message(bool more) = 0;
  virtual bool receive_message() = 0;
  /// Keeps all connections busy, and returns the bytes that this side saw arrive in the period.
  virtual std::uint64_t run_stream(bool sender, const Period& period) = 0;
};

class TcpFlows final : public Flows {
 public:
  TcpFlows(const Settings& settings, bool hub, std::span<const Socket> control_sockets) {
    if (hub) {
      const Socket listener = Socket::listen(settings.port);
      for (const Socket& peer : control_sockets) {
        send_value(peer, true);
        sockets_.push_back(listener.accept(10s).value());
      }
    } else {
      receive_value<bool>(control_sockets[0]);
      sockets_.push_back(Socket::connect(settings.hub_address, settings.port));
    }
    for (const Socket& socket : sockets_) {
      if (setsockopt(socket.get_fd(), IPPROTO_TCP, TCP_CONGESTION, settings.transport.data(),
                     settings.transport.size()) != 0) {
        fail("cannot use {}: {}", settings.transport, get_errno_text());
      }
    }
  }

  void send_message(bool more) override {
    buffer_[0] = more ? 1 : 0;
    sockets_[0].write(std::span{buffer_}.first(message_size));
  }
  bool receive_message() override {
    sockets_[0].read(std::span{buffer_}.first(message_size));
    return buffer_[0] != 0;
  }

  std::uint64_t run_stream(bool sender, const Period& period) override {
    std::vector<pollfd> poll_fds;
    for (const Socket& socket : sockets_) {
      poll_fds.push_back({socket.get_fd(), static_cast<short>(sender ? POLLOUT : POLLIN), 0});
    }
    std::uint64_t byte_count = 0;
    while (Clock::now() < period.end) {
      poll(poll_fds.data(), poll_fds.size(), 10);
      for (const pollfd& poll_fd : poll_fds) {
        if (poll_fd.revents == 0) continue;
        if (sender) {
          send(poll_fd.fd, buffer_.data(), buffer_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
        } else if (const auto received_size =
                       recv(poll_fd.fd, buffer_.data(), buffer_.size(), MSG_DONTWAIT);
                   received_size > 0 && period.contains(Clock::now())) {
          byte_count += received_size;
        }
      }
    }
    return byte_count;
  }

 private:
  std::vector<Socket> sockets_;
  std::vector<char> buffer_ = std::vector<char>(write_size);
};

class DappleFlows final : public Flows {
 public:
  DappleFlows(const Settings& settings, bool hub, std::span<const Socket> control_sockets)
      // Many peers would have more posted than a slow link moves in the period.
      : write_size_{settings.peers > 1 ? write_size / 8 : write_size} {
    std::optional<Listener> listener;
    if (hub) listener.emplace(adapter_, requests_, settings.port);
    for (const Socket& control_socket : control_sockets) {
      const Endpoint& endpoint = endpoints_.emplace_back(
          adapter_, receives_, sends_, connections_,
          EndpointConfig{.receives = 2, .requests = queue_depth + 2, .message_size = write_size});
      endpoint.receive(messages_.local(0, message_size), 0);
      if (hub) {
        send_value(control_socket, adapter_.address());
        endpoint.accept({requests_.expect(DAT_CONNECTION_REQUEST_EVENT), false});
      } else {
        endpoint.connect(receive_value<Address>(control_socket), settings.port);
      }
      connections_.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
      send_value(control_socket, bulk_.remote());
      targets_.push_back(receive_value<DAT_RMR_TRIPLET>(control_socket));
    }
  }

  void send_message(bool more) override {
    messages_.bytes()[message_size] = more ? 1 : 0;
    endpoints_[0].send(messages_.local(message_size, message_size), 0);
  }
  bool receive_message() override {
    DAT_EVENT event;
    receives_.wait(event);
    get_completion(event, "a receive");
    endpoints_[0].receive(messages_.local(0, message_size), 0);
    while (sends_.try_dequeue(event)) get_completion(event, "a send");
    return messages_.bytes()[0] != 0;
  }

  std::uint64_t run_stream(bool sender, const Period& period) override {
    // A cookie is the number of a connection, plus one.
    const auto post = [&](std::size_t id) {
      endpoints_[id - 1].write(bulk_.local(0, write_size_), targets_[id - 1], id);
    };
    for (std::size_t i = 0; sender && i < queue_depth * endpoints_.size(); ++i)
      post(i / queue_depth + 1);
    std::uint64_t byte_count = 0;
    while (Clock::now() < period.end) {
      DAT_EVENT event;
      DAT_COUNT more = 0;
      if (dat_evd_wait(sends_.get(), 10'000, 1, &event, &more) != DAT_SUCCESS) continue;
      const std::uint64_t id = get_completion(event, "a write").user_cookie.as_64;
      if (id == 0) continue;
      byte_count += period.contains(Clock::now()) ? write_size_ : 0;
      post(id);
    }
    return byte_count;
  }

 private:
  std::size_t write_size_;
  Adapter adapter_{"flows"};
  Buffer messages_{adapter_, 2 * message_size};
  Buffer bulk_{adapter_, write_size};
  EventQueue receives_{adapter_, 256, DAT_EVD_DTO_FLAG};
  EventQueue sends_{adapter_, 1024, DAT_EVD_DTO_FLAG};
  EventQueue connections_{adapter_, 256, DAT_EVD_CONNECTION_FLAG};
  EventQueue requests_{adapter_, 256, DAT_EVD_CR_FLAG};
  std::deque<Endpoint> endpoints_;
  std::vector<DAT_RMR_TRIPLET> targets_;
};

std::unique_ptr<Flows> open_flows(const Settings& settings, bool hub,
                                  std::span<const Socket> control_sockets) {
  if (settings.transport == "dapple")
    return std::make_unique<DappleFlows>(settings, hub, control_sockets);
  return std::make_unique<TcpFlows>(settings, hub, control_sockets);
}

[[noreturn]] void run_peer(const Settings& settings, const Socket& hub, bool first) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (setns(open(settings.remote_namespace.c_str(), O_RDONLY | O_CLOEXEC), CLONE_NEWNET) != 0) {
    fail("cannot enter {}: {}", settings.remote_namespace, get_errno_text());
  }
  const auto flows = open_flows(settings, false, {&hub, 1});
  for (bool more = first; more;) flows->send_message(more = flows->receive_message());
  send_value(hub, flows->run_stream(!settings.is_outbound, receive_value<Period>(hub)));
  // The connections are full of unread data, so they end with the hub's process.
  for (;;) pause();
}

double measure_p99_rtt(Flows& flows, std::chrono::milliseconds limit) {
  std::vector<Clock::duration> times;
  const auto end = Clock::now() + limit;
  for (bool more = true; more;) {
    const auto start = Clock::now();
    flows.send_message(start < end && times.size() < max_round_trip_count);
    more = flows.receive_message();
    times.push_back(Clock::now() - start);
  }
  std::ranges::sort(times);
  return std::chrono::duration<double, std::micro>(times[times.size() * 99 / 100]).count();
}

[[noreturn]] void run_hub(const Settings& settings) {
  std::vector<Socket> peers;
  for (int number = 0; number < settings.peers; ++number) {
    auto ends = Socket::make_pair();
    const pid_t child = fork();
    if (child < 0) fail("cannot start a peer: {}", get_errno_text());
    if (child == 0) run_peer(settings, ends.second, number == 0);
    peers.push_back(std::move(ends.first));
  }
  const auto flows = open_flows(settings, true, peers);
  const double p99 = measure_p99_rtt(*flows, settings.latency_milliseconds * 1ms);

  const auto begin = Clock::now() + warm_up_time;
  const Period period{begin, begin + settings.milliseconds * 1ms};
  for (const Socket& peer : peers) send_value(peer, period);
  std::uint64_t bytes = flows->run_stream(settings.is_outbound, period);
  for (const Socket& peer : peers) bytes += receive_value<std::uint64_t>(peer);
  std::println("{:.0f} {:.1f}", p99, static_cast<double>(bytes) / settings.milliseconds / 1e3);
  std::fflush(stdout);
  _exit(0);
}

}  // namespace
}  // namespace dapple::tool

int main(int argc, char** argv) {
  using namespace dapple::tool;
  Settings settings;
  CommandLine line{"--remote NAMESPACE --hub ADDRESS [OPTION]..."};
  line.add_text("transport", "NAME", settings.transport,
                "dapple, or one of TCP's congestion controls");
  line.add_text("remote", "FILE", settings.remote_namespace, "the network namespace of the peers");
  line.add_text("hub", "ADDRESS", settings.hub_address, "this namespace's IP address");
  line.add_number("peers", settings.peers, 1, 64, "how many peers (1)");
  line.add_number("time", settings.milliseconds, 1, 60'000, "milliseconds of streaming (500)");
  line.add_number("latency-time", settings.latency_milliseconds, 0, 60'000,
                  "the maximum milliseconds of round trips (500)");
  line.add_number("port", settings.port, 1, 65'535, "TCP port or connection qualifier (5000)");
  line.add_flag("outbound", settings.is_outbound, "stream from the hub, and not to it");
  return line.run(argc, argv, [&] { run_hub(settings); });
}
