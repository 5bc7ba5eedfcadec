// Converts values between DAT 1.2 and DAT 2.0.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "dat_compat/dat1/layouts.h"

namespace dapple::dat1 {

inline constexpr DAT_UINT32 major_version = 1;
inline constexpr DAT_UINT32 minor_version = 2;
inline constexpr DAT_VLEN max_segment_length = std::numeric_limits<DAT_SEG_LENGTH>::max();

/// DAT 2.0 inserted these subtypes, which moved all later ones up.
inline constexpr DAT_UINT32 first_inserted_subtype = DAT_INVALID_HANDLE_CSP;
inline constexpr DAT_UINT32 second_inserted_subtype = DAT_INVALID_STATE_SRQ_SHUTDOWN;

constexpr DAT_RETURN to_dat1_status(DAT_RETURN status) {
  // These two are the results on the data path, and are the same in both versions.
  if (status == DAT_SUCCESS || status == DAT_QUEUE_EMPTY) return status;
  DAT_UINT32 subtype = DAT_GET_SUBTYPE(status);
  if (subtype == second_inserted_subtype) subtype = DAT_INVALID_STATE_SRQ_ERROR;
  if (subtype == first_inserted_subtype) subtype = DAT_NO_SUBTYPE;
  if (subtype > second_inserted_subtype) --subtype;
  if (subtype > first_inserted_subtype) --subtype;
  DAT_UINT32 type = DAT_GET_TYPE(status);
  if (type == DAT_NOT_IMPLEMENTED) type = DAT1_NOT_IMPLEMENTED;
  return (status & (DAT_CLASS_ERROR | DAT_CLASS_WARNING)) | type | subtype;
}

constexpr DAT_RETURN to_dat2_status(DAT_RETURN status) {
  DAT_UINT32 subtype = DAT_GET_SUBTYPE(status);
  if (subtype >= first_inserted_subtype) ++subtype;
  if (subtype >= second_inserted_subtype) ++subtype;
  DAT_UINT32 type = DAT_GET_TYPE(status);
  if (type == DAT1_NOT_IMPLEMENTED) type = DAT_NOT_IMPLEMENTED;
  return (status & (DAT_CLASS_ERROR | DAT_CLASS_WARNING)) | type |
         std::min<DAT_UINT32>(subtype, DAT_SUBTYPE_MASK);
}

static_assert(to_dat1_status(DAT_INVALID_HANDLE_SRQ) == 25 &&
              to_dat1_status(DAT_INVALID_HANDLE1) == 26);
static_assert(to_dat1_status(DAT_PRIVILEGES_READ) == 87 &&
              to_dat2_status(87) == DAT_PRIVILEGES_READ);
static_assert(to_dat2_status(to_dat1_status(DAT_NOT_IMPLEMENTED)) == DAT_NOT_IMPLEMENTED);

/// DAT 2.0 inserted DAT_EP_FIELD_COMM, and uses the one bit that is unused in 1.2.
constexpr DAT_EP_PARAM_MASK to_dat2_ep_mask(DAT_EP_PARAM_MASK mask) {
  constexpr DAT_EP_PARAM_MASK moved_bits = 0x7FC;
  return (mask & ~(moved_bits | DAT_EP_FIELD_SRQ_HANDLE)) | (mask & moved_bits) << 1U;
}

/// Copies the members from `first` to `last`, which both layouts have in the same order.
#define DAT1_COPY_RUN(to, from, first, last)                                    \
  {                                                                             \
    using To = std::remove_cvref_t<decltype(to)>;                               \
    using From = std::remove_cvref_t<decltype(from)>;                           \
    constexpr size_t span_bytes = offsetof(To, last) - offsetof(To, first);     \
    static_assert(span_bytes == offsetof(From, last) - offsetof(From, first));  \
    std::memcpy(reinterpret_cast<char*>(&(to)) + offsetof(To, first),           \
                reinterpret_cast<const char*>(&(from)) + offsetof(From, first), \
                span_bytes + sizeof(decltype(To::last)));                       \
  }

/// Converts in both directions. A limit above 32 bits is clamped to DAT 2.0's maximum.
template <class ToAttr, class FromAttr>
void convert_ep_attr(const FromAttr& from, ToAttr& to) {
  to.service_type = from.service_type;
  to.max_message_size = std::min<DAT_VLEN>(from.max_message_size, max_segment_length);
  to.max_rdma_size = std::min<DAT_VLEN>(from.max_rdma_size, max_segment_length);
  DAT1_COPY_RUN(to, from, qos, ep_transport_specific_count)
  DAT1_COPY_RUN(to, from, ep_transport_specific, ep_provider_specific)
}

template <class ToParam, class FromParam>
void convert_ep_param(const FromParam& from, ToParam& to) {
  DAT1_COPY_RUN(to, from, ia_handle, ep_state)
  DAT1_COPY_RUN(to, from, local_ia_address_ptr, srq_handle)
  convert_ep_attr(from.ep_attr, to.ep_attr);
}

inline DAT_LMR_TRIPLET to_dat2(const dat1_lmr_triplet& from) {
  return {from.virtual_address, static_cast<DAT_SEG_LENGTH>(from.segment_length), from.lmr_context};
}

inline DAT_RMR_TRIPLET to_dat2(const dat1_rmr_triplet& from) {
  // The remote length only bounds a transfer, and no transfer is longer than this.
  const auto length =
      static_cast<DAT_SEG_LENGTH>(std::min(from.segment_length, max_segment_length));
  return {from.target_address, length, from.rmr_context};
}

inline DAT_EP_ATTR to_dat2(const dat1_ep_attr& from) {
  DAT_EP_ATTR to{};
  convert_ep_attr(from, to);
  return to;
}

inline DAT_EP_PARAM to_dat2(const dat1_ep_param& from) {
  DAT_EP_PARAM to{};
  convert_ep_param(from, to);
  return to;
}

/// Consumers post software events only.
inline DAT_EVENT to_dat2(const dat1_event& from) {
  DAT_EVENT to{};
  to.event_number = from.event_number;
  to.event_data.software_event_data = from.event_data.software_event_data;
  return to;
}

inline void to_dat1(const DAT_EVENT& from, dat1_event& to) {
  to.event_number = from.event_number;
  to.evd_handle = from.evd_handle;
  std::memcpy(&to.event_data, &from.event_data, sizeof to.event_data);
  if (from.event_number != DAT_DTO_COMPLETION_EVENT) return;
  dat1_dto_completion& completion = to.event_data.dto_completion_event_data;
  completion.transfered_length = from.event_data.dto_completion_event_data.transfered_length;
  if (completion.status == DAT_DTO_ERR_LOCAL_MM_ERROR) {
    completion.status = DAT_DTO_ERR_LOCAL_PROTECTION;
  }
}

inline void to_dat1(const DAT_EP_PARAM& from, dat1_ep_param& to) { convert_ep_param(from, to); }

inline void to_dat1(const DAT_IA_ATTR& from, dat1_ia_attr& to) {
  DAT1_COPY_RUN(to, from, adapter_name, max_lmrs)
  to.max_lmr_block_size = from.max_lmr_block_size;
  DAT1_COPY_RUN(to, from, max_lmr_virtual_address, max_pzs)
  to.max_message_size = from.max_message_size;
  to.max_rdma_size = from.max_rdma_size;
  to.max_rmrs = from.max_rmrs;
  DAT1_COPY_RUN(to, from, max_rmr_target_address, max_rdma_read_per_ep_out_guaranteed)
  to.num_transport_attr = from.num_transport_attr;
  DAT1_COPY_RUN(to, from, transport_attr, vendor_attr)
}

inline void to_dat1(const DAT_PROVIDER_ATTR& from, dat1_provider_attr& to) {
  DAT1_COPY_RUN(to, from, provider_name, rdma_write_for_rdma_read_req)
  to.dapl_version_major = major_version;
  to.dapl_version_minor = minor_version;
  to.completion_flags_supported &= ~DAT_UINT32{DAT_COMPLETION_LMR_INVALIDATE_FENCE_FLAG};
  to.pz_support = from.pz_support == DAT_PZ_SHAREABLE ? DAT1_PZ_SHAREABLE : DAT1_PZ_UNIQUE;
  to.num_provider_specific_attr = from.num_provider_specific_attr;
  to.provider_specific_attr = from.provider_specific_attr;
}

inline void to_dat1(const DAT_LMR_PARAM& from, dat1_lmr_param& to) {
  DAT1_COPY_RUN(to, from, ia_handle, mem_priv)
  DAT1_COPY_RUN(to, from, lmr_context, rmr_context)
  DAT1_COPY_RUN(to, from, registered_size, registered_address)
}

inline void to_dat1(const DAT_RMR_PARAM& from, dat1_rmr_param& to) {
  const DAT_LMR_TRIPLET& window = from.lmr_triplet;
  to = {from.ia_handle,
        from.pz_handle,
        {window.lmr_context, 0, window.virtual_address, window.segment_length},
        from.mem_priv,
        from.rmr_context};
}

inline void to_dat1(const DAT_CNO_PARAM& from, dat1_cno_param& to) {
  const bool has_agent = from.proxy_type == DAT_PROXY_TYPE_AGENT;
  to = {from.ia_handle, has_agent ? from.proxy.agent : DAT_OS_WAIT_PROXY_AGENT{}};
}

/// The layout is the same, but the states are numbered differently.
inline void to_dat1(const DAT_SRQ_PARAM& from, DAT_SRQ_PARAM& to) {
  const bool is_operational = from.srq_state == DAT_SRQ_STATE_OPERATIONAL;
  to = from;
  to.srq_state = static_cast<DAT_SRQ_STATE>(is_operational ? DAT1_SRQ_STATE_OPERATIONAL
                                                           : DAT1_SRQ_STATE_ERROR);
}

}  // namespace dapple::dat1
