#pragma once

#include <algorithm>
#include <cstdint>

#include "link/byte_stream.h"

namespace dapple::tcp {

/// Predicts when one TCP connection would deliver a further extent, from samples of its send queue.
/// Sizes are totals since it was opened. This does no I/O, and reads no clock.
class RailEstimator {
 public:
  /// `sent_size` is what the socket has taken. The socket must have had data to send since the last
  /// sample, or else be idle now.
  void add_sample(Time now, uint64_t sent_size, ByteStream::Backlog backlog) {
    const uint64_t total = sent_size - std::min(sent_size, backlog.unacknowledged_size);
    const uint64_t size = total - std::min(total, delivered_size_);
    const Duration time = std::min<Duration>(now - std::exchange(sample_time_, now), 1s);
    delivered_size_ += size;
    // A connection that is idle, or that waits for its receiver, shows only a lower bound.
    const bool is_saturated = backlog.unacknowledged_size > max_delayed_ack_size &&
                              backlog.unacknowledged_size > backlog.unsent_size;
    if (!is_saturated && get_transfer_time(size) <= time) return;
    measured_size_ += size;
    measured_time_ += time;
    if (measured_time_ > averaging_time) discount_samples(2);
  }
  /// For an unused connection. With a lower estimate it might never get an extent to measure.
  void assume_rate_of(const RailEstimator& other) {
    measured_size_ = std::max(measured_size_, other.get_transfer_size(measured_time_));
  }
  void add_round_trip(Duration round_trip) {
    if (round_trip != Duration{}) min_round_trip_ = std::min(min_round_trip_, round_trip);
  }

  [[nodiscard]] uint64_t get_backlog_size(uint64_t queued_size) const {
    return queued_size - std::min(queued_size, delivered_size_);
  }
  [[nodiscard]] Duration get_transfer_time(uint64_t size) const {
    return measured_time_ * static_cast<int64_t>(size) / static_cast<int64_t>(measured_size_);
  }
  [[nodiscard]] uint64_t get_transfer_size(Duration time) const {
    return measured_size_ * time.count() / measured_time_.count();
  }
  /// The time until `size` bytes have arrived, if they are queued now behind `queued_size`.
  [[nodiscard]] Duration predict_arrival(uint64_t queued_size, uint32_t size) const {
    // Bytes count as backlog until their ACK is back, one delay after their arrival.
    const Duration delay = min_round_trip_ == Duration::max() ? Duration{} : min_round_trip_ / 2;
    return std::max(get_transfer_time(get_backlog_size(queued_size)) - delay, delay) +
           get_transfer_time(size);
  }
  /// A new connection's backlog is at most what it has delivered, which bounds the cost of a slow
  /// one.
  [[nodiscard]] bool is_window_open(uint64_t queued_size) const {
    return get_backlog_size(queued_size) <= delivered_size_;
  }

  /// Another rail takes an extent, for `time`.
  void on_skipped(Duration time) { skipped_time_ += time; }
  /// Whether the estimate is so old that this rail should take `size` bytes, however slowly.
  [[nodiscard]] bool needs_trial(uint64_t queued_size, uint32_t size) const {
    return skipped_time_ > trial_cost_ratio * predict_arrival(queued_size, size);
  }
  void on_selected(bool is_trial) {
    skipped_time_ = {};
    if (is_trial) discount_samples(8);
  }

 private:
  // The ACK of two jumbo frames may be delayed for 40 ms.
  static constexpr uint64_t max_delayed_ack_size = 18'000;
  static constexpr Duration averaging_time = 40ms;
  // Trials take at most this fraction of the time.
  static constexpr int trial_cost_ratio = 200;

  void discount_samples(int divisor) {
    measured_size_ = measured_size_ / divisor + 1;
    measured_time_ = measured_time_ / divisor + 1ns;
  }

  // 1 Gbit/s, with the weight of one short sample.
  uint64_t measured_size_ = 12'500;
  Duration measured_time_ = 100us;
  uint64_t delivered_size_ = 0;
  Time sample_time_{};
  Duration min_round_trip_ = Duration::max();
  Duration skipped_time_{};
};

}  // namespace dapple::tcp
