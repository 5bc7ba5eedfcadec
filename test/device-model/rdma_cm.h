// /dev/infiniband/rdma_cm, as far as route resolution goes. The test program defines `open` and
// `write`, which the provider reaches before libc's.
#pragma once

#include <atomic>
#include <cstdint>

namespace device_model {

struct RdmaCmControls {
  /// The device file exists only while this is not 0.
  std::atomic<uint8_t> default_roce_tos;
  /// What the interface's priority map makes of it (`iboe_tos_to_sl`).
  std::atomic<uint8_t> service_level;
};
extern RdmaCmControls rdma_cm_controls;

}  // namespace device_model
