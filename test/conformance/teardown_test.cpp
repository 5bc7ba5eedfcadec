// Disconnecting, flushing and freeing.
#include <future>

#include "fixture.h"

namespace conformance {
namespace {

constexpr int disconnected_event = DAT_CONNECTION_EVENT_DISCONNECTED;

class Teardown : public Connected {
 protected:
  void reconnect() const {
    assert_success(dat_ep_reset(client_ep));
    assert_success(dat_ep_reset(server_ep));
    EXPECT_EQ(client_ep.get_state(), DAT_EP_STATE_UNCONNECTED);
    connect_pair(client_ep, server_ep);
  }
};

TEST_F(Teardown, GivesEachSideOneEventForAnyInitiatorAndFlag) {
  expect_error(DAT_INVALID_PARAMETER, dat_ep_disconnect(client_ep, DAT_CLOSE_FLAGS(unknown_bit)));
  for (const auto flags : {DAT_CLOSE_ABRUPT_FLAG, DAT_CLOSE_GRACEFUL_FLAG}) {
    for (const Endpoint& initiator : {client_ep, server_ep}) {
      assert_success(dat_ep_disconnect(initiator, flags));
      for (const Endpoint& end : {client_ep, server_ep}) {
        end.events.expect(disconnected_event);
        assert_success(dat_ep_disconnect(end, flags));
      }
      reconnect();
    }
  }
  expect_message_delivered(client_ep, server_ep);
  client_ep.events.expect_no_event();
}

TEST_F(Teardown, FromBothSidesAtOnceGivesEachOneEvent) {
  for (int round = 0; round < select_size(60, 6); ++round) {
    const auto flags = round % 2 == 0 ? DAT_CLOSE_GRACEFUL_FLAG : DAT_CLOSE_ABRUPT_FLAG;
    auto other = std::async(std::launch::async, dat_ep_disconnect, server_ep.handle, flags);
    assert_success(dat_ep_disconnect(client_ep, flags));
    assert_success(other.get());
    client_ep.events.expect(disconnected_event);
    server_ep.events.expect(disconnected_event);
    reconnect();
  }
  client_ep.events.expect_no_event();
  server_ep.events.expect_no_event();
}

TEST_F(Teardown, FlushesEveryReceiveInOrderOnBothSides) {
  DAT_EP_ATTR deep_queue_attributes = make_default_attributes();
  deep_queue_attributes.max_recv_dtos = 100;
  client_ep = client.create_endpoint(deep_queue_attributes);
  server_ep = server.create_endpoint(deep_queue_attributes);
  connect_pair(client_ep, server_ep);
  for (int id = 0; id < 100; ++id) {
    client_ep.receive(client_memory.local(), id);
    server_ep.receive(server_memory.local(), id);
  }
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
  for (const Endpoint& end : {client_ep, server_ep}) {
    end.events.expect(disconnected_event);
    for (int id = 0; id < 100; ++id) end.receives.expect_completion(id, DAT_DTO_ERR_FLUSHED);
  }
  reconnect();
  expect_message_delivered(client_ep, server_ep);
  expect_message_delivered(server_ep, client_ep);
}

TEST_F(Teardown, FlushesWhatIsPostedAfterIt) {
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
  client_ep.events.expect(disconnected_event);
  client_ep.receive(client_memory.local(), 1);
  client_ep.send(client_memory.local(), 2);
  client_ep.write(client_memory.local(), server_memory.remote(), 3, DAT_COMPLETION_SUPPRESS_FLAG);
  client_ep.receives.expect_completion(1, DAT_DTO_ERR_FLUSHED);
  client_ep.requests.expect_completion(2, DAT_DTO_ERR_FLUSHED);
  client_ep.requests.expect_completion(3, DAT_DTO_ERR_FLUSHED);
  expect_zero_bytes(server_memory.view());
}

TEST_F(Teardown, WhenGracefulFinishesAFullQueueFirstAndRejectsMore) {
  const size_t slot = select_size(32 * kib, kib);
  const Region from = client.allocate_region(60 * slot).fill();
  const Region into = server.allocate_region(from.size);
  for (size_t id = 0; id < 60; ++id) client_ep.send(from.local(id * slot, slot), id);
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_GRACEFUL_FLAG));
  EXPECT_EQ(client_ep.get_state(), DAT_EP_STATE_DISCONNECT_PENDING);
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_GRACEFUL_FLAG));
  expect_error(DAT_INVALID_STATE,
               dat_ep_post_send(client_ep, 0, nullptr, {}, to_completion_flags(0)));

  for (size_t id = 0; id < 60; ++id) server_ep.receive(into.local(id * slot, slot), id);
  for (size_t id = 0; id < 60; ++id) {
    client_ep.requests.expect_completion(id);
    server_ep.receives.expect_completion(id);
  }
  expect_equal_bytes(into.view(), from.view());
  client_ep.expect_final_event(disconnected_event);
  server_ep.expect_final_event(disconnected_event);
}

