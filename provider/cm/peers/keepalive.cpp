// Keep-alive. Each peer has one timer, which received packets do not reschedule. When it expires,
// `check` decides from the peer's Liveness whether to probe or remove the peer.
#include <algorithm>

#include "base/log.h"
#include "cm/peers/peers.h"

namespace dapple::cm {
namespace {

// An unused record is kept this long, since a stopped peer may still have its messages queued, and
// would pair with a session id that no longer exists.
constexpr Duration unused_lifetime = 60s;
// Checks are aligned to this, so that thousands of idle peers wake a process at most ten times a
// second.
constexpr Duration check_tick = 100ms;
// A timer that is late by this much, or by a third of `keepalive`, shows that the process was
// suspended.
constexpr Duration suspension_threshold = 4s;
// The keep-alive timeout starts at the first probe, so a dead peer is reported up to one probe
// interval after `keepalive`. These are the minimum ratios of `keepalive` to that interval.
constexpr int remote_probes_per_timeout = 15;
constexpr int local_probes_per_timeout = 3;
// The responses to one batch fit any receive queue, and 4,000 peers take 60 ms.
constexpr size_t probes_per_batch = 32;
constexpr Duration batch_interval = 500us;

Time round_down_to_tick(Time time) { return time - time.time_since_epoch() % check_tick; }

bool is_sending(const Peer& peer) { return peer.session && !peer.session->is_drained(); }

}  // namespace

void Peer::on_timer() { owner_.check(*this); }

void Peers::on_port_closed(const TransportAddress& peer_address) {
  const Time now = context_.scheduler.now();
  for (const auto& [address, peer] : find_records(peer_address)) {
    peer->liveness.on_port_unreachable(now);
    if (!peer->unreachable_entry_.is_linked())
      unreachable_peers_.push_back(peer->unreachable_entry_);
    context_.scheduler.schedule_if_earlier(peer->timer_,
                                           peer->liveness.get_next_verification_time());
  }
  // A host sends only one ICMP error a second, so an error for any of its ports confirms the
  // pending errors of all.
  for (auto next = unreachable_peers_.begin(); next != unreachable_peers_.end();) {
    Peer& peer = (next++)->peer;
    if (!peer.liveness.has_port_unreachable_error()) {
      peer.unreachable_entry_.unlink();
    } else if (peer.peer_address.ip == peer_address.ip &&
               peer.liveness.is_port_unreachable_conclusive()) {
      remove(peer, PeerObserver::LossReason::port_closed);
    }
  }
}

void Peers::on_local_peer_hang_up(const TransportAddress& peer_address) {
  for (const auto& [address, peer] : find_records(peer_address)) {
    peer->is_local_attach_attempted = false;
    for (PeerObserver& observer : peer->observers) observer.on_peer_hang_up();
    if (peer->keepalive_user_count == 0) continue;
    peer->liveness.on_hang_up(context_.scheduler.now());
    context_.scheduler.schedule_if_earlier(peer->timer_,
                                           peer->liveness.get_next_verification_time());
  }
}

void Peers::check(Peer& peer) {
  const Time now = context_.scheduler.now();
  if (const auto loss = check_liveness(peer, now)) {
    // Without the reset, a peer that resumes would take our queued probes as proof that this IA is
    // alive.
    if (*loss != PeerObserver::LossReason::port_closed) send_reset(peer);
    return remove(peer, *loss);
  }

  if (now >= peer.liveness.get_next_verification_time()) {
    probe(peer, now);
  } else if (now >= get_next_keepalive_time(peer) && !peer.probe_queue_.is_linked()) {
    if (peer.session && peer.liveness.has_outstanding_probe())
      peer.session->stream().mark_unresponsive();
    probe_queue_.push_back(peer.probe_queue_);
    if (!batch_timer_.is_linked())
      context_.scheduler.schedule_timer(batch_timer_, now + batch_interval);
  }
  schedule_check(peer, now);

  if (!peer.session) return;
  const rud::StreamStats stats = peer.session->stream().get_stats();
  if (const uint32_t per_mille = peer.steady_loss_.sample_loss_per_mille(stats, now)) {
    log::warn("{}.{}% of the packets to {} are being lost, which slows the job; {}", per_mille / 10,
              per_mille % 10, peer.peer_address.describe(context_.link.fabric()),
              stats.is_peer_overflowing
                  ? "that peer's socket buffer overflows, so raise net.core.rmem_max on its host"
                  : "check for errors and drops on the cables, NICs and switches between the hosts "
                    "(`ip -s link`, `ethtool -S`)");
  }
}

std::optional<PeerObserver::LossReason> Peers::check_liveness(Peer& peer, Time now) {
  Liveness& liveness = peer.liveness;
  const bool was_suspended =
      now - peer.timer_.due > std::min(suspension_threshold, keepalive_timeout_ / 3);
  if (was_suspended || !needs_keepalive(peer)) liveness.restart_timeout();

  if (now >= liveness.hang_up_deadline()) {
    if (!liveness.has_responded_after_hang_up() &&
        local_peer_queries_.has_ended(peer.peer_address)) {
      return PeerObserver::LossReason::port_closed;
    }
    liveness.clear_hang_up();
  }
  if (now >= liveness.get_keepalive_deadline(keepalive_timeout_))
    return PeerObserver::LossReason::unresponsive;

  const bool is_in_use = !peer.observers.empty() || is_sending(peer);
  peer.unused_since_ = is_in_use ? never : std::min(peer.unused_since_, now);
  if (!is_in_use && now - peer.unused_since_ >= unused_lifetime)
    return PeerObserver::LossReason::unresponsive;
  if (is_stalled(peer, now)) return PeerObserver::LossReason::stalled;
  return {};
}

/// Returns whether the peer has responded for `keepalive` without acknowledging data, as happens
/// behind a firewall that passes only small packets.
bool Peers::is_stalled(Peer& peer, Time now) const {
  if (!peer.session || keepalive_timeout_ == Duration{}) return false;
  const rud::Stream& stream = peer.session->stream();
  if (std::exchange(peer.oldest_packet_, stream.oldest_sequence()) != stream.oldest_sequence() ||
      stream.is_idle()) {
    peer.stall_duration_ = {};
    peer.stall_counted_until_ = stream.is_idle() ? never : now;
  } else if (peer.stall_counted_until_ == never) {
    peer.stall_counted_until_ = now;
  } else if (const Time received = peer.liveness.last_receive_time();
             received > peer.stall_counted_until_) {
    // A longer gap between packets is an outage or a stopped process, not a stall.
    peer.stall_duration_ += std::min(received - std::exchange(peer.stall_counted_until_, received),
                                     get_probe_interval(peer) + Liveness::retry_interval);
  }
  return peer.stall_duration_ >= keepalive_timeout_;
}

void Peers::schedule_check(Peer& peer, Time now) {
  const Liveness& liveness = peer.liveness;
  // A connection may start at any time, so a peer that needs no keep-alive is still checked
  // periodically.
  Time due = round_down_to_tick(
      now + std::min(Liveness::max_udp_probe_interval, get_probe_interval(peer)));
  if (needs_keepalive(peer)) {
    const Time probe =
        peer.probe_queue_.is_linked()
            ? round_down_to_tick(now + std::min(Liveness::retry_interval, get_probe_interval(peer)))
            : get_next_keepalive_time(peer);
    due = std::min({due, probe, liveness.get_keepalive_deadline(keepalive_timeout_)});
  }
  due = std::max(due, round_down_to_tick(now) + check_tick);
  context_.scheduler.schedule_timer(
      peer.timer_,
      std::min({due, liveness.get_next_verification_time(), liveness.hang_up_deadline()}));
}

bool Peers::needs_keepalive(const Peer& peer) const {
  return keepalive_timeout_ != Duration{} && (peer.keepalive_user_count != 0 || is_sending(peer));
}

/// The socket of a local peer reports its death, so probes only have to detect that it is stopped.
Duration Peers::get_probe_interval(const Peer& peer) const {
  if (keepalive_timeout_ == Duration{}) return Liveness::max_udp_probe_interval;
  if (local_peer_queries_.is_watched(peer.peer_address))
    return keepalive_timeout_ / local_probes_per_timeout;
  const Duration interval = keepalive_timeout_ / remote_probes_per_timeout;
  // Only UDP reports a closed port, which must be detected whatever the timeout.
  return context_.link.fabric() == Fabric::udp
             ? std::min(Liveness::max_udp_probe_interval, interval)
             : interval;
}

Time Peers::get_next_keepalive_time(const Peer& peer) const {
  if (!needs_keepalive(peer)) return never;
  // A probe shows each side that the other is alive, so the side with the higher id waits for the
  // other's.
  const Duration passive_delay = peer.local_id > peer.remote_id ? 2 * check_tick : Duration{};
  return round_down_to_tick(
      peer.liveness.get_next_keepalive_time(get_probe_interval(peer) + passive_delay));
}

void Peers::probe(Peer& peer, Time now) {
  peer.liveness.on_probe_sent(now);
  send_control_packet(PacketType::probe, peer.peer_address, peer.remote_id);
}

/// Probes are sent in batches, or the responses of the same peers would overrun the receive queue
/// every time.
void Peers::send_probe_batch() {
  const Time now = context_.scheduler.now();
  for (size_t sent = 0; sent < probes_per_batch && !probe_queue_.empty(); ++sent) {
    Peer& peer = probe_queue_.front().peer;
    probe_queue_.pop_front();
    probe(peer, now);
  }
  if (!probe_queue_.empty()) context_.scheduler.schedule_timer(batch_timer_, now + batch_interval);
}

}  // namespace dapple::cm
