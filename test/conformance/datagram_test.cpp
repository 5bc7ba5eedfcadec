// The raw UD extension.
#include <array>

#include "fixture.h"

namespace conformance {
namespace {

constexpr size_t grh_size = 40;

class Datagram : public TwoAdapters {
 protected:
  struct HandshakeEvents {
    DAT_EVENT active;
    DAT_EVENT passive;
  };

  Datagram() {
    client_ep = client.create_endpoint_like(client_ep, make_datagram_attributes(max_size));
    server_ep = server.create_endpoint_like(server_ep, make_datagram_attributes(max_size));
  }

  DAT_EVENT send_request() const {
    client_ep.connect(listener.address, listener.qualifier, "request!");
    return listener.arrivals.expect(DAT_IB_UD_CONNECTION_REQUEST_EVENT);
  }

  HandshakeEvents exchange_addresses() const {
    server_ep.accept(get_arrival_data(send_request()).cr_handle, "reply");
    return {client_ep.events.expect(DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED),
            server_ep.events.expect(DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED)};
  }

  static DAT_IB_ADDR_HANDLE get_remote_ah(const DAT_EVENT& event) {
    return get_extension_data(event).remote_ah;
  }

  DAT_RETURN post_datagram(DAT_IB_ADDR_HANDLE to, size_t size, int flags = 0) const {
    DAT_LMR_TRIPLET from = message.local(0, size);
    return dat_ib_post_send_ud(client_ep, 1, &from, &to, make_cookie(1), flags);
  }

  void expect_delivery(const DAT_IB_ADDR_HANDLE& to, size_t size = 100, CallSite call_site = {}) {
    message.fill(++seed_);
    server_ep.receive(receive_memory.local(), 2);
    assert_success(post_datagram(to, size), call_site);
    sent = client_ep.requests.expect_completion(1, DAT_DTO_SUCCESS, call_site);
    received = server_ep.receives.expect_completion(2, DAT_DTO_SUCCESS, call_site);
    EXPECT_EQ(get_dto_data(received).transfered_length, grh_size + size);
    expect_equal_bytes(receive_memory.view(grh_size, size), message.view(0, size), call_site);
  }

  const size_t max_size = client.get_max_datagram_size();
  Region message = client.allocate_region(2 * max_size).fill();
  Region receive_memory = server.allocate_region(grh_size + max_size);
  DAT_EVENT sent{};
  DAT_EVENT received{};

