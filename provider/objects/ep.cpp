#include "objects/ep.h"

#include "base/scope_exit.h"
#include "objects/access.h"

namespace dapple {
namespace {

constexpr auto ud_service = static_cast<DAT_SERVICE_TYPE>(DAT_IB_SERVICE_TYPE_UD);

DAT_EP_ATTR get_default_attributes(const Limits& limits) {
  DAT_EP_ATTR attributes{};
  attributes.max_message_size = attributes.max_rdma_size = limits.message_size;
  attributes.recv_completion_flags = DAT_COMPLETION_EVD_THRESHOLD_FLAG;
  attributes.request_completion_flags = DAT_COMPLETION_EVD_THRESHOLD_FLAG;
  attributes.max_recv_dtos = attributes.max_request_dtos = std::min<int>(16, limits.queue_depth);
  attributes.max_recv_iov = attributes.max_request_iov = std::min<int>(4, limits.segments);
  attributes.max_rdma_write_iov = attributes.max_request_iov;
  attributes.max_rdma_read_iov = std::min<int>(4, limits.read_segments);
  attributes.max_rdma_read_in = attributes.max_rdma_read_out = 4;
  attributes.srq_soft_hw = DAT_HW_DEFAULT;
  return attributes;
}

/// Copies the fields that `mask` selects.
void copy_masked_fields(DAT_EP_PARAM& to, const DAT_EP_PARAM& from, DAT_EP_PARAM_MASK mask) {
  const auto copy_field = [&](DAT_EP_PARAM_MASK bit, auto DAT_EP_PARAM::* field) {
    if ((mask & bit) != 0) to.*field = from.*field;
  };
  const auto copy_attribute = [&](DAT_EP_PARAM_MASK bit, auto DAT_EP_ATTR::* field) {
    if ((mask & bit) != 0)
      std::memcpy(&(to.ep_attr.*field), &(from.ep_attr.*field), sizeof(uint32_t));
  };
  copy_field(DAT_EP_FIELD_PZ_HANDLE, &DAT_EP_PARAM::pz_handle);
  copy_field(DAT_EP_FIELD_RECV_EVD_HANDLE, &DAT_EP_PARAM::recv_evd_handle);
  copy_field(DAT_EP_FIELD_REQUEST_EVD_HANDLE, &DAT_EP_PARAM::request_evd_handle);
  copy_field(DAT_EP_FIELD_CONNECT_EVD_HANDLE, &DAT_EP_PARAM::connect_evd_handle);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_SERVICE_TYPE, &DAT_EP_ATTR::service_type);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_MESSAGE_SIZE, &DAT_EP_ATTR::max_message_size);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE, &DAT_EP_ATTR::max_rdma_size);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_QOS, &DAT_EP_ATTR::qos);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_RECV_COMPLETION_FLAGS, &DAT_EP_ATTR::recv_completion_flags);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_REQUEST_COMPLETION_FLAGS,
                 &DAT_EP_ATTR::request_completion_flags);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, &DAT_EP_ATTR::max_recv_dtos);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_DTOS, &DAT_EP_ATTR::max_request_dtos);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_RECV_IOV, &DAT_EP_ATTR::max_recv_iov);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_IOV, &DAT_EP_ATTR::max_request_iov);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IN, &DAT_EP_ATTR::max_rdma_read_in);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_OUT, &DAT_EP_ATTR::max_rdma_read_out);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_SRQ_SOFT_HW, &DAT_EP_ATTR::srq_soft_hw);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IOV, &DAT_EP_ATTR::max_rdma_read_iov);
  copy_attribute(DAT_EP_FIELD_EP_ATTR_MAX_RDMA_WRITE_IOV, &DAT_EP_ATTR::max_rdma_write_iov);
}

}  // namespace

Result<void> Ep::create(Ia& ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receive_evd,
                        DAT_EVD_HANDLE request_evd, DAT_EVD_HANDLE connect_evd,
                        const DAT_EP_ATTR* attributes, DAT_EP_HANDLE* out) {
  return make(ia, nullptr, {pz, receive_evd, request_evd, connect_evd}, attributes, out);
}

Result<void> Ep::create_with_srq(Ia& ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receive_evd,
                                 DAT_EVD_HANDLE request_evd, DAT_EVD_HANDLE connect_evd,
                                 DAT_SRQ_HANDLE srq, const DAT_EP_ATTR* attributes,
                                 DAT_EP_HANDLE* out) {
  Srq* queue = ia.find<Srq>(srq);
  if (queue == nullptr) return fail(DAT_INVALID_HANDLE, Srq::invalid);
  return make(ia, queue, {pz, receive_evd, request_evd, connect_evd}, attributes, out);
}

