#pragma once

#include "objects/lmr.h"

namespace dapple {

class Ep;

/// A remote memory region: a window onto part of an LMR, with a key of its own. Where rc
/// connections may use it, it is a memory window of the RDMA device too: of type 1 for the whole
/// zone, and of type 2 for one endpoint.
class Rmr final : public Object, private Window {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_RMR;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_RMR;

  /// The RMR's node in the list of the endpoint that it is bound for. The binding ends with that
  /// endpoint's connection.
  struct BindingHook : ListHook {
    explicit BindingHook(Rmr& window) : rmr{window} {}
    Rmr& rmr;
  };

  static Result<void> create(Pz& pz, DAT_RMR_HANDLE* out) {
    return make(pz, DAT_RMR_SCOPE_PZ, out);
  }
  static Result<void> create_for_ep(Pz& pz, DAT_RMR_HANDLE* out) {
    return make(pz, DAT_RMR_SCOPE_EP, out);
  }
  Rmr(Identity identity, Pz& pz, DAT_RMR_SCOPE scope, MemoryWindow window)
      : Object{identity}, pz_{&pz}, scope_{scope}, window_{std::move(window)} {}
  ~Rmr() override { unbind(); }

  Result<void> query(DAT_RMR_PARAM_MASK mask, DAT_RMR_PARAM* out);
  Result<void> bind(LockGuard& guard, DAT_LMR_HANDLE lmr, const DAT_LMR_TRIPLET* part,
                    DAT_MEM_PRIV_FLAGS privileges, DAT_VA_TYPE va_type, DAT_EP_HANDLE ep,
                    DAT_RMR_COOKIE cookie, DAT_COMPLETION_FLAGS flags, DAT_RMR_CONTEXT* key);
  Result<void> free();
  void on_connection_ended();

 private:
  static Result<void> make(Pz& pz, DAT_RMR_SCOPE scope, DAT_RMR_HANDLE* out);
  static Result<MemoryWindow> make_window(const Pz& pz, DAT_RMR_SCOPE scope);
  Result<uint32_t> bind_on_device(Ep& ep, const Lmr* lmr, const Region& region,
                                  std::shared_ptr<DeviceOperation>& on_loopback);
  void unbind();
  void on_invalidated() override;

  UseCountRef<Pz> pz_;
  UseCountRef<Lmr> lmr_;
  DAT_RMR_SCOPE scope_;
  DAT_LMR_TRIPLET part_{};
  uint32_t privileges_ = 0;
  uint32_t key_ = 0;
  bool is_bound_on_device_ = false;
  MemoryWindow window_;
  BindingHook binding_hook_{*this};
};

}  // namespace dapple
