// Many connections, or many processes.
#include <algorithm>
#include <array>
#include <map>
#include <print>

#include "test/stress/fixture.h"
#include "test/stress/scenarios.h"

namespace dapple::stress {
namespace {

constexpr int max_rank_count = 256;

struct Job {
  explicit Job(int ranks) : barrier{ranks} {}

  Barrier barrier;
  std::array<Address, max_rank_count> addresses;
  std::array<long, max_rank_count> ring_bytes{};
};

/// A listening node whose connections are each known by a number, which the active side sends as
/// private data. The passive side replies with its complement. A duplicate or misordered event
/// fails.
class Rank {
 public:
  Rank() = default;
  /// Returns once every rank listens.
  Rank(Job& job, int number) : listener_{std::in_place, node.adapter, node.events, qualifier} {
    job.addresses.at(number) = node.adapter.address();
    job.barrier.wait();
  }

  void connect(const Address& to, std::uint64_t identity) {
    add_connection(identity, true).connect(to, qualifier, to_private_data(identity));
  }
  void disconnect_all() {
    for (const auto& [handle, connection] : connections) connection.endpoint.disconnect();
  }
  /// Handles events until the count is reached.
  void run_until(const long& count, long target) {
    while (count < target) handle_event(node.wait_for_event());
  }

  struct Connection {
    Endpoint endpoint;
    std::uint64_t identity;
    bool active;
    bool established = false;
  };

  Node node;
  std::map<DAT_EP_HANDLE, Connection> connections;
  long established = 0;
  long disconnected = 0;
  long completed = 0;

 private:
  const Endpoint& add_connection(std::uint64_t identity, bool active) {
    Endpoint endpoint = node.create_endpoint();
    DAT_EP_HANDLE handle = endpoint.get();
    return connections.emplace(handle, Connection{std::move(endpoint), identity, active})
        .first->second.endpoint;
  }

  void handle_event(const DAT_EVENT& event) {
    if (event.event_number == DAT_CONNECTION_REQUEST_EVENT) {
      const ConnectionRequest request{event, false};
      const std::uint64_t identity = parse_private_data(request.data);
      return add_connection(identity, false).accept(request, to_private_data(~identity));
    }
    const auto found = connections.find(get_endpoint(event));
    require(found != connections.end(), "{} for an endpoint that has been freed",
            get_event_name(event.event_number));
    Connection& connection = found->second;
    if (event.event_number == DAT_DTO_COMPLETION_EVENT) {
      get_completion(event, "a transfer");
      ++completed;
    } else if (std::exchange(connection.established, true)) {
      require_event(event, DAT_CONNECTION_EVENT_DISCONNECTED);
      connections.erase(found);
      ++disconnected;
    } else {
      require_event(event, DAT_CONNECTION_EVENT_ESTABLISHED);
      require(
          !connection.active || parse_private_data(get_private_data(event)) == ~connection.identity,
          "the reply belongs to another connection");
      require_data_path(connection.endpoint.get());
      ++established;
    }
  }

