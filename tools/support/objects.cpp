#include "tools/support/objects.h"

#include <algorithm>
#include <cstring>

namespace dapple::tool {
namespace {

constexpr std::size_t page_size = 4096;

DAT_RETURN close_ia(DAT_IA_HANDLE ia) { return dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG); }

std::uint8_t* allocate_pages(std::size_t size) {
  size = (size / page_size + 1) * page_size;
  void* memory = std::aligned_alloc(page_size, size);
  if (memory == nullptr) fail("cannot allocate {} bytes", size);
  return static_cast<std::uint8_t*>(std::memset(memory, 0, size));
}

// DAT declares its inputs without const.
void* cast_away_const(ConstBytes data) { return const_cast<std::uint8_t*>(data.data()); }

}  // namespace

Handle open_ia(std::string provider) {
  DAT_EVD_HANDLE async_evd = nullptr;
  DAT_IA_HANDLE ia = nullptr;
  const DAT_RETURN code = dat_ia_open(provider.data(), 8, &async_evd, &ia);
  if (code != DAT_SUCCESS) {
    fail("cannot open provider '{}': {}; name a dat.conf entry with -P, or run dapple-info --check",
         provider, format_return_code(code));
  }
  return {ia, {close_ia, "the IA"}};
}

Adapter::Adapter(const std::string& provider) : provider_{provider}, ia_{open_ia(provider)} {
  DAT_PROVIDER_ATTR details{};
  check(
      dat_ia_query(ia(), nullptr, DAT_IA_FIELD_ALL, &attributes_, DAT_PROVIDER_FIELD_ALL, &details),
      "dat_ia_query");
  named_attributes_ = {details.provider_specific_attr,
                       static_cast<std::size_t>(details.num_provider_specific_attr)};
  DAT_PZ_HANDLE pz = nullptr;
  check(dat_pz_create(ia(), &pz), "dat_pz_create");
  pz_ = {pz, {dat_pz_free, "the protection zone"}};
}

bool Adapter::has_extensions() const { return attributes_.extension_supported == DAT_EXTENSION_IB; }

std::string_view Adapter::get_named_attribute(std::string_view name) const {
  const auto found = std::ranges::find(named_attributes_, name, &DAT_NAMED_ATTR::name);
  return found == named_attributes_.end() ? "" : found->value;
}

Handle Adapter::make_cno() const {
  DAT_CNO_HANDLE cno = nullptr;
  check(dat_cno_create(ia(), DAT_OS_WAIT_PROXY_AGENT{}, &cno), "dat_cno_create");
  return {cno, {dat_cno_free, "a CNO"}};
}

Handle Adapter::make_srq(int receives, int segments) const {
  DAT_SRQ_ATTR config{receives, segments, DAT_SRQ_LW_DEFAULT};
  DAT_SRQ_HANDLE srq = nullptr;
  check(dat_srq_create(ia(), pz(), &config, &srq), "dat_srq_create");
  return {srq, {dat_srq_free, "an SRQ"}};
}

Registration::Registration(const Adapter& adapter, Bytes memory) {
  const int atomic = adapter.has_extensions() ? DAT_IB_MEM_PRIV_REMOTE_ATOMIC : 0;
  DAT_REGION_DESCRIPTION region{};
  region.for_va = memory.data();
  DAT_LMR_HANDLE handle = nullptr;
  check(dat_lmr_create(adapter.ia(), DAT_MEM_TYPE_VIRTUAL, region,
                       std::max<std::size_t>(memory.size(), 1), adapter.pz(),
                       static_cast<DAT_MEM_PRIV_FLAGS>(DAT_MEM_PRIV_ALL_FLAG | atomic),
                       DAT_VA_TYPE_VA, &handle, &local_key, &remote_key, nullptr, nullptr),
        "dat_lmr_create");
  lmr = {handle, {dat_lmr_free, "a memory region"}};
}

Buffer::Buffer(const Adapter& adapter, std::size_t size)
    : size_{size}, memory_{allocate_pages(size), std::free}, registration_{adapter, bytes()} {}

