// What the scenarios share: processes, memory between them, an IA with one EVD, and measurements.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <format>
#include <functional>
#include <new>
#include <set>
#include <vector>

#include "tools/support/objects.h"
#include "tools/support/socket.h"

namespace dapple::stress {

using namespace tool;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr DAT_CONN_QUAL qualifier = 4000;
constexpr std::size_t kib = 1024;
constexpr std::size_t mib = kib * kib;

struct Settings {
  std::string entry = "dapple";
  std::string path;          ///< The data path that connections must take, if any.
  std::string remote_netns;  ///< The network namespace of the isolated process.
  std::string confinement;   ///< How else that process is isolated.
  std::uint64_t seed = 1;
  int processes = 2;
  int count = 1;
  int seconds = 1;
  int slack_seconds = 0;           ///< Seconds by which a loaded machine may exceed a time limit.
  int hang_timeout_seconds = 100;  ///< The default exceeds every outage and stop.
  bool expects_break = false;
};
inline Settings settings;

inline Seconds get_hang_timeout() { return Seconds{settings.hang_timeout_seconds}; }

template <class... Args>
void require(bool condition, std::format_string<Args...> text, Args&&... args) {
  if (!condition) fail(text, std::forward<Args>(args)...);
}

inline double get_seconds_since(Clock::time_point start) {
  return Seconds{Clock::now() - start}.count();
}
void sleep_for(Seconds duration);

void* map_shared(std::size_t size);
/// An object that forked children share, for the rest of the process.
template <class T, class... Args>
T& make_shared_object(Args... args) {
  return *new (map_shared(sizeof(T))) T{args...};
}

/// A barrier for processes. It must be in shared memory.
class Barrier {
 public:
  explicit Barrier(int process_count);
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_{};
};

/// Child processes, which die with their parent. One that fails makes the parent fail.
class ChildProcesses {
 public:
  pid_t start(const std::function<void()>& work);
  void kill(pid_t child);
  /// Returns once all threads of the child have stopped.
  static void stop(pid_t child);
  /// If the child has stopped itself, resumes it after `delay`.
  static void resume_if_stopped(pid_t child, Seconds delay);
  /// Waits until at most `max_running_count` are running.
  void join(std::size_t max_running_count = 0);
  /// Sleeps until the condition holds, and returns the elapsed seconds.
  double wait_until(std::string_view description, const std::function<bool()>& condition,
                    Seconds timeout = get_hang_timeout());

 private:
  bool reap(int flags);

  std::set<pid_t> running_pids_;
};

/// Runs `work` with `settings.remote_netns` and `settings.confinement` applied to this process.
void run_isolated(const std::function<void()>& work);

/// An IA whose every event comes through one EVD.
struct Node {
  Node();

  /// Sleeps for the next event. False after `timeout`, or if another thread is waiting.
  bool try_wait(DAT_EVENT& event, Seconds timeout) const;
  [[nodiscard]] DAT_EVENT wait_for_event() const;
  DAT_EVENT expect(int event_number) const;
  void expect_no_event() const;
  [[nodiscard]] Endpoint create_endpoint(int depth = 1) const;
  [[nodiscard]] std::uint64_t get_counter(std::string_view name) const;

  Adapter adapter;
  EventQueue events;
};

inline DAT_EP_HANDLE get_endpoint(const DAT_EVENT& event) {
  return event.event_number == DAT_DTO_COMPLETION_EVENT
             ? event.event_data.dto_completion_event_data.ep_handle
             : event.event_data.connect_event_data.ep_handle;
}
void require_data_path(DAT_EP_HANDLE endpoint);
/// Connects two endpoints of this process.
void connect_pair(const Node& client, const Endpoint& active, const Node& listener,
                  const Endpoint& passive);
/// 127.0.0.1. A connection to it needs a lookup.
Address get_loopback_address();

/// Converts a number to private data and back.
inline ConstBytes to_private_data(const std::uint64_t& number) {
  return {reinterpret_cast<const std::uint8_t*>(&number), sizeof number};
}
std::uint64_t parse_private_data(ConstBytes data);

using Packet = std::vector<std::uint8_t>;
Socket make_socket(int family, int type, int protocol);
bool is_readable(const Socket& socket, std::chrono::milliseconds timeout);
Packet receive_packet(const Socket& socket);

/// Sets the soft RLIMIT_NOFILE.
void set_fd_limit(long count);

/// The descriptors and threads of this process.
struct ResourceUsage {
  static ResourceUsage measure();
  /// Fails unless the usage returns to this. A joined thread stays in /proc for a moment.
  void require_unchanged(std::string_view when) const;

  long fd_count;
  long thread_count;
};

long get_resident_bytes();
/// The resident part of the provider's shared segments.
long get_resident_ring_bytes();
double get_cpu_seconds();

}  // namespace dapple::stress
