// count-workload CALL_NANOSECONDS: the operations that bench/count counts. One thread drives two
// IAs of the entry "count", and each DAT call advances the virtual clock by CALL_NANOSECONDS. For
// each operation it makes one callgrind dump, and prints: name, count, clock reads, loopback
// packets.
#include <netinet/in.h>
#ifdef COUNT_DAT1
#include <dat/udat.h>
#define REMOTE_ADDRESS target_address
#define VA_TYPE_ARGUMENT
#else
#include <dat2/udat.h>
// This one needs the types of udat.h.
#include <dat2/dat_ib_extensions.h>
#define REMOTE_ADDRESS virtual_address
#define VA_TYPE_ARGUMENT DAT_VA_TYPE_VA,
#endif
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/virtual-clock.h"

enum { qualifier = 4242, burst_length = 32, message_count = 1024, connection_count = 16 };

struct side {
  DAT_IA_HANDLE ia;
  DAT_IA_ATTR attributes;
  DAT_PZ_HANDLE pz;
  DAT_EVD_HANDLE request_evd, receive_evd, connection_evd, empty_evd;
  DAT_EP_HANDLE ep;
  DAT_LMR_TRIPLET local;
  DAT_RMR_TRIPLET remote;
  uint64_t buffer;
  int outstanding_count;
  struct side* peer;
};

static struct side client, server;
static const DAT_DTO_COOKIE no_cookie;
static long call_nanoseconds;
static const char* measured_operation = "";
static long operation_count, measured_clock_read_count, packet_count;

static void require(bool condition, const char* text) {
  if (condition) return;
  fprintf(stderr, "count-workload: failed: %s\n", text);
  _exit(1);
}
#define REQUIRE(condition) require(condition, #condition)
#define CALL(call) (advance_clock(call_nanoseconds), call)
#define REQUIRE_SUCCESS(call) require(CALL(call) == DAT_SUCCESS, #call)

static long read_loopback_packet_count(void) {
  static int fd = -1;
  static char text[4096];
  if (fd < 0) fd = open("/proc/self/net/dev", O_RDONLY | O_CLOEXEC);
  const ssize_t size = pread(fd, text, sizeof text - 1, 0);
  REQUIRE(size > 0);
  text[size] = '\0';
  char* field = strstr(text, "lo:");
  REQUIRE(field);
  // The byte count precedes the packet count.
  REQUIRE(strtol(field + strlen("lo:"), &field, 10) >= 0);
  return strtol(field, nullptr, 10);
}

// bench/count names these two functions to callgrind. Their barriers prevent tail calls and
// removal.
[[gnu::noinline]] void run_counted(void (*action)(struct side*), struct side* side) {
  action(side);
  __asm__ volatile("");
}
[[gnu::noinline]] void dump_counts(void) { __asm__ volatile(""); }

// Runs `action`, which performs `count` operations, and counts it if `operation` is being measured.
static void run_operation(const char* operation, int count, void (*action)(struct side*),
                          struct side* side) {
  if (strcmp(operation, measured_operation) != 0) {
    action(side);
    return;
  }
  packet_count -= read_loopback_packet_count();
  measured_clock_read_count -= clock_read_count;
  run_counted(action, side);
  measured_clock_read_count += clock_read_count;
  packet_count += read_loopback_packet_count();
  operation_count += count;
}

static void poll_empty(struct side* side) {
  DAT_EVENT event;
  REQUIRE(CALL(dat_evd_dequeue(side->empty_evd, &event)) != DAT_SUCCESS);
}

// Polls `evd` of `side`. After each empty poll, the peer polls too.
static DAT_EVENT dequeue_event(struct side* side, DAT_EVD_HANDLE evd,
                               DAT_EVENT_NUMBER expected_number) {
  DAT_EVENT event;
  while (CALL(dat_evd_dequeue(evd, &event)) != DAT_SUCCESS) poll_empty(side->peer);
  REQUIRE(event.event_number == expected_number);
  REQUIRE(evd == side->connection_evd ||
          event.event_data.dto_completion_event_data.status == DAT_DTO_SUCCESS);
  return event;
}

