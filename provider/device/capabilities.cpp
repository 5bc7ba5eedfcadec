#include "device/capabilities.h"

#include <bit>
#include <cerrno>

namespace dapple {
namespace {

bool is_unsupported_error(int error) {
  return error == EOPNOTSUPP || error == EINVAL || error == ENOSYS;
}

/// mlx4 sets the flags and leaves `max_mw` at 0. bnxt_re sets both, and has no `ibv_alloc_mw`.
bool supports_memory_windows(ibv_context& device, const ibv_device_attr& limits, ibv_mw_type type) {
  const unsigned flags = type == IBV_MW_TYPE_1
                             ? unsigned{IBV_DEVICE_MEM_WINDOW}
                             : IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  if ((limits.device_cap_flags & flags) == 0) return false;
  const auto domain = make_domain(device);
  if (!domain) return true;  // The probe cannot run, so trust the flags.
  const MemoryWindow window{ibv_alloc_mw(domain->get(), type)};
  return window || !is_unsupported_error(errno);
}

/// mlx5 counts `max_qp_wr` in blocks, of which a request takes four (`mlx5_calc_sq_size`). Its
/// queues are a power of two of blocks long, so halving finds the limit.
uint32_t find_max_send_depth(ibv_context& device, const ibv_device_attr& limits) {
  auto depth = static_cast<uint32_t>(limits.max_qp_wr);
  // A successful probe allocates the whole queue, which is hundreds of megabytes for Soft-RoCE's
  // million requests. So only a depth that mlx5 could report is probed.
  constexpr uint32_t max_block_count = 1 << 16;
  if (!std::has_single_bit(depth) || depth > max_block_count) return depth;
  while (depth > 4 * reserved_send_slots &&
         is_queue_pair_unsupported(device, IBV_QPT_RC, {depth, 1, 1, 1, 0})) {
    depth /= 2;
  }
  return depth;
}

}  // namespace

bool is_queue_pair_unsupported(ibv_context& device, ibv_qp_type type, const ibv_qp_cap& size) {
  const auto domain = make_domain(device);
  const CompletionQueue cq{ibv_create_cq(&device, 2, nullptr, nullptr, 0)};
  if (!domain || !cq) return false;
  ibv_qp_init_attr attributes{};
  attributes.send_cq = attributes.recv_cq = cq.get();
  attributes.cap = size;
  attributes.qp_type = type;
  const QueuePair qp{ibv_create_qp(domain->get(), &attributes)};
  return !qp && is_unsupported_error(errno);
}

Result<DeviceCapabilities> probe_device(ibv_context& device, const ibv_device_attr& limits,
                                        bool needs_rc) {
  constexpr ibv_qp_cap min_capacity{1, 1, 1, 1, 0};
  if (is_queue_pair_unsupported(device, IBV_QPT_UD, min_capacity)) {
    return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE,
                "{} has no UD queue pairs, which Dapple needs; use UDP on its interface",
                ibv_get_device_name(device.device));
  }
  if (!needs_rc || is_queue_pair_unsupported(device, IBV_QPT_RC, min_capacity))
    return DeviceCapabilities{};
  return DeviceCapabilities{.rc = true,
                            .type1_windows = supports_memory_windows(device, limits, IBV_MW_TYPE_1),
                            .type2_windows = supports_memory_windows(device, limits, IBV_MW_TYPE_2),
                            .send_depth = find_max_send_depth(device, limits)};
}

}  // namespace dapple
