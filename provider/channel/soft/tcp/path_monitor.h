#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "link/byte_stream.h"

namespace dapple::tcp {

/// Measures from periodic samples for how long no payload has been confirmed.
class StallTimer {
 public:
  /// An idle period has ended, in which there were no samples.
  void restart(Time now) { progress_time_ = now; }

  Duration update(Time now, uint64_t confirmed_offset, bool has_unconfirmed) {
    if (std::exchange(confirmed_offset_, confirmed_offset) != confirmed_offset ||
        !has_unconfirmed) {
      restart(now);
    }
    return now - progress_time_;
  }

 private:
  Time progress_time_{};
  uint64_t confirmed_offset_ = 0;
};

/// Decides from periodic samples whether a TCP connection does worse than datagrams would. That is
/// so when packet loss is random: datagrams recover within a round trip and keep their window,
/// where TCP waits 200 ms for a lost tail and shrinks its window for every loss. In a full queue
/// TCP does better, since each connection has its own socket buffer. This does no I/O, and reads no
/// clock.
class PathMonitor {
 public:
  static constexpr Duration sample_interval = 20ms;

  struct Sample {
    Duration stall_time;
    uint64_t sent_size;  ///< Since the connection was opened.
    ByteStream::Stats stats;
    Duration min_rtt{};  ///< Of datagrams, which includes the time to wake the peer.
  };

  /// Takes the next sample, and returns whether the connection should be reset.
  [[nodiscard]] bool is_degraded(const Sample& sample) {
    const Duration stall_time = sample.stall_time;
    const bool is_lossy = update_loss_window(sample);
    if (stall_time > max_stall_time) return true;
    const ByteStream::Stats& stats = sample.stats;
    if (stats.round_trip > 2 * std::min(sample.min_rtt, stats.min_round_trip) + min_queue_delay)
      return false;
    return is_lossy ||
           std::min(stall_time, stats.ack_wait_time) > max_ack_wait_time + 4 * stats.round_trip;
  }

 private:
  // Longer than the 40 ms for which Linux may delay an ACK, and shorter than its minimum RTO.
  static constexpr Duration max_ack_wait_time = 50ms;
  // For every other cause. A peer that is only stopped loses nothing by the reset.
  static constexpr Duration max_stall_time = 2s;
  // What a queue of 64 KiB adds at 10 Gbit/s.
  static constexpr Duration min_queue_delay = 50us;
  // The path is lossy if it retransmits 0.25% of one window, which is about ten packets.
  static constexpr uint64_t loss_window_size = 6 << 20;
  static constexpr uint64_t max_retransmitted_size = loss_window_size / 400;

  /// Returns whether the path is lossy.
  bool update_loss_window(const Sample& sample) {
    const uint64_t sent_size = sample.sent_size - window_start_size_;
    const uint64_t window_count = std::max<uint64_t>(sent_size / loss_window_size, 1);
    const bool is_lossy = sample.stats.retransmitted_bytes >
                          window_retransmitted_bytes_ + window_count * max_retransmitted_size;
    if (is_lossy || sent_size >= loss_window_size) {
      window_start_size_ = sample.sent_size;
      window_retransmitted_bytes_ = sample.stats.retransmitted_bytes;
    }
    return is_lossy;
  }

  uint64_t window_start_size_ = 0;
  uint64_t window_retransmitted_bytes_ = 0;
};

}  // namespace dapple::tcp
