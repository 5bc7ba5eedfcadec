// A listener and its clients, each a process, with checked traffic whose volume their parent sets.
#pragma once

#include <semaphore.h>

#include <array>

#include "test/stress/fixture.h"

namespace dapple::stress {

/// What one worker process shares with its parent.
struct WorkerState {
  pid_t process = 0;
  sem_t wakeup{};  ///< Makes the worker read the SharedState again.
  std::atomic<int> connected_count = 0;
  std::atomic<int> open_count = 0;  ///< Connections that have not ended, established or not.
  std::atomic<int> broken_count = 0;
  std::atomic<int> request_count = 0;
  // Set when the worker exits.
  std::atomic<std::uint64_t> data_packets = 0;
  std::atomic<std::uint64_t> dropped_count = 0;
  std::atomic<long> growth_bytes = 0;
};

struct TrafficConfig {
  int client_count = 1;
  int connection_count = 1;  ///< Of each client, at one time.
  /// If nonzero, each connection closes after a few operations, and each client replaces its
  /// connections until it has made this many. Either end may then be the one that posts. The parent
  /// must resume the listener whenever it stops itself.
  int churn_count = 0;
  std::size_t max_size = mib;
  bool uses_mtu_boundary_sizes = false;  ///< Instead of random sizes.
  bool may_break = false;                ///< Otherwise BROKEN is a failure.
  bool reconnects = false;         ///< Clients retry the loopback address until they are connected.
  bool listens_once = false;       ///< The listener frees its PSP after the first request.
  bool isolates_listener = false;  ///< Otherwise `run_isolated` applies to the clients.
};

struct SharedState {
  WorkerState listener;
  std::array<WorkerState, 8> clients;
  Address address;
  std::atomic<bool> is_listening = false;
  std::atomic<long> quota_bytes = 0;  ///< Workers start operations while this is positive.
  std::atomic<long> verified_bytes = 0;
  std::atomic<int> generation = 0;  ///< An increment makes clients disconnect and connect again.
  std::atomic<bool> is_finished = false;
};

class Traffic {
 public:
  /// Returns once all clients are connected.
  explicit Traffic(const TrafficConfig& config);

  void start(WorkerState& worker);
  /// Starts one more client, and does not wait for it to connect.
  void add_client();
  void wait_until_connected(Seconds timeout = get_hang_timeout());
  void add_quota(long bytes);
  /// Waits until all bytes of the quota have been verified.
  void wait_until_verified();
  /// Returns once this many more bytes have been verified.
  void transfer_bytes(long bytes);
  /// Keeps every connection busy, or sets the quota to zero.
  void set_unlimited_quota(bool is_unlimited);
  void reconnect();
  /// Makes every worker complete its operations, disconnect and exit.
  void finish();
  [[nodiscard]] std::span<WorkerState> get_clients() const {
    return std::span{state.clients}.first(config_.client_count);
  }

  SharedState& state = make_shared_object<SharedState>();
  ChildProcesses children;

 private:
  void wake_all();

  TrafficConfig config_;
  long target_bytes_ = 0;
  std::uint64_t started_count_ = 0;
};

}  // namespace dapple::stress
