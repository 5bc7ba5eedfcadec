// What the models of MPI stacks share: a DAT 2.0 library that is loaded at run time, and a checked
// transfer between two ranks, which exchange their addresses through a file.
#pragma once

#include <dat2/udat.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { message_size = 1 << 20, timeout_us = 10000000, max_listed_count = 80 };

static void* dat_library;

#define DAT(name) ((__typeof__(&(name)))dlsym(dat_library, #name))
#define CALL(name, ...) exit_unless(DAT(name)(__VA_ARGS__) == DAT_SUCCESS, #name " failed")

static inline void exit_unless(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "model: %s\n", message);
  exit(1);
}

static inline const char* get_variable(const char* name, const char* default_value) {
  const char* value = getenv(name);
  return value != nullptr ? value : default_value;
}

/// Opens the first of `max_count` listed adapters that opens, or only the one with `name`.
/// Returns null if there is none.
static inline DAT_IA_HANDLE open_listed_adapter(const char* name, int max_count) {
  static DAT_PROVIDER_INFO adapters[max_listed_count];
  DAT_PROVIDER_INFO* pointers[max_listed_count];
  for (int i = 0; i < max_listed_count; ++i) pointers[i] = &adapters[i];
  DAT_COUNT count = 0;
  CALL(dat_registry_list_providers, max_count, &count, pointers);
  for (int i = 0; i < count; ++i) {
    if (name != nullptr && strcmp(name, adapters[i].ia_name) != 0) continue;
    DAT_EVD_HANDLE async_evd = nullptr;
    DAT_IA_HANDLE ia = nullptr;
    if (DAT(dat_ia_openv)(adapters[i].ia_name, 8, &async_evd, &ia, 2, 0, DAT_FALSE) == 0) return ia;
  }
  return nullptr;
}

static inline DAT_EVENT wait_for_event(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER expected) {
  DAT_EVENT event;
  DAT_COUNT remaining_count = 0;
  CALL(dat_evd_wait, evd, timeout_us, 1, &event, &remaining_count);
  exit_unless(event.event_number == expected, "an unexpected event arrived");
  exit_unless(expected != DAT_DTO_COMPLETION_EVENT ||
                  event.event_data.dto_completion_event_data.status == DAT_DTO_SUCCESS,
              "a transfer failed");
  return event;
}

/// Stacks copy only 16 bytes of the address.
struct Contact {
  struct sockaddr address;
  DAT_CONN_QUAL qualifier;
  DAT_RMR_TRIPLET buffer;
};

static inline void accept_peer(DAT_IA_HANDLE ia, DAT_EP_HANDLE ep, DAT_RMR_TRIPLET buffer) {
  DAT_EVD_HANDLE requests = nullptr;
  DAT_PSP_HANDLE psp = nullptr;
  DAT_IA_ATTR attributes;
  CALL(dat_evd_create, ia, 8, nullptr, DAT_EVD_CR_FLAG, &requests);
  CALL(dat_psp_create, ia, getpid(), requests, DAT_PSP_CONSUMER_FLAG, &psp);
  CALL(dat_ia_query, ia, nullptr, DAT_IA_FIELD_ALL, &attributes, 0, nullptr);
  const struct Contact contact = {*attributes.ia_address_ptr, getpid(), buffer};
  FILE* file = fopen("contact.new", "w");
  exit_unless(file && fwrite(&contact, sizeof contact, 1, file) == 1 && fclose(file) == 0 &&
                  rename("contact.new", "contact") == 0,
              "cannot write the contact file");
  const DAT_EVENT request = wait_for_event(requests, DAT_CONNECTION_REQUEST_EVENT);
  CALL(dat_cr_accept, request.event_data.cr_arrival_event_data.cr_handle, ep, 0, nullptr);
}

static inline DAT_RMR_TRIPLET connect_to_peer(DAT_EP_HANDLE ep) {
  for (int i = 0; i < 1000 && access("contact", F_OK) != 0; ++i) usleep(10000);
  struct Contact contact;
  FILE* file = fopen("contact", "r");
  exit_unless(file && fread(&contact, sizeof contact, 1, file) == 1 && fclose(file) == 0 &&
                  unlink("contact") == 0,
              "cannot read the contact file");
  CALL(dat_ep_connect, ep, &contact.address, contact.qualifier, DAT_TIMEOUT_INFINITE, 0, nullptr,
       DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG);
  return contact.buffer;
}

/// Rank 1 reads or writes rank 0's buffer by RDMA, and then notifies it with a send.
static inline void run_transfer(DAT_IA_HANDLE ia, int rank, bool uses_read) {
  static unsigned char buffer[message_size];
  const bool is_source = uses_read == (rank == 0);
  for (size_t i = 0; is_source && i < message_size; ++i) buffer[i] = i % 251;

  DAT_PZ_HANDLE pz = nullptr;
  DAT_EVD_HANDLE completions = nullptr;
  DAT_EVD_HANDLE connections = nullptr;
  DAT_EP_HANDLE ep = nullptr;
  DAT_LMR_HANDLE lmr = nullptr;
  DAT_LMR_TRIPLET local = {(DAT_VADDR)buffer, message_size, 0};
  DAT_RMR_TRIPLET remote = {(DAT_VADDR)buffer, message_size, 0};
  const DAT_DTO_COOKIE cookie = {};
  CALL(dat_pz_create, ia, &pz);
  CALL(dat_evd_create, ia, 2000, nullptr, DAT_EVD_DTO_FLAG, &completions);
  CALL(dat_evd_create, ia, 8, nullptr, DAT_EVD_CONNECTION_FLAG, &connections);
  CALL(dat_ep_create, ia, pz, completions, completions, connections, nullptr, &ep);
  CALL(dat_lmr_create, ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = buffer},
       message_size, pz, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &lmr, &local.lmr_context,
       &remote.rmr_context, nullptr, nullptr);
  if (rank == 0) {
    CALL(dat_ep_post_recv, ep, 0, nullptr, cookie, DAT_COMPLETION_DEFAULT_FLAG);
    accept_peer(ia, ep, remote);
    wait_for_event(connections, DAT_CONNECTION_EVENT_ESTABLISHED);
    wait_for_event(completions, DAT_DTO_COMPLETION_EVENT);
  } else {
    remote = connect_to_peer(ep);
    wait_for_event(connections, DAT_CONNECTION_EVENT_ESTABLISHED);
    if (uses_read) {
      CALL(dat_ep_post_rdma_read, ep, 1, &local, cookie, &remote, DAT_COMPLETION_DEFAULT_FLAG);
    } else {
      CALL(dat_ep_post_rdma_write, ep, 1, &local, cookie, &remote, DAT_COMPLETION_DEFAULT_FLAG);
    }
    wait_for_event(completions, DAT_DTO_COMPLETION_EVENT);
    CALL(dat_ep_post_send, ep, 0, nullptr, cookie, DAT_COMPLETION_DEFAULT_FLAG);
    wait_for_event(completions, DAT_DTO_COMPLETION_EVENT);
    CALL(dat_ep_disconnect, ep, DAT_CLOSE_GRACEFUL_FLAG);
  }
  wait_for_event(connections, DAT_CONNECTION_EVENT_DISCONNECTED);
  for (size_t i = 0; i < message_size; ++i) exit_unless(buffer[i] == i % 251, "a byte is wrong");
  CALL(dat_ia_close, ia, DAT_CLOSE_ABRUPT_FLAG);
  printf("rank %d verified the transfer over DAT\n", rank);
}
