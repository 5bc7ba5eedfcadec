#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"

namespace dapple::rud {

/// Divides the link's receive buffer among the peers by demand. Amounts are truesizes.
///
/// A peer counts as one sender if it has used its whole share in a period, and otherwise as the
/// fraction that it has used. So busy peers divide equally what the others leave.
class ReceiveBudget {
 public:
  /// What one peer has sent in the current period.
  struct PeerUsage {
    uint32_t period = 0;
    uint32_t amount = 0;
  };

  void on_packet(PeerUsage& use, uint32_t truesize) {
    if (use.period != period_) use = {period_, 0};
    const uint32_t counted = std::min(truesize, share_ - use.amount);
    use.amount += counted;
    demand_ += counted;
  }

  /// Returns each peer's receive window, for a buffer of `capacity` bytes.
  uint32_t get_share(uint32_t capacity, Time now) {
    if (now < period_end_) {
      const bool has_more_senders = demand_ * one_sender > sender_count_ * share_;
      return has_more_senders ? uint64_t{capacity} * share_ / demand_ : share_;
    }
    // A descheduled sender misses a period and then resumes, so the sender count decays slowly.
    const auto period = std::min(capacity * 1ms / slow_reader_rate + 1ms, max_period);
    const bool is_stale = now - period_end_ > history_periods * period;
    const uint64_t decayed_count = sender_count_ * (history_periods - 1) / history_periods;
    sender_count_ = is_stale ? one_sender
                             : std::max({one_sender, demand_ * one_sender / share_, decayed_count});
    share_ = std::max<uint64_t>(capacity * one_sender / sender_count_, 1);
    demand_ = 0;
    period_end_ = now + period;
    ++period_;
    return share_;
  }

 private:
  // In bytes per millisecond. A period is the time that a reader at this rate needs to drain the
  // buffer. In a shorter period, senders that are queued behind each other would appear idle.
  static constexpr uint32_t slow_reader_rate = 256 << 10;
  static constexpr std::chrono::milliseconds max_period = 20ms;
  static constexpr int history_periods = 4;
  static constexpr uint64_t one_sender = 1024;

  uint32_t period_ = 1;
  uint32_t share_ = UINT32_MAX;
  uint64_t demand_ = 0;
  uint64_t sender_count_ = one_sender;  ///< Fixed point, in units of `one_sender`.
  Time period_end_{};
};

}  // namespace dapple::rud
