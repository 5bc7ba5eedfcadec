#include "device/port.h"

#include <algorithm>
#include <map>

#include "device/choice.h"
#include "device/rdma_device.h"
#include "device/roce_qos.h"

namespace dapple {
namespace {

Result<void> update_pkey(Port& port) {
  const std::vector<uint16_t> table = query_pkeys(*port.context, port.number);
  return find_pkey_index(port, table).transform([&](uint16_t index) {
    port.pkey_index = index;
    port.active_pkey = table.empty() ? 0 : table[index];
  });
}

void select_qos(Port& port, const Options& options) {
  const RoceQos default_qos = port.fabric == Fabric::roce && options.is_traffic_class_auto
                                  ? query_default_roce_qos(port)
                                  : RoceQos{};
  port.traffic_class =
      options.is_traffic_class_auto ? default_qos.traffic_class : options.traffic_class;
  port.service_level = options.sl != 0 ? options.sl : default_qos.service_level;
}

Result<void> attach_device(Port& port, DeviceContext context, const Options& options) {
  port.context = std::move(context);
  if (const int error = ibv_query_device(port.context.get(), &port.limits)) {
    return make_verbs_error("cannot query " + port.device, error);
  }
  const auto capabilities = probe_device(*port.context, port.limits, options.mode == DataMode::rc);
  if (!capabilities) return forward_error(capabilities);
  port.capabilities = *capabilities;
  select_qos(port, options);
  return update_pkey(port);
}

/// A RoCE table changes with the host's addresses. An InfiniBand GID keeps its index, and may get
/// a new prefix from the subnet manager.
bool is_own_gid(const Port& port, const GidEntry& gid) {
  if (port.fabric != Fabric::roce) return gid.index == port.gid_index;
  return gid.value == port.gid && gid.type == port.gid_type && gid.may_be_on(port.interface_index);
}

}  // namespace

Result<Port> open_port(const Options& options, const DeviceFailures& failed) {
  auto host = scan_host();
  if (!host) return forward_error(host);
  std::shared_ptr<const LocalRankClaim> claim;
  if (!host->local_rank && options.devices.contains(':')) {
    claim = claim_local_rank(options.devices);
    if (claim) host->local_rank = claim->local_rank;
    if (!claim)
      log::warn_once(
          "the launcher gives no local rank and none can be claimed, so this process takes the "
          "first item of devices; set MPI_LOCALRANKID for each rank");
  }
  const auto filter = make_port_filter(*host, options);
  if (!filter) return forward_error(filter);

  std::map<std::string, DeviceContext> contexts;
  for (RdmaDevice& device : host->rdma_devices) {
    if (const auto earlier = failed.find(device.name); earlier != failed.end()) {
      device.open_error = earlier->second;
    } else if (is_candidate_device(device, *filter, options)) {
      if (options.fork_safe && load_verbs_library()) enable_fork_protection();
      contexts[device.name] = open_rdma_device(device);
    }
  }
  // Each iteration but the last excludes one device.
  for (;;) {
    auto choice = choose_port(*host, *filter, options);
    if (!choice) return forward_error(choice);
    Port& port = choice->port;
    const auto attached = port.fabric == Fabric::udp
                              ? Result<void>{}
                              : attach_device(port, std::move(contexts[port.device]), options);
    if (attached) {
      for (const std::string& warning : choice->warnings) log::warn_once(warning);
      port.warnings = std::move(choice->warnings);
      port.local_rank_claim = std::move(claim);
      return std::move(port);
    }
    if (attached.error().code == invalid_setting_code) return forward_error(attached);
    std::ranges::find(host->rdma_devices, port.device, &RdmaDevice::name)->open_error =
        attached.error();
  }
}

TransportAddress make_transport_address(const Port& port, uint32_t qpn) {
  if (port.fabric == Fabric::udp) return {port.ip, qpn};
  if (port.fabric == Fabric::efa) return {encode_efa_address(port.gid, port.ip), qpn};
  return {port.gid, qpn, port.lid, port.needs_grh};
}

Result<void> refresh_port(Port& port, const Options& options) {
  if (!port.context) return {};
  const auto state = query_device_port(*port.context, port.number);
  if (!state) return forward_error(state);
  if (auto active = check_active(port.device, *state); !active) return active;

  const auto gid =
      std::ranges::find_if(state->gids, [&](auto& each) { return is_own_gid(port, each); });
  if (gid == state->gids.end()) {
    return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
                "{} port {} has lost the GID {}; restore that address, or open the IA again",
                port.device, port.number, port.gid.to_string());
  }
  if (auto updated = update_pkey(port); !updated) return updated;
  adopt_port_state(port, *state, *gid, options);
  return {};
}

}  // namespace dapple
