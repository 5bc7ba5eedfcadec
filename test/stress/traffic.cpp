#include "test/stress/traffic.h"

#include <algorithm>
#include <climits>
#include <csignal>
#include <map>
#include <random>
#include <thread>

#include "test/stress/checked_connection.h"

namespace dapple::stress {
namespace {

/// The listener or a client. It waits for events with only the hang timeout, so a lost wake-up in
/// the provider fails the scenario.
class TrafficWorker {
 public:
  TrafficWorker(const TrafficConfig& config, SharedState& state, WorkerState& worker,
                std::uint64_t seed)
      : config_{config},
        state_{state},
        worker_{worker},
        seed_{seed},
        is_client_{&worker != &state.listener} {}
  TrafficWorker(const TrafficWorker&) = delete;
  TrafficWorker& operator=(const TrafficWorker&) = delete;
  ~TrafficWorker() {
    is_exiting_ = true;
    sem_post(&worker_.wakeup);
    wakeup_thread_.join();
  }

  void run() {
    if (!is_client_) {
      listener_.emplace(node_.adapter, node_.events, qualifier);
      state_.address = node_.adapter.address();
      state_.is_listening = true;
    }
    while (!state_.is_finished || !connections_.empty()) {
      if (is_client_) open_connections();
      const bool has_started_burst = advance_connections();
      if (DAT_EVENT event{}; unaccepted_.empty()) {
        handle_event(wait_for_event());
      } else if (config_.churn_count != 0 && !has_started_burst && node_.try_wait(event, 5ms)) {
        // The accept is delayed until just after a burst, so that its reply finds the ring full.
        handle_event(event);
      } else {
        accept_one(has_started_burst);
      }
    }
    worker_.data_packets = node_.get_counter("packets_sent") - node_.get_counter("acks_alone");
    worker_.dropped_count =
        node_.get_counter("dropped_malformed") + node_.get_counter("dropped_unknown_connection");
    if (is_client_) return;
    ChildProcesses{}.wait_until("the clients' rings to be unmapped",
                                [] { return get_resident_ring_bytes() == 0; });
  }

 private:
  /// Converts each post of the semaphore into a software event.
  void forward_wakeups() {
    DAT_EVENT event{};
    event.event_number = DAT_SOFTWARE_EVENT;
    for (sem_wait(&worker_.wakeup); !is_exiting_; sem_wait(&worker_.wakeup)) {
      dat_evd_post_se(node_.events.get(), &event);
    }
  }

  /// With churn it polls first, as an MPI library does, which keeps the progress thread idle.
  DAT_EVENT wait_for_event() {
    DAT_EVENT event{};
    const auto poll_count = config_.churn_count != 0 ? random_() % 2000 : 0;
    for (std::uint64_t i = 0; i < poll_count; ++i) {
      if (node_.events.try_dequeue(event)) return event;
    }
    return node_.wait_for_event();
  }

  CheckedConnection& add_connection(std::uint64_t seed) {
    auto connection = std::make_unique<CheckedConnection>(node_, config_, state_, seed, is_client_);
    ++worker_.open_count;
    ++created_count_;
    DAT_EP_HANDLE handle = connection->get_handle();
    return *(connections_[handle] = std::move(connection));
  }

  void open_connections() {
    const bool should_open =
        config_.churn_count != 0
            ? created_count_ < config_.churn_count
            : connections_.empty() && (generation_ != state_.generation || config_.reconnects);
    if (!should_open) return;
    generation_ = state_.generation;
    while (std::ssize(connections_) < config_.connection_count &&
           (config_.churn_count == 0 || created_count_ < config_.churn_count)) {
      seed_ += 1 << 20;
      add_connection(seed_).connect(config_.reconnects ? get_loopback_address() : state_.address);
    }
  }

  bool advance_connections() {
    const bool should_close =
        state_.is_finished || (is_client_ && generation_ != state_.generation);
    bool has_started_burst = false;
    for (const auto& [handle, connection] : connections_)
      has_started_burst |= connection->advance(should_close);
    return has_started_burst;
  }

  void accept_one(bool is_after_burst) {
    // The peer empties the ring while all threads of this process are stopped, as if preempted. The
    // parent resumes it.
    if (is_after_burst) raise(SIGSTOP);
    const auto& [connection, request] = unaccepted_.back();
    connection->accept(request);
    unaccepted_.pop_back();
    if (config_.listens_once) listener_.reset();
    ++worker_.request_count;
  }

