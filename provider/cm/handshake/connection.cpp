// The logic that all states of a connection share, and the dispatch of events to the current state.
#include "cm/handshake/connection.h"

#include "base/invariant.h"
#include "base/log.h"
#include "base/no_cancel.h"

namespace dapple::cm {
namespace {

std::string_view describe_loss(PeerObserver::LossReason loss) {
  switch (loss) {
    case PeerObserver::LossReason::unresponsive:
      return "no response to keep-alive; see the `keepalive` option";
    case PeerObserver::LossReason::stalled:
      return "the peer responds to probes but gets no data; check the MTU along the path";
    case PeerObserver::LossReason::address_lost:
      return "the local address is gone";
    default:
      return "the peer has ended without disconnecting";
  }
}

/// Returns an empty string for OFA's provider, which sends no identity.
std::string describe_process(const ProcessIdentity& identity) {
  if (identity.pid == 0) return "";
  return std::format(" ({}pid {} on {})",
                     identity.rank ? std::format("rank {}, ", *identity.rank) : "", identity.pid,
                     identity.host_name());
}

const char* get_state_name(const ConnectionState& state) {
  return std::visit([](const auto& current) { return current.name; }, state);
}

}  // namespace

Connection::Connection(Context& context, uint32_t id, uint64_t qualifier)
    : context_{context},
      offer_{context.paths.get_default_offer()},
      qualifier_{qualifier},
      id_{id} {}

Connection::~Connection() {
  // The channel may call its observer while it is destroyed, which the state Created ignores.
  release_state();
  state_ = state::Created{};
  channel_.reset();
  detach_peer();
}

const char* Connection::state_name() const { return get_state_name(state_); }

/// Makes every state transition. It cannot fail.
void Connection::set_state(ConnectionState next, std::string_view cause) {
  DAPPLE_INVARIANT(!is_in_state<state::Ended>(), "a connection that has ended stays so");
  if (log::enabled(log::Level::debug)) {
    log::debug("connection {:08x} {} {}, qualifier {}: {} -> {}: {}", id_,
               is_active_side_ ? "to" : "from", describe_peer(), qualifier_, state_name(),
               get_state_name(next), cause);
  }
  release_state();
  state_ = std::move(next);
  update_state_counts(+1);
  update_connect_status();
}

/// Releases the timer, task, lookup, window slot and counts of the current state.
void Connection::release_state() {
  timer_.cancel();
  task_.unlink();
  if (is_in_state<state::Resolving>()) services().lookup->cancel(*this);
  release_slot();
  update_state_counts(-1);
}

/// Adds `change` to the counts of the IA and of the peer that include the current state.
void Connection::update_state_counts(int change) {
  const int half_open_count =
      is_in_state<state::ReqReceived, state::ReqAborted, state::Rejected>() ? change : 0;
  const int rep_sent_count = is_in_state<state::RepSent>() ? change : 0;
  context_.half_open_count += half_open_count;
  context_.rep_sent_count += rep_sent_count;
  context_.closing_count +=
      is_in_state<state::Draining, state::Closing, state::DreqSent>() ? change : 0;
  DAPPLE_INVARIANT(
      context_.half_open_count >= 0 && context_.rep_sent_count >= 0 && context_.closing_count >= 0,
      "a state is taken out of only the counts that it was added to");
  if (peer_ == nullptr) return;
  peer_->half_open_count += half_open_count;
  peer_->rep_sent_count += rep_sent_count;
}

void Connection::attach_peer(Peer& peer) {
  DAPPLE_INVARIANT(peer_ == nullptr, "a connection has one peer");
  peer_ = &peer;
  peer.observers.push_back(*this);
}

/// Enables keep-alive, unless the peer is OFA's provider, which does not respond to probes.
void Connection::enable_keepalive() {
  if (peer_ != nullptr && remote_.is_dapple && !std::exchange(is_keepalive_enabled_, true)) {
    ++peer_->keepalive_user_count;
  }
}

void Connection::detach_peer() {
  if (peer_ == nullptr) return;
  release_slot();
  peer_->keepalive_user_count -= std::exchange(is_keepalive_enabled_, false) ? 1 : 0;
  PeerObserver::unlink();
  update_state_counts(-1);
  peer_ = nullptr;
  update_state_counts(+1);
}

/// Returns false if the peer's handshake window is full. `on_slot_acquired` or `on_no_response`
/// then follows, unless the state changes first.
bool Connection::acquire_slot() {
  return peer_ == nullptr || peer_->handshake_window.acquire(task_);
}

void Connection::release_slot() {
  if (peer_ != nullptr) peer_->handshake_window.release(task_, scheduler());
}

/// Sends the message of the current state, and starts its retransmission timer.
void Connection::on_slot_acquired() {
  if (auto* queued = get_state_if<state::ReqQueued>()) return send_first_request(*queued);
  if (auto* req_sent = get_state_if<state::ReqSent>()) return send_request(*req_sent);
  if (auto* rejected = get_state_if<state::Rejected>()) {
    schedule_retransmission(rejected->backoff, rejected->deadline);
  } else {
    DAPPLE_INVARIANT(is_in_state<state::RepSent>(), "no other state schedules the task");
    schedule_retransmission(get_state_if<state::RepSent>()->backoff);
  }
  respond_to_request();
}

/// The peer has not responded to a handshake message for `connect_time`. The messages that wait
/// behind it fail too, or each full window would add that time again.
void Connection::on_no_response() {
  if (peer_ != nullptr) peer_->handshake_window.expire_waiters(scheduler());
  if (is_connecting()) return on_connect_timeout(Outcome::unreachable);
  if (is_in_state<state::RepSent>()) return on_reply_timeout();
  finish({Outcome::provider_rejected, false}, "no response to the rejection");
}

std::string Connection::describe_peer() const {
  return peer_address_.describe(services().link.fabric());
}

void Connection::send(CmOpcode opcode, const MessageFields& fields) {
  const TransportAddress& local_address = services().link.local_address();
  const auto listener_port = static_cast<uint16_t>(qualifier_);
  const uint8_t qp_type = is_datagram_ ? qp_type_ud : qp_type_rc;
  const auto sl = static_cast<uint8_t>(services().options.sl);

  Message message = make_message(opcode, fields.reason);
  message.source_port = is_active_side_ ? static_cast<uint16_t>(id_) : listener_port;
  message.target_port = is_active_side_ ? listener_port : remote_.port;
  message.target_port_high = remote_.port_high;
  message.source_qpn = local_address.qpn;
  message.target_qpn = peer_address_.qpn;
  message.source_id = id_;
  message.target_id = remote_.id;
  message.retransmissions = fields.retransmissions;
  message.source = {0, local_address.lid, offer_.qpn, local_address.ip, 0, 0, sl, qp_type};
  message.target = {0, peer_address_.lid, remote_.qpn, peer_address_.ip, 0, 0, sl, qp_type};
  message.source.set_host_tag(services().get_published_host_tag());
  message.target.set_host_tag(peer_address_.host_tag);
  message.reads_in = offer_.reads_in;
  message.mtu = offer_.mtu;
  store_identity(services().identity, message);
  Extension& dapple = message.dapple;
  dapple.paths = offer_.paths;
  dapple.packet_size = services().link.mtu();
  dapple.attempt = attempt_;
  dapple.source_session = peer_ != nullptr ? peer_->local_id : 0;
  dapple.target_session = peer_ != nullptr ? peer_->remote_id : 0;
  dapple.path_data = opcode == CmOpcode::req ? offer_.ring_id : fields.count;
  dapple.qualifier = qualifier_;
  context_.authenticator.send(peer_address_, message, fields.private_data,
                              peer_ != nullptr ? peer_->cookie : 0);
}

void Connection::record_remote_ids(const Message& message) {
  remote_ = {message.source_id, message.source.qpn, message.source_port, message.source_port_high,
             message.is_from_dapple()};
  if (peer_address_.lid != 0) peer_address_.ip = message.source.gid;
  if (services().link.fabric() == Fabric::udp)
    peer_address_.host_tag = message.source.get_host_tag();
}

Duration Connection::get_connect_timeout() const {
  return std::chrono::seconds{services().options.connect_seconds};
}

Backoff Connection::make_backoff() const {
  return peer_ != nullptr && peer_->remote_id == 0
             ? Backoff::for_unknown_peer(services().random, get_connect_timeout())
             : Backoff::for_known_peer(context_.rep_sent_count, get_connect_timeout());
}

void Connection::schedule_retransmission(const Backoff& backoff, Time deadline) {
  scheduler().schedule_timer(timer_, std::min(deadline, scheduler().now() + backoff.interval()));
}

DataPath::LocalEnd Connection::make_local_end(EndpointQueues& queues) {
  return {queues, *this, channel_, offer_, id_, is_active_side_};
}

Result<DataPath::Opened> Connection::open_channel(DataPath& path, EndpointQueues& queues,
                                                  const Offer& remote_offer) {
  auto opened =
      path.open(make_local_end(queues), {*peer_, peer_address_, remote_offer, remote_.id}, *this);
  if (!opened) return opened;
  path_ = &path;
  offer_.paths = Paths::of(path.traits.id);
  if (!path.traits.reports_death) enable_keepalive();
  return opened;
}

void Connection::on_opened(const Result<void>& result) {
  const CancelDisableGuard no_cancel;
  if (auto* rep_received = get_state_if<state::RepReceived>()) {
    if (!result) return fail_connect(Outcome::unreachable, result.error().message);
    confirm_reply(PrivateData{std::move(rep_received->reply)});
  } else if (auto* accepting = get_state_if<state::Accepting>()) {
    if (result) return start_reply(std::move(accepting->reply), {});
    send(CmOpcode::provider_rej, {Reason::no_route});
    fail_accept(result.error().message);
  }
}

/// `private_data` must not point into the current state, which this destroys.
void Connection::establish(Bytes private_data, std::string_view cause) {
  set_state(state::Established{}, cause);
  Counters& counters = services().counters;
  ++counters.ia[is_active_side_ ? DCNT_IA_CM_ACTIVE_EST : DCNT_IA_CM_PASSIVE_EST];
  ++(is_datagram_ ? counters.ia[DCNT_IA_CM_AH_RESOLVED] : counters.*path_->traits.connections);
  endpoint_->on_established(*this, private_data);
  if (!is_datagram_) return;
  endpoint_ = nullptr;
  finish({Outcome::disconnected, true}, "the raw UD endpoints have exchanged addresses");
}

/// Enters Ended. `on_task` then notifies the endpoint, once no channel is on the call stack.
void Connection::finish(const CloseInfo& close_info, std::string_view cause,
                        PrivateData rejection) {
  set_state(state::Ended{close_info, std::move(rejection)}, cause);
  scheduler().post_task(task_);
}

void Connection::release_endpoint(Outcome outcome, Bytes private_data) {
  channel_.reset();
  if (EndpointCallbacks* endpoint = std::exchange(endpoint_, nullptr))
    endpoint->on_ended(*this, outcome, private_data);
}

void Connection::on_message(const ParsedMessage& parsed) {
  if (peer_ != nullptr) peer_->liveness.on_packet_received(scheduler().now());
  const Message& message = parsed.message;
  if (peer_ != nullptr) peer_->cookie = parsed.trailer.cookie;
  auto* req_sent = get_state_if<state::ReqSent>();
  switch (message.get_opcode()) {
    case CmOpcode::rep:
      return on_reply(parsed);
    case CmOpcode::mra:
      if (req_sent != nullptr) on_mra(*req_sent, message);
      return;
    case CmOpcode::challenge:
      if (req_sent != nullptr) send_request(*req_sent);
      return;
    case CmOpcode::provider_rej:
      if (!is_active_side_) return on_request_aborted("the active side has aborted");
      [[fallthrough]];
    case CmOpcode::consumer_rej:
      if (req_sent != nullptr) on_rejection(*req_sent, parsed);
      return;
    case CmOpcode::rtu:
      return on_peer_ready();
    case CmOpcode::dreq:
      return on_disconnect(message);
    default:
      return on_disconnected(message);
  }
}

/// Logs once for each peer, however many connections it has.
void Connection::log_break(Peer& peer, LossReason loss) const try {
  if (std::exchange(peer.is_break_logged, true)) return;
  const std::string name = describe_peer() + describe_process(peer.identity);
  if (peer.has_finished) {
    log::info("connection to {} broke: the peer has finished without disconnecting", name);
  } else {
    log::warn("connection to {} broke: {}", name, describe_loss(loss));
  }
} catch (const std::bad_alloc&) {
  log_out_of_memory();
}

/// The break is logged by the state's task, which runs after the last datagrams in the rings have
/// been delivered. One of those may be the finish notice.
void Connection::on_peer_hang_up() {
  if (auto* failing = get_state_if<state::Failing>()) {
    failing->has_peer_hung_up = path_ != nullptr && path_->traits.reports_death;
  }
}

void Connection::on_peer_lost(LossReason loss) {
  Peer& peer = *peer_;
  detach_peer();
  if (is_connecting()) {
    if (ConnectParameters* parameters = get_connect_parameters();
        parameters != nullptr && loss == LossReason::session_reset) {
      return queue_request(std::move(*parameters), "the peer has reset the session");
    }
    if (loss == LossReason::port_closed)
      return fail_connect(Outcome::unreachable, explain_closed_port());
    return fail_connect(Outcome::unreachable, describe_loss(loss));
  }
  if (is_in_state<state::ReqReceived, state::Accepting>())
    return on_request_aborted(describe_loss(loss));
  // A reply that waited for the peer's handshake window is no longer limited by it.
  if (is_in_state<state::RepSent>() && !timer_.is_linked()) scheduler().post_task(task_);
  // Such a path reports the death itself, after the last data. A drain does not wait for that,
  // since a stopped peer would block the close indefinitely.
  const bool is_drain_blocked = is_in_state<state::Draining>() && loss == LossReason::unresponsive;
  if (path_ != nullptr && path_->traits.reports_death && !is_drain_blocked) return;
  if (is_in_state<state::Established>()) log_break(peer, loss);
  schedule_failure(describe_loss(loss));
  finish_close(describe_loss(loss));
}

void Connection::on_timer() {
  const CancelDisableGuard no_cancel;
  if (is_connecting()) return on_connect_timer();
  if (auto* rep_sent = get_state_if<state::RepSent>()) return retransmit_reply(*rep_sent);
  if (auto* draining = get_state_if<state::Draining>()) return on_drain_finished(*draining);
  if (auto* dreq_sent = get_state_if<state::DreqSent>()) {
    return retransmit_disconnect(*dreq_sent);
  }
  if (is_in_state<state::Closing>()) return finish_close("the peer's close has timed out");
  DAPPLE_INVARIANT(is_in_state<state::Rejected>(), "no other state sets the timer");
  retransmit_rejection(*get_state_if<state::Rejected>());
}

void Connection::on_task() {
  const CancelDisableGuard no_cancel;
  if (task_.status == HandshakeWindow::Status::expired) return on_no_response();
  if (auto* draining = get_state_if<state::Draining>()) return on_drain_finished(*draining);
  if (auto* failing = get_state_if<state::Failing>()) {
    if (failing->has_peer_hung_up && failing->close_info.outcome == Outcome::broken &&
        peer_ != nullptr) {
      log_break(*peer_, LossReason::port_closed);
    }
    return close_channel(failing->close_info, /*broken=*/true, "the connection is broken");
  }
  if (!is_in_state<state::Ended>()) return on_slot_acquired();
  const state::Ended& ended = *get_state_if<state::Ended>();
  release_endpoint(ended.close_info.outcome, ended.rejection);
  context_.owner.on_finished(*this, ended.close_info.was_established);
}

}  // namespace dapple::cm
