#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"

namespace dapple::rud {

/// Estimates the round-trip time (RTT), as in RFC 9002.
class RttEstimator {
 public:
  void add(Duration sample, Time now) {
    // A longer sample means that a process was suspended.
    sample = std::min<Duration>(sample, 1s);
    if (!has_sample()) {
      smoothed_ = sample;
      variation_ = sample / 2;
    } else {
      variation_ += (std::chrono::abs(smoothed_ - sample) - variation_) / 4;
      smoothed_ += (sample - smoothed_) / 8;
    }
    latest_ = sample;
    min_rtt_.add(sample, now, min_rtt_lifetime);
    standing_rtt_.add(sample, now, smoothed_ / 2);
  }

  [[nodiscard]] bool has_sample() const { return min_rtt_.has_sample(); }
  [[nodiscard]] Duration smoothed() const { return smoothed_; }
  /// The RTT with empty queues.
  [[nodiscard]] Duration min_rtt() const { return min_rtt_.value(); }
  /// The minimum RTT of the last round trip. One slow ACK does not raise it.
  [[nodiscard]] Duration standing_rtt() const { return standing_rtt_.value(); }

  /// A bound that few recent samples have exceeded.
  [[nodiscard]] Duration get_upper_bound() const { return smoothed_ + 4 * variation_; }

  /// The time threshold for loss, once a later packet has been acknowledged.
  [[nodiscard]] Duration loss_delay() const { return std::max(smoothed_, latest_) * 9 / 8 + 10us; }
  /// The probe timeout for a packet that requested an ACK.
  [[nodiscard]] Duration timeout() const {
    return smoothed_ + std::max<Duration>({4 * variation_, smoothed_ / 2, min_timeout_margin});
  }

 private:
  /// The minimum of the samples in the last one to two periods.
  class WindowedMinimum {
   public:
    void add(Duration sample, Time now, Duration period) {
      if (now - start_time_ >= period) {
        previous_ = std::exchange(current_, Duration::max());
        start_time_ = now;
      }
      current_ = std::min(current_, sample);
      value_ = std::min(current_, previous_);
    }
    [[nodiscard]] bool has_sample() const { return current_ != Duration::max(); }
    /// Zero before the first sample.
    [[nodiscard]] Duration value() const { return value_; }

   private:
    Duration value_{};
    Duration current_ = Duration::max();
    Duration previous_ = Duration::max();
    Time start_time_{};
  };

  // BBR keeps its minimum RTT for the same time.
  static constexpr Duration min_rtt_lifetime = 10s;
  // A thread's wake-up takes about this long.
  static constexpr Duration min_timeout_margin = 50us;

  // The initial estimate is conservative for a cluster.
  Duration smoothed_ = 1ms;
  Duration variation_ = 500us;
  Duration latest_{};
  WindowedMinimum min_rtt_;
  WindowedMinimum standing_rtt_;
};

}  // namespace dapple::rud
