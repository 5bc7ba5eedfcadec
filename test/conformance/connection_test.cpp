// Endpoints, service points and the handshake.
#include <future>
#include <set>
#include <thread>

#include "fixture.h"

namespace conformance {
namespace {

constexpr int established_event = DAT_CONNECTION_EVENT_ESTABLISHED;

using Endpoints = TwoAdapters;

TEST_F(Endpoints, ReportTheirParametersWhateverTheMask) {
  DAT_EP_PARAM param{};
  assert_success(dat_ep_query(client_ep, DAT_EP_FIELD_EP_STATE, &param));
  EXPECT_EQ(param.ia_handle, client.ia);
  EXPECT_EQ(param.ep_state, DAT_EP_STATE_UNCONNECTED);
  EXPECT_EQ(param.pz_handle, client.pz);
  EXPECT_EQ(param.recv_evd_handle, client_ep.receives.handle);
  EXPECT_EQ(param.request_evd_handle, client_ep.requests.handle);
  EXPECT_EQ(param.connect_evd_handle, client_ep.events.handle);
  EXPECT_EQ(param.srq_handle, nullptr);
  EXPECT_GE(param.ep_attr.max_recv_dtos, 64);
  EXPECT_GE(param.ep_attr.max_request_dtos, 64);
  EXPECT_TRUE(client.address.is_same_ia(param.local_ia_address_ptr));
  EXPECT_NE(param.remote_ia_address_ptr, nullptr);
  expect_error(DAT_INVALID_PARAMETER, dat_ep_query(client_ep, 1ULL << 40, &param));
  expect_error(DAT_INVALID_PARAMETER, dat_ep_query(client_ep, DAT_EP_FIELD_ALL, nullptr));
}

TEST_F(Endpoints, HaveDefaultsThatAreValidCreateAttributes) {
  Endpoint default_ep;
  assert_success(
      dat_ep_create(client.ia, nullptr, nullptr, nullptr, nullptr, nullptr, &default_ep.handle));
  const DAT_EP_ATTR defaults = default_ep.query().ep_attr;
  EXPECT_GE(defaults.max_recv_dtos, 16);
  EXPECT_GE(defaults.max_request_dtos, 16);
  EXPECT_GE(defaults.max_recv_iov, 4);
  EXPECT_GE(defaults.max_request_iov, 4);
  EXPECT_GE(defaults.max_rdma_read_out, 4);
  client_ep = client.create_endpoint(defaults);
  connect_pair(client_ep, server_ep);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(Endpoints, CanBeMadeAtTheAdaptersLimits) {
  DAT_EP_ATTR max_attributes = make_default_attributes();
  max_attributes.max_message_size = client.limits.max_message_size;
  max_attributes.max_rdma_size = client.limits.max_rdma_size;
  max_attributes.max_recv_iov = max_attributes.max_request_iov =
      client.limits.max_iov_segments_per_dto;
  max_attributes.max_rdma_read_in = client.limits.max_rdma_read_per_ep_in;
  max_attributes.max_rdma_read_out = client.limits.max_rdma_read_per_ep_out;
  client_ep = client.create_endpoint(max_attributes);
  connect_pair(client_ep, server_ep);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(Endpoints, RejectAttributesOutOfRange) {
  DAT_EP_HANDLE created{};
  const auto create = [&](const DAT_EP_ATTR& attributes) {
    return dat_ep_create(client.ia, client.pz, client_ep.receives, client_ep.requests,
                         client_ep.events, &attributes, &created);
  };
  for (const auto field : {&DAT_EP_ATTR::max_recv_dtos, &DAT_EP_ATTR::max_request_dtos,
                           &DAT_EP_ATTR::max_recv_iov, &DAT_EP_ATTR::max_request_iov}) {
    DAT_EP_ATTR attributes = make_default_attributes();
    attributes.*field = -1;
    expect_error(DAT_INVALID_PARAMETER, create(attributes));
    attributes.*field = INT32_MAX;
    EXPECT_NE(create(attributes), DAT_SUCCESS);
  }
  expect_error(DAT_INVALID_PARAMETER,
               dat_ep_create(client.ia, client.pz, nullptr, nullptr, nullptr, nullptr, nullptr));
}

TEST_F(Endpoints, RejectAnEvdOfTheWrongStream) {
  DAT_EP_HANDLE created{};
  expect_error(DAT_INVALID_HANDLE,
               dat_ep_create(client.ia, client.pz, client_ep.events, client_ep.requests,
                             client_ep.events, nullptr, &created));
  expect_error(DAT_INVALID_HANDLE,
               dat_ep_create(client.ia, client.pz, client_ep.receives, client_ep.requests,
                             client_ep.receives, nullptr, &created));
}

TEST_F(Endpoints, CanBeModifiedUntilTheyConnect) {
  const Endpoint old = client_ep;
  DAT_EP_PARAM param = client_ep.query();
  param.recv_evd_handle = client_ep.receives.handle = client.create_evd(DAT_EVD_DTO_FLAG);
  param.connect_evd_handle = client_ep.events.handle = client.create_evd(DAT_EVD_CONNECTION_FLAG);
  param.pz_handle = client.create_pz();
  param.ep_attr.max_recv_dtos = 200;
  param.ep_attr.max_request_dtos = 1;
  assert_success(dat_ep_modify(client_ep,
                               DAT_EP_FIELD_RECV_EVD_HANDLE | DAT_EP_FIELD_CONNECT_EVD_HANDLE |
                                   DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS,
                               &param));
  EXPECT_EQ(client_ep.query().pz_handle, param.pz_handle);
  EXPECT_GE(client_ep.query().ep_attr.max_recv_dtos, 200);
  EXPECT_GE(client_ep.query().ep_attr.max_request_dtos, 64) << "it was not in the mask";
  assert_success(dat_evd_free(old.receives));
  assert_success(dat_pz_free(client.pz));

  connect_pair(client_ep, server_ep);
  expect_message_delivered(server_ep, client_ep);
  expect_error(DAT_INVALID_STATE,
               dat_ep_modify(client_ep, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, &param));
}

TEST_F(Endpoints, AreUnchangedByARejectedModify) {
  DAT_EP_PARAM param = client_ep.query();
  expect_error(DAT_INVALID_PARAMETER, dat_ep_modify(client_ep, DAT_EP_FIELD_EP_STATE, &param));
  expect_error(DAT_INVALID_PARAMETER, dat_ep_modify(client_ep, 1ULL << 40, &param));
  param.pz_handle = client.create_pz();
  param.ep_attr.max_recv_dtos = -1;
  expect_error(DAT_INVALID_PARAMETER,
               dat_ep_modify(client_ep, DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS,
                             &param));
  EXPECT_EQ(client_ep.query().pz_handle, client.pz);
  expect_error(DAT_INVALID_PARAMETER, dat_ep_modify(client_ep, DAT_EP_FIELD_PZ_HANDLE, nullptr));
}

TEST_F(Endpoints, TakeReceivesButNoRequestsBeforeTheyConnect) {
  const Region receive_memory = server.allocate_region(8);
  const Region message = client.allocate_region(8).fill();
  DAT_LMR_TRIPLET from = message.local();
  expect_error(DAT_INVALID_STATE,
               dat_ep_post_send(client_ep, 1, &from, {}, to_completion_flags(0)));
  expect_error(DAT_INVALID_STATE, dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
  server_ep.receive(receive_memory.local(), 1);
  assert_success(dat_ep_reset(server_ep));
  connect_pair(client_ep, server_ep);
  client_ep.send(from, 2);
  server_ep.receives.expect_completion(1);
  expect_equal_bytes(receive_memory.view(), message.view());
}

using Handshake = TwoAdapters;

TEST_F(Handshake, MovesBothEndsThroughTheirStates) {
  client_ep.connect(listener.address, listener.qualifier);
  EXPECT_EQ(client_ep.get_state(), DAT_EP_STATE_ACTIVE_CONNECTION_PENDING);
  const auto arrival = get_arrival_data(listener.arrivals.expect(DAT_CONNECTION_REQUEST_EVENT));
  EXPECT_EQ(arrival.sp_handle.psp_handle, listener.handle);
  EXPECT_EQ(arrival.conn_qual, listener.qualifier);
  EXPECT_TRUE(server.address.is_same_ia(arrival.local_ia_address_ptr));
  EXPECT_EQ(query_request(arrival.cr_handle).local_ep_handle, nullptr);

  server_ep.accept(arrival.cr_handle);
  for (const Endpoint& end : {client_ep, server_ep}) {
    EXPECT_EQ(get_connection_data(end.events.expect(established_event)).ep_handle, end.handle);
    EXPECT_EQ(end.get_state(), DAT_EP_STATE_CONNECTED);
    expect_error(DAT_INVALID_STATE, dat_ep_reset(end));
  }
}

TEST_F(Handshake, ReportsThePeersAddressAtEachEnd) {
  client_ep.connect(listener.address, listener.qualifier);
  DAT_CR_HANDLE request = listener.wait_for_request();
  const DAT_CR_PARAM request_param = query_request(request);
  EXPECT_TRUE(client.address.is_same_ia(request_param.remote_ia_address_ptr));
  server_ep.accept(request);
  client_ep.events.expect(established_event);
  server_ep.events.expect(established_event);
  EXPECT_TRUE(server.address.is_same_ia(client_ep.query().remote_ia_address_ptr));
  EXPECT_TRUE(client.address.is_same_ia(server_ep.query().remote_ia_address_ptr));
  EXPECT_EQ(client_ep.query().remote_port_qual, listener.qualifier);
  EXPECT_EQ(server_ep.query().local_port_qual, listener.qualifier);
  EXPECT_EQ(server_ep.query().remote_port_qual, request_param.remote_port_qual);
}

TEST_F(Handshake, CarriesPrivateDataOfEverySizeUpToTheLimit) {
  const size_t limit = client.provider.max_private_data_size;
  const std::string text{client.allocate_region(2 * limit).fill().view()};
  for (const size_t size : {size_t{0}, size_t{1}, size_t{68}, limit}) {
    const Endpoint active = client.create_endpoint_like(client_ep);
    const std::string request_data = text.substr(0, size);
    const std::string reply = text.substr(limit, limit - size);
    active.connect(listener.address, listener.qualifier, request_data);
    DAT_CR_HANDLE request = listener.wait_for_request();
    EXPECT_EQ(get_private_data(request), request_data);
    server.create_endpoint_like(server_ep).accept(request, reply);
    const DAT_EVENT established = client_ep.events.expect(established_event);
    EXPECT_EQ(get_private_data(server_ep.events.expect(established_event)), "");
    EXPECT_EQ(get_private_data(established), reply);
  }
}

TEST_F(Handshake, RejectsOneByteOfPrivateDataTooManyAndStaysUsable) {
  const int excess = client.provider.max_private_data_size + 1;
  std::string text(excess, 'x');
  expect_error(DAT_INVALID_PARAMETER,
               dat_ep_connect(client_ep, listener.address, listener.qualifier, test_timeout_us,
                              excess, text.data(), DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
  client_ep.connect(listener.address, listener.qualifier);
  DAT_CR_HANDLE request = listener.wait_for_request();
  expect_error(DAT_INVALID_PARAMETER, dat_cr_accept(request, server_ep, excess, text.data()));
  expect_error(DAT_INVALID_PARAMETER, dat_cr_reject(request, excess, text.data()));
  server_ep.accept(request);
  client_ep.events.expect(established_event);
}

TEST_F(Handshake, LetsARequestsDataBeEditedInPlaceAndSentBack) {
  client_ep.connect(listener.address, listener.qualifier, "request!");
  DAT_CR_HANDLE request = listener.wait_for_request();
  DAT_CR_PARAM param{};
  assert_success(dat_cr_query(request, DAT_CR_FIELD_REMOTE_PORT_QUAL, &param));
  ASSERT_EQ(param.private_data_size, 8);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(param.private_data) % alignof(int), 0U);
  static_cast<char*>(param.private_data)[0] = 'R';
  assert_success(dat_cr_accept(request, server_ep, 8, param.private_data));
  EXPECT_EQ(get_private_data(client_ep.events.expect(established_event)), "Request!");
}

TEST_F(Handshake, ConnectRejectsBadArguments) {
  const auto connect = [&](DAT_IA_ADDRESS_PTR address, DAT_TIMEOUT timeout, int size,
                           DAT_QOS qos = DAT_QOS_BEST_EFFORT,
                           DAT_CONNECT_FLAGS flags = DAT_CONNECT_DEFAULT_FLAG) {
    return dat_ep_connect(client_ep, address, listener.qualifier, timeout, size, nullptr, qos,
                          flags);
  };
  const Address& good = listener.address;
  expect_error(DAT_INVALID_PARAMETER, connect(good, 0, 0));
  expect_error(DAT_MODEL_NOT_SUPPORTED, connect(good, 1000, 0, DAT_QOS_PREMIUM));
  expect_error(DAT_MODEL_NOT_SUPPORTED,
               connect(good, 1000, 0, DAT_QOS_BEST_EFFORT, DAT_CONNECT_MULTIPATH_REQUIRED_FLAG));
  expect_error(DAT_INVALID_PARAMETER, connect(good, 1000, -1));
  expect_error(DAT_INVALID_PARAMETER, connect(good, 1000, 4));
  EXPECT_NE(connect(nullptr, 1000, 0), DAT_SUCCESS);
  Address foreign = good;
  foreign.raw.sin6_family = AF_UNIX;
  expect_error(DAT_INVALID_ADDRESS, connect(foreign, 1000, 0));
  connect_pair(client_ep, server_ep);
  expect_error(DAT_INVALID_STATE, connect(good, 1000, 0));
}

TEST_F(Handshake, ARequestOutlivesCallsWithBadArguments) {
  client_ep.connect(listener.address, listener.qualifier);
  DAT_CR_HANDLE request = listener.wait_for_request();
  DAT_CR_PARAM param{};
  expect_error(DAT_INVALID_PARAMETER,
               dat_cr_query(request, DAT_CR_PARAM_MASK(unknown_bit), &param));
  expect_error(DAT_INVALID_PARAMETER, dat_cr_query(request, DAT_CR_FIELD_ALL, nullptr));
  expect_error(DAT_INVALID_HANDLE, dat_cr_accept(request, nullptr, 0, nullptr));
  expect_error(DAT_INVALID_HANDLE, dat_cr_accept(request, server.pz, 0, nullptr));
  expect_error(DAT_INVALID_PARAMETER, dat_cr_accept(request, server_ep, 4, nullptr));
  server_ep.accept(request);
  client_ep.events.expect(established_event);
}

TEST_F(Handshake, ARejectCarriesItsDataAndBothSidesCanTryAgain) {
  client_ep.connect(listener.address, listener.qualifier);
  std::string reason = "busy";
  assert_success(dat_cr_reject(listener.wait_for_request(), 4, reason.data()));
  EXPECT_EQ(get_private_data(client_ep.events.expect(DAT_CONNECTION_EVENT_PEER_REJECTED)), reason);
  EXPECT_EQ(client_ep.get_state(), DAT_EP_STATE_DISCONNECTED);
  assert_success(dat_ep_reset(client_ep));
  connect_pair(client_ep, server_ep);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(Handshake, WithNoListenerIsRejectedAndFlushesReceives) {
  client_ep.receive(client.allocate_region(8).local(), 1);
  client_ep.connect(server.address, allocate_qualifier());
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
  client_ep.receives.expect_completion(1, DAT_DTO_ERR_FLUSHED);
}

TEST_F(Handshake, WaitsBrieflyForAListenerThatIsLate) {
  DAT_EVENT event{};
  // A stall can outlast the provider's wait, so a rejection is retried.
  for (int attempt = 0; attempt < 5 && get_event_number(event) != established_event; ++attempt) {
    const DAT_CONN_QUAL qualifier = allocate_qualifier();
    assert_success(dat_ep_reset(client_ep));
    client_ep.connect(server.address, qualifier);
    std::this_thread::sleep_for(30ms);
    const Listener late = server.listen(qualifier);
    wait_until([&] {
      if (dat_evd_dequeue(late.arrivals, &event) == DAT_SUCCESS) {
        server.create_endpoint_like(server_ep).accept(get_arrival_data(event).cr_handle);
      }
      return dat_evd_dequeue(client_ep.events, &event) == DAT_SUCCESS;
    });
  }
  EXPECT_EQ(get_event_number(event), established_event);
}

TEST_F(Handshake, TimesOutWhenTheListenerNeverResponds) {
  client_ep.connect(listener.address, listener.qualifier, {}, 100'000);
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_TIMED_OUT);
}

TEST_F(Handshake, WithAClosedAdapterEndsInOneEvent) {
  assert_success(server.close());
  client_ep.connect(listener.address, listener.qualifier, {}, 200'000);
  const std::set<int> failures{DAT_CONNECTION_EVENT_TIMED_OUT, DAT_CONNECTION_EVENT_UNREACHABLE,
                               DAT_CONNECTION_EVENT_NON_PEER_REJECTED};
  EXPECT_TRUE(failures.contains(get_event_number(client_ep.events.wait_for_event())));
  client_ep.events.expect_no_event();
}

TEST_F(Handshake, AcceptingAnAbortedRequestFailsLater) {
  client_ep.connect(listener.address, listener.qualifier);
  DAT_CR_HANDLE request = listener.wait_for_request();
  assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
  server_ep.accept(request);
  server_ep.expect_final_event(DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR);
}

TEST_F(Handshake, RaisesOneRequestHoweverSlowTheListener) {
  client_ep.connect(listener.address, listener.qualifier, {}, DAT_TIMEOUT_INFINITE);
  DAT_CR_HANDLE request = listener.wait_for_request();
  std::this_thread::sleep_for(1s);  // Long enough for the request to be repeated.
  server_ep.accept(request);
  server_ep.events.expect(
      established_event);  // The active side has made no call since its connect.
  client_ep.events.expect(established_event);
  listener.arrivals.expect_no_event();
}

TEST_F(Handshake, WorksWithinOneAdapter) {
  const Endpoint active = server.create_endpoint();
  connect_pair(active, server_ep);
  expect_message_delivered(active, server_ep);
  expect_message_delivered(server_ep, active);
}

TEST_F(Handshake, CanDuplicateAConnection) {
  const Endpoint copy = client.create_endpoint();
  const Endpoint passive = server.create_endpoint();
  std::string data = "again";
  const auto duplicate = [&] {
    return dat_ep_dup_connect(copy, client_ep, test_timeout_us, 5, data.data(),
                              DAT_QOS_BEST_EFFORT);
  };
  expect_error(DAT_INVALID_STATE, duplicate());
  connect_pair(client_ep, server_ep);
  assert_success(duplicate());
  DAT_CR_HANDLE request = listener.wait_for_request();
  EXPECT_EQ(get_private_data(request), data);
  passive.accept(request);
  copy.events.expect(established_event);
  passive.events.expect(established_event);
  expect_message_delivered(copy, passive);
}

TEST_F(Handshake, CanBeHandedOffToAnotherListener) {
  const Listener second = server.listen();
  client_ep.connect(listener.address, listener.qualifier, "hello");
  DAT_CR_HANDLE request = listener.wait_for_request();
  expect_error(DAT_INVALID_PARAMETER, dat_cr_handoff(request, allocate_qualifier()));
  assert_success(dat_cr_handoff(request, second.qualifier));
  const auto arrival = get_arrival_data(second.arrivals.expect(DAT_CONNECTION_REQUEST_EVENT));
  EXPECT_EQ(arrival.conn_qual, second.qualifier);
  EXPECT_EQ(arrival.sp_handle.psp_handle, second.handle);
  EXPECT_EQ(get_private_data(arrival.cr_handle), "hello");
  server_ep.accept(arrival.cr_handle);
  client_ep.events.expect(established_event);
  server_ep.events.expect(established_event);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(Handshake, CanShareOneEvdForRequestsAndConnections) {
  const Evd merged = server.create_evd(DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG, 2);
  Listener any{nullptr, merged, server.address, 0};
  assert_success(
      dat_psp_create_any(server.ia, &any.qualifier, merged, DAT_PSP_CONSUMER_FLAG, &any.handle));
  assert_success(dat_evd_resize(merged, 32));
  server_ep.events = merged;
  server_ep = server.create_endpoint_like(server_ep);
  client_ep.connect(any.address, any.qualifier);
  accept_connection(any, client_ep, server_ep);
  expect_message_delivered(client_ep, server_ep);
}

using ServicePoint = TwoAdapters;

TEST_F(ServicePoint, ReportsItsParameters) {
  DAT_PSP_PARAM param{};
  assert_success(dat_psp_query(listener.handle, DAT_PSP_FIELD_ALL, &param));
  EXPECT_EQ(param.ia_handle, server.ia);
  EXPECT_EQ(param.conn_qual, listener.qualifier);
  EXPECT_EQ(param.evd_handle, listener.arrivals.handle);
  EXPECT_EQ(param.psp_flags, DAT_PSP_CONSUMER_FLAG);
  expect_error(DAT_INVALID_PARAMETER,
               dat_psp_query(listener.handle, DAT_PSP_PARAM_MASK(unknown_bit), &param));
  expect_error(DAT_INVALID_PARAMETER, dat_psp_query(listener.handle, DAT_PSP_FIELD_ALL, nullptr));
}

TEST_F(ServicePoint, RejectsAQualifierInUseAndBadArguments) {
  DAT_HANDLE created{};
  const auto consumer = DAT_PSP_CONSUMER_FLAG;
  const DAT_CONN_QUAL unused = allocate_qualifier();
  const Evd arrivals = listener.arrivals;
  expect_error(DAT_CONN_QUAL_IN_USE,
               dat_psp_create(server.ia, listener.qualifier, arrivals, consumer, &created));
  expect_error(DAT_CONN_QUAL_IN_USE,
               dat_rsp_create(server.ia, listener.qualifier, server_ep, arrivals, &created));
  EXPECT_EQ(server_ep.get_state(), DAT_EP_STATE_UNCONNECTED);
  expect_error(DAT_INVALID_HANDLE,
               dat_psp_create(server.ia, unused, server_ep.events, consumer, &created));
  expect_error(DAT_INVALID_PARAMETER,
               dat_psp_create(server.ia, unused, arrivals, DAT_PSP_FLAGS(unknown_bit), &created));
  expect_error(DAT_INVALID_PARAMETER,
               dat_psp_create(server.ia, unused, arrivals, consumer, nullptr));
  expect_error(DAT_INVALID_PARAMETER,
               dat_psp_create_any(server.ia, nullptr, arrivals, consumer, &created));
}

TEST_F(ServicePoint, PicksSmallQualifiersThatNoAdapterOfTheHostUses) {
  std::set<DAT_CONN_QUAL> picked;
  for (const Adapter* adapter : {&server, &client, &server, &client}) {
    DAT_CONN_QUAL qualifier = 0;
    DAT_PSP_HANDLE psp{};
    assert_success(dat_psp_create_any(adapter->ia, &qualifier, adapter->create_evd(DAT_EVD_CR_FLAG),
                                      DAT_PSP_CONSUMER_FLAG, &psp));
    EXPECT_GE(qualifier, 1024U);
    EXPECT_LE(qualifier, 65535U) << "Open MPI keeps it in a port number";
    picked.insert(qualifier);
  }
  EXPECT_EQ(picked.size(), 4U);
}

TEST_F(ServicePoint, IsOutlivedByItsConnectionsAndFreesItsQualifierAtOnce) {
  connect_pair(client_ep, server_ep);
  assert_success(dat_psp_free(listener.handle));
  listener = server.listen(listener.qualifier);
  connect_pair(client.create_endpoint(), server.create_endpoint());
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(ServicePoint, MakesAnEndpointOnRequest) {
  const Listener provider_listener = server.listen(allocate_qualifier(), DAT_PSP_PROVIDER_FLAG);
  client_ep.connect(provider_listener.address, provider_listener.qualifier);
  DAT_CR_HANDLE request = provider_listener.wait_for_request();
  const DAT_EP_PARAM settings = server_ep.query();
  server_ep.handle = query_request(request).local_ep_handle;
  EXPECT_EQ(server_ep.get_state(), DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING);
  expect_error(DAT_INVALID_STATE, dat_ep_free(server_ep));
  assert_success(dat_ep_modify(server_ep,
                               DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_RECV_EVD_HANDLE |
                                   DAT_EP_FIELD_REQUEST_EVD_HANDLE |
                                   DAT_EP_FIELD_CONNECT_EVD_HANDLE,
                               &settings));
  assert_success(dat_cr_accept(request, nullptr, 0, nullptr));
  client_ep.events.expect(established_event);
  EXPECT_EQ(get_connection_data(server_ep.events.expect(established_event)).ep_handle,
            server_ep.handle);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(ServicePoint, DestroysTheEndpointItMadeOnAReject) {
  const Listener provider_listener = server.listen(allocate_qualifier(), DAT_PSP_PROVIDER_FLAG);
  client_ep.connect(provider_listener.address, provider_listener.qualifier);
  DAT_CR_HANDLE request = provider_listener.wait_for_request();
  DAT_EP_HANDLE created = query_request(request).local_ep_handle;
  ASSERT_NE(created, nullptr);
  assert_success(dat_cr_reject(request, 0, nullptr));
  expect_error(DAT_INVALID_HANDLE, dat_ep_free(created));
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_PEER_REJECTED);
}

TEST(PendingRequest, DoesNotBlockAGracefulCloseWithItsProviderCreatedEndpoint) {
  const Adapter client;
  Adapter server;
  const Listener provider_listener = server.listen(allocate_qualifier(), DAT_PSP_PROVIDER_FLAG);
  const Endpoint client_ep = client.create_endpoint();
  client_ep.connect(provider_listener.address, provider_listener.qualifier);
  provider_listener.wait_for_request();
  assert_success(dat_psp_free(provider_listener.handle));
  assert_success(dat_evd_free(provider_listener.arrivals));
  assert_success(dat_pz_free(server.pz));
  assert_success(server.close(DAT_CLOSE_GRACEFUL_FLAG));
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
}

class ReservedServicePoint : public TwoAdapters {
 protected:
  ReservedServicePoint() {
    assert_success(dat_rsp_create(server.ia, reserved.qualifier, server_ep, reserved.arrivals,
                                  &reserved.handle));
  }
  Listener reserved{nullptr, server.create_evd(DAT_EVD_CR_FLAG), server.address,
                    allocate_qualifier()};
};

TEST_F(ReservedServicePoint, ReservesItsEndpointUntilFreed) {
  DAT_RSP_PARAM param{};
  assert_success(dat_rsp_query(reserved.handle, DAT_RSP_FIELD_ALL, &param));
  EXPECT_EQ(param.ia_handle, server.ia);
  EXPECT_EQ(param.conn_qual, reserved.qualifier);
  EXPECT_EQ(param.evd_handle, reserved.arrivals.handle);
  EXPECT_EQ(param.ep_handle, server_ep.handle);
  expect_error(DAT_INVALID_PARAMETER,
               dat_rsp_query(reserved.handle, DAT_RSP_PARAM_MASK(unknown_bit), &param));

  DAT_RSP_HANDLE second{};
  EXPECT_EQ(server_ep.get_state(), DAT_EP_STATE_RESERVED);
  expect_error(DAT_INVALID_STATE, dat_ep_free(server_ep));
  expect_error(DAT_INVALID_STATE, dat_rsp_create(server.ia, allocate_qualifier(), server_ep,
                                                 reserved.arrivals, &second));
  assert_success(dat_rsp_free(reserved.handle));
  EXPECT_EQ(server_ep.get_state(), DAT_EP_STATE_UNCONNECTED);
}

TEST_F(ReservedServicePoint, ServesOneRequestWithItsEndpoint) {
  client_ep.connect(reserved.address, reserved.qualifier);
  DAT_CR_HANDLE request = reserved.wait_for_request();
  EXPECT_EQ(query_request(request).local_ep_handle, server_ep.handle);
  EXPECT_EQ(server_ep.get_state(), DAT_EP_STATE_PASSIVE_CONNECTION_PENDING);
  assert_success(dat_cr_accept(request, nullptr, 0, nullptr));
  client_ep.events.expect(established_event);
  server_ep.events.expect(established_event);
  expect_message_delivered(client_ep, server_ep);

  const Endpoint late = client.create_endpoint();
  late.connect(reserved.address, reserved.qualifier);
  late.expect_final_event(DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
  reserved.arrivals.expect_no_event();

  assert_success(dat_ep_free(server_ep));
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
  DAT_EVENT event{};
  expect_error(DAT_QUEUE_EMPTY, dat_evd_dequeue(server_ep.receives, &event));
  assert_success(dat_rsp_free(reserved.handle));
}

TEST_F(ReservedServicePoint, ReleasesItsEndpointOnAReject) {
  client_ep.connect(reserved.address, reserved.qualifier);
  assert_success(dat_cr_reject(reserved.wait_for_request(), 0, nullptr));
  EXPECT_EQ(server_ep.get_state(), DAT_EP_STATE_UNCONNECTED);
  client_ep.expect_final_event(DAT_CONNECTION_EVENT_PEER_REJECTED);
}

using ConnectionStorm = TwoAdapters;

TEST_F(ConnectionStorm, GivesEachRequestOneEventAndOneOutcomeBeyondTheBacklog) {
  const int count = select_size(2000, 24);
  const auto create_endpoints = [count](const Adapter& adapter, Endpoint prototype) {
    prototype.events = adapter.create_evd(DAT_EVD_CONNECTION_FLAG, count);
    std::vector<Endpoint> created(count);
    for (Endpoint& each : created) each = adapter.create_endpoint_like(prototype);
    return created;
  };
  const auto active = create_endpoints(client, client_ep);
  const auto passive = create_endpoints(server, server_ep);
  for (int i = 0; i < count; ++i) {
    active[i].connect(listener.address, listener.qualifier, std::to_string(i));
  }
  for (int i = 0; i < count; ++i) {
    DAT_CR_HANDLE request = listener.wait_for_request();
    passive.at(std::stoi(get_private_data(request))).accept(request);
  }
  for (const Evd events : {active[0].events, passive[0].events}) {
    std::set<DAT_EP_HANDLE> established;
    for (int i = 0; i < count; ++i) {
      established.insert(get_connection_data(events.expect(established_event)).ep_handle);
    }
    EXPECT_EQ(established.size(), size_t(count));
    events.expect_no_event();
  }
  listener.arrivals.expect_no_event();
  for (int i = 0; i < count; i += 7) expect_message_delivered(active[i], passive[i]);
}

TEST_F(ConnectionStorm, CrossedRequestsMakeTwoCorrectPairs) {
  const Listener reverse = client.listen();
  const Endpoint server_active = server.create_endpoint();
  const Endpoint client_passive = client.create_endpoint();
  client_ep.connect(listener.address, listener.qualifier);
  server_active.connect(reverse.address, reverse.qualifier);
  accept_connection(reverse, server_active, client_passive);
  accept_connection(listener, client_ep, server_ep);
  expect_message_delivered(client_ep, server_ep);
  expect_message_delivered(server_active, client_passive);
}

TEST_F(ConnectionStorm, ARequestRejectedByABusyEndpointCanBeAcceptedAfterItsReset) {
  const Listener reverse = client.listen();
  client_ep.connect(listener.address, listener.qualifier);
  server_ep.connect(reverse.address, reverse.qualifier);
  DAT_CR_HANDLE request = listener.wait_for_request();
  EXPECT_NE(dat_cr_accept(request, server_ep, 0, nullptr), DAT_SUCCESS);
  EXPECT_EQ(server_ep.get_state(), DAT_EP_STATE_ACTIVE_CONNECTION_PENDING);

  assert_success(dat_cr_reject(reverse.wait_for_request(), 0, nullptr));
  server_ep.events.expect(DAT_CONNECTION_EVENT_PEER_REJECTED);
  assert_success(dat_ep_reset(server_ep));
  server_ep.accept(request);
  client_ep.events.expect(established_event);
  server_ep.events.expect(established_event);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(ConnectionStorm, ServesClientAfterClientFromAnotherThread) {
  const int count = select_size(1100, 10);
  auto serving = std::async(std::launch::async, [&] {
    for (int i = 0; i < count; ++i) {
      const Endpoint passive = server.create_endpoint_like(server_ep);
      passive.accept(listener.wait_for_request());
      server_ep.events.expect(established_event);
      server_ep.events.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
      assert_success(dat_ep_free(passive));
    }
  });
  for (int i = 0; i < count; ++i) {
    client_ep.connect(listener.address, listener.qualifier);
    client_ep.events.expect(established_event);
    assert_success(dat_ep_disconnect(client_ep, DAT_CLOSE_ABRUPT_FLAG));
    client_ep.events.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
    assert_success(dat_ep_reset(client_ep));
  }
  serving.get();
}

TEST_F(ConnectionStorm, ShowsTheListenerEveryEstablishmentBeforeTheFirstDisconnect) {
  const int count = select_size(100, 12);
  const Listener large_listener = server.listen(allocate_qualifier(), DAT_PSP_CONSUMER_FLAG, count);
  std::vector<Endpoint> active;
  for (int i = 0; i < count; ++i) {
    active.emplace_back(client.create_endpoint_like(client_ep))
        .connect(large_listener.address, large_listener.qualifier);
  }
  for (int i = 0; i < count; ++i)
    server.create_endpoint_like(server_ep).accept(large_listener.wait_for_request());
  for (int i = 0; i < count; ++i) client_ep.events.expect(established_event);
  for (const Endpoint& each : active)
    assert_success(dat_ep_disconnect(each, DAT_CLOSE_ABRUPT_FLAG));
  for (int i = 0; i < count; ++i) server_ep.events.expect(established_event);
  for (int i = 0; i < count; ++i) server_ep.events.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
}

}  // namespace
}  // namespace conformance
