// The close: Draining, Failing, Stopping, Closing and DreqSent. A software channel sends the close
// in order after its data. On RC, and before the handshake has ended, DREQ and DREP are used.
#include "cm/handshake/connection.h"

namespace dapple::cm {
namespace {

// How long the DISCONNECTED event waits for an unresponsive peer. It allows many retransmissions.
constexpr Duration disconnect_timeout = 2s;
// How long a drain that the peer has started waits for local requests: many round trips of any
// fabric, and much less than `disconnect_timeout`.
constexpr Duration passive_drain_timeout = 100ms;
// How often a close checks the handshakes that it waits for: about one retransmission interval.
constexpr Duration handshake_poll_interval = 5ms;

}  // namespace

/// Returns how the connection would end if its channel stopped now, or nothing if no channel is
/// open.
std::optional<CloseInfo> Connection::get_close_info_if_open(bool broken) const {
  if (is_in_state<state::RepSent>()) {
    return CloseInfo{broken ? Outcome::accept_failed : Outcome::disconnected, false};
  }
  if (is_in_state<state::Established>()) {
    return CloseInfo{broken ? Outcome::broken : Outcome::disconnected, true};
  }
  // Once either end has requested the close, a failure no longer changes the outcome.
  if (const auto* draining = std::get_if<state::Draining>(&state_)) return draining->close_info;
  if (const auto* failing = std::get_if<state::Failing>(&state_)) return failing->close_info;
  return {};
}

void Connection::disconnect(bool graceful) {
  const std::string_view cause =
      graceful ? "the consumer disconnects gracefully" : "the consumer disconnects abruptly";
  if (is_connecting() || is_in_state<state::Accepting>()) {
    send_abort();
    return finish({Outcome::disconnected, false}, cause);
  }
  const auto close_info = get_close_info_if_open(/*broken=*/false);
  if (!close_info || is_in_state<state::Failing>()) return;
  if (graceful && is_in_state<state::Established>())
    return start_drain({*close_info}, Duration::max(), cause);
  const bool has_outstanding_requests = channel_ && !endpoint_->queues().requests.empty();
  if (!has_outstanding_requests || path_->traits.completion_grace == Duration{}) {
    return close_channel(*close_info, /*broken=*/false, cause);
  }
  const auto* draining = get_state_if<state::Draining>();
  start_drain(draining != nullptr ? *draining : state::Draining{*close_info},
              path_->traits.completion_grace, cause);
}

void Connection::abandon() {
  constexpr std::string_view cause = "the endpoint is freed";
  if (const auto close_info = get_close_info_if_open(/*broken=*/false)) {
    // In these states `close_channel` would call the endpoint, which is being freed.
    if (!close_info->was_established || is_in_state<state::Failing>()) endpoint_ = nullptr;
    close_channel(*close_info, /*broken=*/is_in_state<state::Failing>(), cause);
  } else if (is_connecting() || is_in_state<state::Accepting>()) {
    send_abort();
    finish({Outcome::disconnected, false}, cause);
  }
  channel_.reset();
  endpoint_ = nullptr;
  // The pipe delivers the close record without the channel, and no endpoint waits for the peer's.
  if (is_in_state<state::Closing>()) finish_close(cause);
}

/// A drain in progress keeps its deadline, if that is earlier than `timeout` gives.
void Connection::start_drain(const state::Draining& draining, Duration timeout,
                             std::string_view cause) {
  const Time current_deadline =
      is_in_state<state::Draining>() && timer_.is_linked() ? timer_.due : never;
  const Time due =
      std::min(current_deadline, timeout == Duration::max() ? never : scheduler().now() + timeout);
  set_state(draining, cause);
  // A stopped peer on shared memory must not block the close indefinitely.
  enable_keepalive();
  if (due != never) scheduler().schedule_timer(timer_, due);
  channel_->drain();
}

void Connection::on_drained() {
  if (is_in_state<state::Draining>()) scheduler().post_task(task_);
}

void Connection::on_drain_finished(const state::Draining& draining) {
  // Programs rely on getting every ESTABLISHED from a peer before its first DISCONNECTED.
  if (peer_ != nullptr && peer_->rep_sent_count != 0 &&
      scheduler().now() < draining.handshake_deadline) {
    return scheduler().schedule_timer(timer_, scheduler().now() + handshake_poll_interval);
  }
  close_channel(draining.close_info, /*broken=*/false, "the drain is over");
}

void Connection::schedule_failure(std::string_view cause) {
  const auto close_info = get_close_info_if_open(/*broken=*/true);
  if (!close_info || is_in_state<state::Failing>()) return;
  set_state(state::Failing{*close_info}, cause);
  scheduler().post_task(task_);
}

/// Stops the channel, and notifies the peer in band if the channel can, else with a DREQ.
void Connection::close_channel(CloseInfo close_info, bool broken, std::string_view cause) {
  set_state(state::Stopping{}, cause);
  bool is_in_band = false;
  uint32_t received = 0;
  if (channel_) {
    // Before the handshake has ended, the peer may have no channel to receive the close record.
    if (close_info.was_established || path_->traits.closes_before_ready) {
      is_in_band = channel_->close(broken) && close_info.was_established;
    }
    received = channel_->messages_received();
    if (endpoint_ != nullptr) endpoint_->queues().flush_receives();
  }
  if (close_info.delivered) {
    if (channel_) channel_->complete_delivered(*close_info.delivered);
    send(CmOpcode::drep, {.count = received});
    return finish(close_info, "the DREP has been sent");
  }
  if (is_in_band && broken) return finish(close_info, "the channel notifies the peer");
  if (peer_ == nullptr && (path_ == nullptr || !path_->traits.reports_death)) {
    return finish(close_info, "there is no peer to notify");
  }
  const Time now = scheduler().now();
  if (is_in_band) {
    set_state(state::Closing{close_info.outcome}, "the close follows the data");
    return scheduler().schedule_timer(timer_, now + disconnect_timeout);
  }
  set_state(state::DreqSent{close_info, received, now, make_backoff()}, "a disconnect is sent");
  send_disconnect(*get_state_if<state::DreqSent>());
  if (broken || !close_info.was_established) release_endpoint(close_info.outcome);
}

void Connection::send_disconnect(const state::DreqSent& dreq_sent) {
  const bool is_clean = dreq_sent.close_info.outcome == Outcome::disconnected;
  schedule_retransmission(dreq_sent.backoff);
  send(CmOpcode::dreq, {.reason = is_clean ? Reason::none : Reason::broken,
                        .retransmissions = dreq_sent.backoff.retransmissions(),
                        .count = dreq_sent.received});
}

/// The DREQ to a Dapple peer is still retransmitted after the consumer has had its event.
void Connection::retransmit_disconnect(state::DreqSent& dreq_sent) {
  const bool has_timed_out = scheduler().now() - dreq_sent.start_time >= disconnect_timeout;
  if ((has_timed_out && !remote_.is_dapple) || !dreq_sent.backoff.advance(services().random)) {
    return finish_close("no response to the DREQ");
  }
  send_disconnect(dreq_sent);
  if (has_timed_out) release_endpoint(dreq_sent.close_info.outcome);
}

/// Ends a connection that waits for the peer's side of the close. Does nothing in other states.
void Connection::finish_close(std::string_view cause) {
  if (const auto* closing = get_state_if<state::Closing>())
    return finish({closing->outcome, true}, cause);
  if (const auto* dreq_sent = get_state_if<state::DreqSent>()) finish(dreq_sent->close_info, cause);
}

void Connection::on_disconnect(const Message& message) {
  if (is_connecting()) {
    record_remote_ids(message);
    send(CmOpcode::drep);
    return fail_connect(Outcome::provider_rejected, "the peer has accepted and then disconnected");
  }
  if (is_in_state<state::Closing, state::DreqSent>()) {
    const auto* dreq_sent = get_state_if<state::DreqSent>();
    send(CmOpcode::drep, {.count = dreq_sent != nullptr ? dreq_sent->received : 0});
    return on_disconnected(message);
  }
  // Only an established active side sends a DREQ, so in RepSent its RTU has been lost.
  on_peer_ready();
  if (!is_in_state<state::Established, state::Draining>()) return;
  CloseInfo close_info =
      *get_close_info_if_open(/*broken=*/message.dapple.reason == Reason::broken);
  if (close_info.delivered) return;
  close_info.delivered = message.dapple.path_data;
  start_drain({close_info, scheduler().now() + disconnect_timeout / 2}, passive_drain_timeout,
              "the peer disconnects");
}

void Connection::on_disconnected(const Message& message) {
  if (!is_in_state<state::Closing, state::DreqSent>()) return;
  if (channel_) channel_->complete_delivered(message.dapple.path_data);
  finish_close("the peer has disconnected too");
}

void Connection::on_peer_closed() {
  constexpr std::string_view cause = "the peer has closed its end";
  if (const auto close_info = get_close_info_if_open(/*broken=*/false))
    return finish(*close_info, cause);
  finish_close(cause);
}

void Connection::on_broken() {
  constexpr std::string_view cause = "the channel has failed, or the peer's has";
  if (is_in_state<state::Closing>()) return finish_close(cause);
  schedule_failure(cause);
}

}  // namespace dapple::cm
