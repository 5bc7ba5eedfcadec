#include "objects/service_point.h"

#include "base/log.h"
#include "base/scope_exit.h"
#include "objects/cr.h"

namespace dapple {

template <class T, class... Args>
Result<T*> ServicePoint::open(Ia& ia, DAT_CONN_QUAL qualifier, ClaimPolicy claim,
                              DAT_EVD_HANDLE evd, Args... args) {
  Evd* requests = ia.find<Evd>(evd);
  if (requests == nullptr || !requests->takes(DAT_EVD_CR_FLAG)) {
    return fail(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CR);
  }
  T& service_point = ia.make<T>(*requests, args...);
  bool opened = false;
  const ScopeExit undo{[&] {
    if (!opened) ia.destroy(service_point);
  }};
  if (auto listening = service_point.listen(qualifier, claim); !listening)
    return forward_error(listening);
  opened = true;
  ia.count(DCNT_IA_CM_LISTEN);
  return &service_point;
}

Result<void> ServicePoint::listen(DAT_CONN_QUAL qualifier, ClaimPolicy claim) {
  TransportStack& stack = ia().stack();
  if (!stack.manager().listen(qualifier, *this)) return fail(DAT_CONN_QUAL_IN_USE, DAT_NO_SUBTYPE);
  qualifier_ = qualifier;
  listening_ = true;
  using Sharing = cm::LookupTransport::Sharing;
  using ClaimResult = cm::LookupTransport::ClaimResult;
  // Every rank of an MPI job may listen on one qualifier, since peers connect by IA address.
  const bool exclusive = claim != ClaimPolicy::if_free || stack.options().addr == AddressForm::inet;
  const ClaimResult outcome =
      stack.lookup().claim(qualifier, exclusive ? Sharing::exclusive : Sharing::between_users);
  if (outcome == ClaimResult::claimed) return {};
  if (outcome == ClaimResult::taken && exclusive) return fail(DAT_CONN_QUAL_IN_USE, DAT_NO_SUBTYPE);
  if (claim == ClaimPolicy::required) {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
                "no UDP port or descriptor is free to serve lookups of port {}; check `ports` "
                "and `ulimit -n`",
                qualifier);
  }
  log::info("qualifier {} is reachable by IA address only: {}", qualifier,
            outcome == ClaimResult::taken ? "another IA of this user has it at this IP address"
            : outcome == ClaimResult::claimed_locally
                ? "no UDP port is free for lookups from other hosts"
                : "there is no IP address or descriptor for it");
  return {};
}

void ServicePoint::stop() {
  if (!std::exchange(listening_, false)) return;
  ia().stack().manager().stop_listening(qualifier_);
  ia().stack().lookup().release(qualifier_);
}

bool ServicePoint::on_request(cm::Connection& request) {
  if (evd_->size() >= max_event_count) return false;
  Cr& cr = ia().make<Cr>(request);
  Ep* ep = nullptr;
  bool posted = false;
  const ScopeExit undo{[&] {
    if (!posted) cr.destroy_without_rejecting();
  }};
  if (!provide_endpoint(request, ep)) return false;
  cr.set_endpoint(ep);
  ia().count(DCNT_IA_SP_CR);
  const int number = request.datagram() ? int{DAT_IB_UD_CONNECTION_REQUEST_EVENT}
                                        : int{DAT_CONNECTION_REQUEST_EVENT};
  posted = evd_->push(number, [&](DAT_EVENT& event) {
    event.event_data.cr_arrival_event_data = {
        {handle()}, ia().address(), qualifier_, cr.handle(), DAT_FALSE};
    DAT_IB_EXTENSION_EVENT_DATA data{};
    data.type = DAT_IB_UD_CONNECT_REQUEST;
    set_extension(event, data);
  });
  return posted;
}

Result<void> ServicePoint::free() {
  const DAT_HANDLE_TYPE kind = static_cast<DAT_HANDLE_TYPE>(handle()->tag & Handle::type_mask);
  ia().count(kind == Rsp::type ? DCNT_IA_RSP_FREE : DCNT_IA_PSP_FREE);
  ia().destroy(*this);
  return {};
}

Result<void> Psp::make(Ia& ia, DAT_CONN_QUAL qualifier, ClaimPolicy claim, DAT_EVD_HANDLE evd,
                       DAT_PSP_FLAGS flags, DAT_PSP_HANDLE* out) {
  if (bits_of(flags) > DAT_PSP_PROVIDER_FLAG) return make_argument_error(4);
  if (out == nullptr) return make_argument_error(5);
  return open<Psp>(ia, qualifier, claim, evd, flags).transform([&](Psp* psp) {
    *out = psp->handle();
  });
}

Result<void> Psp::create(Ia& ia, DAT_CONN_QUAL qualifier, DAT_EVD_HANDLE evd, DAT_PSP_FLAGS flags,
                         DAT_PSP_HANDLE* out) {
  return make(ia, qualifier, ClaimPolicy::if_free, evd, flags, out).transform([&] {
    ia.count(DCNT_IA_PSP_CREATE);
  });
}

