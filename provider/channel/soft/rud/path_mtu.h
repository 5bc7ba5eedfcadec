#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"

namespace dapple::rud {

/// Path MTU discovery for one peer, as in RFC 8899. It does no I/O.
///
/// The size starts at the kernel's route MTU. If packets of that size are lost while small ones
/// arrive, it falls to a safe size, and padded probes search upwards from there.
class PathMtu {
 public:
  /// The UDP payload of IPv4's minimum datagram of 576 bytes.
  static constexpr uint32_t min_size = 548;
  /// QUIC's safe size, which every tunnel in use carries.
  static constexpr uint32_t base_size = 1200;

  /// `agreed` is the smaller of the two interfaces' MTUs.
  PathMtu(uint32_t route, uint32_t agreed)
      : route_{route}, size_{std::min(route, agreed)}, min_failed_size_{route + 1} {}

  [[nodiscard]] uint32_t size() const { return size_; }

  /// Takes the kernel's current route MTU.
  void on_route(uint32_t route) {
    if (route == route_) return;
    route_ = route;
    size_ = std::min(size_, route);
    restart_search();
  }
  /// Returns true every `reprobe_interval`, when the caller must query the route MTU again. It also
  /// restarts the search on a path that was found to be narrower than the route.
  bool start_reprobe_if_due(Time now) {
    if (now < reprobe_time_) return false;
    const bool first = std::exchange(reprobe_time_, now + reprobe_interval) == Time{};
    if (!first && !is_searching()) restart_search();
    return !first;
  }

  /// A retransmission of `size` bytes was lost, although a later packet arrived.
  void on_retransmission_lost(uint32_t size) {
    if (size <= min_size) return;
    lost_retransmission_size_ = size;
    if (++loss_count_ < max_attempts) return;
    loss_count_ = 0;
    size_ = std::min(size_, size > base_size ? base_size : min_size);
    restart_search();
  }
  void on_packet_acked(uint32_t size) {
    if (size >= lost_retransmission_size_) loss_count_ = 0;
  }

  /// Returns the size of the probe to send now, or 0. Call it only when an ACK arrives, so that an
  /// unresponsive peer does not lower the size.
  uint32_t take_next_probe(Time now, Duration timeout) {
    if (!is_searching() || now < probe_deadline_) return 0;
    if (probe_count_ == max_attempts) {
      min_failed_size_ = get_candidate_size();
      probe_count_ = 0;
      if (!is_searching()) return 0;
    }
    ++probe_count_;
    probe_deadline_ = now + timeout;
    return get_candidate_size();
  }
  void on_probe_acked(uint32_t size) {
    if (size <= size_ || size > route_) return;
    size_ = size;
    min_failed_size_ = std::max(min_failed_size_, size + 1);
    probe_count_ = 0;
    probe_deadline_ = {};
  }

 private:
  // MAX_PROBES of RFC 8899.
  static constexpr uint32_t max_attempts = 3;
  // A reprobe costs two system calls, and at most some dozens of probes.
  static constexpr Duration reprobe_interval = 30s;

  [[nodiscard]] bool is_searching() const { return size_ + 1 < min_failed_size_; }
  /// The route MTU is probed first, since random loss can look like a black hole.
  [[nodiscard]] uint32_t get_candidate_size() const {
    return min_failed_size_ > route_ ? route_ : (size_ + min_failed_size_) / 2;
  }
  void restart_search() {
    min_failed_size_ = route_ + 1;
    probe_count_ = 0;
    probe_deadline_ = {};
  }

  uint32_t route_;
  uint32_t size_;
  uint32_t min_failed_size_;
  uint32_t probe_count_ = 0;  ///< Probes sent for the current candidate size.
  uint32_t lost_retransmission_size_ = 0;
  uint32_t loss_count_ = 0;
  Time probe_deadline_{};
  Time reprobe_time_{};
};

}  // namespace dapple::rud
