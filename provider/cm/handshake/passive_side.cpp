// The passive side of the handshake: ReqReceived, ReqAborted, Accepting, RepSent and Rejected.
#include "base/invariant.h"
#include "base/log.h"
#include "base/scope_exit.h"
#include "cm/handshake/connection.h"

namespace dapple::cm {
namespace {

// How long an unacknowledged rejection is kept. OFA's provider acknowledges none, and its
// retransmissions are seconds apart.
constexpr Duration rejection_linger = 15s;

}  // namespace

void Connection::on_request(const TransportAddress& from, const ParsedMessage& request,
                            Peer& peer) {
  PrivateData data{request.private_data.begin(), request.private_data.end()};
  peer_address_ = from;
  record_remote_ids(request.message);
  is_datagram_ = request.message.source.qp_type == qp_type_ud;
  attach_peer(peer);
  peer.identity = parse_identity(request.message);
  set_state(state::ReqReceived{std::move(data), parse_offer(request.message)},
            "a request has arrived");
  if (is_datagram_) ++services().counters.ia[DCNT_IA_CM_AH_REQ_RX];
}

Bytes Connection::private_data() const {
  if (const auto* req_received = std::get_if<state::ReqReceived>(&state_))
    return req_received->request;
  if (const auto* req_aborted = std::get_if<state::ReqAborted>(&state_))
    return req_aborted->request;
  return {};
}

void Connection::respond_to_request() {
  if (const auto* rep_sent = get_state_if<state::RepSent>()) {
    send_reply(*rep_sent);
  } else if (const auto* rejected = get_state_if<state::Rejected>()) {
    send_rejection(*rejected);
  } else if (is_in_state<state::ReqReceived, state::ReqAborted, state::Accepting>() &&
             remote_.is_dapple) {
    is_mra_sent_ = true;
    send(CmOpcode::mra, {.count = static_cast<uint32_t>(context_.half_open_count)});
  }
}

Result<void> Connection::accept(EndpointCallbacks& endpoint, Bytes private_data) {
  DAPPLE_INVARIANT((is_in_state<state::ReqReceived, state::ReqAborted>()),
                   "a request is accepted or rejected once");
  PrivateData data{private_data.begin(), private_data.end()};
  auto* req_received = get_state_if<state::ReqReceived>();
  if (req_received == nullptr) {
    endpoint_ = &endpoint;
    fail_accept("the peer has aborted the request or died");
    return {};
  }
  offer_.qpn = endpoint.datagram_qpn();
  if (is_datagram_) {
    context_.paths.attach_peer(*peer_);
    endpoint_ = &endpoint;
    start_reply(std::move(data), std::move(req_received->request));
    return {};
  }
  DataPath* path = context_.paths.choose(endpoint.queues(), req_received->offer);
  if (path == nullptr) {
    endpoint_ = &endpoint;
    send(CmOpcode::provider_rej, {Reason::no_common_path});
    fail_accept("the endpoints have no data path in common; use the same `mode` on both");
    return {};
  }
  // A channel that has failed to open must not outlive this call, since it uses the queues.
  bool is_channel_kept = false;
  const ScopeExit undo{[&] {
    if (!is_channel_kept) channel_.reset();
  }};
  return open_channel(*path, endpoint.queues(), req_received->offer)
      .transform([&](DataPath::Opened opened) {
        is_channel_kept = true;
        endpoint_ = &endpoint;
        if (opened == DataPath::Opened::now) return start_reply(std::move(data), {});
        set_state(state::Accepting{std::move(data)}, "the consumer accepts");
      });
}

void Connection::start_reply(PrivateData data, PrivateData request) {
  set_state(state::RepSent{std::move(data), std::move(request), make_backoff()},
            "the consumer has accepted, and the channel is open");
  if (acquire_slot()) on_slot_acquired();
}

void Connection::send_reply(const state::RepSent& rep_sent) {
  send(CmOpcode::rep,
       {.private_data = rep_sent.reply, .retransmissions = rep_sent.backoff.retransmissions()});
}

void Connection::retransmit_reply(state::RepSent& rep_sent) {
  if (!rep_sent.backoff.advance(services().random)) return on_no_response();
  schedule_retransmission(rep_sent.backoff);
  send_reply(rep_sent);
}

void Connection::on_reply_timeout() {
  constexpr std::string_view cause = "no response to the reply within `connect_time`";
  log::warn("cannot accept the connection from {}: {}", describe_peer(), cause);
  close_channel({Outcome::accept_failed, false}, /*broken=*/true, cause);
}

void Connection::fail_accept(std::string_view cause) {
  log::warn("cannot accept the connection from {}: {}", describe_peer(), cause);
  finish({Outcome::accept_failed, false}, cause);
}

void Connection::on_peer_ready() {
  if (auto* rep_sent = get_state_if<state::RepSent>()) {
    establish(PrivateData{std::move(rep_sent->request)}, "the RTU has arrived");
  }
}

void Connection::start_rejection(CmOpcode opcode, Reason reason, Bytes private_data) {
  DAPPLE_INVARIANT((is_in_state<state::ReqReceived, state::ReqAborted>()),
                   "a request is accepted or rejected once");
  const std::string_view cause = opcode == CmOpcode::consumer_rej
                                     ? "the consumer rejects"
                                     : "the consumer has dropped the request";
  if (is_in_state<state::ReqAborted>()) return finish({Outcome::provider_rejected, false}, cause);
  const Time deadline = scheduler().now() + rejection_linger;
  set_state(
      state::Rejected{
          opcode, reason, {private_data.begin(), private_data.end()}, deadline, make_backoff()},
      cause);
  scheduler().schedule_timer(timer_, deadline);
  // Until it has an MRA, the peer retransmits its request promptly, and that recovers a lost
  // rejection.
  if (!is_mra_sent_) return respond_to_request();
  if (acquire_slot()) on_slot_acquired();
}

void Connection::send_rejection(const state::Rejected& rejected) {
  send(rejected.opcode, {rejected.reason, rejected.data});
}

void Connection::retransmit_rejection(state::Rejected& rejected) {
  if (scheduler().now() >= rejected.deadline || !rejected.backoff.advance(services().random)) {
    return finish({Outcome::provider_rejected, false},
                  "no more duplicates of the request are expected");
  }
  on_slot_acquired();
}

/// The active side has aborted the request, or has acknowledged the rejection.
void Connection::on_request_aborted(std::string_view cause) {
  if (auto* req_received = get_state_if<state::ReqReceived>()) {
    set_state(state::ReqAborted{std::move(req_received->request)}, cause);
  } else if (is_in_state<state::Accepting, state::RepSent>()) {
    finish({Outcome::accept_failed, false}, cause);
  } else if (is_in_state<state::Rejected>()) {
    finish({Outcome::provider_rejected, false}, "the rejection is acknowledged");
  }
}

}  // namespace dapple::cm