Result<void> Ep::make(Ia& ia, Srq* srq, const LinkedHandles& handles, const DAT_EP_ATTR* attributes,
                      DAT_EP_HANDLE* out) {
  if (out == nullptr) return make_argument_error(srq != nullptr ? 8 : 7);
  Ep& ep = ia.make<Ep>(srq);
  bool made = false;
  const ScopeExit undo{[&] {
    if (!made) ia.destroy(ep);
  }};
  auto configured = ep.configure(
      handles, attributes != nullptr ? *attributes : get_default_attributes(ia.limits()));
  if (!configured) return configured;
  made = true;
  *out = ep.handle();
  ia.count(DCNT_IA_EP_CREATE);
  return {};
}

Ep::Ep(Identity identity, Srq* srq)
    : Object{identity},
      EndpointQueues{identity.ia.regions()},
      max_message_size_{identity.ia.limits().message_size},
      srq_{srq} {
  EndpointQueues::handle = handle();
  shared = srq;
  remote_address_.sin6_family = ia().address()->sa_family;
}

Ep::~Ep() {
  count_traffic();
  if (connection_ != nullptr) connection_->abandon();
  datagrams_.reset();
  revoke_own_keys();
  // An SRQ's buffer goes back to the consumer.
  if (shared != nullptr) flush_receives();
}

/// Validates `attributes`, and replaces them with the effective ones.
Result<void> Ep::check_attributes(DAT_EP_ATTR& attributes) const {
  const Limits& limits = ia().limits();
  if (bits_of(attributes.service_type) > ud_service ||
      bits_of(attributes.recv_completion_flags) > known_completion_flags ||
      bits_of(attributes.request_completion_flags) > known_completion_flags ||
      std::min({attributes.max_recv_dtos, attributes.max_request_dtos, attributes.max_recv_iov,
                attributes.max_request_iov, attributes.max_rdma_read_in,
                attributes.max_rdma_read_out}) < 0) {
    return make_argument_error(6);
  }
  if (bits_of(attributes.qos) != DAT_QOS_BEST_EFFORT)
    return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE);
  if (shared != nullptr) attributes.max_recv_dtos = attributes.max_recv_iov = 0;
  if (std::cmp_greater(std::max(attributes.max_recv_dtos, attributes.max_request_dtos),
                       limits.queue_depth) ||
      std::cmp_greater(std::max(attributes.max_recv_iov, attributes.max_request_iov),
                       limits.segments)) {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEP,
                "max_recv_dtos or max_request_dtos is {} and max_recv_iov or max_request_iov is "
                "{}, and the maximums are {} and {}",
                std::max(attributes.max_recv_dtos, attributes.max_request_dtos),
                std::max(attributes.max_recv_iov, attributes.max_request_iov), limits.queue_depth,
                limits.segments);
  }
  if (const uint32_t max_size = ia().stack().get_max_datagram_size();
      attributes.service_type == ud_service && attributes.max_message_size > max_size) {
    return fail(DAT_INVALID_PARAMETER, DAT_INVALID_ARG6,
                "max_message_size is {}, and the maximum for a UD endpoint on this IA is {}",
                attributes.max_message_size, max_size);
  }
  const int requested_segment_count = std::max(attributes.max_request_iov, 1);
  // OFA ignores max_rdma_read_iov and max_rdma_write_iov, so programs leave them uninitialised.
  const int segments =
      std::clamp<int>(std::max({attributes.max_request_iov, attributes.max_rdma_read_iov,
                                attributes.max_rdma_write_iov}),
                      1, limits.segments);
  attributes.max_request_iov = attributes.max_rdma_write_iov = segments;
  attributes.max_rdma_read_iov = std::min<int>(segments, limits.read_segments);
  attributes.max_request_dtos = std::max(attributes.max_request_dtos, 1);
  attributes.max_recv_dtos = std::max(attributes.max_recv_dtos, 1);
  attributes.max_recv_iov = std::max<int>(
      attributes.max_recv_iov, shared != nullptr ? shared->waiting.max_segment_count() : 1);
  attributes.ep_transport_specific_count = attributes.ep_provider_specific_count = 0;
  attributes.ep_transport_specific = attributes.ep_provider_specific = nullptr;
  TransportStack& stack = ia().stack();
  if (attributes.service_type == ud_service || !stack.supports_rc()) return {};
  rc::VerbsResources& device = stack.verbs_stack()->resources();
  auto fits = device.check_send_queue(attributes.max_request_dtos, segments);
  if (fits || requested_segment_count >= segments) return fits;
  // Retry with max_request_iov alone, since the RDMA segment counts are only hints.
  attributes.max_request_iov = attributes.max_rdma_write_iov = requested_segment_count;
  attributes.max_rdma_read_iov = std::min(attributes.max_rdma_read_iov, requested_segment_count);
  return device.check_send_queue(attributes.max_request_dtos, requested_segment_count);
}

