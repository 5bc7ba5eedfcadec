#pragma once

#include <optional>

#include "objects/ia.h"

namespace dapple {

/// Estimates how long the consumer waits for completions, without a clock reading on the data path.
///
/// A timer takes the samples. A consumer that polls runs the IA's timers itself, and the progress
/// thread runs them for one that computes. So a sample counts as waiting if it runs on a consumer's
/// thread and a DTO EVD has been polled since the last one, or if a thread is blocked on a DTO EVD.
/// Computation that ends before the progress thread activates counts as waiting too.
class WaitSampler {
 public:
  explicit WaitSampler(Ia& ia) : ia_{ia} {}

  /// Takes samples until at least `end_time`, which may be `never`. The timer wakes an idle
  /// process, so it runs only on request.
  void sample_until(Time end_time);

  [[nodiscard]] Duration get_sampled_time() const { return sampled_time_; }
  /// The part of the sampled time that was spent waiting.
  [[nodiscard]] Duration get_wait_time() const { return wait_time_; }

  /// Runs after each sample, so that other periodic work needs no wake-up of its own.
  std::optional<Callback> on_sample;

 private:
  void take_sample();

  Ia& ia_;
  Time end_time_{};
  Time last_sample_time_{};
  uint64_t poll_count_ = 0;
  Duration sampled_time_{};
  Duration wait_time_{};
  Timer timer_{Callback::to<&WaitSampler::take_sample>(this)};
};

}  // namespace dapple
