// Connects two endpoints in one process and sends a message from one to the other.
//
//   cc hello.c -o hello $(pkg-config --cflags --libs dapple)
//   ./hello dapple-lo
#include <dat2/udat.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { queue_length = 8, timeout_microseconds = 5000000 };

#define CHECK(call) check(call, #call)

static void check(DAT_RETURN result, const char* call) {
  if (result == DAT_SUCCESS) return;
  const char* type = "unknown error";
  const char* detail = "";
  dat_strerror(result, &type, &detail);
  fprintf(stderr, "%s: %s %s\n", call, type, detail);
  exit(1);
}

static DAT_EVENT wait_for_event(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER expected) {
  DAT_EVENT event;
  DAT_COUNT remaining_count = 0;
  CHECK(dat_evd_wait(evd, timeout_microseconds, 1, &event, &remaining_count));
  if (event.event_number != expected ||
      (expected == DAT_DTO_COMPLETION_EVENT &&
       event.event_data.dto_completion_event_data.status != DAT_DTO_SUCCESS)) {
    fprintf(stderr, "event %#x: expected a different event, or a successful completion\n",
            event.event_number);
    exit(1);
  }
  return event;
}

int main(int argc, char** argv) {
  // Open the adapter, and make a queue for each kind of event.
  DAT_IA_HANDLE ia;
  DAT_EVD_HANDLE async = DAT_HANDLE_NULL, requests, connections, transfers;
  DAT_PZ_HANDLE zone;
  CHECK(dat_ia_open(argc > 1 ? argv[1] : "dapple-lo", queue_length, &async, &ia));
  CHECK(dat_evd_create(ia, queue_length, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG, &requests));
  CHECK(dat_evd_create(ia, queue_length, DAT_HANDLE_NULL, DAT_EVD_CONNECTION_FLAG, &connections));
  CHECK(dat_evd_create(ia, queue_length, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG, &transfers));
  CHECK(dat_pz_create(ia, &zone));

  // Register the memory that the message leaves from and arrives in.
  static struct {
    char out[32], in[32];
  } memory = {"Hello through DAT", ""};
  DAT_LMR_HANDLE region;
  DAT_LMR_CONTEXT key;
  CHECK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = &memory},
                       sizeof memory, zone,
                       DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_LOCAL_WRITE_FLAG, DAT_VA_TYPE_VA,
                       &region, &key, NULL, NULL, NULL));

  // Listen, connect and accept. Between processes, the server would publish address and qualifier.
  DAT_EP_HANDLE client, server;
  DAT_IA_ATTR adapter;
  DAT_CONN_QUAL qualifier;
  DAT_PSP_HANDLE listener;
  CHECK(dat_ep_create(ia, zone, transfers, transfers, connections, NULL, &client));
  CHECK(dat_ep_create(ia, zone, transfers, transfers, connections, NULL, &server));
  CHECK(dat_ia_query(ia, NULL, DAT_IA_FIELD_ALL, &adapter, 0, NULL));
  CHECK(dat_psp_create_any(ia, &qualifier, requests, DAT_PSP_CONSUMER_FLAG, &listener));
  CHECK(dat_ep_connect(client, adapter.ia_address_ptr, qualifier, timeout_microseconds, 0, NULL,
                       DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
  const DAT_EVENT request = wait_for_event(requests, DAT_CONNECTION_REQUEST_EVENT);
  CHECK(dat_cr_accept(request.event_data.cr_arrival_event_data.cr_handle, server, 0, NULL));
  wait_for_event(connections, DAT_CONNECTION_EVENT_ESTABLISHED);  // One event for each end.
  wait_for_event(connections, DAT_CONNECTION_EVENT_ESTABLISHED);

  DAT_LMR_TRIPLET in = {(uintptr_t)memory.in, sizeof memory.in, key};
  DAT_LMR_TRIPLET out = {(uintptr_t)memory.out, sizeof memory.out, key};
  const DAT_DTO_COOKIE cookie = {0};
  CHECK(dat_ep_post_recv(server, 1, &in, cookie, DAT_COMPLETION_DEFAULT_FLAG));
  CHECK(dat_ep_post_send(client, 1, &out, cookie, DAT_COMPLETION_DEFAULT_FLAG));
  wait_for_event(transfers, DAT_DTO_COMPLETION_EVENT);
  wait_for_event(transfers, DAT_DTO_COMPLETION_EVENT);
  puts(memory.in);

  CHECK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));  // Frees all that was made on it.
  return 0;
}
