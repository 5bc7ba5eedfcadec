// A program in the DAT 1.2 dialect, built twice: with Dapple's <dat/udat.h> on libdat2, and with
// the 1.2 layouts on libdat.so.1. It compiles against the real 1.2 headers too.
// Usage: dat1-consumer ENTRY SCENARIO
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <dat/udat.h>

#define CHECK(condition) check_equal(#condition, __LINE__, (condition) != 0, 1)
#define ASSERT_EQUAL(actual, expected) \
  check_equal(#actual, __LINE__, (uint64_t)(actual), (uint64_t)(expected))
#define ASSERT_SUCCESS(call) check_equal(#call, __LINE__, call, DAT_SUCCESS)

// Declares an output between canaries: most DAT 2.0 structures would overrun their 1.2 forms.
#define OUTPUT(type, name) \
  struct {                 \
    type value;            \
    uint64_t canary;       \
  }(name) = {.canary = CANARY}
#define ASSERT_CANARY(name) ASSERT_EQUAL((name).canary, CANARY)
#define CANARY UINT64_C(0x0123456789ABCDEF)

enum { TIMEOUT_US = 20000000, SIZE = 4096 };

static char* entry;
static DAT_IA_HANDLE ia;
static DAT_PZ_HANDLE pz;
static DAT_EVD_HANDLE receives, requests, active_events, passive_events;
static DAT_EP_HANDLE active, passive;
static DAT_LMR_HANDLE lmr;
static DAT_LMR_CONTEXT lmr_context;
static DAT_RMR_CONTEXT rmr_context;
static char memory[SIZE] = "0123456789";
static const DAT_DTO_COOKIE cookie = {.as_64 = CANARY};

static void check_equal(const char* label, int line, uint64_t actual, uint64_t expected) {
  if (actual == expected) return;
  fprintf(stderr, "line %d: %s is %#llx, not %#llx\n", line, label, (unsigned long long)actual,
          (unsigned long long)expected);
  exit(1);
}

static DAT_EVD_HANDLE create_evd(DAT_EVD_FLAGS flags) {
  DAT_EVD_HANDLE evd = DAT_HANDLE_NULL;
  ASSERT_SUCCESS(dat_evd_create(ia, 16, DAT_HANDLE_NULL, flags, &evd));
  return evd;
}

static void open_adapter(void) {
  DAT_EVD_HANDLE async_evd = DAT_HANDLE_NULL;
  ASSERT_SUCCESS(dat_ia_open(entry, 8, &async_evd, &ia));
  ASSERT_SUCCESS(dat_pz_create(ia, &pz));
  receives = create_evd(DAT_EVD_DTO_FLAG);
  requests = create_evd(DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG);
  active_events = create_evd(DAT_EVD_CONNECTION_FLAG);
  passive_events = create_evd(DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG);
  ASSERT_SUCCESS(dat_ep_create(ia, pz, receives, requests, active_events, nullptr, &active));
  ASSERT_SUCCESS(dat_ep_create(ia, pz, receives, requests, passive_events, nullptr, &passive));
  const DAT_REGION_DESCRIPTION region = {.for_va = memory};
  ASSERT_SUCCESS(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, region, (DAT_VLEN)SIZE, pz,
                                DAT_MEM_PRIV_ALL_FLAG, &lmr, &lmr_context, &rmr_context, nullptr,
                                nullptr));
}

static DAT_EVENT wait_for_event(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER number) {
  OUTPUT(DAT_EVENT, event);
  DAT_COUNT remaining_count = 0;
  ASSERT_SUCCESS(dat_evd_wait(evd, TIMEOUT_US, 1, &event.value, &remaining_count));
  ASSERT_CANARY(event);
  ASSERT_EQUAL(event.value.event_number, number);
  ASSERT_EQUAL(event.value.evd_handle, evd);
  return event.value;
}

static DAT_VLEN wait_for_completion(DAT_EVD_HANDLE evd, DAT_EP_HANDLE ep) {
  const DAT_EVENT event = wait_for_event(evd, DAT_DTO_COMPLETION_EVENT);
  ASSERT_EQUAL(event.event_data.dto_completion_event_data.status, DAT_DTO_SUCCESS);
  ASSERT_EQUAL(event.event_data.dto_completion_event_data.ep_handle, ep);
  ASSERT_EQUAL(event.event_data.dto_completion_event_data.user_cookie.as_64, CANARY);
  return event.event_data.dto_completion_event_data.transfered_length;
}

