#pragma once

#include "objects/ep.h"

namespace dapple {

/// A connection request that waits for the consumer's decision. The connection manager owns the
/// connection. An accept or a reject destroys this object, and destroying it otherwise rejects the
/// request.
class Cr final : public Object {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_CR;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_CR;

  Cr(Identity identity, cm::Connection& request);
  ~Cr() override;

  Result<void> query(DAT_CR_PARAM_MASK mask, DAT_CR_PARAM* out);
  Result<void> accept(DAT_EP_HANDLE ep, DAT_COUNT data_size, void* data);
  Result<void> reject(DAT_COUNT data_size, void* data);
  Result<void> handoff(DAT_CONN_QUAL qualifier);

  /// Sets the endpoint that the service point has provided, if any.
  void set_endpoint(Ep* ep) { ep_ = ep; }
  /// Destroys this object without rejecting the request, which has been decided or handed off.
  void destroy_without_rejecting();

 private:
  cm::Connection* request_;
  Ep* ep_ = nullptr;
  sockaddr_in6 remote_address_;
  /// This is a copy, because programs write to it, and read it as aligned ints.
  std::vector<std::byte> private_data_;
};

}  // namespace dapple
