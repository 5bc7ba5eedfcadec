// How the drivers of real RDMA devices differ, as read in rdma-core 65 and Linux 6.1.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string_view>

namespace device_model {

enum class LinkLayer : uint8_t { infiniband, roce, efa };

struct Profile {
  const char* name;
  const char* device;
  LinkLayer link_layer = LinkLayer::infiniband;
  ibv_mtu mtu = IBV_MTU_4096;
  ibv_device_attr limits{};
  uint32_t max_inline_size = 0;

  bool has_rc = true;
  bool has_ud = true;
  /// Whether the driver in user space has `alloc_mw`, whatever the kernel's flags say.
  bool allocates_windows = false;
  /// An address handle must have a global route header, and the hosts share one LID.
  bool virtual_function = false;
  /// `max_qp_wr` counts blocks of 64 bytes, and a request takes several.
  bool counts_send_blocks = false;
  /// RESET is the same as ERR, and no queue pair leaves that state.
  bool reset_is_final = false;
};

/// The profile that $DEVICE_MODEL_PROFILE names. Ends the program if there is none.
const Profile& get_profile();

/// Hosts are numbered from 1. Those above this are dead: they respond to neither ARP nor other
/// packets.
inline constexpr uint32_t max_host_count = 32;
uint16_t get_lid(uint32_t host);
/// 10.77.0.HOST on RoCE. Otherwise the link-local address of the MAC address 02:00:00:00:00:HOST.
ibv_gid get_gid(uint32_t host);
/// The live host that the attributes address, or 0.
uint32_t find_host(const ibv_ah_attr& ah_attr);

}  // namespace device_model
