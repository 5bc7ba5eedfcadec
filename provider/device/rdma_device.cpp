#include "device/rdma_device.h"

#include <linux/capability.h>
#include <net/if.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <format>
#include <span>

#include "base/file.h"
#include "base/strings.h"

namespace dapple {
namespace {

/// CAP_IPC_LOCK lifts the limit only in the initial user namespace, whose inode number is fixed.
bool has_ipc_lock_capability() {
  constexpr ino_t initial_user_namespace = 0xeffffffd;
  struct stat own{};
  if (stat("/proc/self/ns/user", &own) == 0 && own.st_ino != initial_user_namespace) return false;
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
}

/// Width and speed are each one bit, whose position indexes these tables.
uint32_t get_port_megabits(const ibv_port_attr& port) {
  constexpr std::array<uint32_t, 8> lanes{1, 4, 8, 12, 2};
  constexpr std::array<uint32_t, 8> lane_megabits{2'500,  5'000,  10'000, 10'000,
                                                  14'000, 25'000, 50'000, 100'000};
  if (port.active_width == 0 || port.active_speed == 0) return 0;
  return lanes.at(std::countr_zero(port.active_width)) *
         lane_megabits.at(std::countr_zero(port.active_speed));
}

std::optional<GidEntry> query_gid(ibv_context& context, uint8_t number, uint8_t index) {
  ibv_gid_entry entry{};
  if (ibv_query_gid_ex(&context, number, index, &entry, 0) != 0) return std::nullopt;
  return GidEntry{Ip{std::to_array(entry.gid.raw)}, index,
                  static_cast<ibv_gid_type>(entry.gid_type), entry.ndev_ifindex};
}

/// Before rdma-core 32, libibverbs gives only a GID's value, and /sys has its type and interface.
/// Kernels before 4.5 have neither there, and know only RoCE v1.
std::optional<GidEntry> query_gid_with_sysfs(ibv_context& context, uint8_t number, uint8_t index,
                                             Fabric fabric) {
  ibv_gid raw{};
  if (ibv_query_gid(&context, number, index, &raw) != 0) return std::nullopt;
  if (raw.global.interface_id == 0) return std::nullopt;  // The entry is unused.
  GidEntry gid{Ip{std::to_array(raw.raw)}, index, IBV_GID_TYPE_IB, 0};
  if (fabric != Fabric::roce) return gid;

  const auto attribute = [&](std::string_view name) {
    return std::string{trim_whitespace(
        read_file_text(std::format("/sys/class/infiniband/{}/ports/{}/gid_attrs/{}/{}",
                                   ibv_get_device_name(context.device), number, name, index)))};
  };
  gid.type = attribute("types") == "RoCE v2" ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
  const std::string interface = attribute("ndevs");
  gid.interface_index =
      interface.empty() ? GidEntry::unknown_interface : if_nametoindex(interface.c_str());
  return gid;
}

std::vector<GidEntry> query_gids(ibv_context& context, uint8_t number, Fabric fabric,
                                 int table_length) {
  std::vector<GidEntry> gids;
  // `sgid_index` has eight bits.
  for (int index = 0; index < std::min(table_length, 256); ++index) {
    const auto gid = verbs_library_has_gid_entries()
                         ? query_gid(context, number, index)
                         : query_gid_with_sysfs(context, number, index, fabric);
    if (gid) gids.push_back(*gid);
  }
  return gids;
}

/// EFA is the only driver whose transport is "unspecified".
bool is_efa(const ibv_device& device) { return device.transport_type == IBV_TRANSPORT_UNSPECIFIED; }

Fabric get_fabric(const ibv_device& device, const ibv_port_attr& port) {
  if (is_efa(device)) return Fabric::efa;
  return port.link_layer == IBV_LINK_LAYER_ETHERNET ? Fabric::roce : Fabric::infiniband;
}

Result<DeviceContext> open_context(const std::string& name) {
  if (const auto loaded = load_verbs_library(); !loaded) return forward_error(loaded);
  if (const auto limit = get_locked_memory_limit(); limit && *limit < min_locked_memory_bytes) {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY,
                "{} needs at least {} KiB of locked memory; {}", name,
                min_locked_memory_bytes >> 10, format_locked_memory_advice(*limit));
  }
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list{ibv_get_device_list(&count),
                                                                  ibv_free_device_list};
  for (ibv_device* device : std::span{list.get(), static_cast<size_t>(count)}) {
    if (name != ibv_get_device_name(device)) continue;
    if (device->transport_type != IBV_TRANSPORT_IB && !is_efa(*device)) {
      return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE,
                  "{} is not InfiniBand, RoCE or EFA; name its interface and set link=udp", name);
    }
    if (DeviceContext context{ibv_open_device(device)}) return context;
    const int error = errno;
    return make_verbs_error("cannot open " + name, error);
  }
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
              "the kernel has {}, but libibverbs cannot use it; install its driver "
              "(ibverbs-providers), load ib_uverbs, and make /dev/infiniband visible",
              name);
}

