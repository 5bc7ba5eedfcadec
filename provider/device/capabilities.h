// The capabilities of an RDMA device. `ibv_query_device` does not list the supported queue pair
// types, and reports memory windows and queue depths that some drivers reject, so each is probed
// once.
#pragma once

#include <cstdint>

#include "device/verbs_objects.h"

namespace dapple {

/// Slots in each send queue for Dapple's own requests: the invalidations that precede rebinds.
inline constexpr uint32_t reserved_send_slots = 16;

struct DeviceCapabilities {
  [[nodiscard]] bool windows() const { return type1_windows || type2_windows; }

  bool rc = false;  ///< Whether connections may use RC queue pairs. The rest is set only if so.
  bool type1_windows = false;
  bool type2_windows = false;
  uint32_t send_depth = 0;  ///< The maximum depth with one segment per request.
};

/// Fails if the device has no UD queue pairs, which every IA needs. RC is probed only if
/// `needs_rc`.
Result<DeviceCapabilities> probe_device(ibv_context& device, const ibv_device_attr& limits,
                                        bool needs_rc);

/// Whether the driver rejects a queue pair of this type and size. ENOMEM may be transient, and does
/// not count.
bool is_queue_pair_unsupported(ibv_context& device, ibv_qp_type type, const ibv_qp_cap& size);

}  // namespace dapple