/// An RDMA device rounds queue depths up, and programs rely on that: MVAPICH2 can lose count of its
/// receives, and post some 60 more than the 128 that it has requested.
uint32_t Ep::get_extra_receive_count(uint32_t requested_depth) const {
  // A depth that `query` has reported includes them already.
  if (shared != nullptr || requested_depth == receives.depth()) return 0;
  return std::min(std::clamp(requested_depth, 8U, 128U),
                  ia().limits().queue_depth - requested_depth);
}

/// On failure, an endpoint that is already configured is unchanged.
Result<void> Ep::configure(const LinkedHandles& handles, DAT_EP_ATTR attributes) {
  Pz* pz = ia().find<Pz>(handles.pz);
  if (handles.pz != nullptr && pz == nullptr) return fail(DAT_INVALID_HANDLE, Pz::invalid);
  const auto find_evd_with_flag = [&](DAT_EVD_HANDLE given, uint32_t flag) {
    Evd* evd = ia().find<Evd>(given);
    return evd != nullptr && evd->takes(flag) ? evd : nullptr;
  };
  Evd* receive_evd = find_evd_with_flag(handles.receive_evd, DAT_EVD_DTO_FLAG);
  Evd* request_evd = find_evd_with_flag(handles.request_evd, DAT_EVD_DTO_FLAG);
  Evd* connect_evd = find_evd_with_flag(handles.connect_evd, DAT_EVD_CONNECTION_FLAG);
  // dapltest makes endpoints with another IA's EVD, and never connects them.
  const bool is_foreign_evd = Access::get_type(handles.connect_evd) == Evd::type &&
                              ia().find<Evd>(handles.connect_evd) == nullptr;
  if (handles.receive_evd != nullptr && receive_evd == nullptr)
    return fail(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_RECV);
  if (handles.request_evd != nullptr && request_evd == nullptr)
    return fail(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_REQUEST);
  if (handles.connect_evd != nullptr && connect_evd == nullptr && !is_foreign_evd)
    return fail(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CONN);
  if (auto checked = check_attributes(attributes); !checked) return checked;

  const uint32_t extra_count = get_extra_receive_count(attributes.max_recv_dtos);
  attributes.max_recv_dtos += extra_count;

  const bool datagram = attributes.service_type == ud_service;
  if (datagram && pz == nullptr) return fail(DAT_INVALID_HANDLE, Pz::invalid);
  const bool reshaped =
      pz != pz_.get() || datagram != is_datagram() ||
      std::cmp_not_equal(attributes.max_recv_dtos, receives.depth()) ||
      std::cmp_not_equal(attributes.max_recv_iov, receives.max_segment_count()) ||
      std::cmp_not_equal(attributes.max_request_dtos, requests.depth()) ||
      std::cmp_not_equal(attributes.max_request_iov, requests.max_segment_count());
  if (reshaped) {
    if (is_datagram()) {
      return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_PROVIDERCONTROL,
                  "dat_ep_modify cannot change the PZ, service type or queues of a UD endpoint");
    }
    WorkQueue new_requests(attributes.max_request_dtos, attributes.max_request_iov);
    if (!receives.reshape(attributes.max_recv_dtos, attributes.max_recv_iov, extra_count)) {
      return fail(DAT_INVALID_STATE, DAT_NO_SUBTYPE);
    }
    requests = std::move(new_requests);
    last_receive_region = {};
    fast_receive_limit_ = 0;
    pz_ = UseCountRef{pz};
    zone = pz;
  }
  if (datagram && !is_datagram()) {
    auto datagrams = std::make_unique<DatagramService>(*this);
    if (auto opened = datagrams->open(); !opened) return opened;
    datagrams_ = std::move(datagrams);
  }
  receive_evd_ = UseCountRef{receive_evd};
  request_evd_ = UseCountRef{request_evd};
  connect_evd_ = UseCountRef{connect_evd};
  receive_events = receive_evd;
  request_events = request_evd;
  // Programs that know of no watermark leave this 0.
  if (shared != nullptr && attributes.srq_soft_hw > 0 &&
      attributes.srq_soft_hw != attributes_.srq_soft_hw) {
    soft_mark_ = attributes.srq_soft_hw;
  }
  attributes_ = attributes;
  return {};
}

