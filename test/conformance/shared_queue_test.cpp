// Shared receive queues and watermarks.
#include "fixture.h"

namespace conformance {
namespace {

/// `client_ep` is connected to `server_ep`, which receives through `srq`.
class SharedQueue : public TwoAdapters {
 protected:
  static constexpr size_t slot_size = 256;

  SharedQueue() {
    DAT_SRQ_ATTR attributes{8, 2, DAT_SRQ_LW_DEFAULT};
    skip_if_device_lacks("srq");
    assert_success(dat_srq_create(server.ia, server.pz, &attributes, &srq));
    server_ep = create_srq_endpoint();
    connect_pair(client_ep, server_ep);
  }

  Endpoint create_srq_endpoint() const {
    Endpoint created = server_ep;
    created.receives = server.create_evd(DAT_EVD_DTO_FLAG);
    const DAT_EP_ATTR attributes = make_default_attributes();
    assert_success(dat_ep_create_with_srq(server.ia, server.pz, created.receives, created.requests,
                                          created.events, srq, &attributes, &created.handle));
    return created;
  }

  /// Posts buffers numbered from `first`.
  void post_buffers(int count, int first = 0, CallSite call_site = {}) const {
    for (int id = first; id < first + count; ++id) {
      DAT_LMR_TRIPLET slot = pool.local(id % 64 * slot_size, slot_size);
      assert_success(dat_srq_post_recv(srq, 1, &slot, make_cookie(id)), call_site);
    }
  }

  /// A message from `client_ep` must be received into buffer `id`.
  void expect_delivery(int id, CallSite call_site = {}) const {
    client_ep.send(message.local(), 1);
    server_ep.receives.expect_completion(id, DAT_DTO_SUCCESS, call_site);
    client_ep.requests.expect_completion(1, DAT_DTO_SUCCESS, call_site);
  }

  DAT_SRQ_PARAM query_srq() const {
    DAT_SRQ_PARAM param{};
    assert_success(dat_srq_query(srq, DAT_SRQ_FIELD_ALL, &param));
    return param;
  }

  void expect_watermark(DAT_HANDLE handle, int reason, CallSite call_site = {}) const {
    const auto event = get_async_data(server.async.expect(DAPPLE_WATERMARK_EVENT, call_site));
    EXPECT_EQ(event.dat_handle, handle);
    EXPECT_EQ(event.reason, reason);
  }

