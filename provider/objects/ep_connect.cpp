#include "base/log.h"
#include "objects/ep.h"

namespace dapple {
namespace {

int get_event_number(cm::Outcome outcome) {
  // In the order of cm::Outcome.
  constexpr std::array events{DAT_CONNECTION_EVENT_DISCONNECTED,
                              DAT_CONNECTION_EVENT_BROKEN,
                              DAT_CONNECTION_EVENT_PEER_REJECTED,
                              DAT_CONNECTION_EVENT_NON_PEER_REJECTED,
                              DAT_CONNECTION_EVENT_TIMED_OUT,
                              DAT_CONNECTION_EVENT_UNREACHABLE,
                              DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR};
  return events[static_cast<size_t>(outcome)];
}

}  // namespace

std::unexpected<Error> Ep::make_state_error() const {
  switch (state_) {
    case DAT_EP_STATE_RESERVED:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_RESERVED);
    case DAT_EP_STATE_PASSIVE_CONNECTION_PENDING:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_PASSCONNPENDING);
    case DAT_EP_STATE_ACTIVE_CONNECTION_PENDING:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_ACTCONNPENDING);
    case DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_TENTCONNPENDING);
    case DAT_EP_STATE_CONNECTED:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_CONNECTED);
    case DAT_EP_STATE_DISCONNECT_PENDING:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_DISCPENDING);
    case DAT_EP_STATE_DISCONNECTED:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_DISCONNECTED);
    case DAT_EP_STATE_COMPLETION_PENDING:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_COMPLPENDING);
    default:
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_UNCONNECTED);
  }
}

void Ep::set_state(DAT_EP_STATE state) {
  state_ = state;
  last_request_region_ = {};
  fast_receive_limit_ = 0;
  sender_ =
      state == DAT_EP_STATE_CONNECTED && connection_ != nullptr ? connection_->channel() : nullptr;
  sender_path_ = sender_ != nullptr ? connection_->path() : Path::none;
  needs_receive_check_ =
      state == DAT_EP_STATE_DISCONNECTED || soft_mark_ != UINT32_MAX || hard_mark_ != UINT32_MAX;
}

Result<void> Ep::check_configured() const {
  if (!pz_)
    return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_PZ,
                "the endpoint has no PZ; give it one with dat_ep_modify");
  if (connect_evd_) return {};
  return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_EVD_CONNECT,
              "the endpoint has no connection EVD on its IA; give it one with dat_ep_modify");
}

Result<void> Ep::connect(LockGuard& guard, DAT_IA_ADDRESS_PTR address, DAT_CONN_QUAL qualifier,
                         DAT_TIMEOUT timeout, DAT_COUNT data_size, void* data, DAT_QOS qos,
                         DAT_CONNECT_FLAGS flags) {
  if (address == nullptr) return make_argument_error(2);
  if (bits_of(qos) != DAT_QOS_BEST_EFFORT || bits_of(flags) != DAT_CONNECT_DEFAULT_FLAG) {
    return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE);
  }
  TransportStack& stack = ia().stack();
  const auto target = stack.read_address(address);
  if (!target) return forward_error(target);
  auto result = start_connect(*target, qualifier, timeout, ia().private_data(data_size, data, 5));
  if (!result || is_datagram() || !stack.options().is_connect_failure_fatal) return result;
  // Another thread may free this endpoint during the wait.
  if (stack.wait_for_acknowledgement(guard, *connection_)) return {};
  return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
              "dat_ep_connect to {}, qualifier {}, has failed; it returns this error because of "
              "connect_failure=fatal",
              target->location.describe(target->fabric), qualifier);
}

Result<void> Ep::common_connect(DAT_IA_ADDRESS_PTR address, DAT_TIMEOUT timeout,
                                DAT_COUNT data_size, void* data) {
  if (address == nullptr) return make_argument_error(2);
  return read_socket_address(address).and_then([&](TransportAddress peer_address) {
    const uint32_t port = std::exchange(peer_address.qpn, 0);
    return start_connect({Target::Kind::host, peer_address, ia().stack().port().fabric}, port,
                         timeout, ia().private_data(data_size, data, 4));
  });
}

Result<void> Ep::dup_connect(DAT_EP_HANDLE original, DAT_TIMEOUT timeout, DAT_COUNT data_size,
                             void* data, DAT_QOS qos) {
  const Ep* other = ia().find<Ep>(original);
  if (other == nullptr) return fail(DAT_INVALID_HANDLE, invalid);
  if (other->state_ != DAT_EP_STATE_CONNECTED) return other->make_state_error();
  if (bits_of(qos) != DAT_QOS_BEST_EFFORT) return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE);
  return start_connect({Target::Kind::adapter, other->remote_, ia().stack().port().fabric},
                       other->remote_qualifier_, timeout, ia().private_data(data_size, data, 4));
}

Result<void> Ep::start_connect(const Target& target, DAT_CONN_QUAL qualifier, DAT_TIMEOUT timeout,
                               Result<Bytes> private_data) {
  if (!private_data) return forward_error(private_data);
  if (timeout == 0 && !is_datagram()) return make_argument_error(4);
  if (state_ != DAT_EP_STATE_UNCONNECTED && !is_datagram()) return make_state_error();
  if (auto checked = check_configured(); !checked) return checked;
  // As with OFA's provider, an exchange of UD addresses ignores the consumer's timeout.
  const Duration limit = timeout == DAT_TIMEOUT_INFINITE || is_datagram()
                             ? Duration::max()
                             : std::chrono::microseconds{timeout};
  // Reserved now, since posting the event with the peer's private data must not fail.
  if (!is_datagram()) private_data_.reserve(cm::max_private_data_size(ia().stack().port().fabric));
  const auto connection =
      ia().stack().manager().connect(get_callbacks(), target, qualifier, limit, *private_data);
  if (!connection) return forward_error(connection);
  ++counters[DCNT_EP_CONNECT];
  if (is_datagram()) ia().count(DCNT_IA_CM_AH_REQ_TX);
  begin(**connection, DAT_EP_STATE_ACTIVE_CONNECTION_PENDING);
  return {};
}