Result<std::vector<DevicePort>> query_device_ports(ibv_context& context, const std::string& name) {
  ibv_device_attr limits{};
  if (const int error = ibv_query_device(&context, &limits)) {
    return make_verbs_error("cannot query " + name, error);
  }
  std::vector<DevicePort> ports;
  for (int number = 1; number <= limits.phys_port_cnt; ++number) {
    auto port = query_device_port(context, static_cast<uint8_t>(number));
    if (!port) return forward_error(port);
    ports.push_back(std::move(*port));
  }
  return ports;
}

}  // namespace

DeviceContext open_rdma_device(RdmaDevice& device) {
  auto context = open_context(device.name);
  auto ports = context ? query_device_ports(**context, device.name) : forward_error(context);
  if (!ports) {
    device.open_error = ports.error();
    return nullptr;
  }
  device.ports = std::move(*ports);
  return std::move(*context);
}

Result<DevicePort> query_device_port(ibv_context& context, uint8_t number) {
  ibv_port_attr port{};
  if (const int error = ibv_query_port(&context, number, &port)) {
    return make_verbs_error(
        std::format("cannot query {} port {}", ibv_get_device_name(context.device), number), error);
  }
  const Fabric fabric = get_fabric(*context.device, port);
  const bool infiniband = fabric == Fabric::infiniband;
  return DevicePort{.number = number,
                    .fabric = fabric,
                    .state = port.state,
                    .lid = infiniband ? port.lid : uint16_t{0},
                    .mtu = port.active_mtu,
                    .max_message = port.max_msg_sz,
                    .megabits = get_port_megabits(port),
                    .gids = query_gids(context, number, fabric, port.gid_tbl_len),
                    .needs_grh = infiniband && (port.flags & IBV_QPF_GRH_REQUIRED) != 0};
}

std::vector<uint16_t> query_pkeys(ibv_context& context, uint8_t number) {
  std::vector<uint16_t> pkeys;
  ibv_port_attr port{};
  if (ibv_query_port(&context, number, &port) != 0) return pkeys;
  for (int index = 0; index < port.pkey_tbl_len; ++index) {
    __be16 pkey = 0;
    pkeys.push_back(ibv_query_pkey(&context, number, index, &pkey) == 0 ? ntohs(pkey) : 0);
  }
  return pkeys;
}

std::optional<uint64_t> get_locked_memory_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ||
      has_ipc_lock_capability()) {
    return std::nullopt;
  }
  return limit.rlim_cur;
}

std::string format_locked_memory_advice(uint64_t bytes) {
  return std::format(
      "the locked-memory limit is {} KiB; raise it with `ulimit -l unlimited`, memlock in "
      "/etc/security/limits.conf, LimitMEMLOCK in the service of slurmd or sshd, `srun "
      "--propagate=NONE`, or a container's `--ulimit memlock=-1`",
      bytes >> 10);
}

}  // namespace dapple
