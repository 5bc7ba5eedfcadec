// Congestion control: the window, and the pacing rate. Amounts are truesizes (Link::truesize), so
// that packets of every size are counted alike. Nothing here does I/O.
#pragma once

#include <algorithm>
#include <cstdint>

#include "channel/soft/rud/rtt_estimator.h"

namespace dapple::rud {

/// A decaying maximum of the path's delivery rate.
class DeliveryRate {
 public:
  void on_acknowledged(uint32_t amount, Time now, const RttEstimator& rtt) {
    delivered_ += amount;
    const Duration span = now - start_time_;
    if (span < std::max<Duration>(rtt.smoothed(), min_sample_time)) return;
    // A pause in the traffic is no measure of the path, so the estimate decays slowly.
    const uint64_t sample = (delivered_ << fraction_bits) / (span / 1ns);
    bytes_per_ns_ = std::max(sample, bytes_per_ns_ * 7 / 8);
    start_time_ = now;
    delivered_ = 0;
  }
  /// The bytes that the path delivers in `span`.
  [[nodiscard]] uint64_t get_bytes_in(Duration span) const {
    return bytes_per_ns_ * (span / 1ns) >> fraction_bits;
  }

 private:
  // ACKs arrive in groups, so a shorter sample would overestimate the rate.
  static constexpr Duration min_sample_time = 500us;
  static constexpr unsigned fraction_bits = 20;

  Time start_time_{};
  uint64_t delivered_ = 0;
  uint64_t bytes_per_ns_ = 0;  ///< Fixed point, with `fraction_bits`.
};

/// The congestion window.
///
/// On loss it shrinks by the amount that is queued in the network, and by at most 30%, as in TCP
/// Westwood. So it shares a full queue as TCP would, and ignores loss on a path with no queue,
/// where a smaller window would not reduce the loss.
class CongestionWindow {
 public:
  /// `packet` is the truesize of a full packet.
  explicit CongestionWindow(uint32_t packet)
      : packet_truesize_{packet}, size_{get_initial_size()} {}

  [[nodiscard]] uint32_t size() const { return size_; }
  [[nodiscard]] bool in_slow_start() const { return size_ < threshold_; }
  /// A queue that overflows repeatedly may be too shallow to raise the RTT. In shallow-buffer mode,
  /// a small extra delay counts as a queue.
  void set_shallow_buffer_mode(bool is_shallow_buffer_mode) {
    shallow_buffer_mode_ = is_shallow_buffer_mode;
  }
  /// Whether a queue that has just overflowed is that shallow. A stalled peer's socket buffer is
  /// not.
  static bool is_shallow(const RttEstimator& rtt) {
    // Such a queue fills and drains with each batch, which shows as RTT variation.
    return rtt.get_upper_bound() <= get_default_delay_limit(rtt) + 2 * host_delay;
  }
  [[nodiscard]] bool is_shallow_buffer_mode() const { return shallow_buffer_mode_; }
  void set_packet_truesize(uint32_t packet) {
    packet_truesize_ = packet;
    size_ = std::max(size_, get_min_size());
  }

  /// Call only while the window limits the sender. `transmission` is the largest one acknowledged.
  void on_acknowledged(uint32_t amount, uint64_t transmission, const RttEstimator& rtt) {
    if (transmission < recovery_end_) return;
    // Reno adds one packet per RTT. On a path with no queue the window can grow faster.
    const uint32_t step = in_slow_start()  ? size_
                          : has_queue(rtt) ? packet_truesize_
                                           : std::max(packet_truesize_, size_ / growth_divisor);
    size_ = std::min<uint64_t>(size_ + uint64_t{amount} * step / size_, max_size);
  }

  /// Reacts to `count` lost packets, the latest of which is `transmission`. `overflow` means that a
  /// full queue is known to be the cause.
  void on_loss(uint64_t transmission, uint32_t count, bool overflow, uint64_t next_transmission,
               const RttEstimator& rtt, const DeliveryRate& delivery) {
    if (transmission >= recovery_end_) {
      const uint64_t useful = overflow ? 0 : delivery.get_bytes_in(get_delay_limit(rtt));
      if (!overflow && (!has_queue(rtt) || useful >= size_)) return;
      before_reduction_ = {size_, threshold_};
      unresolved_losses_ = 0;
      recovery_end_ = next_transmission;
      const uint64_t min_size =
          std::max<uint64_t>(uint64_t{size_} * min_kept_percent / 100, get_min_size());
      threshold_ = size_ = std::max<uint64_t>(useful, min_size);
    }
    unresolved_losses_ += count;
  }

