// Resource exhaustion. Repeats each workload while fail-nth.c fails its first call, then its
// second, and so on.
#include <dlfcn.h>

#include <array>
#include <map>
#include <print>
#include <thread>

#include "test/stress/fail-nth.h"
#include "test/stress/fixture.h"
#include "test/stress/scenarios.h"

namespace dapple::stress {
namespace {

enum class Workload { connect, lookup, reject, datagram };
constexpr std::array workload_names{"connect", "lookup", "reject", "datagram"};

/// A failure event, which is a valid way to report a lack of resources.
struct FailureEvent : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The next event of `node`, which must have this number, unless either node reports a failure.
DAT_EVENT expect_or_failure(const Node& node, int number, const Node* other = nullptr) {
  const std::set<int> failures{DAT_CONNECTION_EVENT_NON_PEER_REJECTED,
                               DAT_CONNECTION_EVENT_UNREACHABLE,
                               DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
                               DAT_CONNECTION_EVENT_BROKEN,
                               DAT_IB_UD_CONNECTION_REJECT_EVENT,
                               DAT_IB_UD_CONNECTION_ERROR_EVENT};
  DAT_EVENT event{};
  const auto start = Clock::now();
  while (!node.try_wait(event, 5ms) && (other == nullptr || !other->try_wait(event, 0s))) {
    require(get_seconds_since(start) < 20, "no {} and no failure", get_event_name(number));
  }
  if (event.event_number == DAT_DTO_COMPLETION_EVENT &&
      event.event_data.dto_completion_event_data.status != DAT_DTO_SUCCESS) {
    return expect_or_failure(node, DAT_CONNECTION_EVENT_BROKEN);
  }
  if (failures.contains(event.event_number)) throw FailureEvent{get_event_name(event.event_number)};
  require_event(event, number);
  return event;
}

void exchange_data(const Node& client, const Endpoint& active, const Node& server,
                   const Endpoint& passive) {
  constexpr std::size_t size = 5000;
  const Buffer source{client.adapter, size};
  const Buffer destination{server.adapter, size};
  fill_pattern(source.bytes(), 1);
  passive.receive(destination.local(), 0);
  active.send(source.local(), 0);
  expect_or_failure(client, DAT_DTO_COMPLETION_EVENT);
  expect_or_failure(server, DAT_DTO_COMPLETION_EVENT);
  fill_pattern(source.bytes(), 2);
  active.read(source.local(), destination.remote(), 0);
  expect_or_failure(client, DAT_DTO_COMPLETION_EVENT);
  verify_pattern(source.bytes(), 1, "what was sent and read back");
}

/// `arm` is called at the point from which calls are counted.
void run_workload(Workload workload, const std::function<void()>& arm) {
  constexpr std::uint64_t request_data = 7;
  constexpr std::uint64_t reply_data = 11;
  if (workload == Workload::connect) arm();
  const Node client;
  const Node server;
  const Listener listener{server.adapter, server.events, qualifier};
  if (workload != Workload::connect) arm();
  const bool datagram = workload == Workload::datagram;
  const EndpointConfig config{.message_size = datagram ? 256 : mib, .datagram = datagram};
  const Endpoint active{client.adapter, client.events, client.events, client.events, config};
  const Endpoint passive{server.adapter, server.events, server.events, server.events, config};

  active.connect(workload == Workload::lookup ? get_loopback_address() : server.adapter.address(),
                 qualifier, to_private_data(request_data));
  const ConnectionRequest request{
      expect_or_failure(server, get_request_event_number(datagram), &client), datagram};
  require(parse_private_data(request.data) == request_data, "the request's private data is wrong");
  int outcome = get_established_event_number(datagram);
  if (workload == Workload::reject) {
    std::uint64_t data = reply_data;
    check(dat_cr_reject(request.handle, sizeof data, &data), "dat_cr_reject");
    outcome = DAT_CONNECTION_EVENT_PEER_REJECTED;
  } else {
    passive.accept(request, to_private_data(reply_data));
  }
  require(parse_private_data(get_private_data(expect_or_failure(client, outcome))) == reply_data,
          "the reply's private data is wrong");
  if (workload == Workload::reject) return;
  expect_or_failure(server, outcome);
  if (workload == Workload::connect) exchange_data(client, active, server, passive);
  if (workload != Workload::lookup) return;  // The others free their endpoints while connected.
  active.disconnect();
  expect_or_failure(client, DAT_CONNECTION_EVENT_DISCONNECTED);
  expect_or_failure(server, DAT_CONNECTION_EVENT_DISCONNECTED);
}

const FailNth& get_fault_injector() {
  const void* found = dlsym(RTLD_DEFAULT, "fail_nth");
  require(found != nullptr, "preload fail-nth.so");
  return *static_cast<const FailNth*>(found);
}

struct FaultInjectionConfig {
  Workload workload;
  long duration_ms = 0;
  bool verbs = false;
  bool checks_leaks = true;
};

/// Runs the workload with call number `nth` failing. Returns the outcome, and throws if it is
/// invalid.
std::string run_with_failure(const FaultInjectionConfig& injection, long nth) {
  try {
    run_workload(injection.workload,
                 [&] { get_fault_injector().arm(nth, injection.duration_ms, injection.verbs); });
    return "success";
  } catch (const FailureEvent& event) {
    return event.what();
  } catch (const std::runtime_error& error) {
    const std::string_view text = error.what();
    // dat_provider_init has no way to fail but to register nothing.
    const bool unregistered = !injection.checks_leaks && nth <= 10;
    for (const char* code : {"DAT_INSUFFICIENT_RESOURCES", "DAT_PROVIDER_NOT_FOUND"}) {
      if (text.contains(code) && !text.starts_with("dat_evd_wait")) return code;
      if (!unregistered) break;
    }
    throw;
  }
}

void fail_each_call(const FaultInjectionConfig& injection, const ResourceUsage& before) {
  const char* name = workload_names.at(static_cast<std::size_t>(injection.workload));
  const long initial_count = get_fault_injector().get_allocation_count();
  std::map<std::string, int> outcomes;
  for (long nth = 1;; ++nth) {
    try {
      const std::string outcome = run_with_failure(injection, nth);
      check_teardown();
      before.require_unchanged("after closing");
      require(
          !injection.checks_leaks || get_fault_injector().get_allocation_count() == initial_count,
          "{} blocks or verbs objects leaked",
          get_fault_injector().get_allocation_count() - initial_count);
      if (get_fault_injector().get_first_failed_call() == nullptr) {
        require(outcome == "success" && nth > 1, "the outcome is {}, but no call was failed",
                outcome);
        break;
      }
      ++outcomes[outcome];
    } catch (const std::exception& error) {
      const char* call = get_fault_injector().get_first_failed_call();
      fail("{}, failing call {} ({}) for {} ms: {}", name, nth, call != nullptr ? call : "none",
           injection.duration_ms, error.what());
    }
  }
  get_fault_injector().arm(0, 0, false);
  for (const auto& [outcome, count] : outcomes) {
    std::println("{}, failing for {} ms: {} x {}", name, injection.duration_ms, count, outcome);
  }
}

/// Makes enough DAT calls from a new thread for it to acquire the bias of the IA's lock. In
/// fail_each_call that depends on timing, so any memory that the bias retained would appear as an
/// occasional leak.
void check_calling_thread_retains_no_memory() {
  const long initial_count = get_fault_injector().get_allocation_count();
  {
    const Node node;
    std::jthread{[&] {
      DAT_EVENT event{};
      for (int i = 0; i < 200'000; ++i) node.events.try_dequeue(event);
    }}.join();
  }
  const long leaked_count = get_fault_injector().get_allocation_count() - initial_count;
  require(leaked_count == 0, "{} blocks leaked after a new thread polled an EVD", leaked_count);
}

}  // namespace

void run_resource_failures() {
  const ResourceUsage before = ResourceUsage::measure();
  const FaultInjectionConfig cold{.workload = Workload::connect, .checks_leaks = false};
  // Loading happens once in a process, so its few allocations get a process each.
  for (long nth = 1; nth <= 10; ++nth) {
    ChildProcesses children;
    children.start([&] {
      // libdat2 never initialises an entry a second time.
      if (run_with_failure(cold, nth) != "DAT_PROVIDER_NOT_FOUND")
        run_workload(Workload::connect, [] {});
    });
    children.join();
  }
  open_ia(settings.entry);
  fail_each_call(cold, before);
  // The last 256 freed handles of each type are kept, so memory can be counted only after those.
  for (int i = 0; i < 260; ++i) run_workload(Workload::connect, [] {});
  check_calling_thread_retains_no_memory();
  for (const long duration_ms : {0, 10}) {
    for (const Workload workload :
         {Workload::connect, Workload::lookup, Workload::reject, Workload::datagram}) {
      fail_each_call({workload, duration_ms}, before);
    }
  }
}

void run_verbs_failures() {
  const ResourceUsage before = ResourceUsage::measure();
  for (const Workload workload : {Workload::connect, Workload::datagram}) {
    get_fault_injector().arm(0, 0, /*verbs=*/true);
    fail_each_call({.workload = workload, .verbs = true}, before);
  }
}

}  // namespace dapple::stress
