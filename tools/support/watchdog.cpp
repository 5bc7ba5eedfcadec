#include "tools/support/watchdog.h"

#include <fcntl.h>
#include <poll.h>

#include <cstdlib>
#include <format>
#include <mutex>
#include <thread>

#include "tools/support/failure.h"

namespace dapple::tool::watchdog {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto progress_log_interval = 5s;
constexpr auto timeout_after_peer_exit = 3s;

struct WatchdogState {
  std::mutex mutex;
  std::string activity = "starting";
  std::uint64_t total_steps = 0;
  Clock::time_point last_progress = Clock::now();
  Clock::time_point last_log_time = Clock::now();
  int peer_fd = -1;
};

// Never destroyed, since the thread outlives main.
WatchdogState& get_state() {
  static auto* state = new WatchdogState;
  return *state;
}

bool has_hung_up(int socket) {
  pollfd peer_fd{socket, POLLRDHUP, 0};
  return poll(&peer_fd, 1, 0) > 0;
}

[[noreturn]] void run_watchdog(std::chrono::seconds timeout) {
  WatchdogState& state = get_state();
  for (std::uint64_t last_step_count = 0;;) {
    std::this_thread::sleep_for(500ms);
    const std::scoped_lock lock{state.mutex};
    const auto now = Clock::now();
    const std::uint64_t step_count = steps.load(std::memory_order_relaxed);
    if (std::exchange(last_step_count, step_count) != step_count) state.last_progress = now;

    const auto stall_time = now - state.last_progress;
    const bool has_peer_exited = stall_time > timeout_after_peer_exit && has_hung_up(state.peer_fd);
    if (has_peer_exited || (timeout != 0s && stall_time > timeout)) {
      print_error(has_peer_exited
                      ? "the peer exited while this side was " + state.activity
                      : std::format("timed out: no progress for {} s while {} (see --timeout)",
                                    timeout.count(), state.activity));
      std::_Exit(EXIT_FAILURE);
    }
    if (state.total_steps != 0 && now - state.last_log_time > progress_log_interval) {
      print_error(std::format("{}: {} of {}", state.activity, step_count, state.total_steps));
      state.last_log_time = now;
    }
  }
}

}  // namespace

void start(std::chrono::seconds timeout) { std::thread{run_watchdog, timeout}.detach(); }

void begin(std::string activity, std::uint64_t total_steps) {
  WatchdogState& state = get_state();
  const std::scoped_lock lock{state.mutex};
  state.activity = std::move(activity);
  state.total_steps = total_steps;
  state.last_progress = state.last_log_time = Clock::now();
  steps = 0;
}

void watch_peer(int socket) {
  const std::scoped_lock lock{get_state().mutex};
  get_state().peer_fd = fcntl(socket, F_DUPFD_CLOEXEC, 0);
}

}  // namespace dapple::tool::watchdog