  std::optional<Listener> listener_;
};

void require_identities(const Rank& rank, const std::multiset<std::uint64_t>& expected) {
  std::multiset<std::uint64_t> actual;
  for (const auto& [handle, connection] : rank.connections) actual.insert(connection.identity);
  require(actual == expected, "the {} connections are not the {} expected", actual.size(),
          expected.size());
}

void run_ranks(int ranks, const std::function<void(Job&, int number)>& work) {
  require(ranks <= max_rank_count, "at most {} processes", max_rank_count);
  Job& job = make_shared_object<Job>(ranks);
  ChildProcesses children;
  for (int number = 0; number < ranks; ++number) children.start([&] { work(job, number); });
  children.join();
}

void connect_and_disconnect(Rank& rank, const Address& to) {
  rank.connect(to, 0);
  rank.run_until(rank.established, rank.established + 1);
  rank.disconnect_all();
  rank.run_until(rank.disconnected, rank.established);
}

}  // namespace

void run_many_to_one() {
  const int count_per_client = settings.count;
  const long total = long{settings.processes} * count_per_client;
  run_ranks(settings.processes + 1, [&](Job& job, int number) {
    Rank rank{job, number};
    const auto start = Clock::now();
    if (number == 0) {
      rank.run_until(rank.established, total);
      const double elapsed = get_seconds_since(start);
      std::println("{} connections in {:.2f} s", total, elapsed);
      require(elapsed < 60, "the connections took longer than 60 s");
      rank.node.expect_no_event();
      std::multiset<std::uint64_t> all;
      for (long i = 0; i < total; ++i) all.insert(i);
      require_identities(rank, all);
    } else {
      for (int i = 0; i < count_per_client; ++i)
        rank.connect(job.addresses[0], (number - 1) * count_per_client + i);
      rank.run_until(rank.established, count_per_client);
    }
    job.barrier.wait();
    if (number != 0) rank.disconnect_all();
    rank.run_until(rank.disconnected, rank.established);
    rank.node.expect_no_event();
  });
}

void run_all_to_all() {
  const int ranks = settings.processes;
  run_ranks(ranks, [&](Job& job, int rank_index) {
    Rank rank{job, rank_index};
    for (long round = 1; round <= settings.count; ++round) {
      const auto identity = [&](int from, int to) { return (round * ranks + from) * ranks + to; };
      std::multiset<std::uint64_t> expected;
      for (int other = 0; other < ranks; ++other) {
        if (other == rank_index) continue;
        rank.connect(job.addresses.at(other), identity(rank_index, other));
        expected.insert(identity(rank_index, other));
        expected.insert(identity(other, rank_index));
      }
      rank.run_until(rank.established, round * 2 * (ranks - 1));
      require_identities(rank, expected);
      job.barrier.wait();
      rank.disconnect_all();
      rank.run_until(rank.disconnected, rank.established);
      job.barrier.wait();
    }
    rank.node.expect_no_event();
  });
}

void run_client_churn() {
  constexpr int concurrent_count = 8;
  const long clients = settings.processes;
  Job& job = make_shared_object<Job>(2);
  ChildProcesses children;
  children.start([&] {
    Rank rank{job, 0};
    const ResourceUsage before = ResourceUsage::measure();
    job.barrier.wait();
    rank.run_until(rank.disconnected, std::min(500L, clients / 10));
    const long warm_resident_bytes = get_resident_bytes();
    rank.run_until(rank.disconnected, clients + settings.count);
    const long growth_bytes = get_resident_bytes() - warm_resident_bytes;
    std::println("the listener grew by {} KiB", growth_bytes / 1024);
    require(growth_bytes < long{8 * mib}, "the listener grew by more than 8 MiB");
    before.require_unchanged("after the last client");
    rank.node.expect_no_event();
  });
  job.barrier.wait();
  job.barrier.wait();
  for (long client = 0; client <= clients; ++client) {
    children.join(client < clients ? concurrent_count : 1);
    children.start([&] {
      Rank rank;
      for (int i = 0; i < (client < clients ? 1 : settings.count); ++i) {
        connect_and_disconnect(rank, job.addresses[0]);
      }
    });
  }
  children.join();
}

void run_address_exchanges() {
  const auto create_ud_endpoint = [](const Node& node) {
    return Endpoint{node.adapter, node.events, node.events, node.events, {.datagram = true}};
  };
  const Node node;
  const Endpoint server_ep = create_ud_endpoint(node);
  const auto resolve = [&](int peers) {
    for (int i = 0; i < peers; ++i) {
      const Node peer;
      const Listener listener{peer.adapter, peer.events, qualifier};
      const Endpoint peer_ep = create_ud_endpoint(peer);
      server_ep.connect(peer.adapter.address(), qualifier);
      peer_ep.accept({peer.wait_for_event(), true});
      node.expect(get_established_event_number(true));
      peer.expect(get_established_event_number(true));
    }
  };
  resolve(300);
  const long warm_resident_bytes = get_resident_bytes();
  resolve(settings.count);
  const long bytes_per_peer = (get_resident_bytes() - warm_resident_bytes) / settings.count;
  std::println("{} bytes for each peer", bytes_per_peer);
  require(bytes_per_peer < long{2 * kib}, "the memory for each peer exceeds 2 KiB");
}

void run_idle_connections() {
  constexpr long batch_size = 1000;
  const long total = settings.count;
  run_ranks(2, [&](Job& job, int number) {
    Rank rank{job, number};
    const long before = get_resident_bytes();
    while (rank.established < total) {
      const long target = std::min(total, rank.established + batch_size);
      for (long i = rank.established; number == 1 && i < target; ++i)
        rank.connect(job.addresses[0], i);
      rank.run_until(rank.established, target);
    }
    // The queues of one entry each, and this program's own records, count against the provider.
    const long bytes_per_connection = (get_resident_bytes() - before) / total;
    std::println("{} connections of {} bytes at the {}", total, bytes_per_connection,
                 number == 0 ? "listener" : "client");
    require(bytes_per_connection <= long{2 * kib}, "the memory for each connection exceeds 2 KiB");
    job.barrier.wait();
    for (const auto& [handle, connection] : rank.connections) {
      number == 0 ? connection.endpoint.receive({}, 0) : connection.endpoint.send({}, 0);
    }
    rank.run_until(rank.completed, total);
    job.barrier.wait();
  });
}

void run_resident_rings() {
  constexpr std::size_t message_size = 768 * kib;
  const int ranks = settings.processes;
  run_ranks(ranks, [&](Job& job, int rank_index) {
    Rank rank{job, rank_index};
    const Buffer source{rank.node.adapter, message_size};
    const Buffer destination{rank.node.adapter, message_size};
    for (int other = 0; other < rank_index; ++other)
      rank.connect(job.addresses.at(other), rank_index * ranks + other);
    rank.run_until(rank.established, ranks - 1);
    std::map<std::uint64_t, const Endpoint*> endpoints_by_identity;
    for (const auto& [handle, connection] : rank.connections) {
      connection.endpoint.receive(destination.local(), 0);
      endpoints_by_identity[connection.identity] = &connection.endpoint;
    }
    job.barrier.wait();
    // Every rank sends to the same ranks first, so that all their incoming rings could grow.
    for (const auto& [identity, endpoint] : endpoints_by_identity)
      endpoint->send(source.local(), 0);
    rank.run_until(rank.completed, 2L * (ranks - 1));
    job.ring_bytes.at(rank_index) = get_resident_ring_bytes();
    job.barrier.wait();
    if (rank_index != 0) return;
    const long max_bytes = std::ranges::max(job.ring_bytes);
    std::println("at most {} KiB of rings in a process", max_bytes / 1024);
    require(max_bytes > 0 && max_bytes <= long{16 * mib},
            "the resident size of the rings is zero or exceeds 16 MiB");
  });
}

}  // namespace dapple::stress