DAT_EP_PARAM Ep::parameters() {
  DAT_EP_PARAM parameters{ia().public_handle(),
                          state_,
                          {ia().address()->sa_family, is_datagram() ? SOCK_DGRAM : SOCK_STREAM, 0},
                          ia().address(),
                          local_qualifier_,
                          reinterpret_cast<DAT_IA_ADDRESS_PTR>(&remote_address_),
                          remote_qualifier_,
                          pz_.handle(),
                          receive_evd_.handle(),
                          request_evd_.handle(),
                          connect_evd_.handle(),
                          srq_.handle(),
                          attributes_};
  if (data_path_.value != nullptr) {
    parameters.ep_attr.ep_provider_specific_count = 1;
    parameters.ep_attr.ep_provider_specific = &data_path_;
  }
  return parameters;
}

Result<void> Ep::query(DAT_EP_PARAM_MASK mask, DAT_EP_PARAM* out) {
  return check_query(mask, DAT_EP_FIELD_ALL, out).transform([&] { *out = parameters(); });
}

Result<void> Ep::modify(DAT_EP_PARAM_MASK mask, const DAT_EP_PARAM* changes) {
  constexpr DAT_EP_PARAM_MASK changeable =
      DAT_EP_FIELD_EP_ATTR_ALL | DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_RECV_EVD_HANDLE |
      DAT_EP_FIELD_REQUEST_EVD_HANDLE | DAT_EP_FIELD_CONNECT_EVD_HANDLE;
  if (auto checked = check_query(mask, changeable, changes); !checked) return checked;
  const bool reserved =
      state_ == DAT_EP_STATE_RESERVED || state_ == DAT_EP_STATE_PASSIVE_CONNECTION_PENDING;
  if (state_ != DAT_EP_STATE_UNCONNECTED && state_ != DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING &&
      (!reserved || (mask & DAT_EP_FIELD_PZ_HANDLE) != 0)) {
    return make_state_error();
  }
  DAT_EP_PARAM requested = parameters();
  copy_masked_fields(requested, *changes, mask);
  return configure({requested.pz_handle, requested.recv_evd_handle, requested.request_evd_handle,
                    requested.connect_evd_handle},
                   requested.ep_attr);
}

Result<void> Ep::get_status(DAT_EP_STATE* state, DAT_BOOLEAN* receives_idle,
                            DAT_BOOLEAN* requests_idle) {
  if (state != nullptr) *state = state_;
  if (receives_idle != nullptr) *receives_idle = receives.empty() ? DAT_TRUE : DAT_FALSE;
  if (requests_idle != nullptr) *requests_idle = requests.empty() ? DAT_TRUE : DAT_FALSE;
  return {};
}

Result<void> Ep::query_receives(DAT_COUNT* buffer_count, DAT_COUNT* span) {
  // Messages complete in order, so the span is the count.
  for (DAT_COUNT* out : {buffer_count, span}) {
    if (out != nullptr) *out = static_cast<DAT_COUNT>(receives.size());
  }
  return {};
}

Result<void> Ep::set_watermarks(DAT_COUNT soft, DAT_COUNT hard) {
  if (soft < DAT_WATERMARK_INFINITE) return make_argument_error(2);
  if (hard < DAT_WATERMARK_INFINITE) return make_argument_error(3);
  attributes_.srq_soft_hw = soft;
  soft_mark_ = soft;
  hard_mark_ = hard;
  set_state(state_);
  if (!check_watermarks() && connection_ != nullptr) connection_->abort_connection();
  return {};
}

bool Ep::check_watermarks() {
  if (receives.size() > soft_mark_) {
    soft_mark_ = UINT32_MAX;
    ia().post_async(watermark_event, handle(), DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT);
  }
  return receives.size() <= hard_mark_;
}

Result<void> Ep::free(LockGuard& guard) {
  if (state_ == DAT_EP_STATE_RESERVED || state_ == DAT_EP_STATE_PASSIVE_CONNECTION_PENDING ||
      state_ == DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING) {
    return make_state_error();
  }
  // A datagram is sent even if its endpoint is freed right after the post. Creating its address
  // handle takes at most a second.
  if (is_datagram()) {
    ia().stack().wait_unlocked(guard, Clock::now() + 1s, [this] {
      if (!requests.empty()) ia().progress().poll();
      return requests.empty();
    });
  }
  ia().count(DCNT_IA_EP_FREE);
  ia().destroy(*this);
  return {};
}

}  // namespace dapple
