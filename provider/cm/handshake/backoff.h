#pragma once

#include <algorithm>

#include "base/clock.h"
#include "base/random.h"

namespace dapple::cm {

/// Decides when a handshake message is retransmitted, and when it times out. The caller owns the
/// clock and does the I/O.
class Backoff {
 public:
  /// For a peer that has responded before. Its response may be queued behind those to
  /// `pending_count` other messages.
  static Backoff for_known_peer(int pending_count, Duration timeout) {
    return {
        std::min(min_initial_interval + pending_count * time_per_handshake, max_initial_interval),
        timeout};
  }
  /// For a peer that has never responded. It may be receiving requests from a whole job, or be
  /// OFA's provider, which sends no MRA.
  static Backoff for_unknown_peer(Random& random, Duration timeout) {
    return {draw_duration(random, max_initial_interval / 5, max_initial_interval), timeout};
  }

  /// The time to wait for a response to the latest transmission.
  [[nodiscard]] Duration interval() const { return interval_; }
  [[nodiscard]] Duration get_remaining_time() const { return remaining_time_; }
  [[nodiscard]] uint8_t retransmissions() const { return retransmissions_; }

  /// Records that the interval has passed without a response. Returns false on timeout. Only the
  /// intervals are counted, so time in which this process is suspended is not.
  [[nodiscard]] bool advance(Random& random) {
    remaining_time_ -= interval_;
    if (remaining_time_ <= Duration{}) return false;
    retransmissions_ += retransmissions_ < UINT8_MAX ? 1 : 0;
    // The interval grows steeply, with large jitter, since early retransmissions add to an
    // overload.
    const Duration upper_bound = std::min(6 * interval_, max_interval);
    interval_ = draw_duration(random, upper_bound * 3 / 8, upper_bound);
    return true;
  }

  /// Restarts the timeout and lengthens the interval, since the peer has acknowledged the request.
  void on_mra(Duration timeout) {
    restart_timeout(timeout);
    interval_ = std::max(interval_, max_initial_interval);
  }
  void restart_timeout(Duration timeout) { remaining_time_ = timeout; }
  void limit_interval(Duration interval) { interval_ = std::min(interval_, interval); }

 private:
  // A few scheduler time slices, for a peer whose thread has to wake first.
  static constexpr Duration min_initial_interval = 4ms;
  // The approximate processing time of one handshake at the peer.
  static constexpr Duration time_per_handshake = 50us;
  // A listener can process about 40,000 requests in the time over which the first retransmissions
  // then spread.
  static constexpr Duration max_initial_interval = 250ms;
  // A peer that resumes is reached within this time.
  static constexpr Duration max_interval = 1s;

  Backoff(Duration interval, Duration timeout) : interval_{interval}, remaining_time_{timeout} {}

  static Duration draw_duration(Random& random, Duration lower_bound, Duration upper_bound) {
    return lower_bound + Duration{random() % (upper_bound - lower_bound).count()};
  }

  Duration interval_;
  Duration remaining_time_;
  uint8_t retransmissions_ = 0;
};

}  // namespace dapple::cm
