#include "tools/info/self_test.h"

#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>

#include "device/choice.h"
#include "device/rdma_device.h"
#include "tools/info/child.h"
#include "tools/info/self_test_checks.h"

namespace dapple::info {
namespace {

using namespace std::chrono_literals;
using tool::Socket;

// No check starts later than this many --timeouts, so by default a run ends within a minute.
constexpr double total_timeout_factor = 4.8;
// Long enough to log in to the other host and start it there.
constexpr auto peer_start_timeout = 10min;

/// One port in one mode.
struct Setup {
  std::string port;  ///< As DAPPLE_DEVICES takes it, or empty for the entry's own choice.
  std::string mode;
  bool shared_memory;
};

Table describe_host() {
  utsname system{};
  uname(&system);
  const auto limit = get_locked_memory_limit();
  return make_record(
      "host", "Host",
      {{"dapple", PACKAGE_VERSION},
       {"kernel", std::format("{} {}", system.release, system.machine)},
       {"locked_memory", limit ? std::format("{} KiB", *limit >> 10) : "unlimited"}});
}

/// Adds a row for each port to `table`, and returns those that an IA can open on.
std::vector<std::string> find_usable_ports(Table& table) {
  auto inventory = scan_host();
  if (!inventory) tool::fail("{}", inventory.error().message);
  std::vector<std::string> usable_ports;
  const auto add_unusable_port = [&](const std::string& name, const Error& error) {
    table.rows.push_back({name, {}, {}, {}, {}, {}, error.message});
  };
  for (RdmaDevice& device : inventory->rdma_devices) {
    open_rdma_device(device);
    if (device.open_error) add_unusable_port(device.name, *device.open_error);
    for (const DevicePort& state : device.ports) {
      const std::string name = std::format("{}/{}", device.name, state.number);
      const auto port = read_options(std::format("{} {}", device.name, state.number))
                            .and_then([](const Options& options) { return open_port(options); });
      if (!port) {
        add_unusable_port(name, port.error());
        continue;
      }
      const ibv_device_attr& limits = port->limits;
      table.rows.push_back(
          {name, std::format("{:04x}:{:04x}", limits.vendor_id, limits.vendor_part_id),
           std::string{limits.fw_ver}, int64_t{mtu_to_bytes(port->mtu)},
           int64_t{port->capabilities.send_depth}, port->needs_grh, describe_port(*port)});
      usable_ports.push_back(name);
    }
  }
  return usable_ports;
}

/// Sends `local` to the other host, and returns its value.
uint32_t exchange_count(const Socket& socket, uint32_t local) {
  uint32_t other = 0;
  exchange(socket, local, other);
  return other;
}

class Runner {
 public:
  explicit Runner(const SelfTest& test) : test_{test}, entry_{test.entry} {
    if (test.peer_role == SelfTest::PeerRole::remote_client)
      listener_ = Socket::listen(test.tcp_port);
    if (test.entry_only) return;
    entry_.name = "dapple-self-test";
    if (!entry_.text.empty()) {
      entry_.text = std::format(R"({} u2.0 nonthreadsafe default "{}" dapple.1.0 "auto" "")",
                                entry_.name, entry_.library);
      entry_.thread_safe = false;
    }
  }

  Findings run() {
    Table ports{"ports",
                "RDMA ports",
                {"port", "vendor_part", "firmware", "mtu", "rc_send_depth", "needs_grh", "state"}};
    std::vector<std::string> usable_ports = find_usable_ports(ports);
    const bool has_no_usable_port =
        usable_ports.empty() && !ports.rows.empty() && !test_.entry_only;
    if (usable_ports.empty() || test_.entry_only) usable_ports = {""};
    if (test_.peer_role != SelfTest::PeerRole::this_host) {
      // The two hosts pair their ports in order.
      const uint32_t remote_port_count =
          exchange_count(connect_to_peer(peer_start_timeout), usable_ports.size());
      usable_ports.resize(std::min<size_t>(usable_ports.size(), remote_port_count));
    }
    deadline_ =
        std::chrono::steady_clock::now() + std::chrono::duration_cast<std::chrono::milliseconds>(
                                               1s * test_.seconds * total_timeout_factor);
    for (const std::string& port : usable_ports) {
      run_checks({port, "rc", false});
      run_checks({port, "rud", false});
      if (test_.peer_role == SelfTest::PeerRole::this_host) run_checks({port, "rc", true});
    }
    std::string failure;
    if (has_no_usable_port) failure = "no RDMA port is usable, so only the fallback was tested";
    if (failure_count_ != 0)
      failure =
          std::format("{} of {} checks failed or did not run", failure_count_, checks_.rows.size());
    return {{describe_host(), ports, checks_}, failure};
  }

