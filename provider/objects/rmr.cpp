#include "objects/rmr.h"

#include <cerrno>

#include "objects/ep.h"

namespace dapple {

Result<MemoryWindow> Rmr::make_window(const Pz& pz, DAT_RMR_SCOPE scope) {
  const Port& port = pz.ia().stack().port();
  if (!(scope == DAT_RMR_SCOPE_PZ ? port.capabilities.type1_windows
                                  : port.capabilities.type2_windows)) {
    return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE,
                "{} has no memory windows of this kind; mode=rud provides RMRs on any device",
                port.device);
  }
  MemoryWindow window{
      ibv_alloc_mw(pz.domain, scope == DAT_RMR_SCOPE_PZ ? IBV_MW_TYPE_1 : IBV_MW_TYPE_2)};
  if (!window) return make_verbs_error("cannot allocate a memory window", errno);
  return window;
}

Result<void> Rmr::make(Pz& pz, DAT_RMR_SCOPE scope, DAT_RMR_HANDLE* out) {
  if (out == nullptr) return make_argument_error(2);
  Ia& ia = pz.ia();
  auto window = ia.stack().supports_rc() ? make_window(pz, scope) : MemoryWindow{};
  if (!window) return forward_error(window);
  *out = ia.make<Rmr>(pz, scope, std::move(*window)).handle();
  ia.count(DCNT_IA_RMR_CREATE);
  return {};
}

Result<void> Rmr::query(DAT_RMR_PARAM_MASK mask, DAT_RMR_PARAM* out) {
  return check_query(bits_of(mask), DAT_RMR_FIELD_ALL, out).transform([&] {
    *out = {ia().public_handle(),
            pz_.handle(),
            part_,
            static_cast<DAT_MEM_PRIV_FLAGS>(privileges_),
            key_,
            scope_,
            DAT_VA_TYPE_VA};
  });
}

Result<void> Rmr::bind(LockGuard& guard, DAT_LMR_HANDLE lmr, const DAT_LMR_TRIPLET* part,
                       DAT_MEM_PRIV_FLAGS privileges, DAT_VA_TYPE va_type, DAT_EP_HANDLE ep,
                       DAT_RMR_COOKIE cookie, DAT_COMPLETION_FLAGS flags, DAT_RMR_CONTEXT* key) {
  Ep* endpoint = ia().find<Ep>(ep);
  if (endpoint == nullptr) return fail(DAT_INVALID_HANDLE, Ep::invalid);
  if (part == nullptr) return make_argument_error(3);
  if ((bits_of(privileges) & ~known_privileges) != 0) return make_argument_error(4);
  if (bits_of(va_type) > DAT_VA_TYPE_ZB) return make_argument_error(5);
  if (va_type == DAT_VA_TYPE_ZB) return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE);
  if (endpoint->zone != pz_.get()) return fail(DAT_PROTECTION_VIOLATION, DAT_NO_SUBTYPE);

  Region region{part->virtual_address, part->segment_length, pz_.get()};
  region.access_flags = to_access_flags(bits_of(privileges)) & access_flag::remote;
  Lmr* target = region.length != 0 ? ia().find<Lmr>(lmr) : nullptr;
  if (region.length != 0) {
    if (target == nullptr) return fail(DAT_INVALID_HANDLE, Lmr::invalid);
    const Region& whole = target->region();
    if (whole.zone != pz_.get()) return fail(DAT_PROTECTION_VIOLATION, DAT_NO_SUBTYPE);
    if (part->lmr_context != whole.key || !whole.contains_range(region.address, region.length)) {
      return make_argument_error(3);
    }
    if ((region.access_flags & access_flag::atomic) != 0 &&
        (whole.access_flags & access_flag::local_write) == 0) {
      return fail(DAT_PRIVILEGES_VIOLATION, DAT_PRIVILEGES_WRITE);
    }
    region.local_key = whole.key;
  }
  // The peer may have invalidated the window, and Soft-RoCE crashes if that is done twice.
  if (binding_hook_.is_linked() && is_bound_on_device_) ia().progress().poll();
  if (binding_hook_.is_linked() && !endpoint->has_bound_key(key_)) {
    return fail(DAT_INVALID_STATE, DAT_NO_SUBTYPE,
                "the RMR is bound for another endpoint; unbind it there");
  }

  uint32_t new_key = 0;
  std::shared_ptr<DeviceOperation> on_loopback;
  // The device references the previous region until it has executed the bind.
  const UseCountRef previous_lmr{lmr_.get()};
  auto posted = endpoint->post_bind(handle(), cookie, flags, [&]() -> Result<void> {
    const auto device_key = bind_on_device(*endpoint, target, region, on_loopback);
    if (!device_key) return forward_error(device_key);
    unbind();
    if (target == nullptr) return {};
    region.key =
        is_bound_on_device_ ? *device_key : ia().stack().random().draw_unused_id(ia().regions());
    region.only_for = scope_ == DAT_RMR_SCOPE_EP ? static_cast<EndpointQueues*>(endpoint) : nullptr;
    region.window = this;
    // Only a random software key can collide, and the device's key then still works over rc.
    if (ia().regions().add(region)) key_ = region.key;
    new_key = region.key;
    lmr_ = UseCountRef{target};
    part_ = *part;
    privileges_ = bits_of(privileges);
    if (scope_ == DAT_RMR_SCOPE_EP) endpoint->add_bound_rmr(binding_hook_);
    return {};
  });
  if (posted && on_loopback) {
    // No peer may get the key before the device has bound it. The device's own retries bound the
    // wait.
    TransportStack& stack = ia().stack();
    const UseCountRef zone{pz_.get()};
    stack.wait_unlocked(guard, never, [&] {
      stack.verbs_stack()->loopback().poll(*zone.get(), *on_loopback);
      return on_loopback->finished();
    });
    if (on_loopback->state == DeviceOperation::State::rejected) {
      return fail(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE,
                  "dat_rmr_bind: the RDMA device has failed the bind; free the RMR");
    }
  }
  if (posted && key != nullptr) *key = new_key;
  return posted;
}

