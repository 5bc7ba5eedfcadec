// crowd: the cost to one IA of many peers and many threads. All IAs are in this one process.

#include <chrono>
#include <deque>
#include <future>
#include <print>
#include <thread>
#include <vector>

#include "tools/support/command_line.h"
#include "tools/support/objects.h"

namespace {

using namespace dapple::tool;
using namespace std::chrono_literals;
using CrowdClock = std::chrono::steady_clock;

constexpr int writes_in_flight = 32;

/// One end of a connection, with queues and memory of its own.
struct ConnectionEnd {
  explicit ConnectionEnd(const Adapter& adapter)
      : transfers{adapter, writes_in_flight, DAT_EVD_DTO_FLAG, WaitMode::poll},
        connections{adapter, 2, DAT_EVD_CONNECTION_FLAG},
        memory{adapter, 8},
        endpoint{adapter, transfers, transfers, connections, {.requests = writes_in_flight}} {}

  EventQueue transfers;
  EventQueue connections;
  Buffer memory;
  Endpoint endpoint;
};

/// An IA that others connect to.
struct Hub {
  explicit Hub(const std::string& provider) : adapter{provider} {}

  /// Connects `remote_end`, and returns the hub's end.
  ConnectionEnd& accept_connection(const ConnectionEnd& remote_end) {
    ConnectionEnd& local_end = ends.emplace_back(adapter);
    remote_end.endpoint.connect(adapter.address(), listener.qualifier);
    local_end.endpoint.accept({requests.expect(DAT_CONNECTION_REQUEST_EVENT), false});
    remote_end.connections.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
    local_end.connections.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
    return local_end;
  }

  Adapter adapter;
  EventQueue requests{adapter, 2, DAT_EVD_CR_FLAG};
  Listener listener{adapter, requests, 0};
  std::deque<ConnectionEnd> ends;
};

/// Repeats `batch` for `duration`, and returns the repetitions per second.
double measure_rate(std::chrono::milliseconds duration, auto batch) {
  const auto start = CrowdClock::now();
  long count = 0;
  for (; CrowdClock::now() - start < duration; ++count) batch();
  return static_cast<double>(count) /
         std::chrono::duration<double>{CrowdClock::now() - start}.count();
}

void time_empty_polls(const std::string& provider, int peers, std::chrono::milliseconds duration) {
  Hub hub{provider};
  std::deque<Adapter> adapters;
  std::deque<ConnectionEnd> remote_ends;
  for (int i = 0; i < peers; ++i)
    hub.accept_connection(remote_ends.emplace_back(adapters.emplace_back(provider)));
  constexpr int polls = 1000;
  DAT_EVENT event;
  const double rate = measure_rate(duration, [&] {
    for (int i = 0; i < polls; ++i) hub.ends.front().transfers.try_dequeue(event);
  });
  std::println("{} idle peers: {:.1f} ns for an empty poll", peers, 1e9 / rate / polls);
}

/// Both ends are on one IA, so the threads do all the work, and need no other core for it.
void time_threads(const std::string& provider, int threads, std::chrono::milliseconds duration) {
  Hub hub{provider};
  std::deque<ConnectionEnd> targets;
  for (int i = 0; i < threads; ++i) hub.accept_connection(targets.emplace_back(hub.adapter));
  std::vector<std::future<double>> rates;
  rates.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    rates.push_back(std::async(std::launch::async, [&, i] {
      const ConnectionEnd& source = hub.ends[i];
      DAT_EVENT event;
      return measure_rate(duration, [&] {
        for (int n = 0; n < writes_in_flight; ++n) {
          source.endpoint.write(source.memory.local(), targets[i].memory.remote(), 0);
        }
        for (int n = 0; n < writes_in_flight; ++n) {
          source.transfers.wait(event);
          get_completion(event, "a write");
        }
      });
    }));
  }
  double total = 0;
  for (auto& rate : rates) total += rate.get() * writes_in_flight;
  std::println("{} threads: {:.2f} million writes a second in all", threads, total / 1e6);
}

}  // namespace

int main(int argc, char** argv) {
  std::string provider = "dapple-lo";
  int peers = 1;
  int threads = 0;
  std::chrono::milliseconds duration{500};
  CommandLine line{
      "[OPTION]...\nTimes an empty poll among idle peers, or threads that share an IA."};
  line.add_text("provider,P", "NAME", provider, "dat.conf entry (dapple-lo)");
  line.add_number("peers", peers, 1, 4096, "idle peers, each an IA with 8 descriptors (1)");
  line.add_number("threads", threads, 1, 64, "instead, threads that each stream 8-byte writes");
  line.add_number("time", duration, 1, 10'000, "milliseconds to measure (500)");
  return line.run(argc, argv, [&] {
    threads != 0 ? time_threads(provider, threads, duration)
                 : time_empty_polls(provider, peers, duration);
  });
}