TEST_F(Teardown, WhenGracefulIsNotBlockedByAPeerThatKeepsReading) {
  const Region source = server.allocate_region(select_size(mib, 64 * kib));
  const Region sink = client.allocate_region(source.size);
  for (int i = 0; i < 32; ++i) client_ep.read(sink.local(), source.remote(), 0);
  client_ep.requests.expect_completion(0);
  assert_success(dat_ep_disconnect(server_ep, DAT_CLOSE_GRACEFUL_FLAG));
  // Each read that succeeds is replaced, so they would go on for as long as the connection does.
  wait_until([&] {
    if (get_dto_data(client_ep.requests.wait_for_event()).status != DAT_DTO_SUCCESS) return true;
    DAT_LMR_TRIPLET into = sink.local();
    const DAT_RMR_TRIPLET from = source.remote();
    return dat_ep_post_rdma_read(client_ep, 1, &into, {}, &from, {}) != DAT_SUCCESS;
  });
  server_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
}

TEST_F(Teardown, ByARevokedKeyUnderAReadLeavesAnotherConnectionUntouched) {
  if (client_ep.is_offloaded())
    GTEST_SKIP() << "an RDMA device may finish every read before the key is gone";
  const Endpoint other_client_ep = client.create_endpoint();
  const Endpoint other_server_ep = server.create_endpoint();
  connect_pair(other_client_ep, other_server_ep);
  // A partly written record would expose these stale messages.
  for (int i = 0; i < 200; ++i) expect_message_delivered(other_server_ep, other_client_ep);
  other_client_ep.receive(client_memory.local(), 1);

  const Region source = server.allocate_region(select_size(16 * mib, mib));
  const Region sink = client.allocate_region(source.size);
  for (int i = 0; i < 63; ++i) client_ep.read(sink.local(), source.remote(), 0);
  client_ep.requests.expect_completion(0);
  assert_success(dat_lmr_free(source.lmr));
  client_ep.read(sink.local(), source.remote(), 0);
  DAT_DTO_COMPLETION_STATUS status = DAT_DTO_SUCCESS;
  while (status == DAT_DTO_SUCCESS)
    status = get_dto_data(client_ep.requests.wait_for_event()).status;
  EXPECT_EQ(status, DAT_DTO_ERR_REMOTE_ACCESS);
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_BROKEN);
  server_ep.expect_broken_or_disconnected();
  other_client_ep.receives.expect_no_event();
  expect_message_delivered(other_client_ep, other_server_ep);
}

TEST_F(Teardown, WhenAbruptAbortsAGracefulOne) {
  client_ep.send(client_memory.local(), 1);
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_GRACEFUL_FLAG));
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
  client_ep.requests.expect_completion(1, DAT_DTO_ERR_FLUSHED);
  client_ep.expect_final_event(disconnected_event);
  server_ep.expect_final_event(disconnected_event);
}

TEST_F(Teardown, ByTheReceiverOfALastMessageStillLetsItsSendSucceed) {
  for (int round = 0; round < select_size(60, 6); ++round) {
    server_ep.receive(server_memory.local(), 1);
    client_ep.write(client_memory.local(), server_memory.remote(), 2);
    client_ep.send(client_memory.local(0, round % 2 == 0 ? 8 : region_size), 3);
    server_ep.receives.expect_completion(1);
    assert_success(dat_ep_disconnect(server_ep, DAT_CLOSE_ABRUPT_FLAG));
    client_ep.events.expect(disconnected_event);
    client_ep.requests.expect_completion(2);
    client_ep.requests.expect_completion(3);
    server_ep.events.expect(disconnected_event);
    reconnect();
  }
}

TEST_F(Teardown, ComesAfterTheSuccessesOnASharedEvd) {
  const Evd all = server.create_evd(DAT_EVD_DTO_FLAG | DAT_EVD_CONNECTION_FLAG);
  const Endpoint active = client.create_endpoint();
  const Endpoint passive = server.create_endpoint_like({nullptr, all, all, all});
  connect_pair(active, passive);
  for (int id = 0; id < 20; ++id) {
    passive.receive(server_memory.local(), id);
    active.send(client_memory.local(0, 1000), id);
  }
  assert_success(dat_ep_disconnect(active, DAT_CLOSE_GRACEFUL_FLAG));
  active.events.expect(disconnected_event);
  for (int id = 0; id < 20; ++id) all.expect_completion(id);
  all.expect(disconnected_event);
}

