#include <array>
#include <format>
#include <print>

#include "test/stress/fixture.h"
#include "test/stress/scenarios.h"
#include "tools/support/command_line.h"

using namespace dapple::stress;

namespace {

struct Scenario {
  std::string_view name;
  void (*run)();
  const char* help;
};

constexpr auto scenarios = std::to_array<Scenario>({
    {"many-to-one", run_many_to_one, "P processes open N connections each to one listener"},
    {"all-to-all", run_all_to_all, "P processes connect to one another and disconnect, N times"},
    {"churn", run_client_churn, "P short-lived clients, then N connections from one process"},
    {"exchanges", run_address_exchanges, "one UD endpoint resolves N peers"},
    {"idle", run_idle_connections, "the memory of N idle connections"},
    {"rings", run_resident_rings, "the memory of P processes' rings, after bulk traffic"},
    {"transfer", run_transfer, "N MiB of checked sends, writes and reads"},
    {"traffic-churn", run_traffic_with_churn,
     "P clients make N short connections with checked traffic"},
    {"mtu-boundaries", run_mtu_boundaries, "sizes around each MTU, once with each end isolated"},
    {"outage", run_outage, "16 busy connections, with outages of 1 s and S; then a replay"},
    {"garbage", run_garbage, "N thousand invalid datagrams during a checked transfer"},
    {"restart", run_kill_and_restart, "N kills among 8 clients and their listener"},
    {"killed", run_killed_peer, "either end is killed, and the other detects it within S"},
    {"unresponsive", run_unresponsive_peer, "a peer stops, and is dropped after a keepalive of S"},
    {"stopped", run_stopped_peer, "a peer stops for S, and is not dropped"},
    {"one-stopped", run_one_stopped_client,
     "a client stops during a transfer, and another continues"},
    {"suspended", run_suspended_job, "P + 1 ranks stop for S, and resume one by one"},
    {"other-user", run_other_user, "a listener closes the Unix socket of another user"},
    {"fds-in-flight", run_fds_in_flight, "no descriptor can be passed for S; not for root"},
    {"full-backlog", run_full_backlog, "a listener's Unix socket has a full backlog for S"},
    {"fork", run_open_fork_close, "N opens and closes with 50 descriptors; every tenth forks"},
    {"races", run_teardown_races, "N random calls from 4 threads on 64 endpoints"},
    {"resources", run_resource_failures, "fails each allocation and descriptor, one at a time"},
    {"verbs", run_verbs_failures, "fails each verbs call, one at a time"},
    {"pz-limit", run_pz_limit, "the limit on protection zones"},
    {"object-limits", run_object_limits, "the limits on EPs, EVDs, CNOs, LMRs, RMRs and SRQs"},
    {"post-limits", run_post_limits,
     "the limits on queues, segments, reads, private data and raw UD"},
    {"size-limit", run_message_size_limit, "a send, a write and a read of 2 GiB"},
    {"uncredited", run_uncredited_limits,
     "the limits on data that is sent before its receive is posted"},
    {"pending-limit", run_pending_request_limit, "the limit on requests that await an accept"},
    {"request-limit", run_outstanding_request_limit,
     "requests to an unresponsive peer, with connect_time S"},
    {"peer-limit", run_peer_limit, "the limit on peer IAs"},
    {"close-timeouts", run_close_timeouts, "a disconnect and a close while the peer is stopped"},
    {"fd-limits", run_fd_limits, "the descriptors of an IA, a qualifier and a local peer"},
});

void run(const std::string& name) {
  for (const Scenario& scenario : scenarios) {
    if (scenario.name != name) continue;
    std::println("{}, seed {}", name, settings.seed);
    return scenario.run();
  }
  fail<UsageError>("there is no scenario '{}'", name);
}

}  // namespace

int main(int argc, char** argv) {
  std::string usage = "--run SCENARIO [OPTION]...\nOne stress scenario, for scripts/stress.\n";
  for (const Scenario& scenario : scenarios) {
    usage += std::format("\n  {:14} {}", scenario.name, scenario.help);
  }
  std::string name;
  CommandLine line{usage};
  line.add_text("run", "SCENARIO", name, "what to run");
  line.add_number("processes,p", settings.processes, 1, 100'000, "P");
  line.add_number("count,n", settings.count, 1, 1'000'000, "N");
  line.add_number("seconds,s", settings.seconds, 1, 90, "S");
  line.add_number("slack", settings.slack_seconds, 0, 90,
                  "seconds to add to limits, on a loaded machine");
  line.add_number("hang-timeout", settings.hang_timeout_seconds, 1, 1000,
                  "seconds without progress after which a scenario fails");
  line.add_number("seed", settings.seed, 0, UINT32_MAX, "for sizes, orders and delays");
  line.add_flag("breaks", settings.expects_break, "the outage outlasts the keep-alive");
  line.add_text("entry", "NAME", settings.entry, "the entry of dat.conf");
  line.add_text("path", "PATH", settings.path, "the data path that connections must use");
  line.add_text("netns", "FILE", settings.remote_netns,
                "isolates one end in this network namespace");
  line.add_text("confine", "HOW", settings.confinement,
                "isolates one end: user, namespaces, unmapped, no-memfd, no-membarrier");
  return line.run(argc, argv, [&] { run(name); });
}
