// Preloaded, injects faults into a verbs device, or counts its calls. Traffic between two queue
// pairs of one Soft-RoCE device passes no packet filter, so loss has to be made here.
//
//   VERBS_SHIM_DROP=N       drops N% of UD sends, and always the second
//   VERBS_SHIM_UD_ONLY=1    the device offers no RC, RDMA reads or atomics
//   VERBS_SHIM_REPORT=FILE  at exit, appends "ud_sends=N dropped=N rc_qps=N ud_qps=N peak_qps=N"
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>

#include "interpose.h"

enum { absent_qp_number = 0xfffffe };

static atomic_uint ud_sends, dropped, rc_qps, ud_qps, live_qps, peak_qps;
static unsigned drop_percent;
static int (*real_post_send)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);

static bool is_ud_only(void) { return get_env_number("VERBS_SHIM_UD_ONLY", 0); }

static bool should_drop_next_send(void) {
  const unsigned number = ++ud_sends;
  // A hash of the count repeats from run to run, but has no period that retransmissions could
  // synchronize with.
  uint32_t hash = number * 0x9e3779b1U;
  hash = (hash ^ (hash >> 15)) * 0x85ebca6bU;
  return drop_percent && (number == 2 || (hash >> 8) % 100 < drop_percent);
}

// A lost send goes to a queue pair that does not exist, so it completes as it would on a wire.
static int post_lossy_send(struct ibv_qp* qp, struct ibv_send_wr* list, struct ibv_send_wr** bad) {
  if (qp->qp_type != IBV_QPT_UD || !drop_percent) return real_post_send(qp, list, bad);
  for (struct ibv_send_wr* request = list; request; request = request->next) {
    struct ibv_send_wr single = *request;
    single.next = nullptr;
    if (should_drop_next_send()) {
      single.wr.ud.remote_qpn = absent_qp_number;
      ++dropped;
    }
    const int error = real_post_send(qp, &single, bad);
    if (error) {
      *bad = request;
      return error;
    }
  }
  return 0;
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct ibv_context* context = NEXT(ibv_open_device)(device);
  if (context) {
    drop_percent = get_env_number("VERBS_SHIM_DROP", 0);
    real_post_send = context->ops.post_send;
    context->ops.post_send = post_lossy_send;
  }
  return context;
}

int ibv_query_device(struct ibv_context* context, struct ibv_device_attr* device_attr) {
  const int error = NEXT(ibv_query_device)(context, device_attr);
  if (!error && is_ud_only()) {
    device_attr->max_qp_rd_atom = 0;
    device_attr->max_qp_init_rd_atom = 0;
    device_attr->max_res_rd_atom = 0;
    device_attr->max_mw = 0;
    device_attr->atomic_cap = IBV_ATOMIC_NONE;
  }
  return error;
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* pd, struct ibv_qp_init_attr* qp_init_attr) {
  const bool is_ud = qp_init_attr->qp_type == IBV_QPT_UD;
  if (!is_ud && is_ud_only()) {
    errno = EOPNOTSUPP;
    return nullptr;
  }
  struct ibv_qp* qp = NEXT(ibv_create_qp)(pd, qp_init_attr);
  if (!qp) return nullptr;
  ++*(is_ud ? &ud_qps : &rc_qps);
  const unsigned live = ++live_qps;
  unsigned peak = peak_qps;
  while (peak < live && !atomic_compare_exchange_weak(&peak_qps, &peak, live)) continue;
  return qp;
}

int ibv_destroy_qp(struct ibv_qp* qp) {
  const int error = NEXT(ibv_destroy_qp)(qp);
  if (!error) --live_qps;
  return error;
}

__attribute__((destructor)) static void write_report(void) {
  const char* path = getenv("VERBS_SHIM_REPORT");
  FILE* file = path && peak_qps ? fopen(path, "ae") : nullptr;
  if (!file) return;
  fprintf(file, "ud_sends=%u dropped=%u rc_qps=%u ud_qps=%u peak_qps=%u\n", +ud_sends, +dropped,
          +rc_qps, +ud_qps, +peak_qps);
  fclose(file);
}
