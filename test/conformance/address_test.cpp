// Every form in which real programs pass an address on, and the calls that take plain ones.
#include <array>
#include <cstring>

#include "fixture.h"

namespace conformance {
namespace {

constexpr DAT_CONN_QUAL large_qualifier = 0x1234'5678'9ABC'DEF0;

Address keep_lid_and_qpn(const Address& full_address) {
  return {{AF_INET6, full_address.raw.sin6_port, full_address.raw.sin6_flowinfo, {}, 0}};
}

Address remove_gid(const Address& full_address) {
  Address truncated = full_address;
  truncated.raw.sin6_addr = {};
  return truncated;
}

Address keep_first_16_bytes(const Address& full_address) {
  Address truncated;
  std::memset(&truncated.raw, 0xA7, sizeof truncated.raw);
  std::memcpy(&truncated.raw, &full_address.raw, 16);
  return truncated;
}

class Addressing : public TwoAdapters {
 protected:
  void expect_connects(const Address& address, const Listener& target, const Adapter& owner,
                       CallSite call_site = {}) const {
    const Endpoint active = client.create_endpoint_like(client_ep);
    const Endpoint passive = owner.create_endpoint();
    active.connect(address, target.qualifier);
    const auto arrival =
        get_arrival_data(target.arrivals.expect(DAT_CONNECTION_REQUEST_EVENT, call_site));
    EXPECT_EQ(arrival.conn_qual, target.qualifier);
    passive.accept(arrival.cr_handle);
    active.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED, call_site);
    passive.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED, call_site);
    expect_message_delivered(active, passive, call_site);
  }
};

TEST_F(Addressing, AnAdapterHasANonzeroLidAndAQpnOfItsOwn) {
  EXPECT_EQ(server.address.raw.sin6_family, AF_INET6);
  EXPECT_NE(server.address.raw.sin6_port, 0);
  EXPECT_NE(server.address.raw.sin6_flowinfo, 0U);
  EXPECT_FALSE(server.address.is_same_ia(client.address));
}

TEST_F(Addressing, ReachesAPeerWithoutItsGid) {
  expect_connects(remove_gid(server.address), listener, server);
}

TEST_F(Addressing, ReachesAPeerByLidAndQpnAlone) {
  expect_connects(keep_lid_and_qpn(server.address), listener, server);
}

TEST_F(Addressing, ReachesAPeerBy16BytesFollowedByGarbage) {
  expect_connects(keep_first_16_bytes(server.address), listener, server);
}

TEST_F(Addressing, ReachesAPeerByIpAddressAndQualifier) {
  expect_connects(keep_first_16_bytes(server.get_ip_address()), listener, server);
  expect_connects(server.get_ip_address(), server.listen(large_qualifier), server);
}

TEST_F(Addressing, TheAddressInARequestCanBeConnectedTo) {
  const Listener reverse = client.listen();
  client_ep.connect(listener.address, listener.qualifier);
  server_ep.connect(
      Address::from_sockaddr(query_request(listener.wait_for_request()).remote_ia_address_ptr),
      reverse.qualifier);
  accept_connection(reverse, server_ep, client.create_endpoint());
}

TEST_F(Addressing, KeepsAll64BitsOfAQualifier) {
  const DAT_CONN_QUAL low = listener.qualifier;
  const std::array<DAT_CONN_QUAL, 4> qualifiers{low + 0x10000, low + (1ULL << 32),
                                                low + (1ULL << 63), 0x30000};
  for (const DAT_CONN_QUAL qualifier : qualifiers) {
    const Listener large_listener = server.listen(qualifier);
    expect_connects(server.address, large_listener, server);
    expect_connects(server.get_ip_address(), large_listener, server);
  }
  listener.arrivals.expect_no_event();
}

TEST_F(Addressing, DistinguishesTwoAdaptersThatShareAQualifier) {
  const Adapter later;
  const Listener second_listener = later.listen(listener.qualifier);
  for (const auto truncate : {keep_lid_and_qpn, remove_gid, keep_first_16_bytes}) {
    expect_connects(truncate(later.address), second_listener, later);
    expect_connects(truncate(server.address), listener, server);
  }
  expect_connects(server.get_ip_address(), listener, server);
  second_listener.arrivals.expect_no_event();
}

