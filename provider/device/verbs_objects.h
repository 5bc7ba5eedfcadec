// Owners for the objects of libibverbs, and the explanation of its failures.
#pragma once

#include <memory>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "device/fork_protection.h"
#include "device/verbs_library.h"

namespace dapple {

template <auto Destroy>
struct VerbsDeleter {
  void operator()(auto* object) const noexcept {
    if (const int error = Destroy(object)) log::warn("a verbs object leaked (error {})", error);
  }
};
template <class T, auto Destroy>
using VerbsPtr = std::unique_ptr<T, VerbsDeleter<Destroy>>;

/// The header's `ibv_dealloc_mw` is static, which would give `MemoryWindow` no linkage.
inline int free_window(ibv_mw* window) { return window->context->ops.dealloc_mw(window); }

using DeviceContext = VerbsPtr<ibv_context, ibv_close_device>;
using ProtectionDomain = VerbsPtr<ibv_pd, ibv_dealloc_pd>;
using MemoryRegion = VerbsPtr<ibv_mr, deregister_memory>;
using MemoryWindow = VerbsPtr<ibv_mw, free_window>;
using QueuePair = VerbsPtr<ibv_qp, ibv_destroy_qp>;
using AddressHandle = VerbsPtr<ibv_ah, ibv_destroy_ah>;
using CompletionQueue = VerbsPtr<ibv_cq, ibv_destroy_cq>;

/// Explains a failed verbs call, as in `make_verbs_error("cannot create a CQ", errno)`. Where the
/// locked-memory limit may be the cause, the message states it and the remedy.
std::unexpected<Error> make_verbs_error(std::string_view operation, int error);

Result<ProtectionDomain> make_domain(ibv_context& device);

}  // namespace dapple
