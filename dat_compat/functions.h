// The one list of DAT 2.0's 79 provider functions, from which libdat2.so.2 and libdat.so.1 make
// their entry points. Each row is F(name, arguments, first argument, DAT 2.0, DAT 1.2).
//
//   first argument   the type of its handle, or ANY
//   last columns     FORWARD: the library exports it, and passes its arguments on unchanged
//                    OWN: the library exports it, with code of its own
//                    NONE: the library does not export it
#pragma once

// clang-format off
#define DAPPLE_DAT_FUNCTIONS(F) \
  F(ia_open,                       4, IA,      OWN,     OWN) \
  F(ia_query,                      6, IA,      FORWARD, OWN) \
  F(ia_close,                      2, IA,      OWN,     OWN) \
  F(ia_ha_related,                 3, IA,      NONE,    NONE) \
  F(set_consumer_context,          2, ANY,     FORWARD, FORWARD) \
  F(get_consumer_context,          2, ANY,     FORWARD, FORWARD) \
  F(get_handle_type,               2, ANY,     FORWARD, FORWARD) \
  F(handle_extendedop,             3, ANY,     OWN,     NONE) \
  F(cno_create,                    3, IA,      FORWARD, FORWARD) \
  F(cno_fd_create,                 3, IA,      NONE,    NONE) \
  F(cno_modify_agent,              2, CNO,     FORWARD, FORWARD) \
  F(cno_query,                     3, CNO,     FORWARD, OWN) \
  F(cno_trigger,                   2, CNO,     NONE,    NONE) \
  F(cno_wait,                      3, CNO,     FORWARD, FORWARD) \
  F(cno_free,                      1, CNO,     FORWARD, FORWARD) \
  F(cr_query,                      3, CR,      FORWARD, FORWARD) \
  F(cr_accept,                     4, CR,      FORWARD, FORWARD) \
  F(cr_reject,                     3, CR,      FORWARD, OWN) \
  F(cr_handoff,                    2, CR,      FORWARD, FORWARD) \
  F(evd_create,                    5, IA,      FORWARD, FORWARD) \
  F(evd_query,                     3, EVD,     FORWARD, FORWARD) \
  F(evd_modify_cno,                2, EVD,     FORWARD, FORWARD) \
  F(evd_enable,                    1, EVD,     FORWARD, FORWARD) \
  F(evd_disable,                   1, EVD,     FORWARD, FORWARD) \
  F(evd_set_unwaitable,            1, EVD,     FORWARD, FORWARD) \
  F(evd_clear_unwaitable,          1, EVD,     FORWARD, FORWARD) \
  F(evd_resize,                    2, EVD,     FORWARD, FORWARD) \
  F(evd_post_se,                   2, EVD,     FORWARD, OWN) \
  F(evd_dequeue,                   2, EVD,     FORWARD, OWN) \
  F(evd_wait,                      5, EVD,     FORWARD, OWN) \
  F(evd_free,                      1, EVD,     FORWARD, FORWARD) \
  F(ep_create,                     7, IA,      FORWARD, OWN) \
  F(ep_create_with_srq,            8, IA,      FORWARD, OWN) \
  F(ep_query,                      3, EP,      FORWARD, OWN) \
  F(ep_modify,                     3, EP,      FORWARD, OWN) \
  F(ep_get_status,                 4, EP,      FORWARD, FORWARD) \
  F(ep_recv_query,                 3, EP,      FORWARD, FORWARD) \
  F(ep_set_watermark,              3, EP,      FORWARD, FORWARD) \
  F(ep_connect,                    8, EP,      FORWARD, FORWARD) \
  F(ep_common_connect,             5, EP,      NONE,    NONE) \
  F(ep_dup_connect,                6, EP,      FORWARD, FORWARD) \
  F(ep_disconnect,                 2, EP,      FORWARD, FORWARD) \
  F(ep_reset,                      1, EP,      FORWARD, FORWARD) \
  F(ep_free,                       1, EP,      FORWARD, FORWARD) \
  F(ep_post_send,                  5, EP,      FORWARD, OWN) \
  F(ep_post_send_with_invalidate,  7, EP,      NONE,    NONE) \
  F(ep_post_recv,                  5, EP,      FORWARD, OWN) \
  F(ep_post_rdma_write,            6, EP,      FORWARD, OWN) \
  F(ep_post_rdma_read,             6, EP,      FORWARD, OWN) \
  F(ep_post_rdma_read_to_rmr,      5, EP,      NONE,    NONE) \
  F(psp_create,                    5, IA,      FORWARD, FORWARD) \
  F(psp_create_any,                5, IA,      FORWARD, FORWARD) \
  F(psp_query,                     3, PSP,     FORWARD, FORWARD) \
  F(psp_free,                      1, PSP,     FORWARD, FORWARD) \
  F(rsp_create,                    5, IA,      FORWARD, FORWARD) \
  F(rsp_query,                     3, RSP,     FORWARD, FORWARD) \
  F(rsp_free,                      1, RSP,     FORWARD, FORWARD) \
  F(csp_create,                    5, IA,      NONE,    NONE) \
  F(csp_query,                     3, CSP,     NONE,    NONE) \
  F(csp_free,                      1, CSP,     NONE,    NONE) \
  F(pz_create,                     2, IA,      FORWARD, FORWARD) \
  F(pz_query,                      3, PZ,      FORWARD, FORWARD) \
  F(pz_free,                       1, PZ,      FORWARD, FORWARD) \
  F(lmr_create,                   12, IA,      FORWARD, OWN) \
  F(lmr_query,                     3, LMR,     FORWARD, OWN) \
  F(lmr_sync_rdma_read,            3, IA,      FORWARD, OWN) \
  F(lmr_sync_rdma_write,           3, IA,      FORWARD, OWN) \
  F(lmr_free,                      1, LMR,     FORWARD, OWN) \
  F(rmr_create,                    2, PZ,      FORWARD, FORWARD) \
  F(rmr_create_for_ep,             2, PZ,      NONE,    NONE) \
  F(rmr_query,                     3, RMR,     FORWARD, OWN) \
  F(rmr_bind,                      9, RMR,     FORWARD, OWN) \
  F(rmr_free,                      1, RMR,     FORWARD, FORWARD) \
  F(srq_create,                    4, IA,      FORWARD, FORWARD) \
  F(srq_query,                     3, SRQ,     FORWARD, OWN) \
  F(srq_resize,                    2, SRQ,     FORWARD, FORWARD) \
  F(srq_set_lw,                    2, SRQ,     FORWARD, FORWARD) \
  F(srq_post_recv,                 4, SRQ,     FORWARD, OWN) \
  F(srq_free,                      1, SRQ,     FORWARD, FORWARD)
// clang-format on