  DAT_SRQ_HANDLE srq{};
  Region pool = server.allocate_region(64 * slot_size);
  Region message = client.allocate_region(100).fill();
};

TEST_F(SharedQueue, ReportsItsStateAndItsBuffers) {
  post_buffers(3);
  expect_delivery(0);
  DAT_SRQ_PARAM param = query_srq();
  EXPECT_EQ(param.ia_handle, server.ia);
  EXPECT_EQ(param.pz_handle, server.pz);
  EXPECT_EQ(param.srq_state, DAT_SRQ_STATE_OPERATIONAL);
  EXPECT_GE(param.max_recv_dtos, 8);
  EXPECT_GE(param.max_recv_iov, 2);
  EXPECT_EQ(param.available_dto_count, 2);
  EXPECT_EQ(param.outstanding_dto_count, 2);
  EXPECT_EQ(server_ep.query().srq_handle, srq);
  expect_error(DAT_INVALID_PARAMETER, dat_srq_query(srq, DAT_SRQ_PARAM_MASK(unknown_bit), &param));
}

TEST_F(SharedQueue, ServesEachEndpointOnItsOwnEvd) {
  const Endpoint active = client.create_endpoint();
  const Endpoint passive = create_srq_endpoint();
  connect_pair(active, passive);
  post_buffers(2);
  active.send(message.local(0, 50), 1);
  const auto received = get_dto_data(passive.receives.expect_completion(0));
  EXPECT_EQ(received.ep_handle, passive.handle);
  EXPECT_EQ(received.transfered_length, 50U);
  expect_delivery(1);
  expect_equal_bytes(pool.view(0, 50), message.view(0, 50));
  expect_equal_bytes(pool.view(slot_size, 100), message.view());
}

TEST_F(SharedQueue, WhenEmptyMakesEverySenderWait) {
  const Endpoint active = client.create_endpoint_like(client_ep);
  const Endpoint passive = create_srq_endpoint();
  connect_pair(active, passive);
  client_ep.send(message.local(), 1);
  active.send(message.local(), 1);
  client_ep.requests.expect_no_event();
  post_buffers(2);
  for (const Endpoint& end : {server_ep, passive}) {
    EXPECT_EQ(get_dto_data(end.receives.wait_for_event()).status, DAT_DTO_SUCCESS);
    client_ep.requests.expect_completion(1);
  }
}

TEST_F(SharedQueue, RejectsBadPostsAndAttributes) {
  DAT_LMR_TRIPLET slot = pool.local();
  expect_error(DAT_INVALID_STATE,
               dat_ep_post_recv(server_ep, 1, &slot, {}, to_completion_flags(0)));
  std::vector<DAT_LMR_TRIPLET> list(query_srq().max_recv_iov + 1, slot);
  expect_error(DAT_INVALID_PARAMETER, dat_srq_post_recv(srq, int(list.size()), list.data(), {}));
  post_buffers(query_srq().max_recv_dtos);
  expect_error(DAT_INSUFFICIENT_RESOURCES, dat_srq_post_recv(srq, 1, &slot, {}));

  DAT_SRQ_HANDLE created{};
  for (DAT_SRQ_ATTR bad : {DAT_SRQ_ATTR{-1, 1, 0}, DAT_SRQ_ATTR{8, -1, 0}}) {
    expect_error(DAT_INVALID_PARAMETER, dat_srq_create(server.ia, server.pz, &bad, &created));
  }
  expect_error(DAT_INVALID_PARAMETER, dat_srq_create(server.ia, server.pz, nullptr, &created));
}

TEST_F(SharedQueue, GrowsWithoutLosingBuffersAndNeverShrinksBelowThem) {
  post_buffers(6);
  expect_error(DAT_INVALID_STATE, dat_srq_resize(srq, 5));
  expect_error(DAT_INVALID_PARAMETER, dat_srq_resize(srq, -1));
  assert_success(dat_srq_resize(srq, 40));
  EXPECT_GE(query_srq().max_recv_dtos, 40);
  post_buffers(34, 6);
  for (int id = 0; id < 40; ++id) expect_delivery(id);
}

TEST_F(SharedQueue, KeepsItsBuffersThroughADisconnect) {
  post_buffers(2);
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
  server_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
  server_ep.receives.expect_no_event();
  client_ep = client.create_endpoint_like(client_ep);
  server_ep = create_srq_endpoint();
  connect_pair(client_ep, server_ep);
  expect_delivery(0);
}

TEST_F(SharedQueue, FollowsEachDisconnectWithAnAsyncEventInTheSameOrder) {
  const int count = select_size(40, 10);  // More than the async EVD was created for.
  std::vector<Endpoint> active{client_ep};
  for (int i = 1; i < count; ++i)
    connect_pair(active.emplace_back(client.create_endpoint_like(client_ep)),
                 create_srq_endpoint());
  for (const Endpoint& each : active)
    assert_success(dat_ep_disconnect(each, DAT_CLOSE_ABRUPT_FLAG));
  std::vector<DAT_EP_HANDLE> ended(count);
  for (DAT_EP_HANDLE& each : ended) {
    each =
        get_connection_data(server_ep.events.expect(DAT_CONNECTION_EVENT_DISCONNECTED)).ep_handle;
  }
  for (DAT_EP_HANDLE each : ended) {
    EXPECT_EQ(get_async_data(server.async.expect(DAT_ASYNC_ERROR_EP_BROKEN)).dat_handle, each);
  }
  server.async.expect_no_event();
  client.async.expect_no_event();
}

TEST_F(SharedQueue, CanBeFreedOnceNoEndpointUsesItEvenAfterItsMemory) {
  post_buffers(2);
  expect_error(DAT_INVALID_STATE, dat_srq_free(srq));
  assert_success(dat_ep_free(server_ep));
  assert_success(dat_lmr_free(pool.lmr));
  assert_success(dat_srq_free(srq));
}

TEST_F(SharedQueue, SignalsItsLowWatermarkOncePerArming) {
  post_buffers(4);
  assert_success(dat_srq_set_lw(srq, 3));
  EXPECT_EQ(query_srq().low_watermark, 3);
  expect_delivery(0);
  server.async.expect_no_event();
  expect_delivery(1);
  expect_watermark(srq, DAT_SRQ_LOW_WATERMARK_EVENT);
  expect_delivery(2);
  server.async.expect_no_event();

  assert_success(dat_srq_set_lw(srq, 3));
  expect_watermark(srq, DAT_SRQ_LOW_WATERMARK_EVENT);
}

TEST_F(SharedQueue, KeepsItsLowWatermarkBelowItsSize) {
  expect_error(DAT_INVALID_PARAMETER, dat_srq_set_lw(srq, query_srq().max_recv_dtos + 1));
  assert_success(dat_srq_set_lw(srq, 4));
  expect_error(DAT_INVALID_STATE, dat_srq_resize(srq, 3));
}

TEST_F(SharedQueue, AnIdleEndpointOwnsNoBuffer) {
  post_buffers(3);
  expect_delivery(0);
  DAT_COUNT buffer_count = -1;
  assert_success(dat_ep_recv_query(server_ep, &buffer_count, nullptr));
  EXPECT_EQ(buffer_count, 0);
}

TEST_F(SharedQueue, AnEndpointSignalsItsSoftWatermarkOncePerArming) {
  post_buffers(3);
  assert_success(dat_ep_set_watermark(server_ep, 1, DAT_WATERMARK_INFINITE));
  expect_delivery(0);
  server.async.expect_no_event();
  assert_success(dat_ep_set_watermark(server_ep, 0, DAT_WATERMARK_INFINITE));
  expect_delivery(1);
  expect_watermark(server_ep, DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT);
  expect_delivery(2);
  server.async.expect_no_event();
  expect_error(DAT_INVALID_PARAMETER, dat_ep_set_watermark(server_ep, -7, DAT_WATERMARK_INFINITE));
}

TEST_F(SharedQueue, AnEndpointBreaksAboveItsHardWatermark) {
  post_buffers(1);
  assert_success(dat_ep_set_watermark(server_ep, DAT_WATERMARK_INFINITE, 0));
  client_ep.send(message.local(), 1);
  server_ep.expect_final_event(DAT_CONNECTION_EVENT_BROKEN);
  client_ep.expect_broken_or_disconnected();
}

}  // namespace
}  // namespace conformance
