/* Preloaded into a DAT program, this corrupts one byte of a payload, so that a test can show that
 * the tools detect it. CORRUPT names the kind: connect, accept (private data), send, write,
 * immediate (a write with immediate data), ud, or read or atomic (their results, as they complete).
 * Sends of 16 bytes or fewer are exempt: they contain keys and addresses, which fail in other ways.
 */
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// clang-format off
#include <dat2/udat.h>
#include <dat2/dat_ib_extensions.h>
// clang-format on

#define NEXT(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

static DAT_LMR_TRIPLET pending_result;

static int is_selected(const char* kind) {
  const char* selected_kind = getenv("CORRUPT");
  return selected_kind && strcmp(selected_kind, kind) == 0;
}

/* A buffer that is posted again unchanged must not be restored by a second flip. */
static void corrupt_byte(uint8_t* byte) {
  static const uint8_t* last_byte;
  static uint8_t last_value;
  if (byte == last_byte && *byte == last_value) return;
  last_byte = byte;
  last_value = *byte ^= 0x40;
}

static void corrupt_segment(const DAT_LMR_TRIPLET* segment) {
  corrupt_byte((uint8_t*)(uintptr_t)segment->virtual_address + segment->segment_length / 2);
}

static void corrupt_payload(const char* kind, DAT_COUNT count, const DAT_LMR_TRIPLET* segments) {
  if (is_selected(kind) && count > 0 && segments->segment_length > 16) corrupt_segment(segments);
}

static void corrupt_private_data(const char* kind, DAT_COUNT size, void* data) {
  if (is_selected(kind) && size > 0) *(uint8_t*)data |= 0x40;
}

static DAT_RETURN corrupt_result(DAT_RETURN code, const DAT_EVENT* event) {
  if (code == DAT_SUCCESS && pending_result.segment_length != 0 &&
      event->event_data.dto_completion_event_data.transfered_length ==
          pending_result.segment_length) {
    corrupt_segment(&pending_result);
    pending_result.segment_length = 0;
  }
  return code;
}

DAT_RETURN dat_ep_connect(DAT_EP_HANDLE ep, DAT_IA_ADDRESS_PTR address, DAT_CONN_QUAL qualifier,
                          DAT_TIMEOUT timeout, DAT_COUNT size, DAT_PVOID data, DAT_QOS qos,
                          DAT_CONNECT_FLAGS flags) {
  corrupt_private_data("connect", size, data);
  return NEXT(dat_ep_connect)(ep, address, qualifier, timeout, size, data, qos, flags);
}

DAT_RETURN dat_cr_accept(DAT_CR_HANDLE request, DAT_EP_HANDLE ep, DAT_COUNT size, DAT_PVOID data) {
  corrupt_private_data("accept", size, data);
  return NEXT(dat_cr_accept)(request, ep, size, data);
}

DAT_RETURN dat_ep_post_send(DAT_EP_HANDLE ep, DAT_COUNT count, DAT_LMR_TRIPLET* local,
                            DAT_DTO_COOKIE cookie, DAT_COMPLETION_FLAGS flags) {
  corrupt_payload("send", count, local);
  return NEXT(dat_ep_post_send)(ep, count, local, cookie, flags);
}

DAT_RETURN dat_ep_post_rdma_write(DAT_EP_HANDLE ep, DAT_COUNT count, DAT_LMR_TRIPLET* local,
                                  DAT_DTO_COOKIE cookie, const DAT_RMR_TRIPLET* remote,
                                  DAT_COMPLETION_FLAGS flags) {
  corrupt_payload("write", count, local);
  return NEXT(dat_ep_post_rdma_write)(ep, count, local, cookie, remote, flags);
}

DAT_RETURN dat_ep_post_rdma_read(DAT_EP_HANDLE ep, DAT_COUNT count, DAT_LMR_TRIPLET* local,
                                 DAT_DTO_COOKIE cookie, const DAT_RMR_TRIPLET* remote,
                                 DAT_COMPLETION_FLAGS flags) {
  if (is_selected("read") && count > 0) pending_result = *local;
  return NEXT(dat_ep_post_rdma_read)(ep, count, local, cookie, remote, flags);
}

DAT_RETURN dat_evd_wait(DAT_EVD_HANDLE evd, DAT_TIMEOUT timeout, DAT_COUNT threshold,
                        DAT_EVENT* event, DAT_COUNT* more) {
  return corrupt_result(NEXT(dat_evd_wait)(evd, timeout, threshold, event, more), event);
}

DAT_RETURN dat_evd_dequeue(DAT_EVD_HANDLE evd, DAT_EVENT* event) {
  return corrupt_result(NEXT(dat_evd_dequeue)(evd, event), event);
}

/* C cannot forward a list of unknown length. No operation has more than six arguments, and on the
 * 64-bit ABIs of Linux each is passed as one word. */
DAT_RETURN dat_extension_op(DAT_HANDLE handle, DAT_EXTENDED_OP operation, ...) {
  void* words[6];
  va_list arguments;
  va_start(arguments, operation);
  for (int i = 0; i < 6; ++i) words[i] = va_arg(arguments, void*);
  va_end(arguments);

  const DAT_COUNT count = (DAT_COUNT)(uintptr_t)words[0];
  if (operation == DAT_IB_RDMA_WRITE_IMMED_OP) corrupt_payload("immediate", count, words[1]);
  if (operation == DAT_IB_UD_SEND_OP) corrupt_payload("ud", count, words[1]);
  if (operation == DAT_IB_FETCH_AND_ADD_OP && is_selected("atomic")) {
    pending_result = *(DAT_LMR_TRIPLET*)words[1];
  }
  return NEXT(dat_extension_op)(handle, operation, words[0], words[1], words[2], words[3], words[4],
                                words[5]);
}
