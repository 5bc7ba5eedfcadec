// Opening, forking, freeing and closing, within one process.
#include <array>
#include <fstream>
#include <mutex>
#include <print>
#include <random>
#include <thread>
#include <vector>

#include "test/stress/fixture.h"
#include "test/stress/scenarios.h"

namespace dapple::stress {
namespace {

void fork_during_transfer(const Node& sender, std::uint64_t seed) {
  const Node receiver;
  const Listener listener{receiver.adapter, receiver.events, qualifier};
  const Buffer source{sender.adapter, mib};
  const Buffer destination{receiver.adapter, mib};
  const Endpoint active = sender.create_endpoint();
  const Endpoint passive = receiver.create_endpoint();
  connect_pair(sender, active, receiver, passive);
  fill_pattern(source.bytes(), seed);
  passive.receive(destination.local(), 0);
  active.send(source.local(), 0);
  ChildProcesses children;
  children.start([] {
    std::ofstream file{"child.txt"};
    require(!(file << std::string(100'000, 'x') << std::flush).fail(), "cannot write a file");
  });
  get_completion(sender.wait_for_event(), "the send");
  get_completion(receiver.wait_for_event(), "the receive");
  verify_pattern(destination.bytes(), seed, "the message");
  children.join();
}

/// 32 active and 32 passive endpoints on two IAs, which any thread may use, disconnect or replace.
class RaceFixture {
 public:
  explicit RaceFixture(std::size_t calls) : pending_counts_(2 * calls + 1) {}

  void make_random_call(std::mt19937_64& random) {
    Host& host = hosts_.at(random() % 2);
    const std::uint64_t slot_index = random() % host.slots.size();
    const std::uint64_t choice = random() % 100;
    if (choice < 30) {
      // Waits for one event, and then dequeues any others.
      process_events(host, 100us);
      return;
    }
    Slot& slot = host.slots.at(slot_index);
    const std::scoped_lock lock{slot.mutex};
    if (!slot.endpoint) {
      if (&host != hosts_.data()) return;
      replace_endpoint(host, slot);
      return slot.endpoint->connect(hosts_[1].node.adapter.address(), qualifier,
                                    to_private_data(slot_index));
    }
    if (choice < 94) return post(host, slot, choice, random() % max_size);
    if (choice < 97) return disconnect(slot, choice == 94);
    slot.endpoint.reset();
  }

  /// Ends every connection, and waits for each outstanding post to complete.
  void drain_completions() {
    const auto all_completed = [&] {
      bool all = true;
      for (Host& host : hosts_) {
        process_events(host, 1ms);
        for (Slot& slot : host.slots) {
          if (slot.endpoint) disconnect(slot, false);
          all &= !slot.endpoint || pending_counts_[slot.number] == 0;
        }
      }
      return all;
    };
    ChildProcesses{}.wait_until("the last completions", all_completed, 30s);
    std::println("{} endpoints, {} transfers done, {} flushed", endpoint_count_.load(),
                 success_count_.load(), flushed_count_.load());
    require(success_count_ > 0 && flushed_count_ > 0, "no transfer succeeded, or none was flushed");
  }

 private:
  static constexpr std::size_t max_size = 32 * kib;
  static constexpr int depth = 8;

  struct Slot {
    std::mutex mutex;
    std::optional<Endpoint> endpoint;
    std::size_t number = 0;
  };
  struct Host {
    Node node;
    Buffer buffer{node.adapter, 2 * max_size};
    std::array<Slot, 32> slots;
  };

  void replace_endpoint(const Host& host, Slot& slot) {
    slot.endpoint.emplace(host.node.create_endpoint(depth));
    slot.number = ++endpoint_count_;
  }

  /// The peer also changes an endpoint's state, so any call may fail with DAT_INVALID_STATE.
  static bool is_accepted(DAT_RETURN code, const char* call) {
    const DAT_RETURN type = DAT_GET_TYPE(code);
    if (type == DAT_INVALID_STATE || type == DAT_INSUFFICIENT_RESOURCES) return false;
    check(code, call);
    return true;
  }

  static void disconnect(const Slot& slot, bool graceful) {
    is_accepted(dat_ep_disconnect(slot.endpoint->get(),
                                  graceful ? DAT_CLOSE_GRACEFUL_FLAG : DAT_CLOSE_ABRUPT_FLAG),
                "dat_ep_disconnect");
  }

  void post(const Host& host, const Slot& slot, std::uint64_t choice, std::size_t size) {
    DAT_EP_HANDLE ep = slot.endpoint->get();
    const DAT_RMR_TRIPLET remote = hosts_.at(&host == hosts_.data() ? 1 : 0).buffer.remote();
    DAT_LMR_TRIPLET local = host.buffer.local(max_size, choice < 55 ? max_size : size);
    const DAT_DTO_COOKIE cookie = make_cookie(slot.number);
    constexpr auto flags = DAT_COMPLETION_DEFAULT_FLAG;
    ++pending_counts_.at(slot.number);
    const DAT_RETURN code = choice < 55   ? dat_ep_post_recv(ep, 1, &local, cookie, flags)
                            : choice < 70 ? dat_ep_post_send(ep, 1, &local, cookie, flags)
                            : choice < 82
                                ? dat_ep_post_rdma_write(ep, 1, &local, cookie, &remote, flags)
                                : dat_ep_post_rdma_read(ep, 1, &local, cookie, &remote, flags);
    if (!is_accepted(code, "a post")) --pending_counts_[slot.number];
  }

  void process_events(Host& host, Seconds timeout) {
    for (DAT_EVENT event{}; host.node.try_wait(event, timeout); timeout = 0s) {
      if (event.event_number == DAT_CONNECTION_REQUEST_EVENT) {
        const ConnectionRequest request{event, false};
        Slot& slot = host.slots.at(parse_private_data(request.data));
        const std::scoped_lock lock{slot.mutex};
        replace_endpoint(host, slot);
        slot.endpoint->accept(request);
      } else if (event.event_number == DAT_DTO_COMPLETION_EVENT) {
        const auto& data = event.event_data.dto_completion_event_data;
        require(--pending_counts_.at(data.user_cookie.as_64) >= 0, "a post completed twice");
        ++(data.status == DAT_DTO_SUCCESS ? success_count_ : flushed_count_);
      }
    }
  }

  std::array<Host, 2> hosts_;
  Listener listener_{hosts_[1].node.adapter, hosts_[1].node.events, qualifier};
  std::vector<std::atomic<int>> pending_counts_;
  std::atomic<std::size_t> endpoint_count_ = 0;
  std::atomic<long> success_count_ = 0;
  std::atomic<long> flushed_count_ = 0;
};

}  // namespace

void run_open_fork_close() {
  set_fd_limit(50);
  const ResourceUsage before = ResourceUsage::measure();
  for (int cycle = 0; cycle < settings.count; ++cycle) {
    // libdat2 loads the provider for the first IA, and unloads it after the last.
    const Node node;
    if (cycle % 10 == 0) fork_during_transfer(node, settings.seed + cycle);
  }
  before.require_unchanged("after the last close");
}

void run_teardown_races() {
  constexpr int thread_count = 4;
  auto fixture = std::make_unique<RaceFixture>(settings.count);
  std::vector<std::jthread> threads;
  threads.reserve(thread_count);
  for (int number = 0; number < thread_count; ++number) {
    threads.emplace_back([&, number] {
      std::mt19937_64 random{settings.seed * thread_count + number};
      try {
        for (int call = 0; call < settings.count / thread_count; ++call)
          fixture->make_random_call(random);
      } catch (const std::exception& error) {
        print_error(error.what());
        std::_Exit(EXIT_FAILURE);
      }
    });
  }
  threads.clear();
  fixture->drain_completions();

  // The first intervals may include the remaining work.
  double percent = 100;
  for (int window = 0; window < 10 && percent >= 1; ++window) {
    const double before = get_cpu_seconds();
    sleep_for(2s);
    percent = (get_cpu_seconds() - before) / 2 * 100;
  }
  const auto start = Clock::now();
  fixture.reset();
  const double close_time = get_seconds_since(start);
  std::println("idle at {:.2f}% of a core; closed in {:.2f} s", percent, close_time);
  require(percent < 1 && close_time < 2 + settings.slack_seconds,
          "the idle CPU use exceeds 1%, or the close took longer than 2 s");
}

}  // namespace dapple::stress