TEST_F(Teardown, InTheMiddleOfTrafficCompletesEachRequestOnceAndNoneAfterAFailure) {
  const Region from = client.allocate_region(select_size(256 * kib, 16 * kib));
  const Region into = server.allocate_region(from.size);
  for (const Endpoint& initiator : {client_ep, server_ep}) {
    for (int id = 0; id < 60; ++id) client_ep.write(from.local(), into.remote(), id);
    assert_success(dat_ep_disconnect(initiator, DAT_CLOSE_ABRUPT_FLAG));
    bool flushing = false;
    for (uint64_t id = 0; id < 60; ++id) {
      const auto done = get_dto_data(client_ep.requests.wait_for_event());
      flushing = flushing || done.status != DAT_DTO_SUCCESS;
      ASSERT_EQ(done.user_cookie.as_64, id);
      ASSERT_EQ(done.status, flushing ? DAT_DTO_ERR_FLUSHED : DAT_DTO_SUCCESS);
    }
    client_ep.expect_final_event(disconnected_event);
    server_ep.expect_final_event(disconnected_event);
    reconnect();
  }
}

TEST_F(Teardown, FreeingAConnectedEndpointNotifiesThePeerAndKeepsItsEvents) {
  client_ep.write(client_memory.local(0, 8), server_memory.remote(), 1);
  client_ep.write(client_memory.local(0, 8), server_memory.remote(), 2);
  DAT_EVENT event{};
  DAT_COUNT more = 0;
  assert_success(dat_evd_wait(client_ep.requests, test_timeout_us, 2, &event, &more));
  assert_success(dat_ep_free(client_ep));
  client_ep.requests.expect_completion(2);
  server_ep.expect_final_event(disconnected_event);
}

TEST_F(Teardown, ClosingAnAdapterAbruptlyNotifiesThePeer) {
  server_ep.receive(server_memory.local(), 1);
  assert_success(client.close());
  server_ep.expect_final_event(disconnected_event);
  server_ep.receives.expect_completion(1, DAT_DTO_ERR_FLUSHED);
}

// Each connection's close releases its share of the bytes that may be sent without credit. The next
// connection must not use that share before the peer has received the close.
TEST_F(Teardown, ClosingAnAdapterWithManyUnmatchedSendsDisconnectsEveryConnection) {
  const int count = client_ep.is_offloaded() ? 8 : select_size(600, 250);
  const Region message = client.allocate_region(64 * kib);
  for (int i = 0; i < count; ++i) {
    const Endpoint active = client.create_endpoint_like(client_ep);
    connect_pair(active, server.create_endpoint_like(server_ep));
    active.send(message.local(), i);
  }
  expect_message_delivered(server_ep, client_ep);
  assert_success(client.close());
  for (int i = 0; i <= count; ++i) server_ep.events.expect(disconnected_event);
  EXPECT_EQ(server.get_counter("dropped_malformed"), 0U);
}

TEST_F(Teardown, InTheOrderOfMvapich2Succeeds) {
  client_ep.receive(client_memory.local(), 1);
  server_ep.receive(server_memory.local(), 2);
  assert_success(dat_lmr_free(client_memory.lmr));
  assert_success(dat_lmr_free(server_memory.lmr));
  for (const Endpoint& end : {client_ep, server_ep})
    assert_success(dat_ep_disconnect(end, DAT_CLOSE_GRACEFUL_FLAG));
  for (const Endpoint& end : {client_ep, server_ep}) {
    end.events.expect(disconnected_event);
    assert_success(dat_ep_free(end));
    for (const Evd evd : {end.receives, end.requests, end.events})
      assert_success(dat_evd_free(evd));
  }
  assert_success(dat_psp_free(listener.handle));
  assert_success(dat_evd_free(listener.arrivals));
  for (Adapter* adapter : {&client, &server}) {
    assert_success(dat_pz_free(adapter->pz));
    assert_success(adapter->close(DAT_CLOSE_GRACEFUL_FLAG));
  }
}

TEST_F(Teardown, InTheOrderOfOpenMpiIsRejectedAndKeepsTheConnection) {
  for (const Evd evd : {server_ep.receives, server_ep.events, listener.arrivals}) {
    expect_error(DAT_INVALID_STATE, dat_evd_free(evd));
  }
  expect_error(DAT_INVALID_STATE, dat_pz_free(server.pz));
  expect_error(DAT_INVALID_STATE, server.close(DAT_CLOSE_GRACEFUL_FLAG));
  assert_success(dat_lmr_free(server_memory.lmr));
  expect_message_delivered(client_ep, server_ep);
}

}  // namespace
}  // namespace conformance
