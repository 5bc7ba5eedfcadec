// dapple-perf: parses the command line into a list of measurements, and finds the peer.
#include <sched.h>

#include <algorithm>
#include <print>
#include <sstream>

#include "tools/perf/benchmark.h"
#include "tools/perf/output.h"
#include "tools/support/command_line.h"
#include "tools/support/processes.h"

namespace dapple::perf {
namespace {

using tool::UsageError;

struct Settings {
  BenchmarkConfig common;
  RunLength run_length;
  std::string tests = "latency,rate,bandwidth";
  std::string operations = "send,write,read";
  std::string wait_mode = "poll";
  std::string sizes;
  std::string cpus;
  std::string provider;
  std::string host;
  std::uint16_t port = 15829;
  std::chrono::seconds timeout{120};
  bool server = false;
  bool json = false;
};

void declare_flags(tool::CommandLine& line, Settings& settings) {
  BenchmarkConfig& config = settings.common;
  line.add_text("provider,P", "NAME", settings.provider,
                "dat.conf entry (dapple-lo; with --server or --host, dapple)");
  line.add_text("test,t", "LIST", settings.tests,
                "latency, rate, bandwidth (the default three), connect, register, open");
  line.add_text("op,o", "LIST", settings.operations,
                "send, write, read (the default three), write-imm, fetch-add, cmp-swap, ud");
  line.add_text("size,b", "LIST", settings.sizes,
                "sizes such as 8,4K, or 1:4M to double from one to the other (8; for bandwidth and "
                "register 64K,1M)");
  line.add_number("window,w", config.window, 1, max_window,
                  "operations in flight, except for latency (32)");
  line.add_number("time", settings.run_length.time, 1, 60'000,
                  "milliseconds for each result (500)");
  line.add_number("iterations,n", settings.run_length.iterations, 1, 1ULL << 40,
                  "operations for each result, instead of a time");
  line.add_text("wait", "HOW", settings.wait_mode, "poll (default), evd for dat_evd_wait, or cno");
  line.add_flag("srq", config.srq, "receive through a shared receive queue");
  line.add_number("segments", config.segments, 1, max_segments, "entries in each scatter list (1)");
  line.add_number("offset", config.offset, 0, max_offset, "misalign the buffers by N bytes (0)");
  line.add_flag("both", config.is_bidirectional, "stream in both directions, and report the sum");
  line.add_number("cold", config.pool_size, 0, max_pool_size,
                  "cycle through N bytes of buffers, such as 256M");
  line.add_flag("passive", config.passive,
                "the target of a write, read or atomic makes no DAT call");
  line.add_flag("sliding", config.sliding, "post one for each completion, instead of in bursts");
  line.add_number("compute", config.compute_us, 0, max_compute_us,
                  "the target of a one-sided stream computes for N microseconds between polls (0)");
  line.add_number("idle", config.idle_connection_count, 0, max_idle_connection_count,
                  "keep N more idle connections (0)");
  line.add_flag("check", config.check, "check the data; the results then include that work");
  line.add_flag("json", settings.json, "print JSON instead of a table");
  line.add_flag("server,s", settings.server, "wait for one client, which chooses the measurements");
  line.add_text("host,h", "HOST", settings.host, "measure against the server on HOST");
  line.add_number("port", settings.port, 1, 65535, "the server's TCP port (15829)");
  line.add_text("cpus", "A,B", settings.cpus,
                "pin the client to CPU A and the server to B (on one host, the first two)");
  line.add_number("timeout", settings.timeout, 0, 86400,
                  "fail after N seconds without progress; 0 waits for ever (120)");
}

std::vector<std::string> split(const std::string& list, char separator = ',') {
  std::vector<std::string> words;
  std::istringstream stream{list + separator};
  for (std::string word; std::getline(stream, word, separator);) words.push_back(word);
  return words;
}

template <typename Enum>
Enum parse_choice(std::span<const std::string_view> names, const std::string& word,
                  const char* flag) {
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) tool::fail<UsageError>("{} has no choice '{}'", flag, word);
  return static_cast<Enum>(found - names.begin());
}

std::vector<std::uint64_t> parse_sizes(const std::string& list) {
  std::vector<std::uint64_t> sizes;
  for (const std::string& word : split(list)) {
    const auto colon = word.find(':');
    const auto min = tool::parse_number(word.substr(0, colon), "--size", 0, max_size);
    const auto max = colon == std::string::npos
                         ? min
                         : tool::parse_number(word.substr(colon + 1), "--size", min, max_size);
    for (auto size = min; size <= max; size = std::max<std::uint64_t>(1, 2 * size)) {
      sizes.push_back(size);
    }
  }
  return sizes;
}

std::string get_size_list(const BenchmarkConfig& config, const std::string& given) {
  if (config.test == Test::connect || config.test == Test::open) return "0";
  if (is_atomic(config.operation)) return "8";
  if (!given.empty()) return given;
  if (config.test == Test::latency || config.test == Test::rate) return "8";
  return config.is_datagram() ? "1K" : "64K,1M";
}

std::vector<BenchmarkConfig> make_configs(const Settings& settings) {
  std::vector<BenchmarkConfig> configs;
  BenchmarkConfig config = settings.common;
  config.wait_mode = parse_choice<tool::WaitMode>(wait_mode_names, settings.wait_mode, "--wait");
  for (const std::string& test : split(settings.tests)) {
    config.test = parse_choice<Test>(test_names, test, "--test");
    for (const std::string& operation :
         split(config.is_transfer() ? settings.operations : "send")) {
      config.operation = parse_choice<Operation>(operation_names, operation, "--op");
      for (const std::uint64_t size : parse_sizes(get_size_list(config, settings.sizes))) {
        config.size = size;
        config.validate();
        configs.push_back(config);
      }
    }
  }
  return configs;
}

std::vector<int> parse_cpus(const std::string& list) {
  std::vector<int> cpus;
  for (const std::string& word : split(list)) {
    cpus.push_back(static_cast<int>(tool::parse_number(word, "--cpus", 0, CPU_SETSIZE - 1)));
  }
  if (cpus.size() > 2) tool::fail<UsageError>("--cpus takes one or two CPUs");
  return cpus;
}

void run_client(const BenchmarkContext& context, const Settings& settings,
                const std::vector<BenchmarkConfig>& configs) {
  std::vector<Result> results;
  if (!settings.json) print_table_heading();
  for (const BenchmarkConfig& config : configs) {
    results.push_back(measure(context, config, settings.run_length));
    if (!settings.json) print_table_row(results.back());
  }
  stop_server(context);
  if (settings.json) print_json(settings.provider, results);
}

tool::Socket wait_for_client(std::uint16_t port) {
  const auto listener = tool::Socket::listen(port);
  std::println("Waiting for a client on TCP port {}", port);
  for (;;) {
    if (auto client = listener.accept(std::chrono::seconds{1})) return std::move(*client);
  }
}

void run_between_hosts(const Settings& settings, const std::vector<BenchmarkConfig>& configs) {
  if (!settings.cpus.empty()) {
    const std::vector<int> cpus = parse_cpus(settings.cpus);
    tool::pin_to_cpu(settings.server ? cpus.back() : cpus.front());
  }
  tool::watchdog::start(settings.timeout);
  const tool::Adapter adapter{settings.provider};
  tool::watchdog::begin("waiting for the peer");
  if (settings.server) return run_server({adapter, Control{wait_for_client(settings.port), false}});
  run_client({adapter, Control{tool::Socket::connect(settings.host, settings.port), true}},
             settings, configs);
}

void run_on_one_host(const Settings& settings, const std::vector<BenchmarkConfig>& configs) {
  const auto cpus = settings.cpus.empty() ? tool::get_default_cpus() : parse_cpus(settings.cpus);
  tool::run_with_peer([&](tool::Socket socket, pid_t /*peer*/, bool is_client) {
    tool::pin_to_cpu(is_client ? cpus.front() : cpus.back());
    tool::watchdog::start(settings.timeout);
    // The server starts only once the client has opened, so a bad provider is reported once.
    if (!is_client && !socket.wait_until_readable()) return;
    const tool::Adapter adapter{settings.provider};
    const Control control{std::move(socket), is_client};
    is_client ? run_client({adapter, control}, settings, configs) : run_server({adapter, control});
  });
}

void run(Settings settings) {
  if (settings.server && !settings.host.empty()) {
    tool::fail<UsageError>("--server and --host exclude each other");
  }
  const std::vector<BenchmarkConfig> configs = make_configs(settings);
  const bool one_host = !settings.server && settings.host.empty();
  if (settings.provider.empty()) settings.provider = one_host ? "dapple-lo" : "dapple";
  one_host ? run_on_one_host(settings, configs) : run_between_hosts(settings, configs);
}

}  // namespace
}  // namespace dapple::perf

int main(int argc, char** argv) {
  dapple::perf::Settings settings;
  dapple::tool::CommandLine line{
      "[OPTION]...\nMeasures a DAT provider, between two processes on this host or between a "
      "--server and a --host client."};
  dapple::perf::declare_flags(line, settings);
  return line.run(argc, argv, [&] { dapple::perf::run(settings); });
}
