#pragma once

#include <algorithm>

#include "base/clock.h"

namespace dapple::cm {

/// Decides from received packets, probes, ICMP errors and hang-ups whether one peer is alive. It
/// does no I/O.
///
/// A packet from the peer proves that it is alive. Every sign of death needs a confirmation: a
/// firewall that reloads also sends "port unreachable", and a local peer that is short of file
/// descriptors also hangs up. docs/reliability.md states the detection times.
class Liveness {
 public:
  /// An idle peer must be probed this often for its closed port to be confirmed within 5 s.
  static constexpr Duration max_udp_probe_interval = 4s;
  /// A probe that gets no response is repeated this often. Linux sends a host one ICMP error a
  /// second.
  static constexpr Duration retry_interval = 1s;
  /// A "port unreachable" error is verified with a probe after this delay. It is what
  /// `max_udp_probe_interval` leaves of 5 s, less a margin for timers and for the probe queue.
  static constexpr Duration confirmation_delay = 600ms;
  /// A port counts as closed only after this time without a sign that it is open. The wait for the
  /// next probe and the ICMP rate limit can add 1.8 s.
  static constexpr Duration min_closed_time = 3s;
  /// An error that is not confirmed within this time is attributed to a firewall.
  static constexpr Duration port_unreachable_lifetime = 6s;
  /// The time for a local peer that has hung up to respond, out of the documented 1 s.
  static constexpr Duration hang_up_grace = 500ms;

  explicit Liveness(Time now = {}) : last_receive_time_{now} {}

  void on_packet_received(Time now) {
    last_receive_time_ = last_port_open_time_ = now;
    clear_port_unreachable();
  }
  /// Stops counting the probes so far toward the keep-alive timeout, because no response was
  /// required or because this process was suspended and could not receive one.
  void restart_timeout() { first_outstanding_probe_time_ = {}; }
  void on_probe_sent(Time now) {
    if (has_port_unreachable_error() && now - port_unreachable_time_ > port_unreachable_lifetime)
      clear_port_unreachable();
    // A stopped peer does not respond, but a probe without an ICMP error shows that its port was
    // open.
    if (!has_port_unreachable_error() && last_port_open_time_ != Time{})
      last_port_open_time_ = std::max(last_port_open_time_, last_probe_time_);
    last_probe_time_ = now;
    if (first_outstanding_probe_time_ <= last_receive_time_) first_outstanding_probe_time_ = now;
    is_confirming_ = has_port_unreachable_error() &&
                     now - port_unreachable_time_ >= confirmation_delay &&
                     now - last_port_open_time_ >= min_closed_time;
  }
  /// Records an ICMP "port unreachable" error for the peer.
  void on_port_unreachable(Time now) {
    port_unreachable_time_ = std::min(port_unreachable_time_, now);
  }
  /// The peer is on this host, and its Unix socket has hung up.
  void on_hang_up(Time now) { hang_up_time_ = now; }
  void clear_hang_up() { hang_up_time_ = never; }

  /// Returns the time since the last packet from the peer, or since the record was created.
  [[nodiscard]] Duration get_idle_time(Time now) const { return now - last_receive_time_; }
  [[nodiscard]] Time last_receive_time() const { return last_receive_time_; }
  /// Returns when the peer will not have responded to probes for `timeout`, or `never`. The idle
  /// time before the first of those probes does not count, since the peer had nothing to respond
  /// to.
  [[nodiscard]] Time get_keepalive_deadline(Duration timeout) const {
    return first_outstanding_probe_time_ > last_receive_time_
               ? first_outstanding_probe_time_ + timeout
               : never;
  }
  [[nodiscard]] bool has_port_unreachable_error() const { return port_unreachable_time_ != never; }
  [[nodiscard]] bool has_hung_up() const { return hang_up_time_ != never; }
  /// Whether one more "port unreachable" error from the peer's host would confirm its death.
  [[nodiscard]] bool is_port_unreachable_conclusive() const {
    return is_confirming_ || (has_hung_up() && has_port_unreachable_error());
  }
  /// Returns when the grace period after a hang-up ends, or `never`.
  [[nodiscard]] Time hang_up_deadline() const {
    return has_hung_up() ? hang_up_time_ + hang_up_grace : never;
  }
  /// Whether a packet has arrived that is too late to have been sent before the hang-up.
  [[nodiscard]] bool has_responded_after_hang_up() const {
    return last_receive_time_ > hang_up_time_ + hang_up_grace / 2;
  }

  /// Returns when to probe the peer to verify an ICMP error or a hang-up, or `never`.
  [[nodiscard]] Time get_next_verification_time() const {
    if (has_hung_up())
      return last_probe_time_ < hang_up_time_ ? hang_up_time_ + 1ms
                                              : last_probe_time_ + hang_up_grace / 5;
    return has_port_unreachable_error()
               ? std::max(port_unreachable_time_, last_probe_time_) + confirmation_delay
               : never;
  }
  /// Returns when to probe an idle peer, whose first probe is due after `interval` without a
  /// packet.
  [[nodiscard]] Time get_next_keepalive_time(Duration interval) const {
    const Time first = last_receive_time_ + interval;
    return has_outstanding_probe()
               ? std::max(first, last_probe_time_ + std::min(interval, retry_interval))
               : first;
  }
  [[nodiscard]] bool has_outstanding_probe() const { return last_probe_time_ > last_receive_time_; }

 private:
  void clear_port_unreachable() {
    port_unreachable_time_ = never;
    is_confirming_ = false;
  }

  Time last_receive_time_;
  Time last_port_open_time_{};           ///< Zero if the port has never been known to be open.
  Time first_outstanding_probe_time_{};  ///< Obsolete unless later than `last_receive_time_`.
  Time last_probe_time_{};
  Time port_unreachable_time_ =
      never;  ///< The first such error since the last packet from the peer.
  Time hang_up_time_ = never;
  bool is_confirming_ = false;  ///< The latest probe was sent to confirm an ICMP error.
};

}  // namespace dapple::cm
