// The IA, its attributes and counters, protection zones, and what every handle has in common.
#include <array>

#include "base/scope_exit.h"
#include "fixture.h"

namespace conformance {
namespace {

using InterfaceAdapter = TwoAdapters;

TEST_F(InterfaceAdapter, OpenMakesAnAsyncEvdThatQueryReports) {
  DAT_EVD_HANDLE reported{};
  assert_success(dat_ia_query(client.ia, &reported, 0, nullptr, 0, nullptr));
  EXPECT_EQ(reported, client.async.handle);
  const DAT_EVD_PARAM param = client.async.query();
  EXPECT_EQ(param.ia_handle, client.ia);
  EXPECT_TRUE(param.evd_flags & DAT_EVD_ASYNC_FLAG);
  EXPECT_GE(param.evd_qlen, 8);
}

TEST_F(InterfaceAdapter, SharesAnAsyncEvdThatOpenIsGiven) {
  DAT_EVD_HANDLE shared = client.async;
  DAT_IA_HANDLE third{};
  assert_success(dat_ia_open(get_entry_name(), 8, &shared, &third));
  DAT_EVD_HANDLE reported{};
  assert_success(dat_ia_query(third, &reported, 0, nullptr, 0, nullptr));
  EXPECT_EQ(reported, client.async.handle);
  assert_success(dat_ia_close(third, DAT_CLOSE_GRACEFUL_FLAG));
  client.async.expect_no_event();
}

TEST_F(InterfaceAdapter, OutlivesASharedAsyncEvdAndIgnoresAnEvdThatReusesItsHandle) {
  DAT_EVD_HANDLE shared = client.async;
  DAT_IA_HANDLE third{};
  assert_success(dat_ia_open(get_entry_name(), 8, &shared, &third));
  // An RDMA device without SRQs ends the test early.
  const dapple::ScopeExit close{
      [&] { EXPECT_EQ(dat_ia_close(third, DAT_CLOSE_ABRUPT_FLAG), DAT_SUCCESS); }};
  DAT_PZ_HANDLE other_pz{};
  DAT_SRQ_HANDLE queue{};
  DAT_SRQ_ATTR attributes{4, 1, 0};
  assert_success(dat_pz_create(third, &other_pz));
  skip_if_device_lacks("srq");
  assert_success(dat_srq_create(third, other_pz, &attributes, &queue));
  // An empty queue is below any watermark, so each of these calls makes an async event.
  assert_success(dat_srq_set_lw(queue, 1));
  client.async.expect(DAPPLE_WATERMARK_EVENT);

  assert_success(client.close());
  Evd reused_evd = server.create_evd(DAT_EVD_ASYNC_FLAG, 1);
  for (int created = 0; created < 100'000 && reused_evd.handle != shared; ++created) {
    assert_success(dat_evd_free(reused_evd));
    reused_evd = server.create_evd(DAT_EVD_ASYNC_FLAG, 1);
  }
  EXPECT_EQ(reused_evd.handle, shared) << "no EVD got the freed handle, so this test shows nothing";
  assert_success(dat_srq_set_lw(queue, 1));
  reused_evd.expect_no_event();
}

TEST_F(InterfaceAdapter, OpenRejectsBadArguments) {
  DAT_IA_HANDLE ia{};
  DAT_EVD_HANDLE async{};
  expect_error(DAT_INVALID_PARAMETER, dat_ia_open(get_entry_name(), -1, &async, &ia));
  expect_error(DAT_INVALID_PARAMETER, dat_ia_open(get_entry_name(), 8, nullptr, &ia));
  async = client.pz;
  expect_error(DAT_INVALID_HANDLE, dat_ia_open(get_entry_name(), 8, &async, &ia));
}

TEST_F(InterfaceAdapter, ReportsLimitsThatLegacyProgramsNeed) {
  const DAT_IA_ATTR& limits = client.limits;
  EXPECT_STRNE(limits.adapter_name, "");
  EXPECT_GE(limits.max_dto_per_ep, 128);
  EXPECT_GE(limits.max_evd_qlen, 6000);
  EXPECT_GE(limits.max_rdma_read_per_ep_in, 4);
  EXPECT_GE(limits.max_rdma_read_per_ep_out, 4);
  EXPECT_GE(limits.max_message_size, 4 * mib);
  EXPECT_GE(limits.max_rdma_size, 4 * mib);
  for (const int count : {limits.max_eps, limits.max_evds, limits.max_lmrs, limits.max_pzs,
                          limits.max_recv_per_srq}) {
    EXPECT_GT(count, 0);
  }
  EXPECT_FALSE(limits.zb_supported);
  EXPECT_EQ(limits.extension_supported, DAT_EXTENSION_IB);
  EXPECT_EQ(limits.extension_version, DAT_IB_EXTENSION_VERSION);
  skip_if_device_lacks("srq");
  EXPECT_GT(limits.max_srqs, 0);
  skip_if_device_lacks("long-sge-lists");
  EXPECT_GE(limits.max_iov_segments_per_dto, 20);
}

TEST_F(InterfaceAdapter, ReportsTheProviderCapabilities) {
  const DAT_PROVIDER_ATTR& provider = client.provider;
  EXPECT_EQ(provider.dapl_version_major, 2U);
  EXPECT_EQ(provider.dapl_version_minor, 0U);
  EXPECT_FALSE(provider.is_thread_safe) << "it must echo the registry entry";
  EXPECT_EQ(provider.iov_ownership_on_return, DAT_IOV_CONSUMER);
  EXPECT_EQ(provider.ep_creator, DAT_PSP_CREATES_EP_IFASKED);
  EXPECT_GE(provider.max_private_data_size, 68);
  skip_if_device_lacks("srq");
  EXPECT_TRUE(provider.srq_supported);
  EXPECT_TRUE(provider.srq_watermarks_supported);
  EXPECT_FALSE(provider.lmr_sync_req);
  EXPECT_FALSE(provider.ha_supported);
  for (const auto& row : provider.evd_stream_merging_supported) {
    for (const DAT_BOOLEAN supported : row) EXPECT_TRUE(supported);
  }
}

TEST_F(InterfaceAdapter, ReportsTheNamedAttributesThatOfaToolsRequire) {
  skip_if_device_lacks("atomics");
  for (const char* name :
       {"DAT_EXTENSION_INTERFACE", "DAT_IB_RDMA_READ", DAT_IB_ATTR_FETCH_AND_ADD,
        DAT_IB_ATTR_CMP_AND_SWAP, DAT_IB_ATTR_IMMED_DATA, DAT_IB_ATTR_UD, DAT_IB_ATTR_COUNTERS}) {
    EXPECT_EQ(client.get_named_attribute(name), "TRUE") << name;
  }
  EXPECT_EQ(client.get_named_attribute("DAT_IB_PORT_STATUS"), "ACTIVE");
  EXPECT_GE(std::stoi(client.get_named_attribute("DAT_IB_TRANSPORT_MTU")), 256);
}

TEST_F(InterfaceAdapter, QueryFillsEveryFieldWhateverTheMask) {
  DAT_IA_ATTR limits{};
  DAT_PROVIDER_ATTR provider{};
  assert_success(dat_ia_query(client.ia, nullptr, DAT_IA_FIELD_IA_ADAPTER_NAME, &limits,
                              DAT_PROVIDER_FIELD_PROVIDER_SPECIFIC_ATTR, &provider));
  EXPECT_TRUE(client.address.is_same_ia(limits.ia_address_ptr));
  EXPECT_EQ(provider.num_provider_specific_attr, client.provider.num_provider_specific_attr);
}

TEST_F(InterfaceAdapter, QueryRejectsBadMasksAndMissingOutputs) {
  DAT_IA_ATTR limits{};
  DAT_PROVIDER_ATTR provider{};
  for (const DAT_RETURN result :
       {dat_ia_query(client.ia, nullptr, 1ULL << 50, &limits, 0, nullptr),
        dat_ia_query(client.ia, nullptr, 0, nullptr, 1ULL << 50, &provider),
        dat_ia_query(client.ia, nullptr, DAT_IA_FIELD_ALL, nullptr, 0, nullptr),
        dat_ia_query(client.ia, nullptr, 0, nullptr, DAT_PROVIDER_FIELD_ALL, nullptr)}) {
    expect_error(DAT_INVALID_PARAMETER, result);
  }
}

TEST_F(InterfaceAdapter, HasNoHighAvailabilityPartner) {
  DAT_BOOLEAN related = DAT_TRUE;
  assert_success(dapple_ia_ha_related(client.ia, get_entry_name(), &related));
  EXPECT_FALSE(related);
  expect_error(DAT_INVALID_PARAMETER, dapple_ia_ha_related(client.ia, get_entry_name(), nullptr));
}

TEST_F(InterfaceAdapter, RejectsAnUnknownExtension) {
  expect_error(DAT_NOT_IMPLEMENTED, dat_extension_op(client.ia, 0x7FF));
  expect_error(DAT_NOT_IMPLEMENTED, dat_extension_op(client.ia, DAT_IB_COLLECTIVE_BARRIER_OP));
}

TEST(Closing, GracefulCloseWaitsForTheLastChild) {
  Adapter adapter;
  expect_error(DAT_INVALID_PARAMETER, adapter.close(DAT_CLOSE_FLAGS(unknown_bit)));
  const Region region = adapter.allocate_region(64);
  expect_error(DAT_INVALID_STATE, dat_pz_free(adapter.pz));
  expect_error(DAT_INVALID_STATE, adapter.close(DAT_CLOSE_GRACEFUL_FLAG));
  assert_success(dat_lmr_free(region.lmr));
  expect_error(DAT_INVALID_STATE, adapter.close(DAT_CLOSE_GRACEFUL_FLAG));
  assert_success(dat_pz_free(adapter.pz));
  assert_success(adapter.close(DAT_CLOSE_GRACEFUL_FLAG));
}

TEST(Closing, ASecondCloseIsRejected) {
  Adapter adapter;
  DAT_IA_HANDLE ia = adapter.ia;
  assert_success(adapter.close());
  expect_error(DAT_INVALID_HANDLE, dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
}

TEST(OpenQuery, GivesTheAttributesOfAnEntryThatIsNotOpen) {
  DAT_IA_HANDLE ia{};
  DAT_IA_ATTR limits{};
  DAT_PROVIDER_ATTR provider{};
  assert_success(dat_ib_open_query(get_entry_name(), &ia, DAT_IA_FIELD_ALL, &limits,
                                   DAT_PROVIDER_FIELD_ALL, &provider));
  EXPECT_NE(limits.ia_address_ptr, nullptr);
  const std::string mtu = find_named_value(
      provider.provider_specific_attr, provider.num_provider_specific_attr, "DAT_IB_TRANSPORT_MTU");
  assert_success(dat_ib_close_query(ia));

  const Adapter opened;
  EXPECT_STREQ(limits.adapter_name, opened.limits.adapter_name);
  EXPECT_EQ(provider.max_private_data_size, opened.provider.max_private_data_size);
  EXPECT_EQ(mtu, opened.get_named_attribute("DAT_IB_TRANSPORT_MTU"));
}

using ProtectionZone = TwoAdapters;

TEST_F(ProtectionZone, ReportsItsAdapter) {
  DAT_PZ_PARAM param{};
  assert_success(dat_pz_query(server.pz, DAT_PZ_FIELD_ALL, &param));
  EXPECT_EQ(param.ia_handle, server.ia);
  expect_error(DAT_INVALID_PARAMETER,
               dat_pz_query(server.pz, DAT_PZ_PARAM_MASK(unknown_bit), &param));
  expect_error(DAT_INVALID_PARAMETER, dat_pz_query(server.pz, DAT_PZ_FIELD_ALL, nullptr));
  expect_error(DAT_INVALID_PARAMETER, dat_pz_create(server.ia, nullptr));
}

TEST_F(ProtectionZone, CannotBeFreedWhileAnEndpointUsesIt) {
  expect_error(DAT_INVALID_STATE, dat_pz_free(client.pz));
  assert_success(dat_ep_free(client_ep));
  assert_success(dat_pz_free(client.pz));
}

class Handles : public TwoAdapters, public testing::WithParamInterface<DAT_HANDLE_TYPE> {
 protected:
  DAT_HANDLE create_object() {
    DAT_HANDLE created{};
    DAT_SRQ_ATTR queue{4, 1, 0};
    switch (GetParam()) {
      case DAT_HANDLE_TYPE_IA:
        return extra_adapter_.emplace().ia;
      case DAT_HANDLE_TYPE_EP:
        return server_ep;
      case DAT_HANDLE_TYPE_EVD:
        return server.create_evd(DAT_EVD_SOFTWARE_FLAG);
      case DAT_HANDLE_TYPE_LMR:
        return server.allocate_region(64).lmr;
      case DAT_HANDLE_TYPE_PSP:
        return listener.handle;
      case DAT_HANDLE_TYPE_PZ:
        return server.create_pz();
      case DAT_HANDLE_TYPE_CR:
        client_ep.connect(listener.address, listener.qualifier);
        return listener.wait_for_request();
      case DAT_HANDLE_TYPE_RMR:
        skip_if_device_lacks("pz-windows");
        assert_success(dat_rmr_create(server.pz, &created));
        return created;
      case DAT_HANDLE_TYPE_RSP:
        assert_success(dat_rsp_create(server.ia, allocate_qualifier(), server_ep, listener.arrivals,
                                      &created));
        return created;
      case DAT_HANDLE_TYPE_CNO:
        assert_success(dat_cno_create(server.ia, {}, &created));
        return created;
      case DAT_HANDLE_TYPE_SRQ:
        skip_if_device_lacks("srq");
        assert_success(dat_srq_create(server.ia, server.pz, &queue, &created));
        return created;
      default:
        assert_success(dapple_csp_create(server.ia, &comm_,
                                         server.get_ip_address(allocate_qualifier()),
                                         listener.arrivals, &created));
        return created;
    }
  }

  DAT_RETURN free_object(DAT_HANDLE handle) {
    switch (GetParam()) {
      case DAT_HANDLE_TYPE_IA:
        return handle == extra_adapter_->ia ? extra_adapter_->close()
                                            : dat_ia_close(handle, DAT_CLOSE_DEFAULT);
      case DAT_HANDLE_TYPE_EP:
        return dat_ep_free(handle);
      case DAT_HANDLE_TYPE_EVD:
        return dat_evd_free(handle);
      case DAT_HANDLE_TYPE_LMR:
        return dat_lmr_free(handle);
      case DAT_HANDLE_TYPE_PSP:
        return dat_psp_free(handle);
      case DAT_HANDLE_TYPE_PZ:
        return dat_pz_free(handle);
      case DAT_HANDLE_TYPE_CR:
        return dat_cr_reject(handle, 0, nullptr);
      case DAT_HANDLE_TYPE_RMR:
        return dat_rmr_free(handle);
      case DAT_HANDLE_TYPE_RSP:
        return dat_rsp_free(handle);
      case DAT_HANDLE_TYPE_CNO:
        return dat_cno_free(handle);
      case DAT_HANDLE_TYPE_SRQ:
        return dat_srq_free(handle);
      default:
        return dapple_csp_free(handle);
    }
  }

  /// Every other call that takes a handle of this type, with its other arguments valid.
  void expect_rejected_by_every_call(DAT_HANDLE invalid_handle);

 private:
  std::optional<Adapter> extra_adapter_;
  DAT_COMM comm_{AF_INET, SOCK_STREAM, IPPROTO_TCP};
  Region memory_ = client.allocate_region(64);
};

void Handles::expect_rejected_by_every_call(DAT_HANDLE invalid_handle) {
  const auto expect_invalid_handle = [](DAT_RETURN result, CallSite call_site = {}) {
    expect_error(DAT_INVALID_HANDLE, result, call_site);
  };
  constexpr auto no_flags = DAT_COMPLETION_DEFAULT_FLAG;
  DAT_HANDLE output_handle{};
  DAT_COUNT count{};
  DAT_CONN_QUAL qualifier = allocate_qualifier();
  DAT_EVENT event{};
  event.event_number = DAT_SOFTWARE_EVENT;
  DAT_LMR_TRIPLET local = memory_.local(0, 8);
  DAT_RMR_TRIPLET remote = memory_.remote(0, 8);
  DAT_SRQ_ATTR queue{4, 1, 0};
  const DAT_EP_ATTR attributes = make_default_attributes();
  const auto register_memory = [&](DAT_IA_HANDLE ia, DAT_PZ_HANDLE pz) {
    return dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, {.for_va = memory_.bytes}, 64, pz,
                          DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &output_handle, nullptr, nullptr,
                          nullptr, nullptr);
  };

  switch (GetParam()) {
    case DAT_HANDLE_TYPE_IA: {
      DAT_BOOLEAN related{};
      expect_invalid_handle(dat_ia_query(invalid_handle, &output_handle, 0, nullptr, 0, nullptr));
      expect_invalid_handle(dat_pz_create(invalid_handle, &output_handle));
      expect_invalid_handle(dat_cno_create(invalid_handle, {}, &output_handle));
      expect_invalid_handle(
          dat_evd_create(invalid_handle, 1, nullptr, DAT_EVD_DTO_FLAG, &output_handle));
      expect_invalid_handle(dat_ep_create(invalid_handle, client.pz, nullptr, nullptr, nullptr,
                                          nullptr, &output_handle));
      expect_invalid_handle(dat_psp_create(invalid_handle, qualifier, listener.arrivals,
                                           DAT_PSP_CONSUMER_FLAG, &output_handle));
      expect_invalid_handle(dat_psp_create_any(invalid_handle, &qualifier, listener.arrivals,
                                               DAT_PSP_CONSUMER_FLAG, &output_handle));
      expect_invalid_handle(
          dat_rsp_create(invalid_handle, qualifier, server_ep, listener.arrivals, &output_handle));
      expect_invalid_handle(dat_srq_create(invalid_handle, client.pz, &queue, &output_handle));
      expect_invalid_handle(register_memory(invalid_handle, client.pz));
      expect_invalid_handle(dat_lmr_sync_rdma_read(invalid_handle, &local, 1));
      expect_invalid_handle(dat_lmr_sync_rdma_write(invalid_handle, &local, 1));
      expect_invalid_handle(dapple_csp_create(invalid_handle, &comm_, server.get_ip_address(1),
                                              listener.arrivals, &output_handle));
      expect_invalid_handle(dapple_cno_fd_create(invalid_handle, &count, &output_handle));
      expect_invalid_handle(dapple_ia_ha_related(invalid_handle, get_entry_name(), &related));
      expect_invalid_handle(dapple_query_counters(invalid_handle, nullptr, 0, &count));
      break;
    }
    case DAT_HANDLE_TYPE_EP: {
      DAT_EP_PARAM param = client_ep.query();
      DAT_IB_ADDR_HANDLE peer{};
      expect_invalid_handle(dat_ep_query(invalid_handle, DAT_EP_FIELD_ALL, &param));
      expect_invalid_handle(
          dat_ep_modify(invalid_handle, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, &param));
      expect_invalid_handle(dat_ep_connect(invalid_handle, server.address, qualifier, 1000, 0,
                                           nullptr, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
      expect_invalid_handle(
          dat_ep_dup_connect(client_ep, invalid_handle, 1000, 0, nullptr, DAT_QOS_BEST_EFFORT));
      expect_invalid_handle(
          dapple_ep_common_connect(invalid_handle, server.get_ip_address(1), 1000, 0, nullptr));
      expect_invalid_handle(dat_ep_disconnect(invalid_handle, DAT_CLOSE_ABRUPT_FLAG));
      expect_invalid_handle(dat_ep_reset(invalid_handle));
      expect_invalid_handle(dat_ep_get_status(invalid_handle, &param.ep_state, nullptr, nullptr));
      expect_invalid_handle(dat_ep_recv_query(invalid_handle, &count, nullptr));
      expect_invalid_handle(dat_ep_set_watermark(invalid_handle, 1, 2));
      expect_invalid_handle(dat_ep_post_send(invalid_handle, 1, &local, {}, no_flags));
      expect_invalid_handle(dat_ep_post_recv(invalid_handle, 1, &local, {}, no_flags));
      expect_invalid_handle(
          dat_ep_post_rdma_read(invalid_handle, 1, &local, {}, &remote, no_flags));
      expect_invalid_handle(
          dat_ep_post_rdma_write(invalid_handle, 1, &local, {}, &remote, no_flags));
      expect_invalid_handle(dapple_ep_post_send_with_invalidate(invalid_handle, 1, &local, {},
                                                                no_flags, DAT_FALSE, 0));
      expect_invalid_handle(
          dapple_ep_post_rdma_read_to_rmr(invalid_handle, &remote, {}, &remote, no_flags));
      expect_invalid_handle(
          dat_ib_post_fetch_and_add(invalid_handle, 1, &local, make_cookie(0), &remote, no_flags));
      expect_invalid_handle(dat_ib_post_cmp_and_swap(invalid_handle, 1, 2, &local, make_cookie(0),
                                                     &remote, no_flags));
      expect_invalid_handle(dat_ib_post_rdma_write_immed(invalid_handle, 1, &local, make_cookie(0),
                                                         &remote, 1, no_flags));
      expect_invalid_handle(
          dat_ib_post_send_ud(invalid_handle, 1, &local, &peer, make_cookie(0), no_flags));
      expect_invalid_handle(
          dat_rsp_create(server.ia, qualifier, invalid_handle, listener.arrivals, &output_handle));
      break;
    }
    case DAT_HANDLE_TYPE_EVD: {
      DAT_EVD_PARAM param{};
      expect_invalid_handle(dat_evd_query(invalid_handle, DAT_EVD_FIELD_ALL, &param));
      expect_invalid_handle(dat_evd_modify_cno(invalid_handle, nullptr));
      expect_invalid_handle(dat_evd_enable(invalid_handle));
      expect_invalid_handle(dat_evd_disable(invalid_handle));
      expect_invalid_handle(dat_evd_set_unwaitable(invalid_handle));
      expect_invalid_handle(dat_evd_clear_unwaitable(invalid_handle));
      expect_invalid_handle(dat_evd_resize(invalid_handle, 8));
      expect_invalid_handle(dat_evd_post_se(invalid_handle, &event));
      expect_invalid_handle(dat_evd_dequeue(invalid_handle, &event));
      expect_invalid_handle(dat_evd_wait(invalid_handle, 0, 1, &event, &count));
      expect_invalid_handle(dat_psp_create(server.ia, qualifier, invalid_handle,
                                           DAT_PSP_CONSUMER_FLAG, &output_handle));
      if (invalid_handle == nullptr) break;
      expect_invalid_handle(dat_ep_create(server.ia, server.pz, invalid_handle, nullptr, nullptr,
                                          nullptr, &output_handle));
      expect_invalid_handle(dat_ep_create(server.ia, server.pz, nullptr, invalid_handle, nullptr,
                                          nullptr, &output_handle));
      expect_invalid_handle(dat_ep_create(server.ia, server.pz, nullptr, nullptr, invalid_handle,
                                          nullptr, &output_handle));
      break;
    }
    case DAT_HANDLE_TYPE_LMR: {
      DAT_LMR_PARAM param{};
      expect_invalid_handle(dat_lmr_query(invalid_handle, DAT_LMR_FIELD_ALL, &param));
      break;
    }
    case DAT_HANDLE_TYPE_PSP: {
      DAT_PSP_PARAM param{};
      expect_invalid_handle(dat_psp_query(invalid_handle, DAT_PSP_FIELD_ALL, &param));
      break;
    }
    case DAT_HANDLE_TYPE_PZ: {
      DAT_PZ_PARAM param{};
      expect_invalid_handle(dat_pz_query(invalid_handle, DAT_PZ_FIELD_ALL, &param));
      expect_invalid_handle(dat_rmr_create(invalid_handle, &output_handle));
      expect_invalid_handle(dapple_rmr_create_for_ep(invalid_handle, &output_handle));
      expect_invalid_handle(dat_srq_create(server.ia, invalid_handle, &queue, &output_handle));
      expect_invalid_handle(register_memory(server.ia, invalid_handle));
      if (invalid_handle == nullptr) break;
      expect_invalid_handle(dat_ep_create(server.ia, invalid_handle, nullptr, nullptr, nullptr,
                                          nullptr, &output_handle));
      break;
    }
    case DAT_HANDLE_TYPE_CR: {
      DAT_CR_PARAM param{};
      expect_invalid_handle(dat_cr_query(invalid_handle, DAT_CR_FIELD_ALL, &param));
      expect_invalid_handle(dat_cr_accept(invalid_handle, server_ep, 0, nullptr));
      expect_invalid_handle(dat_cr_handoff(invalid_handle, listener.qualifier));
      break;
    }
    case DAT_HANDLE_TYPE_RMR: {
      DAT_RMR_PARAM param{};
      expect_invalid_handle(dat_rmr_query(invalid_handle, DAT_RMR_FIELD_ALL, &param));
      expect_invalid_handle(dat_rmr_bind(invalid_handle, memory_.lmr, &local, DAT_MEM_PRIV_ALL_FLAG,
                                         DAT_VA_TYPE_VA, client_ep, {}, no_flags,
                                         &param.rmr_context));
      break;
    }
    case DAT_HANDLE_TYPE_RSP: {
      DAT_RSP_PARAM param{};
      expect_invalid_handle(dat_rsp_query(invalid_handle, DAT_RSP_FIELD_ALL, &param));
      break;
    }
    case DAT_HANDLE_TYPE_CNO: {
      DAT_CNO_PARAM param{};
      expect_invalid_handle(dat_cno_query(invalid_handle, DAT_CNO_FIELD_ALL, &param));
      expect_invalid_handle(dat_cno_modify_agent(invalid_handle, {}));
      expect_invalid_handle(dat_cno_wait(invalid_handle, 0, &output_handle));
      expect_invalid_handle(dapple_cno_trigger(invalid_handle, &output_handle));
      if (invalid_handle == nullptr) break;
      expect_invalid_handle(
          dat_evd_create(server.ia, 1, invalid_handle, DAT_EVD_DTO_FLAG, &output_handle));
      expect_invalid_handle(dat_evd_modify_cno(server_ep.events, invalid_handle));
      break;
    }
    case DAT_HANDLE_TYPE_SRQ: {
      DAT_SRQ_PARAM param{};
      expect_invalid_handle(dat_srq_query(invalid_handle, DAT_SRQ_FIELD_ALL, &param));
      expect_invalid_handle(dat_srq_post_recv(invalid_handle, 1, &local, {}));
      expect_invalid_handle(dat_srq_resize(invalid_handle, 8));
      expect_invalid_handle(dat_srq_set_lw(invalid_handle, 1));
      expect_invalid_handle(dat_ep_create_with_srq(server.ia, server.pz, server_ep.receives,
                                                   server_ep.requests, server_ep.events,
                                                   invalid_handle, &attributes, &output_handle));
      break;
    }
    default: {
      DAT_CSP_PARAM param{};
      expect_invalid_handle(dapple_csp_query(invalid_handle, DAT_CSP_FIELD_ALL, &param));
    }
  }
}

TEST_P(Handles, ReportTheirTypeAndStoreAContext) {
  DAT_HANDLE handle = create_object();
  DAT_HANDLE_TYPE type{};
  assert_success(dat_get_handle_type(handle, &type));
  EXPECT_EQ(type, GetParam());

  DAT_CONTEXT context = make_cookie(1);
  assert_success(dat_get_consumer_context(handle, &context));
  EXPECT_EQ(context.as_64, 0U);
  assert_success(dat_set_consumer_context(handle, make_cookie(0xFEDCBA9876543210)));
  assert_success(dat_get_consumer_context(handle, &context));
  EXPECT_EQ(context.as_64, 0xFEDCBA9876543210);

  expect_error(DAT_INVALID_PARAMETER, dat_get_consumer_context(handle, nullptr));
  expect_error(DAT_INVALID_PARAMETER, dat_get_handle_type(handle, nullptr));
}

TEST_P(Handles, AreRejectedWhenNullFreedOrOfAnotherType) {
  DAT_HANDLE freed = create_object();
  assert_success(free_object(freed));
  DAT_HANDLE other = GetParam() == DAT_HANDLE_TYPE_PZ ? client_ep.events.handle : client.pz;
  for (DAT_HANDLE invalid_handle : {DAT_HANDLE_NULL, other, freed}) {
    SCOPED_TRACE(invalid_handle == freed   ? "freed"
                 : invalid_handle == other ? "of another type"
                                           : "null");
    expect_rejected_by_every_call(invalid_handle);
    expect_error(DAT_INVALID_HANDLE, free_object(invalid_handle));
  }

  // libdat2 itself would dereference a closed IA's number in the calls below.
  if (GetParam() == DAT_HANDLE_TYPE_IA) return;
  DAT_HANDLE_TYPE type{};
  DAT_CONTEXT context{};
  expect_error(DAT_INVALID_HANDLE, dat_get_handle_type(freed, &type));
  expect_error(DAT_INVALID_HANDLE, dat_get_consumer_context(freed, &context));
  expect_error(DAT_INVALID_HANDLE, dat_set_consumer_context(freed, context));
}

constexpr std::array handle_names{"Cr", "Ep",  "Evd", "Ia",  "Lmr", "Psp",
                                  "Pz", "Rmr", "Rsp", "Cno", "Srq", "Csp"};
INSTANTIATE_TEST_SUITE_P(, Handles,
                         testing::Values(DAT_HANDLE_TYPE_CR, DAT_HANDLE_TYPE_EP,
                                         DAT_HANDLE_TYPE_EVD, DAT_HANDLE_TYPE_IA,
                                         DAT_HANDLE_TYPE_LMR, DAT_HANDLE_TYPE_PSP,
                                         DAT_HANDLE_TYPE_PZ, DAT_HANDLE_TYPE_RMR,
                                         DAT_HANDLE_TYPE_RSP, DAT_HANDLE_TYPE_CNO,
                                         DAT_HANDLE_TYPE_SRQ, DAT_HANDLE_TYPE_CSP),
                         [](const auto& each) { return handle_names.at(each.param); });

class Counters : public Connected {
 protected:
  /// The header's own macros for the counter operations name identifiers that do not exist.
  static std::vector<DAT_UINT64> read_counters(DAT_HANDLE handle, int counter_index,
                                               bool reset = false) {
    std::vector<DAT_UINT64> values(DCNT_IA_ALL_COUNTERS);
    assert_success(dat_extension_op(handle, DAT_IB_QUERY_COUNTERS_OP, counter_index, values.data(),
                                    int{reset}));
    return values;
  }
};

TEST_F(Counters, OfAnEndpointCountOperationsAndBytes) {
  server_ep.receive(server_memory.local(0, 100), 1);
  client_ep.send(client_memory.local(0, 60), 2);
  client_ep.write(client_memory.local(0, 200), server_memory.remote(1000), 3);
  client_ep.read(client_memory.local(1000, 300), server_memory.remote(2000), 4);
  for (const int id : {2, 3, 4}) client_ep.requests.expect_completion(id);
  server_ep.receives.expect_completion(1);

  const auto sent = read_counters(client_ep, DCNT_EP_ALL_COUNTERS);
  EXPECT_EQ(sent[DCNT_EP_CONNECT], 1U);
  EXPECT_EQ(sent[DCNT_EP_POST_SEND], 1U);
  EXPECT_EQ(sent[DCNT_EP_POST_SEND_DATA], 60U);
  EXPECT_EQ(sent[DCNT_EP_POST_WRITE_DATA], 200U);
  EXPECT_EQ(sent[DCNT_EP_POST_READ_DATA], 300U);
  const auto received = read_counters(server_ep, DCNT_EP_ALL_COUNTERS);
  EXPECT_EQ(received[DCNT_EP_POST_RECV], 1U);
  EXPECT_EQ(received[DCNT_EP_RECV], 1U);
  EXPECT_EQ(received[DCNT_EP_RECV_DATA], 60U);
}

TEST_F(Counters, OfAnAdapterCountObjectsAndHandshakes) {
  assert_success(dat_pz_free(server.create_pz()));
  const auto values = read_counters(server.ia, DCNT_IA_ALL_COUNTERS);
  EXPECT_EQ(values[DCNT_IA_PZ_CREATE], 2U);
  EXPECT_EQ(values[DCNT_IA_PZ_FREE], 1U);
  EXPECT_EQ(values[DCNT_IA_EP_CREATE], 1U);
  EXPECT_EQ(values[DCNT_IA_SP_CR], 1U);
  EXPECT_EQ(values[DCNT_IA_SP_CR_ACCEPTED], 1U);
  EXPECT_GE(values[DCNT_IA_CM_REQ_RX], 1U);
}

TEST_F(Counters, OfAnEvdCountDequeues) {
  const Evd evd = client.create_evd(DAT_EVD_SOFTWARE_FLAG);
  DAT_EVENT event{};
  evd.post();
  assert_success(dat_evd_dequeue(evd, &event));
  expect_error(DAT_QUEUE_EMPTY, dat_evd_dequeue(evd, &event));
  const auto values = read_counters(evd, DCNT_EVD_ALL_COUNTERS);
  EXPECT_EQ(values[DCNT_EVD_DEQUEUE], 2U);
  EXPECT_EQ(values[DCNT_EVD_DEQUEUE_FOUND], 1U);
  EXPECT_EQ(values[DCNT_EVD_DEQUEUE_NOT_FOUND], 1U);
}

TEST_F(Counters, CanBeReadAndResetSingly) {
  expect_message_delivered(client_ep, server_ep);
  const auto one = read_counters(client_ep, DCNT_EP_POST_SEND, /*reset=*/true);
  EXPECT_EQ(one[DCNT_EP_POST_SEND], 1U);
  EXPECT_EQ(one[DCNT_EP_CONNECT], 0U);
  const auto all = read_counters(client_ep, DCNT_EP_ALL_COUNTERS);
  EXPECT_EQ(all[DCNT_EP_POST_SEND], 0U);
  EXPECT_EQ(all[DCNT_EP_CONNECT], 1U);
}

TEST_F(Counters, ArePrintedToStandardErrorOnly) {
  OutputCapture output{STDOUT_FILENO};
  OutputCapture error_output{STDERR_FILENO};
  const DAT_RETURN result =
      dat_extension_op(client_ep, DAT_IB_PRINT_COUNTERS_OP, int{DCNT_EP_ALL_COUNTERS}, 1);
  const std::string errors = error_output.finish();
  EXPECT_EQ(output.finish(), "");
  assert_success(result);
  EXPECT_NE(errors, "");
  EXPECT_EQ(read_counters(client_ep, DCNT_EP_CONNECT)[DCNT_EP_CONNECT], 0U)
      << "printing must have reset the counters";
}

TEST_F(Counters, RejectBadArguments) {
  std::array<DAT_UINT64, DCNT_IA_ALL_COUNTERS> values{};
  for (const int counter_index : {-1, DCNT_EP_ALL_COUNTERS + 1}) {
    expect_error(DAT_INVALID_PARAMETER, dat_extension_op(client_ep, DAT_IB_QUERY_COUNTERS_OP,
                                                         counter_index, values.data(), 0));
  }
  expect_error(DAT_INVALID_PARAMETER,
               dat_extension_op(client_ep, DAT_IB_QUERY_COUNTERS_OP, 0, nullptr, 0));
  expect_error(DAT_INVALID_HANDLE,
               dat_extension_op(client.pz, DAT_IB_QUERY_COUNTERS_OP, 0, values.data(), 0));
  for (const int operation : {DAT_IB_START_COUNTERS_OP, DAT_IB_STOP_COUNTERS_OP}) {
    assert_success(dat_extension_op(client.ia, operation, int{DCNT_IA_CM}));
    expect_error(DAT_INVALID_HANDLE, dat_extension_op(client_ep, operation, int{DCNT_IA_CM}));
  }
}

TEST_F(Counters, ByNameFillNoMoreThanTheCapacity) {
  std::array<DAPPLE_COUNTER, 3> counters{};
  int count = 0;
  assert_success(dapple_query_counters(client.ia, counters.data(), 2, &count));
  EXPECT_GE(count, 15);
  EXPECT_NE(counters[1].name, nullptr);
  EXPECT_EQ(counters[2].name, nullptr);
  expect_error(DAT_INVALID_PARAMETER,
               dapple_query_counters(client.ia, counters.data(), -1, &count));
  expect_error(DAT_INVALID_PARAMETER, dapple_query_counters(client.ia, nullptr, 2, &count));
}

TEST_F(Counters, ByNameCoverSharedMemoryAndRcWhileAConnectionLastsAndAfterIt) {
  const std::string actual_path = client_ep.get_data_path();
  server_ep.receive(server_memory.local(0, 100), 1);
  client_ep.send(client_memory.local(0, 60), 2);
  client_ep.write(client_memory.local(0, 200), server_memory.remote(1000), 3);
  for (const int id : {2, 3}) client_ep.requests.expect_completion(id);
  server_ep.receives.expect_completion(1);
  for (const bool freed : {false, true}) {
    if (freed) assert_success(dat_ep_free(client_ep));
    for (const std::string path : {"shm", "rc"}) {
      const uint64_t fraction = path == actual_path ? 1 : 0;
      EXPECT_EQ(client.get_counter(path + "_requests"), 2 * fraction);
      EXPECT_EQ(client.get_counter(path + "_bytes_sent"), 260 * fraction);
      EXPECT_EQ(server.get_counter(path + "_receives"), fraction);
      EXPECT_EQ(server.get_counter(path + "_bytes_received"), 60 * fraction);
    }
  }
}

TEST_F(Counters, ByNameReportTheDataPathAndTheTraffic) {
  expect_message_delivered(client_ep, server_ep);
  const std::string actual_path = client_ep.get_data_path();
  EXPECT_EQ(server_ep.get_data_path(), actual_path);
  if (const char* expected = std::getenv("DAPPLE_TEST_PATH")) {
    EXPECT_EQ(actual_path, expected);
  }
  EXPECT_EQ(server.get_counter("connections_" + actual_path), 1U);
  for (const std::string path : {"shm", "udp", "rc", "rud"}) {
    EXPECT_EQ(client.get_counter("connections_" + path), path == actual_path ? 1U : 0U) << path;
  }
  // Between IAs that share memory, even the handshake may need no packet.
  if (actual_path == "udp" || actual_path == "rud") {
    EXPECT_GT(client.get_counter("packets_sent"), 0U);
    EXPECT_GT(client.get_counter("packets_received"), 0U);
  }
  EXPECT_EQ(client.get_counter("dropped_malformed"), 0U);
  for (const char* name :
       {"resends", "duplicates", "acks_alone", "acks_piggybacked", "window_stalls",
        "dropped_unknown_connection", "dropped_no_room", "dropped_no_receive"}) {
    EXPECT_NO_THROW(client.get_counter(name));
  }
}

}  // namespace
}  // namespace conformance