 private:
  uint32_t seed_ = 1;
};

TEST_F(Datagram, AHandshakeGivesEachEndTheOthersAddressAndData) {
  const DAT_EVENT request = send_request();
  EXPECT_EQ(get_extension_data(request).type, DAT_IB_UD_CONNECT_REQUEST);
  EXPECT_EQ(get_private_data(get_arrival_data(request).cr_handle), "request!");
  std::string reply = "my reply";
  server_ep.accept(get_arrival_data(request).cr_handle, reply);

  const auto check = [](const Endpoint& end, int type, const std::string& data, Address peer) {
    const DAT_EVENT event = end.events.expect(DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED);
    DAT_IB_ADDR_HANDLE handle = get_remote_ah(event);
    EXPECT_EQ(get_extension_data(event).type, type);
    EXPECT_EQ(get_connection_data(event).ep_handle, end.handle);
    EXPECT_EQ(get_private_data(event), data);
    EXPECT_NE(handle.ah, nullptr);
    EXPECT_NE(handle.qpn, 0U);
    EXPECT_TRUE(peer.is_same_ia(reinterpret_cast<sockaddr*>(&handle.ia_addr)));
  };
  check(client_ep, DAT_IB_UD_REMOTE_AH, reply, server.address);
  check(server_ep, DAT_IB_UD_PASSIVE_REMOTE_AH, "request!", client.address);
}

TEST_F(Datagram, ArrivesAfterA40ByteGrhAtAnySize) {
  const auto peer = get_remote_ah(exchange_addresses().active);
  for (const size_t size :
       {size_t{1}, std::min<size_t>(1400, max_size), std::min<size_t>(1500, max_size), max_size}) {
    expect_delivery(peer, size);
    EXPECT_EQ(get_dto_data(sent).transfered_length, size);
  }
  EXPECT_EQ(get_event_number(sent), DAT_IB_DTO_EVENT);
  EXPECT_EQ(get_extension_data(sent).type, DAT_IB_UD_SEND);
  EXPECT_EQ(int{get_dto_data(sent).operation}, DAT_IB_DTO_SEND_UD);
  EXPECT_EQ(get_event_number(received), DAT_IB_DTO_EVENT);
  EXPECT_EQ(get_extension_data(received).type, DAT_IB_UD_RECV);
  EXPECT_EQ(int{get_dto_data(received).operation}, DAT_IB_DTO_RECV_UD);
}

TEST_F(Datagram, IsSentByThePassiveSideWithGatherAndScatter) {
  auto peer = get_remote_ah(exchange_addresses().passive);
  const Region reply = client.allocate_region(1000);
  receive_memory = server.allocate_region(2000).fill();
  std::array into{reply.local(0, grh_size), reply.local(500, 300)};
  std::array from{receive_memory.local(1000, 100), receive_memory.local(0, 200)};
  assert_success(
      dat_ep_post_recv(client_ep, 2, into.data(), make_cookie(1), DAT_COMPLETION_DEFAULT_FLAG));
  assert_success(dat_ib_post_send_ud(server_ep, 2, from.data(), &peer, make_cookie(2), 0));
  client_ep.receives.expect_completion(1);
  expect_equal_bytes(reply.view(500, 100), receive_memory.view(1000, 100));
  expect_equal_bytes(reply.view(600, 200), receive_memory.view(0, 200));
}

TEST_F(Datagram, OneEndpointReachesManyPeersEachByItsHandle) {
  std::vector<std::pair<Endpoint, DAT_IB_ADDR_HANDLE>> peers;
  for (int i = 0; i < select_size(1000, 8); ++i) {
    server_ep = server.create_endpoint_like(server_ep, make_datagram_attributes(max_size));
    peers.emplace_back(server_ep, get_remote_ah(exchange_addresses().active));
  }
  for (const auto& [endpoint, handle] : peers) {
    server_ep = endpoint;
    expect_delivery(handle);
    ASSERT_EQ(get_dto_data(received).ep_handle, endpoint.handle);
  }
}

TEST_F(Datagram, AHandleSurvivesTheFreeingOfADuplicateAndOfItsHandshake) {
  const HandshakeEvents first = exchange_addresses();
  const HandshakeEvents second = exchange_addresses();
  auto duplicate = get_remote_ah(first.active);
  auto reverse = get_remote_ah(second.passive);
  assert_success(dat_ib_ud_ah_free(client_ep, &duplicate));
  assert_success(dat_ib_ud_ah_free(server_ep, &reverse));
  assert_success(
      dat_extension_op(client_ep, DAT_IB_UD_CM_FREE_OP, get_extension_data(second.active).context));
  expect_delivery(get_remote_ah(second.active));
}

TEST_F(Datagram, ARejectLeavesTheEndpointUsable) {
  assert_success(dat_cr_reject(get_arrival_data(send_request()).cr_handle, 0, nullptr));
  const DAT_EVENT event = client_ep.events.expect(DAT_IB_UD_CONNECTION_REJECT_EVENT);
  EXPECT_EQ(get_extension_data(event).type, DAT_IB_UD_CONNECT_REJECT);
  expect_delivery(get_remote_ah(exchange_addresses().active));
}

TEST_F(Datagram, AReservedEndpointStaysReservedThroughAnotherHandshake) {
  DAT_RSP_HANDLE rsp{};
  assert_success(
      dat_rsp_create(server.ia, allocate_qualifier(), server_ep, listener.arrivals, &rsp));
  expect_delivery(get_remote_ah(exchange_addresses().active));
  expect_error(DAT_INVALID_STATE, dat_ep_free(server_ep));
  assert_success(dat_rsp_free(rsp));
  assert_success(dat_ep_free(server_ep));
}

TEST_F(Datagram, DisconnectSucceedsAndMakesNoEvent) {
  exchange_addresses();
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
  client_ep.events.expect_no_event();
  server_ep.events.expect_no_event();
}

TEST_F(Datagram, ASendCompletesWithNoReceivePosted) {
  assert_success(post_datagram(get_remote_ah(exchange_addresses().active), 100));
  client_ep.requests.expect_completion(1);
  server_ep.receives.expect_no_event();
}

TEST_F(Datagram, ASuppressedSendIsTransmittedThoughItsEndpointIsFreedAtOnce) {
  server_ep.receive(receive_memory.local(), 2);
  assert_success(
      post_datagram(get_remote_ah(exchange_addresses().active), 100, DAT_COMPLETION_SUPPRESS_FLAG));
  assert_success(dat_ep_free(client_ep));
  server_ep.receives.expect_completion(2);
  expect_equal_bytes(receive_memory.view(grh_size, 100), message.view(0, 100));
}

TEST_F(Datagram, CanArriveThroughASharedQueue) {
  DAT_SRQ_ATTR queue{4, 1, 0};
  DAT_SRQ_HANDLE srq{};
  const DAT_EP_ATTR attributes = make_datagram_attributes(max_size);
  DAT_LMR_TRIPLET slot = receive_memory.local();
  skip_if_device_lacks("srq");
  assert_success(dat_srq_create(server.ia, server.pz, &queue, &srq));
  assert_success(dat_ep_create_with_srq(server.ia, server.pz, server_ep.receives,
                                        server_ep.requests, server_ep.events, srq, &attributes,
                                        &server_ep.handle));
  assert_success(dat_srq_post_recv(srq, 1, &slot, make_cookie(2)));
  assert_success(post_datagram(get_remote_ah(exchange_addresses().active), 100));
  const DAT_EVENT event = server_ep.receives.expect_completion(2);
  EXPECT_EQ(get_event_number(event), DAT_DTO_COMPLETION_EVENT);
  EXPECT_EQ(get_dto_data(event).transfered_length, grh_size + 100);
  expect_equal_bytes(receive_memory.view(grh_size, 100), message.view(0, 100));
}

TEST_F(Datagram, RejectsRcOperationsAndAttributes) {
  const auto peer = get_remote_ah(exchange_addresses().active);
  DAT_LMR_TRIPLET from = message.local(0, 8);
  const DAT_RMR_TRIPLET remote_target = receive_memory.remote();
  EXPECT_NE(dat_ep_post_send(client_ep, 1, &from, {}, to_completion_flags(0)), DAT_SUCCESS);
  EXPECT_NE(dat_ep_post_rdma_write(client_ep, 1, &from, {}, &remote_target, to_completion_flags(0)),
            DAT_SUCCESS);
  EXPECT_NE(post_datagram({}, 8), DAT_SUCCESS);
  expect_delivery(peer);

  DAT_EP_ATTR oversized = make_datagram_attributes(max_size);
  oversized.max_message_size = mib;
  DAT_EP_HANDLE created{};
  EXPECT_NE(dat_ep_create(client.ia, client.pz, client_ep.receives, client_ep.requests,
                          client_ep.events, &oversized, &created),
            DAT_SUCCESS);
}

}  // namespace
}  // namespace conformance
