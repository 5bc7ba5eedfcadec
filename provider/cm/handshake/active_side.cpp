// The active side of the handshake: Resolving, ReqQueued, ReqSent and RepReceived.
#include "base/log.h"
#include "cm/handshake/connection.h"
#include "cm/handshake/fixed_string.h"

namespace dapple::cm {
namespace {

// An acknowledged request is still retransmitted, to detect a peer that has died or dropped it. The
// interval grows with the number of requests that the MRA reports as pending, so that the listener
// gets 4,000 a second from all its peers together. The maximum is above that of a full listener.
constexpr Duration min_poll_interval = 1s;
constexpr Duration max_poll_interval = 40s;
constexpr Duration poll_interval_per_request = 250us;
// Programs publish their address just before they listen, so a missing listener is retried for this
// long.
constexpr Duration listener_grace_period = 1s;
// A request without a response for this long is logged. The start of a large job takes less.
constexpr Duration no_response_warning_delay = 5s;

std::string_view describe_reason(Reason reason) {
  switch (reason) {
    case Reason::busy:
      return "the listener has no capacity for another request";
    case Reason::wrong_target:
      return "the IA there has another address; if the address was truncated, pass all 28 bytes";
    case Reason::duplicate_address:
      return "duplicate address: it belongs to another host or container, but an IA with the same "
             "IP address and port received the request; give each its own IP address, or name a "
             "shared network in dat.conf or DAPPLE_DEVICES";
    case Reason::no_common_path:
      return "the two endpoints have no data path in common; use the same `mode` on both";
    case Reason::unknown_connection:
      return "the peer has dropped the request";
    case Reason::no_route:
      return "the peer has accepted, but its RDMA device cannot reach the local one; see the "
             "peer's log";
    default:
      return "nothing listens on that qualifier";
  }
}

std::unexpected<Error> make_reply_error(std::string_view cause) {
  return std::unexpected{Error{dat_error(DAT_INVALID_STATE), std::string{cause}}};
}

}  // namespace

bool Connection::is_connecting() const {
  return is_in_state<state::Resolving, state::ReqQueued, state::ReqSent, state::RepReceived>();
}

/// Returns null once the reply has arrived.
ConnectParameters* Connection::get_connect_parameters() {
  if (auto* resolving = get_state_if<state::Resolving>()) return &resolving->parameters;
  if (auto* queued = get_state_if<state::ReqQueued>()) return &queued->parameters;
  if (auto* req_sent = get_state_if<state::ReqSent>()) return &req_sent->parameters;
  return nullptr;
}

Result<void> Connection::connect(EndpointCallbacks& endpoint, const Target& target, Time deadline,
                                 Bytes private_data) {
  is_active_side_ = true;
  offer_.qpn = endpoint.datagram_qpn();
  is_datagram_ = offer_.qpn != 0;
  peer_address_ = target.location;
  ConnectParameters parameters{
      {private_data.begin(), private_data.end()}, scheduler().now(), deadline};
  attempt_ = mix(id_, parameters.start_time.time_since_epoch().count());
  if (!is_datagram_) {
    if (auto prepared = context_.paths.prepare(make_local_end(endpoint.queues())); !prepared) {
      return prepared;
    }
  }
  endpoint_ = &endpoint;
  if (target.kind != Target::Kind::host) {
    connect_to_target(target, std::move(parameters), "the consumer connects to an IA address");
    return {};
  }
  const Backoff backoff = make_backoff();
  set_state(state::Resolving{std::move(parameters), backoff},
            "the consumer connects to an IP address");
  schedule_retransmission(backoff, deadline);
  return services().lookup->start_query(*this, peer_address_, qualifier_);
}

void Connection::on_listener_found(const Target& target) {
  connect_to_target(target, std::move(*get_connect_parameters()),
                    "the lookup has found the listener");
}

void Connection::on_listener_not_found() {
  if (scheduler().now() - get_connect_parameters()->start_time >= listener_grace_period) {
    fail_connect(Outcome::provider_rejected, describe_reason(Reason::no_listener));
  }
}

void Connection::on_mismatch(Mismatch mismatch) {
  if (!is_in_state<state::Resolving, state::ReqSent>()) return;
  ++services().counters.ia[DCNT_IA_CM_ERR_REFUSED];
  fail_connect(Outcome::provider_rejected, describe_mismatch(mismatch));
}

void Connection::connect_to_target(const Target& target, ConnectParameters parameters,
                                   std::string_view cause) {
  peer_address_ = target.location;
  if (target.kind == Target::Kind::adapter) return queue_request(std::move(parameters), cause);
  const Fabric local_fabric = services().link.fabric();
  if (target.fabric == local_fabric) {
    return fail_connect(Outcome::unreachable,
                        "one end is on IPv4 and the other on IPv6, or the address was truncated");
  }
  fail_connect(Outcome::unreachable,
               FixedString{"the peer is on {} and this IA on {}; give both the same `link`",
                           get_fabric_name(target.fabric), get_fabric_name(local_fabric)});
}

void Connection::queue_request(ConnectParameters parameters, std::string_view cause) {
  const Time deadline = parameters.deadline;
  set_state(state::ReqQueued{std::move(parameters)}, cause);
  remote_.id = 0;
  try {
    attach_peer(context_.peers.find_or_create(peer_address_));
    context_.paths.attach_peer(*peer_);
    if (!is_datagram_) context_.paths.make_offer(make_local_end(endpoint_->queues()), *peer_);
  } catch (const std::bad_alloc&) {
    return fail_connect(Outcome::unreachable, "out of memory, or this IA has too many peers");
  }
  if (acquire_slot()) return on_slot_acquired();
  scheduler().schedule_timer(timer_, deadline);
}

void Connection::send_first_request(state::ReqQueued& queued) {
  // The slot passes to the next state.
  const auto slot_status = std::exchange(task_.status, HandshakeWindow::Status::idle);
  set_state(state::ReqSent{std::move(queued.parameters), make_backoff()}, "the request is sent");
  task_.status = slot_status;
  send_request(*get_state_if<state::ReqSent>());
}

void Connection::send_request(const state::ReqSent& req_sent) {
  schedule_retransmission(req_sent.backoff, req_sent.parameters.deadline);
  // Without this flag, only a retransmission is acknowledged before the peer's consumer decides.
  const bool needs_mra = peer_->handshake_window.is_busy() ||
                         (services().options.is_connect_failure_fatal && !is_datagram_);
  send(CmOpcode::req, {.reason = needs_mra ? Reason::mra_requested : Reason::none,
                       .private_data = req_sent.parameters.data,
                       .retransmissions = req_sent.backoff.retransmissions()});
}

void Connection::set_connect_status(ConnectStatus& status) {
  connect_status_ = &status;
  update_connect_status();
}

void Connection::update_connect_status() {
  if (connect_status_ == nullptr || is_in_state<state::Resolving, state::ReqQueued>()) return;
  const auto* req_sent = get_state_if<state::ReqSent>();
  if (req_sent != nullptr && req_sent->last_response != state::ReqSent::Response::mra) return;
  const auto* ended = get_state_if<state::Ended>();
  *std::exchange(connect_status_, nullptr) = {
      .is_pending = false,
      .has_failed = ended != nullptr && ended->close_info.outcome != Outcome::peer_rejected &&
                    ended->close_info.outcome != Outcome::disconnected};
}

void Connection::on_connect_timer() {
  auto* resolving = get_state_if<state::Resolving>();
  auto* req_sent = get_state_if<state::ReqSent>();
  // The other two states set the timer only for the consumer's deadline.
  if ((resolving == nullptr && req_sent == nullptr) ||
      scheduler().now() >= get_connect_parameters()->deadline) {
    return on_connect_timeout(Outcome::timed_out);
  }
  if (req_sent != nullptr && task_.status != HandshakeWindow::Status::has_slot) {
    // The poll interval of an acknowledged request has passed.
    if (acquire_slot()) return on_slot_acquired();
    return scheduler().schedule_timer(timer_, req_sent->parameters.deadline);
  }
  Backoff& backoff = resolving != nullptr ? resolving->backoff : req_sent->backoff;
  // An overloaded listener can drop every poll of one request while it acknowledges others.
  if (req_sent != nullptr && req_sent->last_response == state::ReqSent::Response::mra &&
      scheduler().now() - peer_->last_mra_time <= backoff.interval()) {
    backoff.restart_timeout(get_connect_timeout() + backoff.interval());
  }
  if (!backoff.advance(services().random)) return on_no_response();
  if (resolving != nullptr || req_sent->last_response == state::ReqSent::Response::none) {
    warn_of_no_response(backoff);
  }
  if (resolving != nullptr) {
    schedule_retransmission(backoff, resolving->parameters.deadline);
    (void)services().lookup->start_query(*this, peer_address_, qualifier_);
    return;
  }

  send_request(*req_sent);
}

/// Warns once for each host, however many connection attempts wait for it.
void Connection::warn_of_no_response(const Backoff& backoff) {
  const Duration elapsed = get_connect_timeout() - backoff.get_remaining_time();
  if (elapsed < no_response_warning_delay || elapsed > TimeWait::linger) return;
  if (!log::enabled(log::Level::warn)) return;
  const uint64_t host = TransportAddress{peer_address_.ip, 0, peer_address_.lid}.hash();
  TimeWait& warned = context_.unresponsive_hosts;
  warned.expire(scheduler().now());
  if (warned.contains(host)) return;
  warned.add(host, scheduler().now());
  log::warn("no response from {}, qualifier {}, for {} s; still trying: {}", describe_peer(),
            qualifier_, elapsed / 1s, explain_no_response());
}

std::string Connection::explain_no_response() const noexcept try {
  const auto& explain = services().explain_no_response;
  return explain ? explain(peer_address_) : "cause unknown";
} catch (const std::bad_alloc&) {
  return "out of memory";
}

std::string Connection::explain_closed_port() const noexcept try {
  const TransportAddress& local_address = services().link.local_address();
  if (peer_address_.lid != 0 || peer_address_.ip != local_address.ip)
    return "no IA is open there; check the address";
  return std::format(
      "no IA is open there; if the peer runs on another host or in another container, {} is a "
      "duplicate address, since this IA has it too",
      local_address.ip.to_string());
} catch (const std::bad_alloc&) {
  return "out of memory";
}

void Connection::on_connect_timeout(Outcome outcome) {
  ++services().counters.ia[DCNT_IA_CM_ERR_TIMEOUT];
  using enum state::ReqSent::Response;
  const auto* req_sent = get_state_if<state::ReqSent>();
  const auto last_response = req_sent != nullptr ? req_sent->last_response : none;
  if (last_response == no_listener)
    return fail_connect(outcome, describe_reason(Reason::no_listener));
  if (last_response == mra)
    return fail_connect(outcome, "the peer has neither accepted nor rejected in time");
  if (is_in_state<state::RepReceived>())
    return fail_connect(outcome,
                        "the local RDMA device has not resolved the route to the peer in time");
  fail_connect(outcome,
               FixedString{"no response to the {}: {}",
                           is_in_state<state::Resolving>() ? "lookup" : "connection request",
                           explain_no_response()});
}

/// Tells the peer to discard the handshake, if it may have state for it.
void Connection::send_abort() {
  if (is_in_state<state::ReqSent, state::RepReceived, state::Accepting>() && peer_ != nullptr) {
    send(CmOpcode::provider_rej, {Reason::unknown_connection});
  }
}

void Connection::fail_connect(Outcome outcome, std::string_view cause) {
  log::warn("cannot connect to {}, qualifier {}: {}", describe_peer(), qualifier_, cause);
  if (outcome != Outcome::provider_rejected) send_abort();
  finish({outcome, false}, cause);
}

void Connection::on_reply(const ParsedMessage& parsed) {
  if (!is_active_side_) return;
  const auto* req_sent = get_state_if<state::ReqSent>();
  if (req_sent == nullptr) {
    ++services().counters.ia[DCNT_IA_CM_ERR_REP_DUP];
    if (!is_connecting()) send(CmOpcode::rtu);
    return;
  }
  // The copy comes first, since no allocation may fail once the channel has begun to open.
  PrivateData data{parsed.private_data.begin(), parsed.private_data.end()};
  const auto opened = process_reply(parsed.message);
  if (!opened) {
    send(CmOpcode::provider_rej, {Reason::no_common_path});
    return fail_connect(Outcome::provider_rejected, opened.error().message);
  }
  if (*opened == DataPath::Opened::now) return confirm_reply(data);
  const Time deadline = req_sent->parameters.deadline;
  set_state(state::RepReceived{std::move(data)}, "the peer has accepted");
  scheduler().schedule_timer(timer_, deadline);
}

/// Checks the reply, and opens the channel that it has chosen.
Result<DataPath::Opened> Connection::process_reply(const Message& reply) {
  record_remote_ids(reply);
  // A reply to a request from before the peer's reset would join two different sessions.
  if (remote_.is_dapple &&
      (reply.dapple.target_session != peer_->local_id ||
       !context_.peers.pair(*peer_, reply.dapple.source_session, reply.dapple.packet_size))) {
    return make_reply_error("the peer has restarted");
  }
  peer_->identity = parse_identity(reply);
  if (is_datagram_) return DataPath::Opened::now;
  const Offer remote_offer = parse_offer(reply);
  if (DataPath* path = context_.paths.find_chosen(remote_offer.paths, offer_.paths)) {
    return open_channel(*path, endpoint_->queues(), remote_offer);
  }
  return make_reply_error(remote_.is_dapple ? describe_reason(Reason::no_common_path)
                                            : "the peer is an OFA provider, which needs mode=rc");
}

void Connection::confirm_reply(Bytes private_data) {
  if (is_datagram_ || !channel_->announce_ready()) send(CmOpcode::rtu);
  establish(private_data, "the peer has accepted, and the channel is open");
}

void Connection::on_mra(state::ReqSent& req_sent, const Message& mra) {
  task_.unlink();
  release_slot();
  remote_.id = mra.source_id;
  req_sent.last_response = state::ReqSent::Response::mra;
  req_sent.backoff.on_mra(get_connect_timeout());
  peer_->last_mra_time = scheduler().now();
  const auto pending_count = static_cast<uint32_t>(mra.dapple.path_data);
  const Duration interval = std::clamp<Duration>(pending_count * poll_interval_per_request,
                                                 min_poll_interval, max_poll_interval);
  scheduler().schedule_timer(timer_,
                             std::min(req_sent.parameters.deadline, scheduler().now() + interval));
  update_connect_status();
}

void Connection::on_rejection(state::ReqSent& req_sent, const ParsedMessage& parsed) {
  const Message& message = parsed.message;
  // The copy comes first: if it fails, the peer must keep the rejection for a retransmission.
  PrivateData data{parsed.private_data.begin(), parsed.private_data.end()};
  if (message.needs_rejection_ack()) {
    // The acknowledgement ends the peer's retransmissions, and frees its connection.
    remote_.id = message.source_id;
    send(CmOpcode::provider_rej);
  }
  if (message.get_opcode() == CmOpcode::consumer_rej) {
    return finish({Outcome::peer_rejected, false}, "the peer's consumer has rejected",
                  std::move(data));
  }
  const Reason reason = message.is_from_dapple() ? message.dapple.reason : Reason::no_listener;
  // A rejection with no session id was sent while nothing listened. It is stale if the peer has
  // since acknowledged a retransmission, and is retried during the grace period.
  if (reason == Reason::no_listener && message.dapple.source_session == 0 &&
      (remote_.id != 0 ||
       scheduler().now() - req_sent.parameters.start_time < listener_grace_period)) {
    req_sent.last_response = state::ReqSent::Response::no_listener;
    req_sent.backoff.limit_interval(listener_grace_period / 64);
    return scheduler().schedule_if_earlier(timer_, scheduler().now() + req_sent.backoff.interval());
  }
  ++services().counters.ia[DCNT_IA_CM_ERR_REFUSED];
  fail_connect(Outcome::provider_rejected, describe_reason(reason));
}

}  // namespace dapple::cm
