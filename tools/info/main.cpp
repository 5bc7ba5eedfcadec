// dapple-info: shows what Dapple finds on this host, checks the registry, probes peers,
// inspects running processes, and summarizes jobs.

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/strings.h"
#include "tools/info/binary.h"
#include "tools/info/check.h"
#include "tools/info/inspection.h"
#include "tools/info/overview.h"
#include "tools/info/peer.h"
#include "tools/info/self_test.h"
#include "tools/info/summary.h"
#include "tools/support/command_line.h"

namespace dapple::info {
namespace {

/// The command line. A string is empty, and a number without a default is 0, unless it was given.
struct Arguments {
  bool check = false;
  bool options = false;
  bool self_test = false;
  bool json = false;
  pid_t pid = 0;
  std::string binary;
  std::string resolve;
  std::string ping;
  std::string listen;
  std::string entry;
  std::string registry;
  std::string against;
  SummaryRequest summary;
  unsigned serve_port = 0;
  unsigned ping_count = 5;
  unsigned timeout_seconds = 10;
};

void declare_flags(tool::CommandLine& line, Arguments& arguments) {
  line.add_section("Actions");
  line.add_flag("check", arguments.check,
                "try each registry entry and this host's limits, and explain each failure");
  line.add_text("binary", "PATH", arguments.binary,
                "say which MPI and DAT a program uses, and whether dapple-run can reach it");
  line.add_flag("options", arguments.options, "describe every option, with its value and source");
  line.add_number("pid", arguments.pid, 1, INT32_MAX,
                  "show the IAs, peers and connections of a running process", "PID");
  line.add_text("summary", "DIR", arguments.summary.directory,
                "summarize the job that ran with stats_dir=DIR");
  // An address that is pasted without quotes arrives as several arguments.
  line.add_words("resolve", "PEER", arguments.resolve,
                 "find a peer's IA address, and the host that it is on");
  line.add_words("ping", "PEER", arguments.ping,
                 "report a peer's round trip, data path and maximum packet size");
  line.add_text("listen", "QUALIFIER", arguments.listen,
                "be a peer for --ping and --resolve, until interrupted");
  line.add_flag("self-test", arguments.self_test,
                "move and compare data on each RDMA port and mode, and print a report");

  line.add_section("Options");
  line.add_text("entry,P", "NAME", arguments.entry,
                "the registry entry to use (a peer's default: Dapple's first)");
  line.add_text("registry", "FILE", arguments.registry,
                "read this and not $DAT_OVERRIDE or /etc/dat.conf");
  line.add_number("serve", arguments.serve_port, 1, UINT16_MAX,
                  "--self-test waits here for a second host", "TCP_PORT");
  line.add_text("against", "HOST:TCP_PORT", arguments.against,
                "--self-test runs against the host that serves there");
  line.add_text("plot", "FILE.svg", arguments.summary.plot_path,
                "--summary also draws the rank-to-rank traffic matrix");
  line.add_text("job", "ID", arguments.summary.job_id, "--summary takes this job, not the latest");
  line.add_number("count", arguments.ping_count, 1, 100'000,
                  "how many round trips --ping times (5)");
  line.add_number("timeout", arguments.timeout_seconds, 1, 3600,
                  "how long one response or open may take (10)", "SECONDS");
  line.add_flag("json", arguments.json, "print JSON");
}

void reject_conflicting_flags(const tool::CommandLine& line) {
  constexpr std::array actions{"check",   "binary", "options", "pid",      "summary",
                               "resolve", "ping",   "listen",  "self-test"};
  if (std::ranges::count_if(actions, [&](const char* name) { return line.is_given(name); }) > 1) {
    tool::fail<tool::UsageError>("give only one of {}", join(actions, ", ", "--{}"));
  }
  if ((line.is_given("plot") || line.is_given("job")) && !line.is_given("summary")) {
    tool::fail<tool::UsageError>("--plot and --job require --summary");
  }
  if (line.is_given("serve") + line.is_given("against") > (line.is_given("self-test") ? 1 : 0)) {
    tool::fail<tool::UsageError>(
        "--serve and --against each go with --self-test, and not with the other");
  }
}

SelfTest make_self_test(const Arguments& arguments) {
  SelfTest test;
  test.entry_only = !arguments.entry.empty();
  test.seconds = arguments.timeout_seconds;
  if (arguments.serve_port != 0) {
    test.peer_role = SelfTest::PeerRole::remote_client;
    test.tcp_port = arguments.serve_port;
  } else if (!arguments.against.empty()) {
    const PeerName peer = parse_peer(arguments.against);
    const auto* listener = std::get_if<ListenerName>(&peer);
    if (listener == nullptr || listener->qualifier > UINT16_MAX) {
      tool::fail<tool::UsageError>("--against takes HOST:TCP_PORT, not \"{}\"", arguments.against);
    }
    test.peer_role = SelfTest::PeerRole::remote_server;
    test.host = listener->host;
    test.tcp_port = listener->qualifier;
  }
  return test;
}

void run(const tool::CommandLine& line, const Arguments& arguments) {
  reject_conflicting_flags(line);
  const unsigned seconds = arguments.timeout_seconds;
  const std::string registry = line.is_given("registry") ? arguments.registry : get_registry_path();
  if (line.is_given("registry")) setenv("DAT_OVERRIDE", registry.c_str(), 1);
  const auto entry = [&] { return find_dapple_entry(registry, arguments.entry); };
  const auto show = [&](const Findings& report) {
    (arguments.json ? print_json : print_text)(report.tables);
    tool::flush_output();
    if (!report.failure.empty()) tool::fail("{}", report.failure);
  };

  if (arguments.check) return show(check_all(registry, arguments.entry, seconds));
  if (line.is_given("binary")) return show(inspect_binary(arguments.binary));
  if (arguments.self_test) {
    SelfTest test = make_self_test(arguments);
    test.entry = entry();
    return show(run_self_test(test));
  }
  if (line.is_given("pid")) return show(inspect_process(arguments.pid, seconds));
  if (line.is_given("summary")) {
    SummaryRequest request = arguments.summary;
    request.is_full = arguments.json;
    return show(summarize_job(request));
  }
  if (line.is_given("listen")) {
    const uint64_t qualifier = parse_qualifier(arguments.listen);
    listen_as_peer(entry(), qualifier, show);
  }
  if (line.is_given("ping")) {
    const PeerName peer = parse_peer(arguments.ping);
    return show(ping_peer(entry(), peer, arguments.ping_count, seconds));
  }
  if (line.is_given("resolve")) {
    const PeerName peer = parse_peer(arguments.resolve);
    return show(resolve_peer(entry(), peer, seconds));
  }
  const std::string instance_data = line.is_given("entry") ? entry().instance_data : "auto";
  show(arguments.options ? describe_options(instance_data)
                         : describe_host_inventory(instance_data));
}

}  // namespace
}  // namespace dapple::info

int main(int argc, char** argv) {
  dapple::info::Arguments arguments;
  dapple::tool::CommandLine line{
      "[ACTION] [OPTION]...\n"
      "With no action, lists RDMA ports, GIDs and interfaces, what auto picks and why, and the\n"
      "options in force. A PEER is HOST:QUALIFIER or any address that Dapple has printed.",
      "help,h"};
  dapple::info::declare_flags(line, arguments);
  return line.run(argc, argv, [&] { dapple::info::run(line, arguments); });
}
