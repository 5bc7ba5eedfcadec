#include "fixture.h"

#include <arpa/inet.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <format>
#include <stdexcept>
#include <thread>

namespace conformance {
namespace {

std::string format_hex(uint64_t value) { return std::format("{:#x}", value); }

std::string format_result(DAT_RETURN result) {
  const char* type = "an unknown code";
  const char* subtype = "";
  dat_strerror(DAT_GET_TYPE(result), &type, &subtype);
  return std::string{type} + " (" + format_hex(result) + ")";
}

void add_failure(const std::string& message, CallSite call_site) {
  ADD_FAILURE_AT(call_site.file_name(), call_site.line()) << message;
}

std::string make_string(const void* data, DAT_COUNT size) {
  return size == 0 ? std::string{} : std::string(static_cast<const char*>(data), size);
}

DAT_DTO_COMPLETION_STATUS get_completion_status(const DAT_EVENT& event, uint64_t id,
                                                CallSite call_site) {
  if (get_event_number(event) != DAT_DTO_COMPLETION_EVENT &&
      get_event_number(event) != DAT_IB_DTO_EVENT) {
    fail_test("expected a completion, got event " + format_hex(get_event_number(event)), call_site);
  }
  const auto& dto = get_dto_data(event);
  if (dto.user_cookie.as_64 != id) {
    fail_test("expected operation " + std::to_string(id) + " to complete, got " +
                  std::to_string(dto.user_cookie.as_64) + " with status " +
                  std::to_string(dto.status),
              call_site);
  }
  return dto.status;
}

void expect_ended(const Endpoint& endpoint, const DAT_EVENT& event, CallSite call_site) {
  if (get_connection_data(event).ep_handle != endpoint.handle)
    add_failure("the event's ep_handle is that of another EP", call_site);
  if (endpoint.get_state(call_site) != DAT_EP_STATE_DISCONNECTED)
    add_failure("the EP's state is not DAT_EP_STATE_DISCONNECTED", call_site);
  endpoint.events.expect_no_event(call_site);
}

}  // namespace

void fail_test(const std::string& message, CallSite call_site) {
  throw std::runtime_error{std::string{call_site.file_name()} + ":" +
                           std::to_string(call_site.line()) + ": " + message};
}

void skip_if_device_lacks(const std::string& feature) {
  const char* features = std::getenv("DAPPLE_TEST_LACKS");
  if (features == nullptr || !(" " + std::string{features} + " ").contains(" " + feature + " "))
    return;
  [&] { GTEST_SKIP() << "the device lacks " << feature; }();
  // GoogleTest treats this as a result that is already recorded, and leaves the test.
  throw testing::AssertionException{{testing::TestPartResult::kSkip, __FILE__, __LINE__, ""}};
}

void assert_success(DAT_RETURN result, CallSite call_site) {
  if (result != DAT_SUCCESS) fail_test("the call returned " + format_result(result), call_site);
}

void expect_error(DAT_RETURN_TYPE type, DAT_RETURN result, CallSite call_site) {
  if (DAT_GET_TYPE(result) == type) return;
  add_failure("expected " + format_result(type) + ", got " + format_result(result), call_site);
}

void wait_until(const std::function<bool()>& condition, CallSite call_site) {
  const auto deadline = std::chrono::steady_clock::now() + test_timeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline)
      fail_test("the condition was still false after the test timeout", call_site);
    std::this_thread::yield();
  }
}

void expect_idle_cpu(double fraction, CallSite call_site) {
  const auto is_idle = [fraction] {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(500ms);
    return double(std::clock() - before) / CLOCKS_PER_SEC / 0.5 < fraction;
  };
  wait_until(is_idle, call_site);
}

char* get_entry_name() { return std::getenv("DAPPLE_TEST_ENTRY"); }

int select_size(int full, int small) {
  const char* setting = std::getenv("DAPPLE_TEST_SMALL");
  return setting != nullptr && *setting != '\0' ? small : full;
}

DAT_CONN_QUAL allocate_qualifier() {
  static std::atomic<DAT_CONN_QUAL> next{21000};
  return next++;
}

std::string find_named_value(const DAT_NAMED_ATTR* list, DAT_COUNT count, std::string_view name) {
  for (DAT_COUNT i = 0; i < count; ++i) {
    if (list[i].name == name) return list[i].value;
  }
  return {};
}