 private:
  Socket connect_to_peer(std::chrono::milliseconds timeout) {
    if (!listener_) return Socket::connect(test_.host, test_.tcp_port);
    auto socket = listener_->accept(timeout);
    if (!socket) tool::fail("the other host has not connected to TCP port {}", test_.tcp_port);
    return std::move(*socket);
  }

  void run_checks(const Setup& setup) {
    std::string skip_reason;
    for (const SelfTestCheck& check : get_self_test_checks()) {
      std::vector<Cell> row{setup.port.empty() ? test_.entry.name : setup.port,
                            setup.shared_memory ? "shm" : setup.mode, std::string{check.name}};
      if (std::chrono::steady_clock::now() > deadline_) skip_reason = "out of time";
      // Both hosts must skip the same checks, so they exchange their decisions.
      std::optional<Socket> peer_socket;
      if (test_.peer_role != SelfTest::PeerRole::this_host) {
        peer_socket = connect_to_peer(std::chrono::seconds{2 * test_.seconds});
        if (exchange_count(*peer_socket, skip_reason.size()) != 0 && skip_reason.empty()) {
          skip_reason = "the other host has stopped";
        }
      }
      ChildResult outcome{-1, {}, {skip_reason}};
      if (skip_reason.empty()) {
        outcome =
            run_in_child(test_.seconds, [&] { return run_both_ends(setup, check, peer_socket); });
        if (!outcome.termination_cause.empty()) outcome.output.push_back(outcome.termination_cause);
      }
      const bool is_success = outcome.status == 0 || outcome.status == check_skipped;
      row.emplace_back(outcome.status == 0   ? "ok"
                       : is_success          ? "skipped"
                       : skip_reason.empty() ? "FAILED"
                                             : "not run");
      row.emplace_back(outcome.output);
      checks_.rows.push_back(std::move(row));
      failure_count_ += is_success ? 0 : 1;
      if (!is_success && &check == &get_self_test_checks().front() && skip_reason.empty())
        skip_reason = "sends failed";
    }
  }

  /// Runs in a child process. Returns its exit status.
  int run_both_ends(const Setup& setup, const SelfTestCheck& check,
                    const std::optional<Socket>& peer_socket) const {
    if (!setup.port.empty()) setenv("DAPPLE_DEVICES", setup.port.c_str(), 1);
    if (!setup.port.empty()) setenv("DAPPLE_LINK", "verbs", 1);
    setenv("DAPPLE_MODE", setup.mode.c_str(), 1);
    setenv("DAPPLE_SHM", setup.shared_memory ? "on" : "off", 1);
    if (peer_socket)
      return run_check(check, entry_, *peer_socket,
                       {.is_active = !listener_, .prints_result = true});

    auto [active_socket, passive_socket] = Socket::make_pair();
    const pid_t other = fork();
    if (other < 0) tool::fail("cannot run a child process: {}", get_errno_text(errno));
    (other == 0 ? active_socket : passive_socket) = Socket{-1};
    if (other == 0) {
      alarm(test_.seconds);
      return run_check(check, entry_, passive_socket, {.is_active = false, .prints_result = false});
    }
    const int local =
        run_check(check, entry_, active_socket, {.is_active = true, .prints_result = true});
    int status = 0;
    waitpid(other, &status, 0);
    if (WIFSIGNALED(status))
      tool::fail("the passive side was terminated with signal {}", WTERMSIG(status));
    return WEXITSTATUS(status) == local ? local : 1;
  }

  const SelfTest& test_;
  RegistryLine entry_;
  std::optional<Socket> listener_;
  std::chrono::steady_clock::time_point deadline_;
  Table checks_{"checks", "Checks", {"port", "mode", "check", "result", "detail"}};
  int failure_count_ = 0;
};

}  // namespace

Findings run_self_test(const SelfTest& test) { return Runner{test}.run(); }

}  // namespace dapple::info