  void handle_event(const DAT_EVENT& event) {
    if (event.event_number == DAT_SOFTWARE_EVENT) return;
    if (event.event_number == DAT_CONNECTION_REQUEST_EVENT) {
      const ConnectionRequest request{event, false};
      unaccepted_.emplace_back(&add_connection(CheckedConnection::parse(request.data).seed),
                               request);
      return;
    }
    const auto found = connections_.find(get_endpoint(event));
    require(found != connections_.end(), "{} for an endpoint that has been freed",
            get_event_name(event.event_number));
    CheckedConnection& connection = *found->second;
    if (event.event_number == DAT_CONNECTION_EVENT_ESTABLISHED) {
      connection.on_established(event);
      initial_resident_bytes_ = get_resident_bytes();
      ++worker_.connected_count;
      return;
    }
    if (event.event_number == DAT_DTO_COMPLETION_EVENT) {
      connection.on_completion(event.event_data.dto_completion_event_data);
    } else {
      on_final_event(connection, event);
    }
    // A post that was made just after the disconnect is flushed after the final event.
    if (!connection.has_outstanding_posts() && ended_.erase(&connection) != 0) {
      worker_.connected_count -= connection.is_established() ? 1 : 0;
      connections_.erase(found);
      --worker_.open_count;
    }
  }

  void on_final_event(const CheckedConnection& connection, const DAT_EVENT& event) {
    require(ended_.insert(&connection).second, "a connection had two final events");
    worker_.growth_bytes = get_resident_bytes() - initial_resident_bytes_;
    if (config_.reconnects && !connection.is_established()) return;
    if (config_.may_break && event.event_number == DAT_CONNECTION_EVENT_BROKEN) {
      ++worker_.broken_count;
    } else {
      require_event(event, DAT_CONNECTION_EVENT_DISCONNECTED);
    }
  }

  const TrafficConfig& config_;
  SharedState& state_;
  WorkerState& worker_;
  std::uint64_t seed_;
  std::mt19937_64 random_{seed_};
  bool is_client_;
  int generation_ = -1;
  int created_count_ = 0;
  long initial_resident_bytes_ = 0;
  Node node_;
  std::optional<Listener> listener_;
  std::map<DAT_EP_HANDLE, std::unique_ptr<CheckedConnection>> connections_;
  std::vector<std::pair<CheckedConnection*, ConnectionRequest>> unaccepted_;
  std::set<const CheckedConnection*> ended_;
  std::atomic<bool> is_exiting_ = false;
  std::thread wakeup_thread_{[this] { forward_wakeups(); }};
};

}  // namespace

Traffic::Traffic(const TrafficConfig& config) : config_{config} {
  start(state.listener);
  children.wait_until("the listener", [&] { return state.is_listening.load(); });
  for (WorkerState& client : get_clients()) start(client);
  wait_until_connected();
}

void Traffic::start(WorkerState& worker) {
  sem_init(&worker.wakeup, /*pshared=*/1, 0);
  worker.connected_count = worker.open_count = 0;
  const auto run = [&, seed = (settings.seed << 32) + (++started_count_ << 40)] {
    TrafficWorker{config_, state, worker, seed}.run();
  };
  const bool is_isolated = (&worker == &state.listener) == config_.isolates_listener;
  worker.process = children.start([&] { is_isolated ? run_isolated(run) : run(); });
}

void Traffic::add_client() { start(state.clients.at(config_.client_count++)); }

void Traffic::wait_until_connected(Seconds timeout) {
  const auto has_connections = [](const WorkerState& worker, int count) {
    return worker.connected_count == count && worker.open_count == count;
  };
  const auto are_all_connected = [&] {
    return has_connections(state.listener, config_.client_count * config_.connection_count) &&
           std::ranges::all_of(get_clients(), [&](const WorkerState& client) {
             return has_connections(client, config_.connection_count);
           });
  };
  children.wait_until("every connection", are_all_connected, timeout);
}

void Traffic::wake_all() {
  sem_post(&state.listener.wakeup);
  for (WorkerState& client : get_clients()) sem_post(&client.wakeup);
}

void Traffic::add_quota(long bytes) {
  target_bytes_ += bytes;
  state.quota_bytes += bytes;
  for (WorkerState& client : get_clients()) sem_post(&client.wakeup);
}

void Traffic::wait_until_verified() {
  children.wait_until("the data", [&] { return state.verified_bytes >= target_bytes_; });
}

void Traffic::transfer_bytes(long bytes) {
  target_bytes_ = state.verified_bytes;
  state.quota_bytes = 0;
  add_quota(bytes);
  wait_until_verified();
}

void Traffic::set_unlimited_quota(bool is_unlimited) {
  state.quota_bytes = is_unlimited ? LONG_MAX / 2 : 0;
  wake_all();
}

void Traffic::reconnect() {
  const int expected_count =
      state.listener.request_count + config_.client_count * config_.connection_count;
  ++state.generation;
  wake_all();
  children.wait_until("new requests",
                      [&] { return state.listener.request_count == expected_count; });
  wait_until_connected();
}

void Traffic::finish() {
  state.is_finished = true;
  wake_all();
  children.join();
}

}  // namespace dapple::stress