DAT_IB_EXTENSION_EVENT_DATA get_extension_data(const DAT_EVENT& event) {
  DAT_IB_EXTENSION_EVENT_DATA data{};
  std::memcpy(&data, event.event_extension_data, sizeof data);
  return data;
}

std::string get_private_data(const DAT_EVENT& event) {
  return make_string(get_connection_data(event).private_data,
                     get_connection_data(event).private_data_size);
}

std::string get_private_data(DAT_CR_HANDLE request) {
  const DAT_CR_PARAM param = query_request(request);
  return make_string(param.private_data, param.private_data_size);
}

DAT_CR_PARAM query_request(DAT_CR_HANDLE request, CallSite call_site) {
  DAT_CR_PARAM param{};
  assert_success(dat_cr_query(request, DAT_CR_FIELD_ALL, &param), call_site);
  return param;
}

ScopedFdLimit::ScopedFdLimit(rlim_t count) {
  getrlimit(RLIMIT_NOFILE, &before_);
  const rlimit lower{count, before_.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &lower) != 0) fail_test("setrlimit(RLIMIT_NOFILE) failed");
}

OutputCapture::OutputCapture(int descriptor) : descriptor_{descriptor}, original_{dup(descriptor)} {
  std::fflush(nullptr);
  const int file = memfd_create("capture", MFD_CLOEXEC);
  if (original_ < 0 || dup2(file, descriptor) < 0) fail_test("cannot capture output");
  close(file);
}

std::string OutputCapture::finish() const {
  std::fflush(nullptr);
  std::string text(lseek(descriptor_, 0, SEEK_END), '\0');
  const bool is_complete = pread(descriptor_, text.data(), text.size(), 0) == std::ssize(text);
  dup2(original_, descriptor_);
  close(original_);
  if (!is_complete) fail_test("cannot read the captured output");
  return text;
}

