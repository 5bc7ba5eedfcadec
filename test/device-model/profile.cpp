// Each entry names the functions that its facts come from. Counts that a driver reads from the
// device's firmware are in no source, and those here are merely plausible.
#include "profile.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace device_model {
namespace {

constexpr unsigned both_window_types = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;

Profile make_base_profile(const char* name, const char* device, int requests, int segments) {
  Profile profile{name, device};
  ibv_device_attr& limits = profile.limits;
  std::strcpy(limits.fw_ver, "model");
  limits.max_mr_size = UINT64_MAX;
  limits.max_qp = limits.max_cq = limits.max_pd = limits.max_mr = 1 << 17;
  limits.max_qp_wr = limits.max_srq_wr = requests;
  limits.max_sge = limits.max_sge_rd = limits.max_srq_sge = segments;
  limits.max_cqe = (1 << 22) - 1;
  limits.max_qp_rd_atom = limits.max_qp_init_rd_atom = 16;
  limits.atomic_cap = IBV_ATOMIC_HCA;
  limits.max_ah = INT_MAX;
  limits.max_srq = 1 << 16;
  limits.local_ca_ack_delay = 16;
  limits.phys_port_cnt = 1;
  return profile;
}

Profile to_roce(Profile profile) {
  profile.link_layer = LinkLayer::roce;
  profile.mtu = IBV_MTU_1024;
  return profile;
}

/// `mlx4_ib_query_device` sets the window flags, and never `max_mw`. `create_qp_ex` in rdma-core
/// rejects more than 1,024 inline bytes.
Profile make_mlx4_profile() {
  Profile profile = make_base_profile("mlx4", "mlx4_0", 16351, 32);
  profile.limits.device_cap_flags = both_window_types;
  profile.limits.max_sge_rd = 30;
  profile.limits.max_srq_sge = 31;
  profile.limits.local_ca_ack_delay = 15;
  profile.max_inline_size = 1024;
  profile.allocates_windows = true;
  return profile;
}

/// `mlx5_ib_query_device`, `mlx5_calc_send_wqe` and `mlx5_calc_sq_size`.
Profile make_mlx5_profile(const char* name) {
  Profile profile = make_base_profile(name, "mlx5_0", 32768, 30);
  profile.limits.device_cap_flags = both_window_types;
  profile.limits.max_mw = profile.limits.max_mr;
  profile.max_inline_size = 828;
  profile.allocates_windows = profile.counts_send_blocks = true;
  return profile;
}

/// `mlx5_create_ah` and `rdma_check_ah_attr`.
Profile make_mlx5_virtual_function_profile() {
  Profile profile = make_mlx5_profile("mlx5-sriov");
  profile.virtual_function = true;
  return profile;
}

/// `hfi1_fill_device_attr` and the module's parameters, and `rvt_create_ah`. It has no windows.
Profile make_hfi1_profile() {
  Profile profile = make_base_profile("hfi1", "hfi1_0", 0x3fff, 0x60);
  profile.limits.max_ah = profile.limits.max_pd = 0xffff;
  profile.limits.max_qp = 32768;
  profile.limits.max_cqe = 0x2fffff;
  profile.limits.max_srq = 1024;
  profile.limits.max_srq_wr = 0x1ffff;
  profile.limits.max_qp_init_rd_atom = 255;
  profile.limits.atomic_cap = IBV_ATOMIC_GLOB;
  return profile;
}

/// The E810. `irdma_query_device` gives no SRQ, no atomics and no flag for type 2 windows. The
/// counts are from user.h and icrdma_hw.h, and the final RESET is from `irdma_modify_qp_roce`.
Profile make_irdma_profile() {
  Profile profile = to_roce(make_base_profile("irdma", "irdma0", 4063, 13));
  profile.limits.device_cap_flags = IBV_DEVICE_MEM_WINDOW;
  profile.limits.max_mw = profile.limits.max_mr;
  profile.limits.max_srq = profile.limits.max_srq_wr = profile.limits.max_srq_sge = 0;
  profile.limits.atomic_cap = IBV_ATOMIC_NONE;
  profile.limits.max_qp_rd_atom = 127;
  profile.limits.max_qp_init_rd_atom = 255;
  profile.limits.local_ca_ack_delay = 0;
  profile.max_inline_size = 101;
  profile.allocates_windows = profile.reset_is_final = true;
  return profile;
}

/// `bnxt_re_query_device` promises windows, and the operations in rdma-core's main.c have none.
Profile make_bnxt_re_profile() {
  Profile profile = to_roce(make_base_profile("bnxt_re", "bnxt_re0", 65407, 6));
  profile.limits.device_cap_flags = both_window_types;
  profile.limits.max_mw = profile.limits.max_mr;
  profile.limits.max_cqe = (1 << 20) - 1;
  profile.limits.atomic_cap = IBV_ATOMIC_GLOB;
  profile.max_inline_size = 0x60;
  return profile;
}

/// `qedr_check_qp_attrs` rejects UD.
Profile make_qedr_profile() {
  Profile profile = to_roce(make_base_profile("qedr", "qedr0", 32767, 4));
  profile.max_inline_size = 256;
  profile.has_ud = false;
  return profile;
}

/// `efa_query_device`, `efa_query_port`, `efa_qp_validate_attr` and efa_io_defs.h. Its rules for
/// sends and completions are where `LinkLayer::efa` is tested for.
Profile make_efa_profile() {
  Profile profile = make_base_profile("efa", "efa_0", 4096, 2);
  profile.link_layer = LinkLayer::efa;
  profile.limits.max_qp_rd_atom = profile.limits.max_qp_init_rd_atom = profile.limits.max_sge_rd =
      0;
  profile.limits.max_srq = profile.limits.max_srq_wr = profile.limits.max_srq_sge = 0;
  profile.limits.atomic_cap = IBV_ATOMIC_NONE;
  profile.max_inline_size = 32;
  profile.has_rc = false;
  return profile;
}

Profile find_profile() {
  const char* requested = std::getenv("DEVICE_MODEL_PROFILE");
  for (const Profile& profile :
       {make_mlx4_profile(), make_mlx5_profile("mlx5"), make_mlx5_virtual_function_profile(),
        to_roce(make_mlx5_profile("mlx5-roce")), make_hfi1_profile(), make_irdma_profile(),
        make_bnxt_re_profile(), make_qedr_profile(), make_efa_profile()}) {
    if (requested != nullptr && std::string_view{requested} == profile.name) return profile;
  }
  std::fputs(
      "device-model: DEVICE_MODEL_PROFILE names no profile of test/device-model/profile.cpp\n",
      stderr);
  std::exit(2);
}

}  // namespace

const Profile& get_profile() {
  static const Profile profile = find_profile();
  return profile;
}

uint16_t get_lid(uint32_t host) {
  if (get_profile().link_layer != LinkLayer::infiniband) return 0;
  // Virtual functions come in pairs, each pair on one physical port.
  return 10 + (get_profile().virtual_function ? (host + 1) / 2 : host);
}

ibv_gid get_gid(uint32_t host) {
  const auto last = static_cast<uint8_t>(host);
  if (get_profile().link_layer == LinkLayer::roce) {
    return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, 77, 0, last}};
  }
  return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xfe, 0, 0, last}};
}

uint32_t find_host(const ibv_ah_attr& ah_attr) {
  const bool infiniband = get_profile().link_layer == LinkLayer::infiniband;
  for (uint32_t host = 1; host <= max_host_count; ++host) {
    const bool by_gid = ah_attr.is_global != 0 || !infiniband;
    if (by_gid && !std::ranges::equal(get_gid(host).raw, ah_attr.grh.dgid.raw)) continue;
    if (!infiniband || ah_attr.dlid == get_lid(host)) return host;
  }
  return 0;
}

}  // namespace device_model