static DAT_CR_HANDLE request_connection(void) {
  DAT_IA_ATTR attr;
  DAT_CONN_QUAL qualifier = 0;
  DAT_PSP_HANDLE psp = DAT_HANDLE_NULL;
  ASSERT_SUCCESS(
      dat_ia_query(ia, nullptr, DAT_IA_FIELD_IA_ADDRESS_PTR, &attr, UINT64_C(0), nullptr));
  ASSERT_SUCCESS(dat_psp_create_any(ia, &qualifier, passive_events, DAT_PSP_CONSUMER_FLAG, &psp));
  ASSERT_SUCCESS(dat_ep_connect(active, attr.ia_address_ptr, qualifier, TIMEOUT_US, 0, nullptr,
                                DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
  const DAT_EVENT event = wait_for_event(passive_events, DAT_CONNECTION_REQUEST_EVENT);
  ASSERT_EQUAL(event.event_data.cr_arrival_event_data.conn_qual, qualifier);
  return event.event_data.cr_arrival_event_data.cr_handle;
}

static void connect_endpoints(void) {
  ASSERT_SUCCESS(dat_cr_accept(request_connection(), passive, 6, "hello"));
  const DAT_EVENT event = wait_for_event(active_events, DAT_CONNECTION_EVENT_ESTABLISHED);
  CHECK(strcmp(event.event_data.connect_event_data.private_data, "hello") == 0);
  wait_for_event(passive_events, DAT_CONNECTION_EVENT_ESTABLISHED);
}

static DAT_LMR_TRIPLET make_local_triplet(size_t offset, DAT_VLEN length) {
  return (DAT_LMR_TRIPLET){.lmr_context = lmr_context,
                           .virtual_address = (uintptr_t)&memory[offset],
                           .segment_length = length};
}

static DAT_RMR_TRIPLET make_remote_triplet(DAT_RMR_CONTEXT context, size_t offset,
                                           DAT_VLEN length) {
  return (DAT_RMR_TRIPLET){.rmr_context = context,
                           .target_address = (uintptr_t)&memory[offset],
                           .segment_length = length};
}

static void send_two_segments(void) {
  DAT_LMR_TRIPLET out[] = {make_local_triplet(5, 5), make_local_triplet(0, 3)};
  ASSERT_SUCCESS(dat_ep_post_send(active, 2, out, cookie, DAT_COMPLETION_DEFAULT_FLAG));
  wait_for_completion(requests, active);
  ASSERT_EQUAL(wait_for_completion(receives, passive), 8);
  CHECK(strcmp(&memory[100], "56789012") == 0);
}

static void write_through(DAT_RMR_CONTEXT context) {
  DAT_LMR_TRIPLET out = make_local_triplet(2, 4);
  const DAT_RMR_TRIPLET target = make_remote_triplet(context, 200, 4);
  ASSERT_SUCCESS(
      dat_ep_post_rdma_write(active, 1, &out, cookie, &target, DAT_COMPLETION_DEFAULT_FLAG));
  wait_for_completion(requests, active);
  CHECK(strcmp(&memory[200], "2345") == 0);
}

static void test_transfers(void) {
  connect_endpoints();
  DAT_LMR_TRIPLET in = make_local_triplet(100, 50);
  ASSERT_SUCCESS(dat_ep_post_recv(passive, 1, &in, cookie, DAT_COMPLETION_DEFAULT_FLAG));
  send_two_segments();
  write_through(rmr_context);
  in = make_local_triplet(300, 3);
  const DAT_RMR_TRIPLET source = make_remote_triplet(rmr_context, 7, 3);
  ASSERT_SUCCESS(
      dat_ep_post_rdma_read(active, 1, &in, cookie, &source, DAT_COMPLETION_DEFAULT_FLAG));
  wait_for_completion(requests, active);
  CHECK(strcmp(&memory[300], "789") == 0);
  ASSERT_SUCCESS(dat_lmr_sync_rdma_read(ia, &in, (DAT_VLEN)1));
  ASSERT_SUCCESS(dat_lmr_sync_rdma_write(ia, &in, (DAT_VLEN)1));
}

static void test_rejection(void) {
  ASSERT_SUCCESS(dat_cr_reject(request_connection()));
  wait_for_event(active_events, DAT_CONNECTION_EVENT_PEER_REJECTED);
}

// DAT 2.0 needs an LMR handle in a bind, which only libdat.so.1 can supply.
#if DAT_VERSION_MAJOR == 1
static void test_windows(void) {
  connect_endpoints();
  DAT_RMR_HANDLE rmr = DAT_HANDLE_NULL;
  DAT_RMR_CONTEXT context = 0;
  const DAT_LMR_TRIPLET window = make_local_triplet(200, 40);
  ASSERT_SUCCESS(dat_rmr_create(pz, &rmr));
  ASSERT_SUCCESS(dat_rmr_bind(rmr, &window, DAT_MEM_PRIV_REMOTE_WRITE_FLAG, passive, cookie,
                              DAT_COMPLETION_DEFAULT_FLAG, &context));
  const DAT_EVENT event = wait_for_event(requests, DAT_RMR_BIND_COMPLETION_EVENT);
  ASSERT_EQUAL(event.event_data.rmr_completion_event_data.status, DAT_RMR_BIND_SUCCESS);
  write_through(context);

  OUTPUT(DAT_RMR_PARAM, param);
  ASSERT_SUCCESS(dat_rmr_query(rmr, DAT_RMR_FIELD_ALL, &param.value));
  ASSERT_CANARY(param);
  ASSERT_EQUAL(param.value.lmr_triplet.virtual_address, window.virtual_address);
  ASSERT_EQUAL(param.value.lmr_triplet.segment_length, 40);
  ASSERT_EQUAL(param.value.rmr_context, context);
}
#endif

static void test_shared_receives(void) {
  DAT_SRQ_ATTR attr = {.max_recv_dtos = 8, .max_recv_iov = 1};
  DAT_SRQ_HANDLE srq = DAT_HANDLE_NULL;
  DAT_SRQ_PARAM param;
  DAT_EP_PARAM default_param;
  ASSERT_SUCCESS(dat_srq_create(ia, pz, &attr, &srq));
  ASSERT_SUCCESS(dat_srq_query(srq, DAT_SRQ_FIELD_ALL, &param));
  ASSERT_EQUAL(param.srq_state, DAT_SRQ_STATE_OPERATIONAL);
  ASSERT_SUCCESS(dat_ep_query(active, DAT_EP_FIELD_EP_ATTR_ALL, &default_param));
  ASSERT_SUCCESS(dat_ep_create_with_srq(ia, pz, receives, requests, passive_events, srq,
                                        &default_param.ep_attr, &passive));
  DAT_LMR_TRIPLET in = make_local_triplet(100, 50);
  ASSERT_SUCCESS(dat_srq_post_recv(srq, 1, &in, cookie));
  connect_endpoints();
  send_two_segments();
}

static void test_endpoint_attributes(void) {
  OUTPUT(DAT_EP_PARAM, param);
  ASSERT_SUCCESS(dat_ep_query(active, DAT_EP_FIELD_EP_ATTR_ALL, &param.value));
  DAT_EP_ATTR attr = param.value.ep_attr;
  attr.max_message_size = 1111;
  attr.max_rdma_size = 2222;
  attr.max_recv_dtos = 33;
  attr.max_rdma_write_iov = 7;
  DAT_EP_HANDLE ep = DAT_HANDLE_NULL;
  ASSERT_SUCCESS(dat_ep_create(ia, pz, receives, requests, active_events, &attr, &ep));

  // In DAT 2.0 this mask bit means the protection zone.
  DAT_EVD_HANDLE other = create_evd(DAT_EVD_DTO_FLAG);
  const DAT_EP_PARAM change = {.recv_evd_handle = other, .ep_attr.max_request_dtos = 44};
  ASSERT_SUCCESS(dat_ep_modify(
      ep, DAT_EP_FIELD_RECV_EVD_HANDLE | DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_DTOS, &change));

  ASSERT_SUCCESS(
      dat_ep_query(ep, DAT_EP_FIELD_RECV_EVD_HANDLE | DAT_EP_FIELD_EP_ATTR_ALL, &param.value));
  ASSERT_CANARY(param);
  ASSERT_EQUAL(param.value.recv_evd_handle, other);
  ASSERT_EQUAL(param.value.ep_attr.max_message_size, 1111);
  ASSERT_EQUAL(param.value.ep_attr.max_rdma_size, 2222);
  ASSERT_EQUAL(param.value.ep_attr.max_recv_dtos, 2 * 33);  // Dapple adds extra receives.
  ASSERT_EQUAL(param.value.ep_attr.max_request_dtos, 44);
  ASSERT_EQUAL(param.value.ep_attr.max_rdma_write_iov, 7);
}

static void ignore_event(DAT_PVOID data, DAT_EVD_HANDLE evd) { (void)data, (void)evd; }

static void test_queries(void) {
  OUTPUT(DAT_LMR_PARAM, region);
  ASSERT_SUCCESS(dat_lmr_query(lmr, DAT_LMR_FIELD_ALL, &region.value));
  ASSERT_CANARY(region);
  ASSERT_EQUAL(region.value.length, SIZE);
  ASSERT_EQUAL(region.value.lmr_context, lmr_context);
  ASSERT_EQUAL(region.value.rmr_context, rmr_context);
  CHECK(region.value.registered_address <= (uintptr_t)memory && region.value.registered_size);

  OUTPUT(DAT_EVENT, event);
  DAT_EVD_HANDLE evd = create_evd(DAT_EVD_SOFTWARE_FLAG);
  const DAT_EVENT posted = {.event_number = DAT_SOFTWARE_EVENT,
                            .event_data.software_event_data.pointer = memory};
  ASSERT_SUCCESS(dat_evd_post_se(evd, &posted));
  ASSERT_SUCCESS(dat_evd_dequeue(evd, &event.value));
  ASSERT_CANARY(event);
  ASSERT_EQUAL(event.value.event_data.software_event_data.pointer, memory);
  ASSERT_EQUAL(DAT_GET_TYPE(dat_evd_dequeue(evd, &event.value)), DAT_QUEUE_EMPTY);

  DAT_CNO_HANDLE cno = DAT_HANDLE_NULL;
  ASSERT_SUCCESS(dat_cno_create(ia, (DAT_OS_WAIT_PROXY_AGENT){memory, ignore_event}, &cno));
#if DAT_VERSION_MAJOR == 1
  OUTPUT(DAT_CNO_PARAM, notifier);
  ASSERT_SUCCESS(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &notifier.value));
  ASSERT_CANARY(notifier);
  CHECK(notifier.value.agent.instance_data == memory);
  CHECK(notifier.value.agent.proxy_agent_func == ignore_event);
#endif
}

// The suite compares this output between the two builds.
static void print_limits(void) {
  OUTPUT(DAT_IA_ATTR, adapter);
  OUTPUT(DAT_PROVIDER_ATTR, provider);
  ASSERT_SUCCESS(dat_ia_query(ia, nullptr, DAT_IA_FIELD_ALL, &adapter.value, DAT_PROVIDER_FIELD_ALL,
                              &provider.value));
  ASSERT_CANARY(adapter);
  ASSERT_CANARY(provider);
  ASSERT_EQUAL(provider.value.dapl_version_major, DAT_VERSION_MAJOR);
  ASSERT_EQUAL(provider.value.dapl_version_minor, DAT_VERSION_MINOR);
#define PRINT_FIELD(field) printf(#field " %llu\n", (unsigned long long)(field))
  PRINT_FIELD(adapter.value.max_lmrs);
  PRINT_FIELD(adapter.value.max_lmr_block_size);
  PRINT_FIELD(adapter.value.max_pzs);
  PRINT_FIELD(adapter.value.max_message_size);
  PRINT_FIELD(adapter.value.max_rdma_size);
  PRINT_FIELD(adapter.value.max_rmrs);
  PRINT_FIELD(adapter.value.max_rdma_read_out);
  PRINT_FIELD(adapter.value.num_transport_attr);
  PRINT_FIELD(adapter.value.num_vendor_attr);
  PRINT_FIELD(provider.value.max_private_data_size);
  PRINT_FIELD(provider.value.srq_supported);
  for (int i = 0; i < provider.value.num_provider_specific_attr; ++i) {
    puts(provider.value.provider_specific_attr[i].name);
  }
}

static void test_registry(void) {
  DAT_PROVIDER_INFO first;
  DAT_PROVIDER_INFO* list[] = {&first};
  DAT_COUNT count = 0;
  ASSERT_SUCCESS(dat_registry_list_providers(1, &count, list));
  CHECK(count == 1 && strcmp(first.ia_name, entry) == 0);
  ASSERT_EQUAL(first.dapl_version_major, DAT_VERSION_MAJOR);
  ASSERT_EQUAL(first.dapl_version_minor, DAT_VERSION_MINOR);
}

static void test_errors(void) {
  DAT_EVD_HANDLE async_evd = DAT_HANDLE_NULL;
  DAT_IA_HANDLE second = DAT_HANDLE_NULL;
  const char *major = nullptr, *minor = nullptr;
  const DAT_RETURN status = dat_ia_open(nullptr, 8, &async_evd, &second);
  ASSERT_EQUAL(status, DAT_CLASS_ERROR | DAT_INVALID_PARAMETER | DAT_INVALID_ARG1);
  ASSERT_SUCCESS(dat_strerror(status, &major, &minor));
  CHECK(strcmp(major, "DAT_INVALID_PARAMETER") == 0 && strcmp(minor, "DAT_INVALID_ARG1") == 0);
  ASSERT_SUCCESS(dat_strerror(DAT_CLASS_ERROR | DAT_NOT_IMPLEMENTED, &major, &minor));
  CHECK(strcmp(major, "DAT_NOT_IMPLEMENTED") == 0);
  ASSERT_EQUAL(DAT_GET_TYPE(dat_ep_query(active, DAT_EP_FIELD_EP_ATTR_ALL, nullptr)),
               DAT_INVALID_PARAMETER);

#if DAT_VERSION_MAJOR == 1
  ASSERT_EQUAL(dat_ia_openv(entry, 8, &async_evd, &second, 2, 0, DAT_FALSE),
               DAT_CLASS_ERROR | DAT_PROVIDER_NOT_FOUND | DAT_MAJOR_NOT_FOUND);
  ASSERT_SUCCESS(dat_ia_openv(entry, 8, &async_evd, &second, 1, 2, DAT_TRUE));
  ASSERT_SUCCESS(dat_ia_close(second, DAT_CLOSE_ABRUPT_FLAG));

  DAT_LMR_TRIPLET in =
      make_local_triplet(0, (UINT64_C(1) << 32U) + 8);  // Truncated to 32 bits, it would be valid.
  ASSERT_EQUAL(DAT_GET_TYPE(dat_ep_post_recv(passive, 1, &in, cookie, 0)), DAT_LENGTH_ERROR);
  ASSERT_EQUAL(DAT_GET_TYPE(dat_ep_post_recv(passive, -1, &in, cookie, 0)), DAT_INVALID_PARAMETER);
  ASSERT_EQUAL(DAT_GET_TYPE(dat_ep_post_recv(passive, 1, nullptr, cookie, 0)),
               DAT_INVALID_PARAMETER);
#endif
}

int main(int argc, char** argv) {
  static const struct {
    const char* name;
    void (*run)(void);
  } scenarios[] = {
#if DAT_VERSION_MAJOR == 1
      {"windows", test_windows},
#endif
      {"transfers", test_transfers},
      {"rejection", test_rejection},
      {"shared-receives", test_shared_receives},
      {"queries", test_queries},
      {"endpoint-attributes", test_endpoint_attributes},
      {"limits", print_limits},
      {"registry", test_registry},
      {"errors", test_errors}};
  for (size_t i = 0; argc == 3 && i < sizeof scenarios / sizeof *scenarios; ++i) {
    if (strcmp(argv[2], scenarios[i].name) != 0) continue;
    entry = argv[1];
    open_adapter();
    scenarios[i].run();
    ASSERT_SUCCESS(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    return 0;
  }
  fprintf(stderr, "dat1-consumer: give a registry entry and a scenario\n");
  return 2;
}