DAT_IB_EXTENSION_EVENT_DATA get_extension_data(const DAT_EVENT& event) {
  DAT_IB_EXTENSION_EVENT_DATA data;
  static_assert(sizeof data <= sizeof event.event_extension_data);
  std::memcpy(&data, event.event_extension_data, sizeof data);
  return data;
}

EventQueue::EventQueue(const Adapter& adapter, int length, DAT_EVD_FLAGS kind, WaitMode wait_mode,
                       DAT_CNO_HANDLE cno)
    : wait_mode_{wait_mode}, cno_{cno} {
  DAT_EVD_HANDLE evd = nullptr;
  check(dat_evd_create(adapter.ia(), length, cno, kind, &evd), "dat_evd_create");
  evd_ = {evd, {dat_evd_free, "an EVD"}};
}

void EventQueue::block_for_event(DAT_EVENT& event) const {
  if (wait_mode_ == WaitMode::evd) {
    DAT_COUNT remaining_count = 0;
    return check(dat_evd_wait(get(), DAT_TIMEOUT_INFINITE, 1, &event, &remaining_count),
                 "dat_evd_wait");
  }
  // A CNO's trigger is only a hint, and OFA's providers can lose one.
  constexpr DAT_TIMEOUT recheck_interval_us = 1'000'000;
  while (!try_dequeue(event)) {
    DAT_EVD_HANDLE triggered = nullptr;
    const DAT_RETURN code = dat_cno_wait(cno_, recheck_interval_us, &triggered);
    if (DAT_GET_TYPE(code) != DAT_QUEUE_EMPTY && DAT_GET_TYPE(code) != DAT_TIMEOUT_EXPIRED) {
      check(code, "dat_cno_wait");
    }
  }
}

DAT_EVENT EventQueue::expect(int event_number) const {
  DAT_EVENT event{};
  wait(event);
  require_event(event, event_number);
  return event;
}

DAT_EVENT EventQueue::expect_transfer(const char* operation, std::uint64_t cookie_value,
                                      std::size_t length, int event_number) const {
  DAT_EVENT event{};
  wait(event);
  const auto& data = get_completion(event, operation);
  require_event(event, event_number);
  if (data.user_cookie.as_64 != cookie_value) {
    fail("{} completed with cookie {} instead of {}", operation, data.user_cookie.as_64,
         cookie_value);
  }
  if (data.transfered_length != length) {
    fail("{} moved {} bytes instead of {}; do both sides have the same options?", operation,
         data.transfered_length, length);
  }
  return event;
}

void require_event(const DAT_EVENT& event, int event_number) {
  const int actual = event.event_number;
  if (actual != event_number) {
    fail("got {} instead of {}", get_event_name(actual), get_event_name(event_number));
  }
}

ConstBytes get_private_data(const DAT_EVENT& event) {
  const auto& data = event.event_data.connect_event_data;
  return {static_cast<const std::uint8_t*>(data.private_data),
          static_cast<std::size_t>(data.private_data_size)};
}

Listener::Listener(const Adapter& adapter, const EventQueue& requests,
                   DAT_CONN_QUAL requested_qualifier)
    : qualifier{requested_qualifier} {
  DAT_PSP_HANDLE handle = nullptr;
  check(requested_qualifier == 0 ? dat_psp_create_any(adapter.ia(), &qualifier, requests.get(),
                                                      DAT_PSP_CONSUMER_FLAG, &handle)
                                 : dat_psp_create(adapter.ia(), requested_qualifier, requests.get(),
                                                  DAT_PSP_CONSUMER_FLAG, &handle),
        "dat_psp_create");
  psp = {handle, {dat_psp_free, "a listener"}};
}

ConnectionRequest::ConnectionRequest(const DAT_EVENT& event, bool datagram)
    : handle{event.event_data.cr_arrival_event_data.cr_handle} {
  require_event(event, get_request_event_number(datagram));
  DAT_CR_PARAM details{};
  check(dat_cr_query(handle, DAT_CR_FIELD_ALL, &details), "dat_cr_query");
  from = Address{details.remote_ia_address_ptr};
  const auto* bytes = static_cast<const std::uint8_t*>(details.private_data);
  data.assign(bytes, bytes + details.private_data_size);
}

