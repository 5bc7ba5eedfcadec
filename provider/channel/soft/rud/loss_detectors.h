// Classifiers of a sender's loss pattern. Nothing here does I/O.
#pragma once

#include <algorithm>
#include <cstdint>

#include "channel/soft/rud/rtt_estimator.h"
#include "channel/soft/rud/stream_stats.h"

namespace dapple::rud {

/// The extra time allowed for reordering before a packet is declared lost. It adapts as in RFC
/// 8985.
class ReorderWindow {
 public:
  /// Zero on a path that keeps packets in order.
  [[nodiscard]] Duration span() const { return span_; }

  void on_spurious_loss(const RttEstimator& rtt) {
    span_ = std::min(std::max({2 * span_, rtt.min_rtt() / 4, min_span}),
                     std::max(rtt.smoothed(), max_span_on_short_path));
    losses_ = 0;
  }
  void on_loss() {
    if (++losses_ < losses_per_halving) return;
    losses_ = 0;
    span_ = span_ > min_span ? span_ / 2 : Duration{};
  }

 private:
  // The resolution of timers.
  static constexpr Duration min_span = 25us;
  // The RFC's limit is one RTT, but the delays of two queues in a cluster can differ by more.
  static constexpr Duration max_span_on_short_path = 1ms;
  // As in the RFC.
  static constexpr uint32_t losses_per_halving = 16;

  Duration span_{};
  uint32_t losses_ = 0;
};

/// Distinguishes queue overflows, whose losses are clustered, from random loss.
class OverflowDetector {
 public:
  void on_packets_acked(uint32_t count) {
    if (packet_count_ > history_packets) {
      scaled_losses_ =
          scaled_losses_ * history_packets / std::exchange(packet_count_, history_packets);
    }
    packet_count_ += count;
  }
  /// Returns whether `count` new losses, `max_run_length` of them consecutive, indicate an
  /// overflow.
  bool on_losses(uint32_t count, uint32_t max_run_length) {
    packet_count_ += count;
    scaled_losses_ += count * scale;
    const bool is_dense = scaled_losses_ * 100 >= overflow_loss_percent * packet_count_ * scale;
    if (max_run_length < overflow_run_length && !is_dense) return false;
    scaled_losses_ = 0;
    return true;
  }
  void on_overflow(Time now, Duration rtt) {
    if (now - last_overflow_time_ < 2 * rtt) return;
    if (now - std::exchange(last_overflow_time_, now) < 1s) expiry_time_ = now + 1s;
  }
  /// Whether a queue overflowed repeatedly in the last second. One overflow can be a stalled host.
  [[nodiscard]] bool is_recurring(Time now) const { return now < expiry_time_; }

 private:
  // The loss rate is an exponential moving average over this many packets.
  static constexpr uint64_t history_packets = 64;
  static constexpr uint64_t scale = 1 << 16;
  // Random loss of 5% reaches either threshold about once in a million packets.
  static constexpr uint32_t overflow_run_length = 5;
  static constexpr uint64_t overflow_loss_percent = 20;

  Time last_overflow_time_{};
  uint64_t packet_count_ = history_packets;
  uint64_t scaled_losses_ = 0;  ///< The losses among `packet_count_` packets, times `scale`.
  Time expiry_time_{};
};

/// Detects a kernel or driver that drops GSO batches and reports no error.
///
/// A full queue or an outage also drops whole batches, but only briefly. So the score needs many
/// rounds in which most batches are lost while single packets arrive.
class OffloadFaultDetector {
 public:
  /// Takes the outcome of one ACK. Returns true once segmentation offload should be disabled.
  bool on_outcome(uint32_t batches_acked, uint32_t batches_lost, uint32_t single_packets_lost) {
    score_ += std::min(batches_lost, max_score_step);
    score_ -= std::min(score_, batches_acked + single_packets_lost);
    return score_ >= fault_score;
  }

 private:
  static constexpr uint32_t max_score_step = 4;
  // With random loss of a fifth of all batches, the score reaches this with probability 4^-32.
  static constexpr uint32_t fault_score = 32;

  uint32_t score_ = 0;
};

/// Detects persistent loss by sampling a stream's totals every few seconds.
class SteadyLoss {
 public:
  /// Returns the packets lost per thousand since the previous sample, the first time that two
  /// consecutive intervals are lossy. Otherwise returns 0.
  uint32_t sample_loss_per_mille(const StreamStats& stats, Time now) {
    if (now - sample_time_ < sample_interval) return 0;
    sample_time_ = now;
    const uint64_t sent = stats.packets_sent;
    const uint64_t lost = stats.packets_lost;
    const uint64_t new_losses = lost - std::min(lost, std::exchange(lost_, lost));
    const uint64_t new_packets = std::max<uint64_t>(sent - std::exchange(sent_, sent), 1);
    const uint32_t per_mille = std::min<uint64_t>(new_losses * 1000 / new_packets, 1000);
    const bool is_lossy = new_losses >= min_loss_count && per_mille >= min_loss_per_mille;
    const bool is_steady = std::exchange(was_lossy_, is_lossy) && is_lossy;
    return is_steady && !std::exchange(was_logged_, true) ? per_mille : 0;
  }

 private:
  // A healthy cluster network loses far less, and a sender that fills a queue about a tenth of it.
  static constexpr uint32_t min_loss_per_mille = 5;
  // Longer than any congestion episode that a window reduction ends.
  static constexpr Duration sample_interval = 3s;
  // Fewer losses could be a single event.
  static constexpr uint64_t min_loss_count = 5;

  Time sample_time_{};
  uint64_t sent_ = 0;
  uint64_t lost_ = 0;
  bool was_lossy_ = false;
  bool was_logged_ = false;
};

}  // namespace dapple::rud
