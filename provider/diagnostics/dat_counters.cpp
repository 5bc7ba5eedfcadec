#include "diagnostics/dat_counters.h"

#include <algorithm>

#include "base/format.h"
#include "base/log.h"
#include "objects/object.h"

namespace dapple {
namespace {

// The names of the extension's counters, in the order of their numbers.
constexpr std::string_view ia_counter_names =
    "pz_create pz_free lmr_create lmr_free rmr_create rmr_free psp_create psp_create_any psp_free "
    "rsp_create rsp_free evd_create evd_free ep_create ep_free srq_create srq_free sp_cr "
    "sp_cr_accepted sp_cr_rejected mem_alloc mem_alloc_data mem_free async_error async_qp_error "
    "async_cq_error cm_listen cm_req_tx cm_req_rx cm_rep_tx cm_rep_rx cm_rtu_tx cm_rtu_rx "
    "cm_user_rej_tx cm_user_rej_rx cm_active_est cm_passive_est cm_ah_req_tx cm_ah_req_rx "
    "cm_ah_resolved cm_dreq_tx cm_dreq_rx cm_drep_tx cm_drep_rx cm_mra_tx cm_mra_rx "
    "cm_req_fullq_poll cm_err cm_err_req_fullq cm_err_req_dup cm_err_req_retry cm_err_rep_dup "
    "cm_err_rep_retry cm_err_rtu_dup cm_err_rtu_retry cm_err_refused cm_err_reset cm_err_timeout "
    "cm_err_rej_tx cm_err_rej_rx cm_err_dreq_dup cm_err_dreq_retry cm_err_drep_dup "
    "cm_err_drep_retry cm_err_mra_dup cm_err_mra_retry cm_err_unexpected lnk_err_rcv "
    "lnk_err_rcv_rem_phys lnk_err_rcv_constraint lnk_err_xmt_discards lnk_err_xmt_contraint "
    "lnk_err_integrity lnk_err_exc_buf_overrun lnk_warn_rcv_sw_relay lnk_warn_xmt_wait "
    "diag_err_rq_rae diag_err_rq_oos diag_err_rq_rire diag_err_rq_udsdprd diag_err_sq_rae "
    "diag_err_sq_oos diag_err_sq_rire diag_err_sq_rree diag_err_sq_tree ";
constexpr std::string_view ep_counter_names =
    "connect disconnect post_send post_send_data post_send_ud post_send_ud_data post_recv "
    "post_recv_data post_write post_write_data post_write_imm post_write_imm_data post_read "
    "post_read_data post_cmp_swap post_fetch_add recv recv_data recv_ud recv_ud_data recv_imm "
    "recv_imm_data recv_rdma_imm recv_rdma_imm_data ";
constexpr std::string_view evd_counter_names =
    "wait wait_blocked wait_notify dequeue dequeue_found dequeue_not_found dequeue_poll "
    "dequeue_poll_found conn_callback dto_callback ";
static_assert(std::ranges::count(ia_counter_names, ' ') == DCNT_IA_ALL_COUNTERS);
static_assert(std::ranges::count(ep_counter_names, ' ') == DCNT_EP_ALL_COUNTERS);
static_assert(std::ranges::count(evd_counter_names, ' ') == DCNT_EVD_ALL_COUNTERS);

Result<void> for_each_counter(std::span<uint64_t> counters, int selector, bool reset, auto visit) {
  if (selector < 0 || selector > std::ssize(counters)) return make_argument_error(3);
  for (int i = 0; i < std::ssize(counters); ++i) {
    if (selector != i && selector != std::ssize(counters)) continue;
    visit(i);
    if (reset) counters[i] = 0;
  }
  return {};
}

}  // namespace

Result<void> query_counters(std::span<uint64_t> counters, int selector, DAT_UINT64* out,
                            bool reset) {
  if (out == nullptr) return make_argument_error(4);
  return for_each_counter(counters, selector, reset, [&](int i) { out[i] = counters[i]; });
}

Result<void> print_counters(std::span<uint64_t> counters, int selector, bool reset) {
  const auto [kind, names] =
      counters.size() == DCNT_IA_ALL_COUNTERS   ? std::pair{"IA", ia_counter_names}
      : counters.size() == DCNT_EP_ALL_COUNTERS ? std::pair{"EP", ep_counter_names}
                                                : std::pair{"EVD", evd_counter_names};
  return for_each_counter(counters, selector, reset, [&, kind = kind, names = names](int i) {
    if (counters[i] == 0 && selector != i) return;
    std::string_view name = names;
    for (int skipped = 0; skipped < i; ++skipped) name.remove_prefix(name.find(' ') + 1);
    log::write_unfiltered(
        std::format("{} counter {}={}", kind, name.substr(0, name.find(' ')), counters[i]));
  });
}

}  // namespace dapple
