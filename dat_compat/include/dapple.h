/* What Dapple offers beyond libdat2's entry points. For C and C++; link with -ldat2 alone. */
#ifndef DAPPLE_DAPPLE_H
#define DAPPLE_DAPPLE_H

/* clang-format off */
#include <stdint.h>
#include <netinet/in.h>
#include <dat2/udat.h>
#include <dat2/dat_registry.h>
/* clang-format on */

#ifdef __cplusplus
extern "C" {
#endif

/* The async event number of a watermark, for which DAT names only the reasons:
 * DAT_SRQ_LOW_WATERMARK_EVENT with an SRQ, DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT with an EP. */
#define DAPPLE_WATERMARK_EVENT 0x08006

/* Names the entry of a connected EP's ep_provider_specific that reads shm, udp, rc or rud. */
#define DAPPLE_ATTR_DATA_PATH "DAPPLE_DATA_PATH"

/* Operations of dat_extension_op. The registry keeps bits 0x1000 and 0x2000 for itself. */
#define DAPPLE_OP_COUNTERS 0x100
#define DAPPLE_OP_PING 0x101
#define DAPPLE_OP_RESOLVE 0x102

typedef struct {
  const char* name; /* Valid until the IA is closed. */
  DAT_UINT64 value;
} DAPPLE_COUNTER;

typedef struct {
  DAT_UINT64 round_trip_ns;
  DAT_UINT32 largest_packet;
  char data_path[8]; /* The path that a connection to this peer would take. */
} DAPPLE_PING;

/* libdat2 exports this and declares it nowhere. It maps the small integer that a consumer holds
 * to the provider's IA, and the provider's IA back to that integer. */
extern DAT_RETURN dats_get_ia_handle(DAT_IA_HANDLE handle, DAT_IA_HANDLE* mapped);
#ifndef DAT_EXTENSIONS
extern DAT_RETURN dat_extension_op(DAT_HANDLE handle, int op, ...);
#endif

/* The provider's object behind an open IA's handle; null for anything else. */
static inline DAT_IA_HANDLE dapple_provider_ia(DAT_IA_HANDLE ia) {
  DAT_IA_HANDLE mapped = DAT_HANDLE_NULL;
  if (dats_get_ia_handle(ia, &mapped) != DAT_SUCCESS) return DAT_HANDLE_NULL;
  return (uintptr_t)mapped > (uintptr_t)ia ? mapped : DAT_HANDLE_NULL;
}

#define DAPPLE_BAD_HANDLE ((DAT_RETURN)(DAT_CLASS_ERROR | DAT_INVALID_HANDLE))
#define DAPPLE_CALL(slot, handle, arguments) \
  ((handle) ? DAT_HANDLE_TO_PROVIDER(handle)->slot arguments : DAPPLE_BAD_HANDLE)

/* The ten DAT 2.0 functions that libdat2 does not export, called through the provider's table. */

static inline DAT_RETURN dapple_csp_create(DAT_IA_HANDLE ia, DAT_COMM* comm,
                                           DAT_IA_ADDRESS_PTR address, DAT_EVD_HANDLE evd,
                                           DAT_CSP_HANDLE* csp) {
  DAT_IA_HANDLE own = dapple_provider_ia(ia);
  return DAPPLE_CALL(csp_create_func, own, (own, comm, address, evd, csp));
}

static inline DAT_RETURN dapple_csp_query(DAT_CSP_HANDLE csp, DAT_CSP_PARAM_MASK mask,
                                          DAT_CSP_PARAM* param) {
  return DAPPLE_CALL(csp_query_func, csp, (csp, mask, param));
}

static inline DAT_RETURN dapple_csp_free(DAT_CSP_HANDLE csp) {
  return DAPPLE_CALL(csp_free_func, csp, (csp));
}

static inline DAT_RETURN dapple_ep_common_connect(DAT_EP_HANDLE ep, DAT_IA_ADDRESS_PTR address,
                                                  DAT_TIMEOUT timeout, DAT_COUNT private_data_size,
                                                  DAT_PVOID private_data) {
  return DAPPLE_CALL(ep_common_connect_func, ep,
                     (ep, address, timeout, private_data_size, private_data));
}

static inline DAT_RETURN dapple_rmr_create_for_ep(DAT_PZ_HANDLE pz, DAT_RMR_HANDLE* rmr) {
  return DAPPLE_CALL(rmr_create_for_ep_func, pz, (pz, rmr));
}

static inline DAT_RETURN dapple_ep_post_send_with_invalidate(
    DAT_EP_HANDLE ep, DAT_COUNT segments, DAT_LMR_TRIPLET* local, DAT_DTO_COOKIE cookie,
    DAT_COMPLETION_FLAGS flags, DAT_BOOLEAN invalidate, DAT_RMR_CONTEXT context) {
  return DAPPLE_CALL(ep_post_send_with_invalidate_func, ep,
                     (ep, segments, local, cookie, flags, invalidate, context));
}

static inline DAT_RETURN dapple_ep_post_rdma_read_to_rmr(DAT_EP_HANDLE ep,
                                                         const DAT_RMR_TRIPLET* local,
                                                         DAT_DTO_COOKIE cookie,
                                                         const DAT_RMR_TRIPLET* remote,
                                                         DAT_COMPLETION_FLAGS flags) {
  return DAPPLE_CALL(ep_post_rdma_read_to_rmr_func, ep, (ep, local, cookie, remote, flags));
}

static inline DAT_RETURN dapple_cno_fd_create(DAT_IA_HANDLE ia, DAT_FD* fd, DAT_CNO_HANDLE* cno) {
  DAT_IA_HANDLE own = dapple_provider_ia(ia);
  return DAPPLE_CALL(cno_fd_create_func, own, (own, fd, cno));
}

static inline DAT_RETURN dapple_cno_trigger(DAT_CNO_HANDLE cno, DAT_EVD_HANDLE* evd) {
  return DAPPLE_CALL(cno_trigger_func, cno, (cno, evd));
}

static inline DAT_RETURN dapple_ia_ha_related(DAT_IA_HANDLE ia, DAT_NAME_PTR provider,
                                              DAT_BOOLEAN* related) {
  DAT_IA_HANDLE own = dapple_provider_ia(ia);
  return DAPPLE_CALL(ia_ha_related_func, own, (own, provider, related));
}

/* Dapple's own operations. Each checks the IA first, because the registry would follow the
 * integer of a closed one as a pointer. */

/* Fills up to `capacity` counters. `count` receives how many there are, which may be more. */
static inline DAT_RETURN dapple_query_counters(DAT_IA_HANDLE ia, DAPPLE_COUNTER* out, int capacity,
                                               int* count) {
  if (!dapple_provider_ia(ia)) return DAPPLE_BAD_HANDLE;
  return dat_extension_op(ia, DAPPLE_OP_COUNTERS, out, capacity, count);
}

/* Times one round trip to the IA at `address`, without connecting. */
static inline DAT_RETURN dapple_ping(DAT_IA_HANDLE ia, DAT_IA_ADDRESS_PTR address,
                                     DAT_TIMEOUT timeout, DAPPLE_PING* out) {
  if (!dapple_provider_ia(ia)) return DAPPLE_BAD_HANDLE;
  return dat_extension_op(ia, DAPPLE_OP_PING, address, timeout, out);
}

/* Completes an IA address that was truncated, or finds the IA that listens on a plain IP address
 * and qualifier. */
static inline DAT_RETURN dapple_resolve(DAT_IA_HANDLE ia, DAT_IA_ADDRESS_PTR address,
                                        DAT_CONN_QUAL qualifier, DAT_TIMEOUT timeout,
                                        struct sockaddr_in6* ia_address_out) {
  if (!dapple_provider_ia(ia)) return DAPPLE_BAD_HANDLE;
  return dat_extension_op(ia, DAPPLE_OP_RESOLVE, address, qualifier, timeout, ia_address_out);
}

#undef DAPPLE_CALL
#undef DAPPLE_BAD_HANDLE

#ifdef __cplusplus
}
#endif

#endif
