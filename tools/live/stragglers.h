// The rule by which dapple-top and dapple-info --summary name the rank that the others wait for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/format.h"

namespace dapple::live {

/// The share of `sampled_ms` that was spent waiting. Empty if there are too few samples.
inline std::optional<double> get_wait_ratio(int64_t wait_ms, int64_t sampled_ms) {
  constexpr int64_t min_sampled_ms = 250;
  if (sampled_ms < min_sampled_ms) return std::nullopt;
  return std::clamp(static_cast<double>(wait_ms) / static_cast<double>(sampled_ms), 0.0, 1.0);
}

/// Ranks wait for the slowest one, so a straggler is a rank that waits much less than the others.
class StragglerTest {
 public:
  /// Takes the wait ratios of all ranks of one job.
  explicit StragglerTest(std::vector<double> wait_ratios) {
    std::ranges::sort(wait_ratios);
    // The upper median, so that of two ranks the one that waits is the reference.
    if (!wait_ratios.empty()) median_ = wait_ratios[wait_ratios.size() / 2];
  }

  /// The end of a sentence that starts with the name of a straggler.
  [[nodiscard]] std::string format_evidence(double wait_ratio) const {
    return std::format(" is a straggler: it waits {:.0f}% of the time, and the median rank {:.0f}%",
                       100 * wait_ratio, 100 * median_);
  }

  [[nodiscard]] bool is_straggler(double wait_ratio) const {
    // One second has 140 samples, so ratios differ by 0.1 by chance unless one is close to 0.
    constexpr double min_difference = 0.35;
    constexpr double min_median = 0.1;
    return median_ - wait_ratio >= min_difference ||
           (median_ >= min_median && wait_ratio <= median_ / 4);
  }

 private:
  double median_ = 0;
};

}  // namespace dapple::live