Address Address::from_sockaddr(const sockaddr* address) {
  Address copy;
  std::memcpy(&copy.raw, address,
              address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  return copy;
}

bool Address::is_same_ia(const sockaddr* other) const {
  return other != nullptr && std::memcmp(&raw, other, 8) == 0;
}

DAT_EVD_PARAM Evd::query(CallSite call_site) const {
  DAT_EVD_PARAM param{};
  assert_success(dat_evd_query(handle, DAT_EVD_FIELD_ALL, &param), call_site);
  return param;
}

DAT_EVENT Evd::wait_for_event(CallSite call_site) const {
  DAT_EVENT event{};
  DAT_COUNT more = 0;
  assert_success(dat_evd_wait(handle, test_timeout_us, 1, &event, &more), call_site);
  if (event.evd_handle != handle) fail_test("the event names another EVD", call_site);
  return event;
}

DAT_EVENT Evd::expect(int number, CallSite call_site) const {
  const DAT_EVENT event = wait_for_event(call_site);
  if (get_event_number(event) != number) {
    fail_test(
        "expected event " + format_hex(number) + ", got " + format_hex(get_event_number(event)),
        call_site);
  }
  return event;
}

DAT_EVENT Evd::expect_completion(uint64_t id, int status, CallSite call_site) const {
  const DAT_EVENT event = wait_for_event(call_site);
  if (const int actual = get_completion_status(event, id, call_site); actual != status) {
    fail_test("expected status " + std::to_string(status) + ", got " + std::to_string(actual),
              call_site);
  }
  return event;
}

DAT_DTO_COMPLETION_STATUS Evd::expect_failure(uint64_t id, CallSite call_site) const {
  const auto status = get_completion_status(wait_for_event(call_site), id, call_site);
  if (status == DAT_DTO_SUCCESS) fail_test("the operation succeeded", call_site);
  return status;
}

void Evd::expect_no_event(CallSite call_site) const {
  DAT_EVENT event{};
  DAT_COUNT more = 0;
  const DAT_RETURN result = dat_evd_wait(handle, no_event_timeout_us, 1, &event, &more);
  if (result == DAT_SUCCESS)
    fail_test("unexpected event " + format_hex(get_event_number(event)), call_site);
  expect_error(DAT_TIMEOUT_EXPIRED, result, call_site);
}

void Evd::post(void* pointer, CallSite call_site) const {
  DAT_EVENT event{};
  event.event_number = DAT_SOFTWARE_EVENT;
  event.event_data.software_event_data.pointer = pointer;
  assert_success(dat_evd_post_se(handle, &event), call_site);
}

void Evd::wait_until_has_waiter(CallSite call_site) const {
  DAT_EVENT event{};
  wait_until([&] { return DAT_GET_TYPE(dat_evd_dequeue(handle, &event)) == DAT_INVALID_STATE; },
             call_site);
}

DAT_LMR_TRIPLET Region::local(size_t offset, size_t length) const {
  return {reinterpret_cast<DAT_VADDR>(bytes) + offset,
          DAT_SEG_LENGTH(length == to_end ? size - offset : length), lmr_context};
}

DAT_RMR_TRIPLET Region::remote(size_t offset, size_t length) const {
  const DAT_LMR_TRIPLET part = local(offset, length);
  return {part.virtual_address, part.segment_length, rmr_context};
}

std::string_view Region::view(size_t offset, size_t length) const {
  return std::string_view{bytes, size}.substr(offset, length);
}

const Region& Region::fill(uint32_t seed) const {
  for (size_t i = 0; i < size; ++i) {
    seed = seed * 1664525 + 1013904223;
    bytes[i] = char(seed >> 24 | 1);
  }
  return *this;
}

void expect_equal_bytes(std::string_view actual, std::string_view expected, CallSite call_site) {
  if (actual == expected) return;
  const auto offset = std::ranges::mismatch(actual, expected).in1 - actual.begin();
  fail_test("bytes differ at " + std::to_string(offset) + " of " + std::to_string(expected.size()),
            call_site);
}

void expect_zero_bytes(std::string_view bytes, CallSite call_site) {
  expect_equal_bytes(bytes, std::string(bytes.size(), '\0'), call_site);
}

DAT_EP_PARAM Endpoint::query(CallSite call_site) const {
  DAT_EP_PARAM param{};
  assert_success(dat_ep_query(handle, DAT_EP_FIELD_ALL, &param), call_site);
  return param;
}

DAT_EP_STATE Endpoint::get_state(CallSite call_site) const {
  DAT_EP_STATE state{};
  assert_success(dat_ep_get_status(handle, &state, nullptr, nullptr), call_site);
  return state;
}

std::string Endpoint::get_data_path() const {
  const DAT_EP_ATTR attributes = query().ep_attr;
  return find_named_value(attributes.ep_provider_specific, attributes.ep_provider_specific_count,
                          DAPPLE_ATTR_DATA_PATH);
}

bool Endpoint::is_offloaded() const {
  const std::string path = get_data_path();
  return path != "shm" && path != "udp" && path != "rud";
}

void Endpoint::connect(const Address& address, DAT_CONN_QUAL qualifier, std::string data,
                       DAT_TIMEOUT timeout, CallSite call_site) const {
  assert_success(dat_ep_connect(handle, address, qualifier, timeout, DAT_COUNT(data.size()),
                                data.data(), DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG),
                 call_site);
}

void Endpoint::accept(DAT_CR_HANDLE request, std::string data, CallSite call_site) const {
  assert_success(dat_cr_accept(request, handle, DAT_COUNT(data.size()), data.data()), call_site);
}

void Endpoint::receive(DAT_LMR_TRIPLET into, uint64_t id, CallSite call_site) const {
  assert_success(dat_ep_post_recv(handle, 1, &into, make_cookie(id), DAT_COMPLETION_DEFAULT_FLAG),
                 call_site);
}

void Endpoint::send(DAT_LMR_TRIPLET from, uint64_t id, int flags, CallSite call_site) const {
  assert_success(dat_ep_post_send(handle, 1, &from, make_cookie(id), to_completion_flags(flags)),
                 call_site);
}

void Endpoint::write(DAT_LMR_TRIPLET from, DAT_RMR_TRIPLET to, uint64_t id, int flags,
                     CallSite call_site) const {
  assert_success(
      dat_ep_post_rdma_write(handle, 1, &from, make_cookie(id), &to, to_completion_flags(flags)),
      call_site);
}

void Endpoint::read(DAT_LMR_TRIPLET into, DAT_RMR_TRIPLET from, uint64_t id,
                    CallSite call_site) const {
  assert_success(
      dat_ep_post_rdma_read(handle, 1, &into, make_cookie(id), &from, DAT_COMPLETION_DEFAULT_FLAG),
      call_site);
}

void Endpoint::expect_final_event(int number, CallSite call_site) const {
  expect_ended(*this, events.expect(number, call_site), call_site);
}

void Endpoint::expect_broken_or_disconnected(CallSite call_site) const {
  const DAT_EVENT event = events.wait_for_event(call_site);
  if (get_event_number(event) != DAT_CONNECTION_EVENT_BROKEN &&
      get_event_number(event) != DAT_CONNECTION_EVENT_DISCONNECTED) {
    fail_test("expected the connection to end, got event " + format_hex(get_event_number(event)),
              call_site);
  }
  expect_ended(*this, event, call_site);
}

DAT_CR_HANDLE Listener::wait_for_request(CallSite call_site) const {
  return get_arrival_data(arrivals.expect(DAT_CONNECTION_REQUEST_EVENT, call_site)).cr_handle;
}

DAT_EP_ATTR make_default_attributes() {
  DAT_EP_ATTR attributes{};
  attributes.max_message_size = attributes.max_rdma_size = 8 * mib;
  attributes.max_recv_dtos = attributes.max_request_dtos = 64;
  attributes.max_recv_iov = attributes.max_request_iov = 4;
  attributes.max_rdma_read_iov = attributes.max_rdma_write_iov = 4;
  attributes.max_rdma_read_in = attributes.max_rdma_read_out = 4;
  attributes.srq_soft_hw = DAT_HW_DEFAULT;
  return attributes;
}

DAT_EP_ATTR make_datagram_attributes(size_t max_size) {
  DAT_EP_ATTR attributes = make_default_attributes();
  attributes.service_type = DAT_SERVICE_TYPE(DAT_IB_SERVICE_TYPE_UD);
  attributes.max_message_size = max_size;
  attributes.max_rdma_size = 0;
  attributes.max_rdma_read_in = attributes.max_rdma_read_out = 0;
  return attributes;
}

Adapter::Adapter(CallSite call_site) {
  assert_success(dat_ia_open(get_entry_name(), 8, &async.handle, &ia), call_site);
  assert_success(
      dat_ia_query(ia, nullptr, DAT_IA_FIELD_ALL, &limits, DAT_PROVIDER_FIELD_ALL, &provider),
      call_site);
  address = Address::from_sockaddr(limits.ia_address_ptr);
  pz = create_pz(call_site);
}

Adapter::~Adapter() {
  if (ia != nullptr) expect_error(DAT_SUCCESS, close());
}

DAT_RETURN Adapter::close(DAT_CLOSE_FLAGS flags) {
  const DAT_RETURN result = dat_ia_close(ia, flags);
  if (result == DAT_SUCCESS) ia = nullptr;
  return result;
}

DAT_PZ_HANDLE Adapter::create_pz(CallSite call_site) const {
  DAT_PZ_HANDLE created{};
  assert_success(dat_pz_create(ia, &created), call_site);
  return created;
}

Evd Adapter::create_evd(int flags, int length, DAT_CNO_HANDLE cno, CallSite call_site) const {
  Evd created;
  assert_success(dat_evd_create(ia, length, cno, DAT_EVD_FLAGS(flags), &created.handle), call_site);
  return created;
}

Endpoint Adapter::create_endpoint(const DAT_EP_ATTR& attributes, CallSite call_site) const {
  return create_endpoint_like({.receives = create_evd(DAT_EVD_DTO_FLAG),
                               .requests = create_evd(DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG),
                               .events = create_evd(DAT_EVD_CONNECTION_FLAG)},
                              attributes, call_site);
}

Endpoint Adapter::create_endpoint_like(Endpoint prototype, const DAT_EP_ATTR& attributes,
                                       CallSite call_site) const {
  assert_success(dat_ep_create(ia, pz, prototype.receives, prototype.requests, prototype.events,
                               &attributes, &prototype.handle),
                 call_site);
  return prototype;
}

Listener Adapter::listen(DAT_CONN_QUAL qualifier, DAT_PSP_FLAGS flags, int backlog,
                         CallSite call_site) const {
  Listener created{nullptr, create_evd(DAT_EVD_CR_FLAG, backlog), address, qualifier};
  assert_success(dat_psp_create(ia, qualifier, created.arrivals, flags, &created.handle),
                 call_site);
  return created;
}

char* Adapter::map_pages(size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail_test("mmap failed");
  return mappings_.emplace_back(static_cast<char*>(start), [size](char* at) { munmap(at, size); })
      .get();
}

Region Adapter::allocate_region(size_t size, int access_flags, CallSite call_site) {
  return register_memory(map_pages(size), size, access_flags, pz, call_site);
}

Region Adapter::register_memory(char* bytes, size_t size, int access_flags, DAT_PZ_HANDLE region_pz,
                                CallSite call_site) const {
  Region created{.bytes = bytes, .size = size};
  assert_success(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, {.for_va = bytes}, size,
                                region_pz != nullptr ? region_pz : pz,
                                DAT_MEM_PRIV_FLAGS(access_flags), DAT_VA_TYPE_VA, &created.lmr,
                                &created.lmr_context, &created.rmr_context, nullptr, nullptr),
                 call_site);
  return created;
}