Result<void> Ep::accept(cm::Connection& request, Bytes private_data, bool came_with_request) {
  if (request.datagram() != is_datagram()) {
    return fail(DAT_INVALID_HANDLE, invalid, "the request is for {} endpoint; accept it with one",
                request.datagram() ? "a UD" : "an RC");
  }
  if (state_ != DAT_EP_STATE_UNCONNECTED && !came_with_request && !is_datagram())
    return make_state_error();
  return check_configured()
      .and_then([&] { return request.accept(get_callbacks(), private_data); })
      .transform([&] { begin(request, DAT_EP_STATE_COMPLETION_PENDING); });
}

cm::EndpointCallbacks& Ep::get_callbacks() {
  if (is_datagram()) return *datagrams_;
  return *this;
}

void Ep::begin(cm::Connection& connection, DAT_EP_STATE state) {
  if (is_datagram()) return datagrams_->begin(connection);
  connection_ = &connection;
  record_peer(connection);
  snapshot_.handshake_start_time = Clock::now();
  set_state(state);
}

void Ep::record_peer(const cm::Connection& connection) {
  remote_ = connection.peer_address();
  remote_address_ = ia().stack().make_ia_address(remote_);
  const auto local_port = static_cast<uint16_t>(connection.id());
  local_qualifier_ = connection.active() ? local_port : connection.qualifier();
  remote_qualifier_ = connection.active() ? connection.qualifier() : connection.remote_port();
}

Result<void> Ep::disconnect(DAT_CLOSE_FLAGS flags) {
  if (bits_of(flags) > DAT_CLOSE_GRACEFUL_FLAG) return make_argument_error(2);
  ++counters[DCNT_EP_DISCONNECT];
  if (is_datagram() || state_ == DAT_EP_STATE_DISCONNECTED) return {};
  if (connection_ == nullptr) return make_state_error();
  const bool graceful = flags == DAT_CLOSE_GRACEFUL_FLAG;
  if (graceful && state_ == DAT_EP_STATE_DISCONNECT_PENDING) return {};
  snapshot_.handshake_start_time = Clock::now();
  set_state(DAT_EP_STATE_DISCONNECT_PENDING);
  connection_->disconnect(graceful);
  return {};
}

Result<void> Ep::reset() {
  if (state_ != DAT_EP_STATE_UNCONNECTED && state_ != DAT_EP_STATE_DISCONNECTED)
    return make_state_error();
  data_path_.value = nullptr;
  set_state(DAT_EP_STATE_UNCONNECTED);
  return {};
}

void Ep::post_connection_event(int number, Bytes private_data) {
  // The private data of ESTABLISHED stays valid through the disconnect.
  if (!private_data.empty()) private_data_.assign(private_data.begin(), private_data.end());
  // No more private data arrives before the next connect. If memory is short, this does nothing.
  if (number == DAT_CONNECTION_EVENT_ESTABLISHED) private_data_.shrink_to_fit();
  ++connect_evd_->counters[DCNT_EVD_CONN_CALLBACK];
  connect_evd_->push(number, [&](DAT_EVENT& event) {
    event.event_data.connect_event_data = {handle(), static_cast<DAT_COUNT>(private_data.size()),
                                           private_data.empty() ? nullptr : private_data_.data()};
  });
}

void Ep::on_established(cm::Connection& connection, Bytes private_data) {
  record_peer(connection);
  set_state(DAT_EP_STATE_CONNECTED);
  data_path_.value = connection.path_name();
  ia().observer()->on_established(*this);
  if (log::enabled(log::Level::debug)) {
    log::debug("connected to {} over {}", remote_.describe(ia().stack().port().fabric),
               data_path_.value);
  }
  post_connection_event(DAT_CONNECTION_EVENT_ESTABLISHED, private_data);
}

void Ep::on_ended(cm::Connection& /*connection*/, cm::Outcome outcome, Bytes private_data) {
  ia().observer()->on_connection_ended(*this, outcome == cm::Outcome::broken);
  connection_ = nullptr;
  set_state(DAT_EP_STATE_DISCONNECTED);
  flush_requests();
  flush_receives();
  revoke_own_keys();
  post_connection_event(get_event_number(outcome), private_data);
  // Programs take this event as the sign that the endpoint will consume no more of the SRQ's
  // buffers.
  if (shared != nullptr && data_path_.value != nullptr) {
    ia().post_async(DAT_ASYNC_ERROR_EP_BROKEN, handle(), DAT_EP_TRANSFER_TO_ERROR);
  }
}

Result<void> Ep::free_exchange(DAT_CONTEXT exchange) {
  if (!is_datagram()) return fail(DAT_INVALID_HANDLE, invalid);
  return datagrams_->free_exchange(exchange);
}

Result<void> Ep::free_address_handle(const DAT_IB_ADDR_HANDLE* address) {
  if (!is_datagram()) return fail(DAT_INVALID_HANDLE, invalid);
  return datagrams_->free_address_handle(address);
}

}  // namespace dapple
