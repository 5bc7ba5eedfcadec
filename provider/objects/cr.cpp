#include "objects/cr.h"

namespace dapple {

Cr::Cr(Identity identity, cm::Connection& request)
    : Object{identity},
      request_{&request},
      remote_address_{ia().stack().make_ia_address(request.peer_address())},
      private_data_(cm::max_private_data_size(ia().stack().port().fabric)) {
  std::ranges::copy(request.private_data(), private_data_.begin());
}

Cr::~Cr() {
  if (request_ != nullptr) request_->reject_as_provider();
  if (ep_ == nullptr) return;
  if (ep_->state() == DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING) {
    ia().destroy(*ep_);
  } else {
    ep_->set_state(DAT_EP_STATE_UNCONNECTED);
  }
}

void Cr::destroy_without_rejecting() {
  request_ = nullptr;
  ia().destroy(*this);
}

Result<void> Cr::query(DAT_CR_PARAM_MASK mask, DAT_CR_PARAM* out) {
  return check_query(bits_of(mask), DAT_CR_FIELD_ALL, out).transform([&] {
    *out = {reinterpret_cast<DAT_IA_ADDRESS_PTR>(&remote_address_), request_->remote_port(),
            static_cast<DAT_COUNT>(request_->private_data().size()), private_data_.data(),
            ep_ != nullptr ? ep_->handle() : nullptr};
  });
}

Result<void> Cr::accept(DAT_EP_HANDLE ep, DAT_COUNT data_size, void* data) {
  Ep* endpoint = ep == nullptr ? ep_ : ia().find<Ep>(ep);
  if (endpoint == nullptr || (ep_ != nullptr && endpoint != ep_)) {
    return fail(DAT_INVALID_HANDLE, Ep::invalid);
  }
  return ia()
      .private_data(data_size, data, 3)
      .and_then([&](Bytes reply) { return endpoint->accept(*request_, reply, ep_ != nullptr); })
      .transform([&] {
        ia().count(DCNT_IA_SP_CR_ACCEPTED);
        if (!endpoint->is_datagram()) ep_ = nullptr;
        destroy_without_rejecting();
      });
}

Result<void> Cr::reject(DAT_COUNT data_size, void* data) {
  return ia().private_data(data_size, data, 2).transform([&](Bytes reply) {
    request_->reject(reply);
    ia().count(DCNT_IA_SP_CR_REJECTED);
    destroy_without_rejecting();
  });
}

Result<void> Cr::handoff(DAT_CONN_QUAL qualifier) {
  cm::Listener* listener = ia().stack().manager().find_listener(qualifier);
  if (listener == nullptr) return make_argument_error(2);
  if (!listener->on_request(*request_)) return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEVD);
  destroy_without_rejecting();
  return {};
}

}  // namespace dapple