Address Adapter::get_ip_address(uint16_t port) const {
  sockaddr_in plain{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  if (address.raw.sin6_family == AF_INET) {
    plain.sin_addr.s_addr = address.raw.sin6_flowinfo;  // The same four bytes.
  } else if (IN6_IS_ADDR_V4MAPPED(&address.raw.sin6_addr)) {
    plain.sin_addr.s_addr = address.raw.sin6_addr.s6_addr32[3];
  } else if (const char* configured_ip = std::getenv("DAPPLE_TEST_IP")) {
    inet_pton(AF_INET, configured_ip, &plain.sin_addr);
  }
  return Address::from_sockaddr(reinterpret_cast<sockaddr*>(&plain));
}

size_t Adapter::get_max_datagram_size() const {
  return std::stoul(get_named_attribute("DAT_IB_TRANSPORT_MTU"));
}

std::string Adapter::get_named_attribute(std::string_view name) const {
  return find_named_value(provider.provider_specific_attr, provider.num_provider_specific_attr,
                          name);
}

uint64_t Adapter::get_counter(std::string_view name, CallSite call_site) const {
  int count = 0;
  assert_success(dapple_query_counters(ia, nullptr, 0, &count), call_site);
  std::vector<DAPPLE_COUNTER> counters(count);
  assert_success(dapple_query_counters(ia, counters.data(), count, &count), call_site);
  for (const auto& each : counters) {
    if (each.name == name) return each.value;
  }
  fail_test("no counter is named " + std::string{name}, call_site);
}

void accept_connection(const Listener& listener, const Endpoint& active, const Endpoint& passive,
                       CallSite call_site) {
  passive.accept(listener.wait_for_request(call_site), {}, call_site);
  active.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED, call_site);
  passive.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED, call_site);
}

void expect_message_delivered(const Endpoint& from, const Endpoint& to, CallSite call_site) {
  constexpr uint64_t probe_cookie = 999'999;
  assert_success(
      dat_ep_post_recv(to, 0, nullptr, make_cookie(probe_cookie), DAT_COMPLETION_DEFAULT_FLAG),
      call_site);
  assert_success(
      dat_ep_post_send(from, 0, nullptr, make_cookie(probe_cookie), DAT_COMPLETION_DEFAULT_FLAG),
      call_site);
  if (get_dto_data(to.receives.expect_completion(probe_cookie, DAT_DTO_SUCCESS, call_site))
          .ep_handle != to.handle) {
    fail_test("another EP got the message", call_site);
  }
  from.requests.expect_completion(probe_cookie, DAT_DTO_SUCCESS, call_site);
}

void TwoAdapters::connect_pair(const Endpoint& active, const Endpoint& passive,
                               CallSite call_site) const {
  active.connect(listener.address, listener.qualifier, {}, test_timeout_us, call_site);
  accept_connection(listener, active, passive, call_site);
}

Connected::Connected() { connect_pair(client_ep, server_ep); }

}  // namespace conformance
