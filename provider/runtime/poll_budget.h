#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/tuning.h"

namespace dapple {

/// Measures a time interval by counting polls, at the rate of the previous interval. A clock read
/// can take three times as long as a poll.
class PollBudget {
 public:
  /// Counts one poll, and returns whether the interval has ended.
  bool consume() { return --remaining_count_ < 0; }
  /// Called after `consume`, so that a poll that delivers a message does not also end the interval.
  void on_busy_poll() { remaining_count_ -= tuning::busy_poll_weight; }
  /// Ends the interval at the next poll.
  void expire() { budget_ -= std::exchange(remaining_count_, 0); }

  /// Starts an interval. The budget at most doubles, in case the last polls were unusually fast.
  void renew(Time now, Duration interval) {
    const int64_t spent_count = budget_ - remaining_count_;
    const Duration elapsed = std::max<Duration>(now - std::exchange(start_time_, now), 1ns);
    budget_ = remaining_count_ = std::min(interval * spent_count / elapsed, 2 * spent_count);
  }

 private:
  int64_t remaining_count_ = 0;
  int64_t budget_ = 0;
  Time start_time_{};
};

}  // namespace dapple
