#pragma once

#include <algorithm>

#include "runtime/tuning.h"

namespace dapple {

/// The polling interval of a source whose empty poll costs a system call. It grows with the
/// source's idle time. This does no I/O, and reads no clock.
class PollBackoff {
 public:
  void on_traffic(Time now) { last_traffic_time_ = now; }

  /// Whether the source has had traffic so recently that every poll includes it.
  [[nodiscard]] bool is_busy(Time now) const {
    return now - last_traffic_time_ < tuning::max_poll_backoff;
  }
  /// For an idle caller, the interval is at most that of the slow path.
  [[nodiscard]] Duration get_interval(Time now, bool is_caller_idle) const {
    const Duration idle_time = now - last_traffic_time_;
    return is_caller_idle
               ? std::min(idle_time / tuning::poll_backoff_divisor, tuning::slow_path_interval)
               : std::min(idle_time / tuning::busy_poll_backoff_divisor, tuning::max_poll_backoff);
  }
  /// Returns whether a poll is due, and if so records it.
  bool try_begin_poll(Time now, bool is_caller_idle) {
    if (now - last_poll_time_ < get_interval(now, is_caller_idle)) return false;
    last_poll_time_ = now;
    return true;
  }

 private:
  Time last_traffic_time_{};
  Time last_poll_time_{};
};

}  // namespace dapple