  /// `count` packets that were declared lost have arrived. Once all have, the last window reduction
  /// is undone.
  void on_spurious_loss(uint32_t count) {
    if (unresolved_losses_ == 0) return;
    unresolved_losses_ -= std::min(count, unresolved_losses_);
    if (unresolved_losses_ != 0) return;
    size_ = std::max(size_, before_reduction_.size);
    threshold_ = before_reduction_.threshold;
    recovery_end_ = 0;
  }

  /// Decays the window while nothing is sent (RFC 2861).
  void on_idle(Duration span) {
    if (span < idle_half_life) return;
    const auto halvings = std::min<int64_t>(span / idle_half_life, 31);
    threshold_ = std::max(threshold_, size_ / 4 * 3);
    size_ = std::max(size_ >> halvings, std::min(size_, get_initial_size()));
  }

  /// Linux uses the same time, its minimum retransmission timeout.
  static constexpr Duration idle_half_life = 200ms;

 private:
  struct Sizes {
    uint32_t size;
    uint32_t threshold;
  };

  // CUBIC's factor.
  static constexpr uint32_t min_kept_percent = 70;
  // With no queue, the window grows by this fraction per RTT, which bounds its overshoot of a
  // shallow queue.
  static constexpr uint32_t growth_divisor = 16;
  // Batching and wake-ups in the hosts add about this delay with no queue in the network: without
  // offloads, a batch of 64 KiB takes 100 us at each end.
  static constexpr Duration host_delay = 250us;
  // Larger than any peer's receive window.
  static constexpr uint32_t max_size = 64 << 20;

  /// Like BBR, this allows twice the bandwidth-delay product, since ACKs arrive in groups.
  static Duration get_default_delay_limit(const RttEstimator& rtt) {
    return 2 * rtt.min_rtt() + host_delay;
  }
  [[nodiscard]] Duration get_delay_limit(const RttEstimator& rtt) const {
    return shallow_buffer_mode_ ? rtt.min_rtt() * 9 / 8 : get_default_delay_limit(rtt);
  }
  [[nodiscard]] bool has_queue(const RttEstimator& rtt) const {
    return rtt.standing_rtt() > get_delay_limit(rtt);
  }
  /// Loss detection by packet threshold needs four packets in flight.
  [[nodiscard]] uint32_t get_min_size() const { return 4 * packet_truesize_; }
  /// A message of 64 KiB fits the initial window at MTU 1500.
  [[nodiscard]] uint32_t get_initial_size() const { return std::max(get_min_size(), 112U << 10); }

  uint32_t packet_truesize_;
  uint32_t size_;
  uint32_t threshold_ = max_size;
  uint32_t unresolved_losses_ = 0;
  bool shallow_buffer_mode_ = false;
  Sizes before_reduction_{};
  uint64_t recovery_end_ = 0;  ///< Losses of earlier transmissions cause no further reduction.
};

/// Spreads a window over the RTT of a long path, whose queues may be far smaller than the window.
/// The rate is higher than the window allows, so a steady flow is never delayed.
class Pacer {
 public:
  /// The earliest time at which the next batch may be sent.
  [[nodiscard]] Time release_time() const { return next_send_time_ - max_lead_time; }

  void on_sent(uint32_t amount, Time now, const CongestionWindow& window, Duration min_rtt) {
    if (min_rtt < max_lead_time) return;
    // Linux paces TCP with the same gains.
    const int64_t gain_percent = window.in_slow_start() ? 200 : 120;
    const Duration interval = min_rtt * amount * 100 / (gain_percent * window.size());
    next_send_time_ = std::max(next_send_time_, now) + interval;
  }

 private:
  // Timers fire up to this late, so a sender may lead its schedule by as much. A path with a
  // shorter RTT is not paced.
  static constexpr Duration max_lead_time = 100us;

  Time next_send_time_{max_lead_time};
};

}  // namespace dapple::rud