TEST_F(Addressing, AnIpAddressWithNoListenerEndsInAFailure) {
  client_ep.connect(server.get_ip_address(), allocate_qualifier(), {}, 200'000);
  EXPECT_NE(get_event_number(client_ep.events.wait_for_event()), DAT_CONNECTION_EVENT_ESTABLISHED);
  EXPECT_EQ(client_ep.get_state(), DAT_EP_STATE_DISCONNECTED);
  listener.arrivals.expect_no_event();
}

TEST_F(Addressing, ResolveCompletesEveryForm) {
  for (const Address& part : {keep_lid_and_qpn(server.address), remove_gid(server.address),
                              keep_first_16_bytes(server.address), server.get_ip_address()}) {
    sockaddr_in6 full_address{};
    assert_success(
        dapple_resolve(client.ia, part, listener.qualifier, test_timeout_us, &full_address));
    // InfiniBand routes by LID alone, so a GID that was truncated is not looked up.
    if (client.get_named_attribute("DAPPLE_LINK") == "InfiniBand" &&
        IN6_IS_ADDR_UNSPECIFIED(&full_address.sin6_addr)) {
      full_address.sin6_addr = server.address.raw.sin6_addr;
    }
    EXPECT_EQ(std::memcmp(&full_address, &server.address.raw, sizeof full_address), 0);
  }
  sockaddr_in6 none{};
  EXPECT_NE(
      dapple_resolve(client.ia, server.get_ip_address(), allocate_qualifier(), 100'000, &none),
      DAT_SUCCESS);
  expect_error(DAT_INVALID_PARAMETER, dapple_resolve(client.ia, server.address, 1, 1000, nullptr));
}

TEST_F(Addressing, PingReportsThePathThatAConnectionTakes) {
  DAPPLE_PING ping{};
  assert_success(dapple_ping(client.ia, server.address, test_timeout_us, &ping));
  EXPECT_GT(ping.round_trip_ns, 0U);
  EXPECT_GE(ping.largest_packet, 256U);
  connect_pair(client_ep, server_ep);
  EXPECT_EQ(ping.data_path, client_ep.get_data_path());

  expect_error(DAT_INVALID_PARAMETER, dapple_ping(client.ia, server.address, 1000, nullptr));
  assert_success(server.close());
  EXPECT_NE(dapple_ping(client.ia, server.address, 100'000, &ping), DAT_SUCCESS);
}

class InetForm : public Addressing {
 protected:
  InetForm() {
    const ScopedEnvironmentVariable form{"DAPPLE_ADDR", "inet"};
    inet.emplace();
  }

  std::optional<Adapter> inet;
};

TEST_F(InetForm, IsALocalIpv4AddressWhosePortIsIgnored) {
  ASSERT_EQ(inet->address.raw.sin6_family, AF_INET);
  EXPECT_TRUE(inet->get_ip_address().is_same_ia(server.get_ip_address()));
  const Listener target = inet->listen();
  Address forwarded = keep_first_16_bytes(inet->address);
  for (const uint16_t port : {uint16_t(target.qualifier), uint16_t{0}, uint16_t{0xFFFF}}) {
    forwarded.raw.sin6_port = port;
    expect_connects(forwarded, target, *inet);
  }
  expect_connects(inet->get_ip_address(), target, *inet);
}

TEST_F(InetForm, ConnectsToTheOtherForm) {
  const Endpoint active = inet->create_endpoint();
  connect_pair(active, server_ep);
  expect_message_delivered(active, server_ep);
}

TEST_F(InetForm, RejectsAQualifierThatAnotherAdapterUses) {
  DAT_PSP_HANDLE psp{};
  expect_error(DAT_CONN_QUAL_IN_USE,
               dat_psp_create(inet->ia, listener.qualifier, inet->create_evd(DAT_EVD_CR_FLAG),
                              DAT_PSP_CONSUMER_FLAG, &psp));
}

class CommonServicePoint : public TwoAdapters {
 protected:
  CommonServicePoint() { assert_success(create_csp(common.address, &common.handle)); }
  DAT_RETURN create_csp(DAT_IA_ADDRESS_PTR address, DAT_CSP_HANDLE* csp) {
    return dapple_csp_create(server.ia, &comm, address, common.arrivals, csp);
  }

  DAT_COMM comm{AF_INET, SOCK_STREAM, IPPROTO_TCP};
  const uint16_t port = allocate_qualifier();
  Listener common{nullptr, server.create_evd(DAT_EVD_CR_FLAG), server.get_ip_address(port), port};
};

TEST_F(CommonServicePoint, ReportsItsParameters) {
  comm = {};
  DAT_CSP_PARAM param{};
  assert_success(dapple_csp_query(common.handle, DAT_CSP_FIELD_ALL, &param));
  EXPECT_EQ(param.ia_handle, server.ia);
  EXPECT_EQ(param.evd_handle, common.arrivals.handle);
  EXPECT_TRUE(common.address.is_same_ia(param.address_ptr));
  ASSERT_NE(param.comm, nullptr);
  EXPECT_EQ(param.comm->type, SOCK_STREAM);
  expect_error(DAT_INVALID_PARAMETER,
               dapple_csp_query(common.handle, DAT_CSP_PARAM_MASK(unknown_bit), &param));
}

TEST_F(CommonServicePoint, IsReachedByAddressAndPort) {
  std::string data = "hello";
  assert_success(
      dapple_ep_common_connect(client_ep, common.address, test_timeout_us, 5, data.data()));
  const auto arrival = get_arrival_data(common.arrivals.expect(DAT_CONNECTION_REQUEST_EVENT));
  EXPECT_EQ(arrival.sp_handle.csp_handle, common.handle);
  EXPECT_EQ(arrival.conn_qual, port);
  EXPECT_EQ(get_private_data(arrival.cr_handle), data);
  server_ep.accept(arrival.cr_handle);
  client_ep.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
  server_ep.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(CommonServicePoint, ReservesItsPortAsAQualifierUntilFreed) {
  DAT_HANDLE created{};
  expect_error(DAT_CONN_QUAL_IN_USE, create_csp(common.address, &created));
  expect_error(DAT_CONN_QUAL_IN_USE,
               create_csp(server.get_ip_address(listener.qualifier), &created));
  assert_success(dapple_csp_free(common.handle));
  const Listener successor = server.listen(port);
  assert_success(dapple_ep_common_connect(client_ep, common.address, test_timeout_us, 0, nullptr));
  accept_connection(successor, client_ep, server_ep);
}

TEST_F(CommonServicePoint, IsRejectedWhenItCouldNotBeFound) {
  DAT_HANDLE created{};
  const Address unused = server.get_ip_address(allocate_qualifier());
  {
    const ScopedFdLimit low_limit{4};
    expect_error(DAT_INSUFFICIENT_RESOURCES, create_csp(unused, &created));
  }
  assert_success(create_csp(unused, &created));
}

TEST_F(CommonServicePoint, RejectsBadArguments) {
  DAT_HANDLE created{};
  const Address unused = server.get_ip_address(allocate_qualifier());
  EXPECT_NE(create_csp(nullptr, &created), DAT_SUCCESS);
  expect_error(DAT_INVALID_PARAMETER, create_csp(unused, nullptr));
  expect_error(DAT_INVALID_HANDLE,
               dapple_csp_create(server.ia, &comm, unused, server_ep.events, &created));
  expect_error(DAT_INVALID_PARAMETER, dapple_ep_common_connect(client_ep, unused, 0, 0, nullptr));
  EXPECT_NE(dapple_ep_common_connect(client_ep, nullptr, 1000, 0, nullptr), DAT_SUCCESS);
}

}  // namespace
}  // namespace conformance