static void open_side(struct side* side, struct side* peer) {
  DAT_EVD_HANDLE async_evd = nullptr;
  DAT_LMR_HANDLE lmr = nullptr;
  DAT_VLEN size = 0;
  DAT_VADDR address = 0;
  side->peer = peer;
  REQUIRE_SUCCESS(dat_ia_open("count", 8, &async_evd, &side->ia));
  REQUIRE_SUCCESS(dat_ia_query(side->ia, &async_evd, (DAT_IA_ATTR_MASK)DAT_IA_FIELD_ALL,
                               &side->attributes, (DAT_PROVIDER_ATTR_MASK)0, nullptr));
  REQUIRE_SUCCESS(dat_pz_create(side->ia, &side->pz));
  DAT_EVD_HANDLE* evds[] = {&side->request_evd, &side->receive_evd, &side->connection_evd,
                            &side->empty_evd};
  for (size_t i = 0; i < sizeof evds / sizeof *evds; ++i) {
    REQUIRE_SUCCESS(
        dat_evd_create(side->ia, 2 * burst_length, nullptr, DAT_EVD_DEFAULT_FLAG, evds[i]));
  }
  side->local.virtual_address = side->remote.REMOTE_ADDRESS = (uintptr_t)&side->buffer;
  side->local.segment_length = side->remote.segment_length = sizeof side->buffer;
  REQUIRE_SUCCESS(dat_lmr_create(
      side->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = &side->buffer},
      (DAT_VLEN)sizeof side->buffer, side->pz, DAT_MEM_PRIV_ALL_FLAG, VA_TYPE_ARGUMENT & lmr,
      &side->local.lmr_context, &side->remote.rmr_context, &size, &address));
}

static void create_endpoint(struct side* side) {
  DAT_EP_ATTR attributes = {.max_recv_dtos = 4 * burst_length,
                            .max_request_dtos = 2 * burst_length,
                            .max_recv_iov = 1,
                            .max_request_iov = 1,
                            .max_rdma_read_in = 4,
                            .max_rdma_read_out = 4};
  REQUIRE_SUCCESS(dat_ep_create(side->ia, side->pz, side->receive_evd, side->request_evd,
                                side->connection_evd, &attributes, &side->ep));
}

static void connect_to_peer(struct side* side) {
  struct side* peer = side->peer;
  create_endpoint(side);
  create_endpoint(peer);
  REQUIRE_SUCCESS(dat_ep_connect(side->ep, peer->attributes.ia_address_ptr, qualifier,
                                 DAT_TIMEOUT_INFINITE, 0, nullptr, DAT_QOS_BEST_EFFORT,
                                 DAT_CONNECT_DEFAULT_FLAG));
  const DAT_EVENT request = dequeue_event(peer, peer->connection_evd, DAT_CONNECTION_REQUEST_EVENT);
  REQUIRE_SUCCESS(
      dat_cr_accept(request.event_data.cr_arrival_event_data.cr_handle, peer->ep, 0, nullptr));
  dequeue_event(side, side->connection_evd, DAT_CONNECTION_EVENT_ESTABLISHED);
  dequeue_event(peer, peer->connection_evd, DAT_CONNECTION_EVENT_ESTABLISHED);
}

static void post_receive(struct side* side) {
  REQUIRE_SUCCESS(
      dat_ep_post_recv(side->ep, 1, &side->local, no_cookie, DAT_COMPLETION_DEFAULT_FLAG));
}

static void post_send(struct side* side) {
  REQUIRE_SUCCESS(
      dat_ep_post_send(side->ep, 1, &side->local, no_cookie, DAT_COMPLETION_DEFAULT_FLAG));
  ++side->outstanding_count;
}

static void post_write(struct side* side) {
  REQUIRE_SUCCESS(dat_ep_post_rdma_write(side->ep, 1, &side->local, no_cookie, &side->peer->remote,
                                         DAT_COMPLETION_DEFAULT_FLAG));
  ++side->outstanding_count;
}

static void dequeue_receive(struct side* side) {
  dequeue_event(side, side->receive_evd, DAT_DTO_COMPLETION_EVENT);
}

static void dequeue_completions(struct side* side) {
  for (; side->outstanding_count > 0; --side->outstanding_count)
    dequeue_event(side, side->request_evd, DAT_DTO_COMPLETION_EVENT);
}

static void poll_repeatedly(struct side* side) {
  for (int i = 0; i < message_count; ++i) poll_empty(side);
}

static void write_once(struct side* side) {
  post_write(side);
  dequeue_completions(side);
}