Result<void> Psp::create_any(Ia& ia, DAT_CONN_QUAL* qualifier, DAT_EVD_HANDLE evd,
                             DAT_PSP_FLAGS flags, DAT_PSP_HANDLE* out) {
  if (qualifier == nullptr) return make_argument_error(2);
  // Open MPI keeps only 16 bits of a qualifier.
  constexpr DAT_CONN_QUAL first = 1024;
  for (DAT_CONN_QUAL candidate = first; candidate <= UINT16_MAX; ++candidate) {
    if (ia.stack().manager().find_listener(candidate) != nullptr) continue;
    auto result = make(ia, candidate, ClaimPolicy::unless_taken, evd, flags, out);
    if (!result && result.error().code == dat_error(DAT_CONN_QUAL_IN_USE)) continue;
    return result.transform([&] {
      *qualifier = candidate;
      ia.count(DCNT_IA_PSP_CREATE_ANY);
    });
  }
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_NO_SUBTYPE, "every qualifier up to 65535 is taken");
}

Result<void> Psp::query(DAT_PSP_PARAM_MASK mask, DAT_PSP_PARAM* out) {
  return check_query(bits_of(mask), DAT_PSP_FIELD_ALL, out).transform([&] {
    *out = {ia().public_handle(), qualifier_, evd_.handle(), flags_};
  });
}

bool Psp::provide_endpoint(const cm::Connection& request, Ep*& ep) {
  if (flags_ != DAT_PSP_PROVIDER_FLAG || request.datagram()) return true;
  DAT_EP_HANDLE result = nullptr;
  DAT_EVD_HANDLE connect_evd = evd_->takes(DAT_EVD_CONNECTION_FLAG) ? evd_.handle() : nullptr;
  if (!Ep::create(ia(), nullptr, nullptr, nullptr, connect_evd, nullptr, &result)) return false;
  ep = ia().find<Ep>(result);
  ep->set_state(DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING);
  return true;
}

Result<void> Rsp::create(Ia& ia, DAT_CONN_QUAL qualifier, DAT_EP_HANDLE ep, DAT_EVD_HANDLE evd,
                         DAT_RSP_HANDLE* out) {
  Ep* endpoint = ia.find<Ep>(ep);
  if (endpoint == nullptr) return fail(DAT_INVALID_HANDLE, Ep::invalid);
  if (out == nullptr) return make_argument_error(5);
  if (endpoint->state() != DAT_EP_STATE_UNCONNECTED) return endpoint->make_state_error();
  return open<Rsp>(ia, qualifier, ClaimPolicy::if_free, evd).transform([&](Rsp* rsp) {
    rsp->reserved_ = endpoint;
    rsp->ep_ = ep;
    endpoint->set_state(DAT_EP_STATE_RESERVED);
    *out = rsp->handle();
    ia.count(DCNT_IA_RSP_CREATE);
  });
}

Rsp::~Rsp() {
  if (reserved_ != nullptr) reserved_->set_state(DAT_EP_STATE_UNCONNECTED);
}

Result<void> Rsp::query(DAT_RSP_PARAM_MASK mask, DAT_RSP_PARAM* out) {
  return check_query(bits_of(mask), DAT_RSP_FIELD_ALL, out).transform([&] {
    *out = {ia().public_handle(), qualifier_, evd_.handle(), ep_};
  });
}

bool Rsp::provide_endpoint(const cm::Connection& request, Ep*& ep) {
  if (request.datagram() != reserved_->is_datagram()) return false;
  ep = std::exchange(reserved_, nullptr);
  ep->set_state(DAT_EP_STATE_PASSIVE_CONNECTION_PENDING);
  stop();
  return true;
}

Result<void> Csp::create(Ia& ia, DAT_COMM* comm, DAT_IA_ADDRESS_PTR address, DAT_EVD_HANDLE evd,
                         DAT_CSP_HANDLE* out) {
  if (comm == nullptr) return make_argument_error(2);
  if (address == nullptr) return make_argument_error(3);
  if (out == nullptr) return make_argument_error(5);
  const auto peer_address = read_socket_address(address);
  if (!peer_address) return forward_error(peer_address);
  const Ip& local_ip = ia.stack().port().ip;
  const bool is_wildcard = peer_address->ip.empty() || peer_address->ip == Ip::from_v4(INADDR_ANY);
  if (local_ip.empty() ||
      (!is_wildcard && peer_address->ip != local_ip && !peer_address->ip.is_loopback())) {
    return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
                "a CSP cannot listen on {}, which is not its IA's IP address",
                peer_address->ip.to_string());
  }
  if (peer_address->qpn == 0) return make_argument_error(3);
  return open<Csp>(ia, peer_address->qpn, ClaimPolicy::required, evd, *comm,
                   to_socket_address(peer_address->ip, peer_address->qpn, 0))
      .transform([&](Csp* csp) { *out = csp->handle(); });
}

Result<void> Csp::query(DAT_CSP_PARAM_MASK mask, DAT_CSP_PARAM* out) {
  return check_query(bits_of(mask), DAT_CSP_FIELD_ALL, out).transform([&] {
    *out = {ia().public_handle(), &comm_, reinterpret_cast<DAT_IA_ADDRESS_PTR>(&address_),
            evd_.handle()};
  });
}

}  // namespace dapple
