// Joins two network namespaces with a link that delays packets, for kernels that have no netem.
// Each gets a tun device named eth0. It runs until it is killed or its parent exits.
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <map>
#include <random>
#include <vector>

#include "base/clock.h"
#include "tools/support/command_line.h"
#include "tools/support/failure.h"

namespace dapple::tool {
namespace {

struct Settings {
  std::array<std::string, 2> namespaces;
  int delay = 0;
  int jitter = 0;
  int late_percent = 0;
};

int open_tun(const std::string& namespace_path) {
  if (setns(open(namespace_path.c_str(), O_RDONLY | O_CLOEXEC), CLONE_NEWNET) != 0) {
    fail("cannot enter {}: {}", namespace_path, get_errno_text());
  }
  const int tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
  ifreq request{};
  std::string_view{"eth0"}.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TUN | IFF_NO_PI;
  if (ioctl(tun, TUNSETIFF, &request) != 0) fail("cannot make a tun device: {}", get_errno_text());
  return tun;
}

class DelayLine {
 public:
  explicit DelayLine(const Settings& settings)
      : settings_{settings},
        ends_{{{open_tun(settings.namespaces[0]), POLLIN, 0},
               {open_tun(settings.namespaces[1]), POLLIN, 0}}} {}

  void run_once() {
    const Duration wait_time = in_transit_.empty() ? 1s : in_transit_.begin()->first - Clock::now();
    const timespec timeout = to_timespec(std::max(wait_time, Duration{}));
    ppoll(ends_.data(), ends_.size(), &timeout, nullptr);
    for (const int side : {0, 1}) {
      if (ends_[side].revents != 0) read_packets(side);
    }
    for (int count = 0; count < batch_size && !in_transit_.empty(); ++count) {
      if (in_transit_.begin()->first > Clock::now()) break;
      const Packet packet = std::move(in_transit_.extract(in_transit_.begin()).mapped());
      std::ignore = write(packet.to, packet.bytes.data(), packet.bytes.size());
    }
  }

 private:
  struct Packet {
    int to;
    std::vector<char> bytes;
  };
  // Neither direction waits long for the other.
  static constexpr int batch_size = 64;

  void read_packets(int side) {
    for (int count = 0; count < batch_size; ++count) {
      const auto size = read(ends_[side].fd, buffer_.data(), buffer_.size());
      if (size <= 0) return;
      in_transit_.emplace(get_arrival_time(side),
                          Packet{ends_[1 - side].fd, {buffer_.begin(), buffer_.begin() + size}});
    }
  }

  /// Jitter keeps the order, unless it applies only to `late_percent` of the packets.
  Time get_arrival_time(int side) {
    const Time due = Clock::now() + settings_.delay * 1us;
    if (settings_.late_percent != 0) {
      return std::cmp_less(random_() % 100, settings_.late_percent) ? due + settings_.jitter * 1us
                                                                    : due;
    }
    const int extra = std::uniform_int_distribution{0, settings_.jitter}(random_);
    return last_arrival_times_[side] = std::max(last_arrival_times_[side], due + extra * 1us);
  }

  Settings settings_;
  std::array<pollfd, 2> ends_;
  std::array<Time, 2> last_arrival_times_{};
  std::multimap<Time, Packet> in_transit_;
  std::minstd_rand random_{std::random_device{}()};
  std::array<char, 65'536> buffer_{};
};

}  // namespace
}  // namespace dapple::tool

int main(int argc, char** argv) {
  using namespace dapple::tool;
  Settings settings;
  CommandLine line{"--local NAMESPACE --remote NAMESPACE [OPTION]..."};
  line.add_text("local", "FILE", settings.namespaces[0], "one network namespace");
  line.add_text("remote", "FILE", settings.namespaces[1], "the other");
  line.add_number("delay", settings.delay, 0, 1'000'000, "microseconds each way");
  line.add_number("jitter", settings.jitter, 0, 1'000'000, "up to this many more, in order");
  line.add_number("late", settings.late_percent, 0, 100,
                  "instead, make this percentage of the packets late by the whole jitter");
  return line.run(argc, argv, [&] {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_TIMERSLACK, 1);
    for (DelayLine wire{settings};;) wire.run_once();
  });
}
