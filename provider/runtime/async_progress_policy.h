#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/tuning.h"

namespace dapple {

/// What the progress thread can observe of the IA's callers without the lock.
struct ActivitySample {
  Time time;
  uint32_t poll_count;  ///< Cumulative.
  Time last_poll_time;  ///< That of the last slow path.
  bool is_in_call;      ///< A caller owns the lock, waits for it, or yields inside a DAT call.
  bool is_oversubscribed = false;
  uint32_t yield_count = 0;  ///< Cumulative.
};

/// Decides whether the progress thread is active or in standby. It is in standby while a caller
/// polls in a tight loop or spends its time inside DAT calls. A caller that polls occasionally is
/// therefore served like one that never polls. This does no I/O, and reads no clock.
class AsyncProgressPolicy {
 public:
  void begin_standby(const ActivitySample& sample) {
    previous_ = sample;
    sleep_interval_ = tuning::min_sleep_interval;
    standby_time_ = {};
    is_time_sharing_ = false;
  }
  [[nodiscard]] Duration get_sleep_interval() const {
    return is_time_sharing_ ? tuning::oversubscribed_sleep_interval : sleep_interval_;
  }
  /// Called after each sleep in standby.
  bool should_activate(const ActivitySample& sample) {
    if (!is_caller_polling(sample) && !sample.is_in_call) return true;
    standby_time_ += sleep_interval_;
    sleep_interval_ = std::min(sleep_interval_ + sleep_interval_ / tuning::sleep_growth_divisor,
                               tuning::max_sleep_interval);
    return false;
  }

  /// If `found_work` after a short standby, the caller polls only in bursts, such as between spins
  /// on its own memory. The thread then needs more samples to enter standby again.
  void on_activated(bool found_work) {
    if (standby_time_ > tuning::max_sleep_interval) {
      hysteresis_count_ = 1;
    } else if (found_work) {
      hysteresis_count_ = std::min(2 * hysteresis_count_, tuning::max_hysteresis_count);
    }
    remaining_count_ = hysteresis_count_;
    contention_count_ = 0;
  }
  /// Called after each iteration of the active thread.
  bool should_deactivate(const ActivitySample& sample) {
    contention_count_ = sample.is_in_call ? contention_count_ + 1 : 0;
    return (is_caller_polling(sample) || contention_count_ >= tuning::min_contention_count) &&
           --remaining_count_ == 0;
  }

 private:
  bool is_caller_polling(const ActivitySample& sample) {
    const ActivitySample previous = std::exchange(previous_, sample);
    const uint32_t poll_count = sample.poll_count - previous.poll_count;
    // On an oversubscribed core a caller yields between polls, and an active thread would only
    // compete with it. A caller whose polls all find work does not yield, and gets no exemption.
    is_time_sharing_ = sample.is_oversubscribed &&
                       (sample.yield_count != previous.yield_count || sample.is_in_call);
    if (is_time_sharing_) return poll_count != 0;
    const Duration elapsed = std::min(sample.time - previous.time, tuning::max_sleep_interval);
    return poll_count > elapsed / tuning::max_poll_period + 1 &&
           sample.time - sample.last_poll_time < tuning::max_poll_age;
  }

  ActivitySample previous_{};
  Duration sleep_interval_ = tuning::min_sleep_interval;
  Duration standby_time_{};  ///< The sum of the sleeps that have found the caller polling.
  bool is_time_sharing_ = false;
  uint32_t hysteresis_count_ = 1;  ///< The samples that must show a polling caller.
  uint32_t remaining_count_ = 1;
  uint32_t contention_count_ = 0;
};

}  // namespace dapple