/// Returns the device's key, which is valid if `is_bound_on_device_` is then set. A bind for a
/// software channel goes through the loopback queue pair, and is left in `on_loopback`.
Result<uint32_t> Rmr::bind_on_device(Ep& ep, const Lmr* lmr, const Region& region,
                                     std::shared_ptr<DeviceOperation>& on_loopback) {
  TransportStack& stack = ia().stack();
  Channel* channel = ep.get_verbs_channel();
  if (!stack.supports_rc() || (channel == nullptr && scope_ == DAT_RMR_SCOPE_EP)) return 0;
  if (lmr != nullptr && !lmr->allows_windows()) {
    return fail(DAT_PRIVILEGES_VIOLATION, DAT_PRIVILEGES_WRITE,
                "dat_rmr_bind: an RDMA device binds no RMR to read-only pages; give the LMR remote "
                "read instead");
  }
  if (!window_) {
    auto window = make_window(*pz_.get(), scope_);
    if (!window) return forward_error(window);
    window_ = std::move(*window);
  }
  rc::Binding binding{window_.get(), {}, is_bound_on_device_};
  if (lmr != nullptr) {
    binding.target = {lmr->get_memory_region(), region.address, region.length,
                      to_verbs_remote_access(region.access_flags, stack.port())};
  } else if (is_bound_on_device_) {
    binding.target.mr = lmr_->get_memory_region();
  }
  if (channel == nullptr) {
    auto started = stack.verbs_stack()->loopback().start_bind(*pz_.get(), binding);
    if (!started) return forward_error(started);
    on_loopback = std::move(*started);
  } else if (const DAT_RETURN code = channel->post_bind(binding); code != DAT_SUCCESS) {
    return std::unexpected{Error{code, {}}};
  }
  is_bound_on_device_ = lmr != nullptr;
  return window_->rkey;
}

void Rmr::unbind() {
  if (key_ != 0) ia().regions().remove(std::exchange(key_, 0));
  lmr_ = {};
  part_ = {};
  privileges_ = 0;
  binding_hook_.unlink();
}

void Rmr::on_invalidated() {
  // The device has done the same for a type 2 window, and cannot for one of type 1.
  if (is_bound_on_device_ && scope_ == DAT_RMR_SCOPE_PZ) window_.reset();
  is_bound_on_device_ = false;
  unbind();
}

void Rmr::on_connection_ended() {
  // With its queue pair gone, a window can only be freed.
  if (std::exchange(is_bound_on_device_, false)) window_.reset();
  unbind();
}

Result<void> Rmr::free() {
  ia().count(DCNT_IA_RMR_FREE);
  ia().destroy(*this);
  return {};
}

}  // namespace dapple
