// The 79 functions of DAT 2.0. Each slot's type gives the arguments of its entry point.
#include "dat_compat/fast_paths.h"
#include "objects/cr.h"
#include "objects/service_point.h"

namespace dapple::abi {
namespace {

/// The registry passes only the name, so each kind of entry has an open function of its own.
template <bool thread_safe>
DAT_RETURN open(char* name, DAT_COUNT async_length, DAT_EVD_HANDLE* async_evd, DAT_IA_HANDLE* out) {
  const CancelDisableGuard no_cancel;
  return catch_exceptions([&]() -> Result<void> {
    if (async_evd == nullptr) return make_argument_error(3);
    return open_ia(name, thread_safe, async_length, async_evd).transform([&](DAT_IA_HANDLE ia) {
      *out = ia;
    });
  });
}

DAT_RETURN call_on_any_handle(DAT_HANDLE handle, const void* out, auto body) {
  const Access access{handle, Access::get_type(handle)};
  if (!access) return dat_error(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE1);
  if (out == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  body(*access.operator->());
  return DAT_SUCCESS;
}

DAT_RETURN set_context(DAT_HANDLE handle, DAT_CONTEXT context) {
  return call_on_any_handle(handle, &context, [&](Handle& found) { found.context = context; });
}

DAT_RETURN get_context(DAT_HANDLE handle, DAT_CONTEXT* out) {
  return call_on_any_handle(handle, out, [&](Handle& found) { *out = found.context; });
}

DAT_RETURN get_type(DAT_HANDLE handle, DAT_HANDLE_TYPE* out) {
  return call_on_any_handle(handle, out, [&](Handle&) { *out = Access::get_type(handle); });
}

}  // namespace

DAT_RETURN close_ia(DAT_IA_HANDLE handle, DAT_CLOSE_FLAGS flags) {
  const CancelDisableGuard no_cancel;
  Access access{handle, Ia::type};
  if (!access) return get_invalid_handle_code<Ia>();
  return catch_exceptions([&] { return access->object<Ia>().close(access.guard(), flags); });
}

DAT_PROVIDER make_table(bool thread_safe) {
  DAT_PROVIDER table{};
  table.ia_open_func = thread_safe ? open<true> : open<false>;
  table.ia_query_func = control<Ia, &Ia::query>;
  table.ia_close_func = close_ia;
  table.ia_ha_related_func = control<Ia, &Ia::ha_related>;
  table.set_consumer_context_func = set_context;
  table.get_consumer_context_func = get_context;
  table.get_handle_type_func = get_type;
  table.handle_extendedop_func = extension;

  table.cno_create_func = control<Ia, &Cno::create>;
  table.cno_fd_create_func = control<Ia, &Cno::create_with_descriptor>;
  table.cno_modify_agent_func = control<Cno, &Cno::modify_agent>;
  table.cno_query_func = control<Cno, &Cno::query>;
  table.cno_trigger_func = control<Cno, &Cno::last_trigger>;
  table.cno_wait_func = wait<Cno, &Cno::wait>;
  table.cno_free_func = control<Cno, &Cno::free>;

  table.evd_create_func = control<Ia, &Evd::create>;
  table.evd_query_func = control<Evd, &Evd::query>;
  table.evd_modify_cno_func = control<Evd, &Evd::modify_cno>;
  table.evd_enable_func = control<Evd, &Evd::enable>;
  table.evd_disable_func = control<Evd, &Evd::disable>;
  table.evd_set_unwaitable_func = control<Evd, &Evd::set_unwaitable>;
  table.evd_clear_unwaitable_func = control<Evd, &Evd::clear_unwaitable>;
  table.evd_resize_func = control<Evd, &Evd::resize>;
  table.evd_post_se_func = control<Evd, &Evd::post_software_event>;
  table.evd_dequeue_func = dequeue_fast;
  table.evd_wait_func = wait<Evd, &Evd::wait>;
  table.evd_free_func = control<Evd, &Evd::free>;

  table.ep_create_func = control<Ia, &Ep::create>;
  table.ep_create_with_srq_func = control<Ia, &Ep::create_with_srq>;
  table.ep_query_func = control<Ep, &Ep::query>;
  table.ep_modify_func = control<Ep, &Ep::modify>;
  table.ep_get_status_func = control<Ep, &Ep::get_status>;
  table.ep_recv_query_func = control<Ep, &Ep::query_receives>;
  table.ep_set_watermark_func = control<Ep, &Ep::set_watermarks>;
  table.ep_connect_func = control<Ep, &Ep::connect>;
  table.ep_common_connect_func = control<Ep, &Ep::common_connect>;
  table.ep_dup_connect_func = control<Ep, &Ep::dup_connect>;
  table.ep_disconnect_func = control<Ep, &Ep::disconnect>;
  table.ep_reset_func = control<Ep, &Ep::reset>;
  table.ep_free_func = control<Ep, &Ep::free>;
  table.ep_post_send_func = post_request_fast<Op::send, &Ep::post_send>;
  table.ep_post_send_with_invalidate_func = post<Ep, &Ep::post_send_with_invalidate>;
  table.ep_post_recv_func = post_receive_fast;
  table.ep_post_rdma_write_func = post_request_fast<Op::write, &Ep::post_write>;
  table.ep_post_rdma_read_func = post<Ep, &Ep::post_read>;
  table.ep_post_rdma_read_to_rmr_func = post<Ep, &Ep::post_read_to_rmr>;

  table.cr_query_func = control<Cr, &Cr::query>;
  table.cr_accept_func = control<Cr, &Cr::accept>;
  table.cr_reject_func = control<Cr, &Cr::reject>;
  table.cr_handoff_func = control<Cr, &Cr::handoff>;

  table.psp_create_func = control<Ia, &Psp::create>;
  table.psp_create_any_func = control<Ia, &Psp::create_any>;
  table.psp_query_func = control<Psp, &Psp::query>;
  table.psp_free_func = control<Psp, &Psp::free>;
  table.rsp_create_func = control<Ia, &Rsp::create>;
  table.rsp_query_func = control<Rsp, &Rsp::query>;
  table.rsp_free_func = control<Rsp, &Rsp::free>;
  table.csp_create_func = control<Ia, &Csp::create>;
  table.csp_query_func = control<Csp, &Csp::query>;
  table.csp_free_func = control<Csp, &Csp::free>;

  table.pz_create_func = control<Ia, &Pz::create>;
  table.pz_query_func = control<Pz, &Pz::query>;
  table.pz_free_func = control<Pz, &Pz::free>;
  table.lmr_create_func = control<Ia, &Lmr::create>;
  table.lmr_query_func = control<Lmr, &Lmr::query>;
  table.lmr_sync_rdma_read_func = control<Ia, &Lmr::sync>;
  table.lmr_sync_rdma_write_func = control<Ia, &Lmr::sync>;
  table.lmr_free_func = control<Lmr, &Lmr::free>;
  table.rmr_create_func = control<Pz, &Rmr::create>;
  table.rmr_create_for_ep_func = control<Pz, &Rmr::create_for_ep>;
  table.rmr_query_func = control<Rmr, &Rmr::query>;
  table.rmr_bind_func = control<Rmr, &Rmr::bind>;
  table.rmr_free_func = control<Rmr, &Rmr::free>;

  table.srq_create_func = control<Ia, &Srq::create>;
  table.srq_query_func = control<Srq, &Srq::query>;
  table.srq_resize_func = control<Srq, &Srq::resize>;
  table.srq_set_lw_func = control<Srq, &Srq::set_low_watermark>;
  table.srq_post_recv_func = post<Srq, &Srq::post_recv>;
  table.srq_free_func = control<Srq, &Srq::free>;
  return table;
}

}  // namespace dapple::abi
