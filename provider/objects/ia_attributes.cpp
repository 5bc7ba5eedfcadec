// What dat_ia_query reports.
#include <climits>
#include <format>

#include "objects/ia.h"

namespace dapple {
namespace {

DAT_BOOLEAN to_dat_boolean(bool value) { return value ? DAT_TRUE : DAT_FALSE; }

void set_name(char (&field)[DAT_NAME_MAX_LENGTH], std::string_view text) {  // NOLINT(*-c-arrays)
  text.copy(field, sizeof field - 1);
}

}  // namespace

Result<void> Ia::query(DAT_EVD_HANDLE* async_evd, DAT_IA_ATTR_MASK ia_mask,
                       DAT_IA_ATTR* ia_attributes, DAT_PROVIDER_ATTR_MASK provider_mask,
                       DAT_PROVIDER_ATTR* provider_attributes) {
  if ((ia_mask & ~DAT_IA_FIELD_ALL) != 0) return make_argument_error(3);
  if (ia_mask != 0 && ia_attributes == nullptr) return make_argument_error(4);
  if ((provider_mask & ~DAT_PROVIDER_FIELD_ALL) != 0) return make_argument_error(5);
  if (provider_mask != 0 && provider_attributes == nullptr) return make_argument_error(6);
  if (async_evd != nullptr) *async_evd = async_evd_.address;
  if (ia_attributes != nullptr) fill_attributes(*ia_attributes);
  if (provider_attributes != nullptr) fill_attributes(*provider_attributes);
  return {};
}

Result<void> Ia::ha_related(DAT_NAME_PTR provider, DAT_BOOLEAN* related) {  // NOLINT(*-to-static)
  if (provider == nullptr) return make_argument_error(2);
  if (related == nullptr) return make_argument_error(3);
  *related = DAT_FALSE;
  return {};
}

void Ia::fill_attributes(DAT_IA_ATTR& attributes) {
  const Port& port = stack_.port();
  const ibv_device_attr& device = port.limits;
  const auto objects = [&](bool uses_verbs, int limit) {
    return uses_verbs ? std::min<int>(limit, max_object_count) : int{max_object_count};
  };
  const bool rc = stack_.supports_rc();
  const int reads = rc ? std::min<int>(device.max_qp_rd_atom, soft::max_outstanding_reads)
                       : int{soft::max_outstanding_reads};

  attributes = {};
  set_name(attributes.adapter_name, stack_.uses_verbs() ? port.device : port.interface);
  set_name(attributes.vendor_name, "Dapple");
  attributes.hardware_version_major = device.hw_ver;
  attributes.ia_address_ptr = address();
  attributes.max_eps = objects(rc, device.max_qp);
  attributes.max_dto_per_ep = static_cast<int>(limits_.queue_depth);
  attributes.max_rdma_read_per_ep_in = attributes.max_rdma_read_per_ep_out = reads;
  attributes.max_evds = max_object_count;
  attributes.max_evd_qlen = max_event_count;
  attributes.max_iov_segments_per_dto = static_cast<int>(limits_.segments);
  attributes.max_lmrs = objects(stack_.registers_memory(), device.max_mr);
  attributes.max_lmr_block_size =
      std::min<uint64_t>(stack_.registers_memory() ? device.max_mr_size : UINT32_MAX, UINT32_MAX);
  attributes.max_lmr_virtual_address = attributes.max_rmr_target_address = UINT64_MAX;
  attributes.max_pzs = objects(stack_.registers_memory(), device.max_pd);
  attributes.max_message_size = attributes.max_rdma_size = limits_.message_size;
  // mlx4 has windows and reports no count. They come out of the same table as its regions.
  attributes.max_rmrs = objects(rc, !port.capabilities.windows() ? 0
                                    : device.max_mw != 0         ? device.max_mw
                                                                 : device.max_mr);
  attributes.max_srqs = objects(rc, device.max_srq);
  attributes.max_ep_per_srq = attributes.max_eps;
  attributes.max_recv_per_srq = static_cast<int>(limits_.srq_depth);
  attributes.max_iov_segments_per_rdma_read = static_cast<int>(limits_.read_segments);
  attributes.max_iov_segments_per_rdma_write = static_cast<int>(limits_.segments);
  attributes.max_rdma_read_in = attributes.max_rdma_read_out = reads;
  attributes.max_rdma_read_per_ep_in_guaranteed = DAT_TRUE;
  attributes.max_rdma_read_per_ep_out_guaranteed = DAT_TRUE;
  attributes.extension_supported = DAT_EXTENSION_IB;
  attributes.extension_version = DAT_IB_EXTENSION_VERSION;
}

void Ia::fill_attributes(DAT_PROVIDER_ATTR& attributes) {
  // One member is const, so the struct cannot be assigned.
  std::memset(static_cast<void*>(&attributes), 0, sizeof attributes);
  for (const auto& row : attributes.evd_stream_merging_supported) {
    for (const DAT_BOOLEAN& merges : row) const_cast<DAT_BOOLEAN&>(merges) = DAT_TRUE;
  }
  set_name(attributes.provider_name, entry_.name);
  attributes.provider_version_major = 1;
  attributes.dapl_version_major = entry_.version_major;
  attributes.dapl_version_minor = entry_.version_minor;
  attributes.lmr_mem_types_supported =
      static_cast<DAT_MEM_TYPE>(DAT_MEM_TYPE_LMR | DAT_MEM_TYPE_SHARED_VIRTUAL);
  attributes.iov_ownership_on_return = DAT_IOV_CONSUMER;
  attributes.completion_flags_supported = static_cast<DAT_COMPLETION_FLAGS>(
      DAT_COMPLETION_SUPPRESS_FLAG | DAT_COMPLETION_SOLICITED_WAIT_FLAG |
      DAT_COMPLETION_UNSIGNALLED_FLAG | DAT_COMPLETION_BARRIER_FENCE_FLAG |
      DAT_COMPLETION_EVD_THRESHOLD_FLAG);
  attributes.is_thread_safe = to_dat_boolean(entry_.thread_safe);
  attributes.max_private_data_size =
      static_cast<int>(cm::max_private_data_size(stack_.port().fabric));
  attributes.ep_creator = DAT_PSP_CREATES_EP_IFASKED;
  attributes.pz_support = DAT_PZ_UNIQUE;
  attributes.optimal_buffer_alignment = 64;
  attributes.srq_supported =
      to_dat_boolean(!stack_.supports_rc() || stack_.port().limits.max_srq != 0);
  attributes.srq_watermarks_supported = 0x111;  // The SRQ's low, and the EP's soft and hard.
  attributes.srq_ep_pz_difference_supported = DAT_TRUE;
  attributes.srq_info_supported = 0x11;      // Available and outstanding counts.
  attributes.ep_recv_info_supported = 0x11;  // Count and span.
  const DeviceCapabilities& device = stack_.port().capabilities;
  attributes.rmr_scope_supported = device.type1_windows == device.type2_windows ? DAT_RMR_SCOPE_ANY
                                   : device.type1_windows                       ? DAT_RMR_SCOPE_PZ
                                                                                : DAT_RMR_SCOPE_EP;
  attributes.num_provider_specific_attr = static_cast<int>(attributes_.size());
  attributes.provider_specific_attr = attributes_.data();
}

void Ia::build_named_attributes() {
  const Port& port = stack_.port();
  const uint64_t guid = be64toh(port.limits.node_guid);
  const bool atomics = !stack_.supports_rc() || port.limits.atomic_cap != IBV_ATOMIC_NONE;
  const std::string has_atomics = atomics ? "TRUE" : "FALSE";
  const std::initializer_list<std::pair<const char*, std::string>> named{
      {"DAT_IB_PROVIDER_NAME", "UCM"},
      {"DAT_IB_DEVICE_NAME", stack_.uses_verbs() ? port.device : port.interface},
      {"DAT_IB_CONNECTIVITY_MODE", "DIRECT"},
      {"DAT_IB_RDMA_READ", "TRUE"},
      {"DAT_IB_NODE_GUID", std::format("{:04x}:{:04x}:{:04x}:{:04x}", guid >> 48,
                                       guid >> 32 & 0xffff, guid >> 16 & 0xffff, guid & 0xffff)},
      {"DAT_IB_GID", (stack_.uses_verbs() ? port.gid : port.ip).to_string()},
      {"DAT_IB_TRANSPORT_MTU", std::to_string(stack_.get_max_datagram_size())},
      {"DAT_IB_PORT_STATUS", "ACTIVE"},
      {"DAT_IB_PORT_NUMBER", std::to_string(port.number)},
      {"DAT_EXTENSION_INTERFACE", "TRUE"},
      {DAT_IB_ATTR_FETCH_AND_ADD, has_atomics},
      {DAT_IB_ATTR_CMP_AND_SWAP, has_atomics},
      {DAT_IB_ATTR_IMMED_DATA, "TRUE"},
      {DAT_IB_ATTR_UD, "TRUE"},
      {DAT_IB_ATTR_COUNTERS, "TRUE"},
      {"DAPPLE_VERSION", PACKAGE_VERSION},
      {"DAPPLE_LINK", get_fabric_name(port.fabric)}};
  attribute_values_.reserve(named.size());
  for (const auto& [name, value] : named) {
    attributes_.push_back({name, attribute_values_.emplace_back(value).c_str()});
  }
}

}  // namespace dapple