Endpoint::Endpoint(const Adapter& adapter, const EventQueue& receives, const EventQueue& requests,
                   const EventQueue& connections, const EndpointConfig& config) {
  DAT_EP_ATTR attributes{};
  attributes.max_message_size = static_cast<DAT_SEG_LENGTH>(config.message_size);
  attributes.max_recv_dtos = config.receives;
  attributes.max_request_dtos = config.requests;
  attributes.max_recv_iov = attributes.max_request_iov = config.segments;
  if (config.datagram) {
    attributes.service_type = static_cast<DAT_SERVICE_TYPE>(DAT_IB_SERVICE_TYPE_UD);
  } else {
    attributes.max_rdma_size = attributes.max_message_size;
    attributes.max_rdma_read_iov = attributes.max_rdma_write_iov = config.segments;
    attributes.max_rdma_read_in =
        std::min(config.reads, adapter.attributes().max_rdma_read_per_ep_in);
    attributes.max_rdma_read_out =
        std::min(config.reads, adapter.attributes().max_rdma_read_per_ep_out);
  }
  DAT_EP_HANDLE ep = nullptr;
  check(config.srq != nullptr
            ? dat_ep_create_with_srq(adapter.ia(), adapter.pz(), receives.get(), requests.get(),
                                     connections.get(), config.srq, &attributes, &ep)
            : dat_ep_create(adapter.ia(), adapter.pz(), receives.get(), requests.get(),
                            connections.get(), &attributes, &ep),
        "dat_ep_create");
  ep_ = {ep, {dat_ep_free, "an endpoint"}};
}

void Endpoint::connect(Address remote, DAT_CONN_QUAL qualifier, ConstBytes data) const {
  check(dat_ep_connect(get(), remote.get(), qualifier, DAT_TIMEOUT_INFINITE,
                       static_cast<DAT_COUNT>(data.size()), cast_away_const(data),
                       DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG),
        "dat_ep_connect");
}

void Endpoint::accept(const ConnectionRequest& request, ConstBytes data) const {
  check(dat_cr_accept(request.handle, get(), static_cast<DAT_COUNT>(data.size()),
                      cast_away_const(data)),
        "dat_cr_accept");
}

void Endpoint::disconnect() const {
  check(dat_ep_disconnect(get(), DAT_CLOSE_ABRUPT_FLAG), "dat_ep_disconnect");
}

void Endpoint::receive(DAT_LMR_TRIPLET local, std::uint64_t id) const {
  check(dat_ep_post_recv(get(), 1, &local, make_cookie(id), DAT_COMPLETION_DEFAULT_FLAG),
        "dat_ep_post_recv");
}

void Endpoint::send(DAT_LMR_TRIPLET local, std::uint64_t id) const {
  check(dat_ep_post_send(get(), local.segment_length == 0 ? 0 : 1, &local, make_cookie(id),
                         DAT_COMPLETION_DEFAULT_FLAG),
        "dat_ep_post_send");
}

void Endpoint::send_datagram(DAT_LMR_TRIPLET local, DAT_IB_ADDR_HANDLE& to,
                             std::uint64_t id) const {
  check(dat_ib_post_send_ud(get(), local.segment_length == 0 ? 0 : 1, &local, &to, make_cookie(id),
                            DAT_COMPLETION_DEFAULT_FLAG),
        "dat_ib_post_send_ud");
}

void Endpoint::read(DAT_LMR_TRIPLET local, DAT_RMR_TRIPLET remote, std::uint64_t id) const {
  check(dat_ep_post_rdma_read(get(), 1, &local, make_cookie(id), &remote,
                              DAT_COMPLETION_DEFAULT_FLAG),
        "dat_ep_post_rdma_read");
}

void Endpoint::write(DAT_LMR_TRIPLET local, DAT_RMR_TRIPLET remote, std::uint64_t id,
                     DAT_COMPLETION_FLAGS flags, std::optional<std::uint32_t> immediate) const {
  check(immediate ? dat_ib_post_rdma_write_immed(get(), 1, &local, make_cookie(id), &remote,
                                                 *immediate, flags)
                  : dat_ep_post_rdma_write(get(), 1, &local, make_cookie(id), &remote, flags),
        "posting an RDMA write");
}

}  // namespace dapple::tool
