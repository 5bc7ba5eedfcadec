#pragma once

#include "objects/ep.h"

namespace dapple {

/// A listener: it owns a qualifier, which is DAT's port number, and posts an event for each
/// connection request to it. Public, reserved and common service points differ in who supplies the
/// endpoint, and in how the qualifier is named.
class ServicePoint : public Object, public cm::Listener {
 public:
  ~ServicePoint() override { stop(); }

  bool on_request(cm::Connection& request) override;
  Result<void> free();

 protected:
  /// What happens if a service point cannot claim its qualifier at the IA's IP address.
  enum class ClaimPolicy {
    if_free,       ///< It is reachable by IA address only.
    unless_taken,  ///< The same, but creation fails if another IA has the claim.
    required,      ///< Creation fails.
  };

  ServicePoint(Identity identity, Evd& evd) : Object{identity}, evd_{&evd} {}

  /// Makes a T that listens.
  template <class T, class... Args>
  static Result<T*> open(Ia& ia, DAT_CONN_QUAL qualifier, ClaimPolicy claim, DAT_EVD_HANDLE evd,
                         Args... args);
  void stop();
  /// Sets `ep` to the endpoint for a request, if there is one. Returns false if the request cannot
  /// be taken.
  virtual bool provide_endpoint(const cm::Connection& /*request*/, Ep*& /*ep*/) { return true; }

  UseCountRef<Evd> evd_;
  DAT_CONN_QUAL qualifier_ = 0;

 private:
  Result<void> listen(DAT_CONN_QUAL qualifier, ClaimPolicy claim);

  bool listening_ = false;
};

/// A public service point, which takes any number of requests.
class Psp final : public ServicePoint {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_PSP;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_PSP;

  static Result<void> create(Ia& ia, DAT_CONN_QUAL qualifier, DAT_EVD_HANDLE evd,
                             DAT_PSP_FLAGS flags, DAT_PSP_HANDLE* out);
  static Result<void> create_any(Ia& ia, DAT_CONN_QUAL* qualifier, DAT_EVD_HANDLE evd,
                                 DAT_PSP_FLAGS flags, DAT_PSP_HANDLE* out);
  Psp(Identity identity, Evd& evd, DAT_PSP_FLAGS flags)
      : ServicePoint{identity, evd}, flags_{flags} {}
  Result<void> query(DAT_PSP_PARAM_MASK mask, DAT_PSP_PARAM* out);

 private:
  static Result<void> make(Ia& ia, DAT_CONN_QUAL qualifier, ClaimPolicy claim, DAT_EVD_HANDLE evd,
                           DAT_PSP_FLAGS flags, DAT_PSP_HANDLE* out);
  bool provide_endpoint(const cm::Connection& request, Ep*& ep) override;

  DAT_PSP_FLAGS flags_;
};

/// A reserved service point, which takes one request, for the endpoint that it has reserved.
class Rsp final : public ServicePoint {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_RSP;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_RSP;

  static Result<void> create(Ia& ia, DAT_CONN_QUAL qualifier, DAT_EP_HANDLE ep, DAT_EVD_HANDLE evd,
                             DAT_RSP_HANDLE* out);
  Rsp(Identity identity, Evd& evd) : ServicePoint{identity, evd} {}
  ~Rsp() override;
  Result<void> query(DAT_RSP_PARAM_MASK mask, DAT_RSP_PARAM* out);

 private:
  bool provide_endpoint(const cm::Connection& request, Ep*& ep) override;

  Ep* reserved_ = nullptr;  ///< Null once its one request has arrived.
  DAT_EP_HANDLE ep_ = nullptr;
};

/// A common service point, whose qualifier is the port of a socket address.
class Csp final : public ServicePoint {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_CSP;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_CSP;

  static Result<void> create(Ia& ia, DAT_COMM* comm, DAT_IA_ADDRESS_PTR address, DAT_EVD_HANDLE evd,
                             DAT_CSP_HANDLE* out);
  Csp(Identity identity, Evd& evd, DAT_COMM comm, sockaddr_in6 address)
      : ServicePoint{identity, evd}, comm_{comm}, address_{address} {}
  Result<void> query(DAT_CSP_PARAM_MASK mask, DAT_CSP_PARAM* out);

 private:
  DAT_COMM comm_;
  sockaddr_in6 address_;
};

}  // namespace dapple
