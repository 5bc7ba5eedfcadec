// When a sender requests an ACK, and when a receiver sends one. A standalone ACK costs each side a
// system call, so most are piggybacked on data. Nothing here does I/O.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"

namespace dapple::rud {

/// How long a receiver may delay an unrequested ACK to piggyback it on data. A collective operation
/// returns to the same peer within this time. It delays only the first repair after a quiet period,
/// since a sender that has seen loss requests every ACK.
inline constexpr Duration ack_delay = 2ms;

/// Decides which packets request an immediate ACK. Amounts are truesizes.
class AckRequestPolicy {
 public:
  /// Whether the last packet of a batch of `amount` bytes should request an ACK. `urgent` means
  /// that the sender is blocked until an ACK arrives, or is losing packets.
  /// A sender with under half of its window `in_flight` can wait for a piggybacked ACK.
  [[nodiscard]] bool should_request_ack(uint32_t amount, uint32_t in_flight, uint32_t window,
                                        bool urgent) const {
    const uint32_t interval = std::min(window / requests_per_window, max_request_interval_bytes);
    return urgent ||
           (unrequested_bytes_ + amount >= interval && in_flight + amount >= 2 * interval);
  }
  void on_sent(uint32_t amount, bool ack_requested) {
    unrequested_bytes_ =
        ack_requested ? 0 : std::min(unrequested_bytes_ + amount, max_request_interval_bytes);
  }

  /// How much longer than an RTT the ACK of the last packet may take. It allows for the peer's
  /// delayed-ACK timer firing late.
  [[nodiscard]] Duration get_peer_ack_delay() const {
    return unrequested_bytes_ == 0 ? Duration{} : 5 * ack_delay / 2;
  }

 private:
  // Three quarters of the window stay in use while an ACK is in transit.
  static constexpr uint32_t requests_per_window = 4;
  // Three batches at MTU 1500. Each ACK releases this much at once, which a switch queue must
  // absorb.
  static constexpr uint32_t max_request_interval_bytes = 256 << 10;

  uint32_t unrequested_bytes_ = 0;
};

/// The receiver's delayed-ACK state.
class DelayedAck {
 public:
  /// `urgent` means that the packet requested an ACK, or that it opened or closed a gap.
  void on_packet(bool urgent) {
    is_pending_ = true;
    is_urgent_ |= urgent;
  }
  /// Whether an ACK is pending and has no deadline yet.
  [[nodiscard]] bool needs_deadline() const { return is_pending_ && deadline_ == never; }
  void set_deadline(Time now) { deadline_ = now + ack_delay; }
  /// A packet that acknowledges everything received has been sent.
  void on_ack_sent() { *this = {}; }

  [[nodiscard]] bool is_pending() const { return is_pending_; }
  /// Whether the ACK should be sent before its deadline.
  [[nodiscard]] bool is_urgent() const { return is_urgent_; }
  [[nodiscard]] Time deadline() const { return deadline_; }

 private:
  Time deadline_ = never;
  bool is_pending_ = false;
  bool is_urgent_ = false;
};

}  // namespace dapple::rud