static void write_burst(struct side* side) {
  for (int i = 0; i < burst_length; ++i) post_write(side);
  dequeue_completions(side);
}

static void send_burst(struct side* side) {
  for (int i = 0; i < burst_length; ++i) post_send(side);
  for (int i = 0; i < burst_length; ++i) {
    dequeue_receive(side->peer);
    post_receive(side->peer);
  }
  dequeue_completions(side);
}

static void run_connections(void) {
  for (int i = 0; i < connection_count; ++i)
    run_operation("connection", 1, connect_to_peer, &client);
}

static void run_empty_polls(void) {
  for (int i = 0; i < 8; ++i) run_operation("empty-poll", message_count, poll_repeatedly, &client);
}

// Each side takes the completion of its last send once the response has arrived.
static void run_ping_pong(void) {
  struct side* side = &client;
  for (int i = 0; i < message_count; ++i, side = side->peer) {
    run_operation("post-send", 1, post_send, side);
    run_operation("receive", 1, dequeue_receive, side->peer);
    run_operation("post-recv", 1, post_receive, side->peer);
    run_operation("completion", side->peer->outstanding_count, dequeue_completions, side->peer);
  }
  dequeue_completions(side->peer);
}

#ifndef COUNT_DAT1
// The same exchange, with RDMA writes that carry immediate data. One operation is a whole message.
static void write_immediate(struct side* side) {
  REQUIRE_SUCCESS(dat_ib_post_rdma_write_immed(
      side->ep, 1, &side->local, no_cookie, &side->peer->remote, 0, DAT_COMPLETION_DEFAULT_FLAG));
  ++side->outstanding_count;
  side = side->peer;
  dequeue_event(side, side->receive_evd, (DAT_EVENT_NUMBER)DAT_IB_DTO_EVENT);
  post_receive(side);
  for (; side->outstanding_count > 0; --side->outstanding_count)
    dequeue_event(side, side->request_evd, (DAT_EVENT_NUMBER)DAT_IB_DTO_EVENT);
}

static void run_immediate_ping_pong(void) {
  struct side* side = &client;
  for (int i = 0; i < message_count; ++i, side = side->peer)
    run_operation("write-imm", 1, write_immediate, side);
}
#endif

static void run_streams(void) {
  for (int i = 0; i < message_count; ++i) run_operation("write", 1, write_once, &client);
  for (int i = 0; i < message_count; i += burst_length)
    run_operation("write-burst", burst_length, write_burst, &client);
  for (int i = 0; i < message_count; i += burst_length)
    run_operation("send-burst", burst_length, send_burst, &client);
}

// Runs `scenario` once to warm up, and once to count `operation`.
static void measure_operation(const char* operation, void (*scenario)(void)) {
  scenario();
  operation_count = measured_clock_read_count = packet_count = 0;
  measured_operation = operation;
  scenario();
  measured_operation = "";
  dump_counts();
  printf("%s %ld %ld %ld\n", operation, operation_count, measured_clock_read_count, packet_count);
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  call_nanoseconds = strtol(argv[1], nullptr, 10);
  alarm(300);
  DAT_PSP_HANDLE psp = nullptr;
  open_side(&client, &server);
  open_side(&server, &client);
  REQUIRE_SUCCESS(
      dat_psp_create(server.ia, qualifier, server.connection_evd, DAT_PSP_CONSUMER_FLAG, &psp));
  connect_to_peer(&client);
  for (int i = 0; i < 2 * burst_length; ++i) {
    post_receive(&client);
    post_receive(&server);
  }
  // In a long run, the link that has carried the handshake is idle.
  advance_clock(200'000'000);

  measure_operation("empty-poll", run_empty_polls);
  measure_operation("post-send", run_ping_pong);
  measure_operation("post-recv", run_ping_pong);
  measure_operation("receive", run_ping_pong);
  measure_operation("completion", run_ping_pong);
  measure_operation("write", run_streams);
  measure_operation("write-burst", run_streams);
  measure_operation("send-burst", run_streams);
#ifndef COUNT_DAT1
  measure_operation("write-imm", run_immediate_ping_pong);
#endif
  measure_operation("connection", run_connections);
  // A close, or the flush at exit, would wait on the virtual clock.
  fflush(stdout);
  _exit(0);
}
