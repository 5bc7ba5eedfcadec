// What happens to connections when MTUs differ, or the fabric changes or fails.
// test/suites/fabrics.sh makes the devices, and the registry entries that are named here.
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "spy.h"
#include "test/conformance/peer.h"

namespace fabrics {
namespace {

using namespace conformance;

void run_command(const std::string& command) {
  // NOLINTNEXTLINE(cert-env33-c)
  if (std::system(command.c_str()) != 0) fail_test("the command failed: " + command);
}

/// An IA with one endpoint.
struct Side {
  static Adapter open(const char* entry) {
    setenv("DAPPLE_TEST_ENTRY", entry, 1);
    return Adapter{};
  }
  explicit Side(const char* entry) : adapter{open(entry)} {}

  Adapter adapter;
  Endpoint endpoint = adapter.create_endpoint();
  Region memory = adapter.allocate_region(20'001);
};

struct Pair {
  Pair(const char* active_entry, const char* passive_entry)
      : client{active_entry}, server{passive_entry} {
    connect();
  }
  explicit Pair(const char* entry) : Pair{entry, entry} {}

  void connect() const {
    client.endpoint.connect(listener.address, listener.qualifier);
    accept_connection(listener, client.endpoint, server.endpoint);
  }
  void reconnect() {
    for (Side* side : {&client, &server}) side->endpoint = side->adapter.create_endpoint();
    connect();
  }
  /// Returns once both IAs have seen that their address is back.
  void wait_for_address() const {
    DAPPLE_PING ping{};
    assert_success(dapple_ping(client.adapter.ia, server.adapter.address, test_timeout_us, &ping));
  }
  /// Transfers several packets in each direction, and verifies the data.
  void expect_traffic() {
    client.endpoint.write(client.memory.fill(++seed).local(), server.memory.remote(), 1);
    client.endpoint.requests.expect_completion(1);
    expect_equal_bytes(server.memory.view(), client.memory.view());
    client.endpoint.read(client.memory.local(), server.memory.fill(++seed).remote(), 2);
    client.endpoint.requests.expect_completion(2);
    expect_equal_bytes(client.memory.view(), server.memory.view());
    expect_message_delivered(server.endpoint, client.endpoint);
  }
  /// Both sides must see their connection break, and their receive flushed, and get `async_event`.
  void expect_loss(int async_event, const std::function<void()>& cause) const {
    for (const Side* side : {&client, &server}) side->endpoint.receive(side->memory.local(), 1);
    cause();
    for (const Side* side : {&client, &server}) {
      side->endpoint.expect_final_event(DAT_CONNECTION_EVENT_BROKEN);
      side->endpoint.receives.expect_completion(1, DAT_DTO_ERR_FLUSHED);
      side->adapter.async.expect(async_event);
    }
  }

  Side client;
  Side server;
  Listener listener = server.adapter.listen();
  uint32_t seed = 0;
};

class Mode : public testing::TestWithParam<const char*> {
 protected:
  static bool is_rc() { return std::string_view{GetParam()} == "rc"; }
  ScopedEnvironmentVariable mode{"DAPPLE_MODE", GetParam()};
};
INSTANTIATE_TEST_SUITE_P(Roce, Mode, testing::Values("rc", "rud"),
                         [](const auto& each) { return each.param; });

TEST_P(Mode, ConnectsDevicesWithDifferentMtus) {
  for (const auto& [active_entry, passive_entry] :
       {std::pair{"jumbo", "standard"}, {"standard", "jumbo"}}) {
    Pair pair{active_entry, passive_entry};
    EXPECT_NE(pair.client.adapter.get_named_attribute("DAT_IB_TRANSPORT_MTU"),
              pair.server.adapter.get_named_attribute("DAT_IB_TRANSPORT_MTU"));
    EXPECT_EQ(pair.client.endpoint.get_data_path(), GetParam());
    pair.expect_traffic();
  }
}

TEST_P(Mode, WorksOverIpv6) {
  Pair pair{"ipv6"};
  EXPECT_EQ(pair.client.adapter.get_named_attribute("DAT_IB_GID"), "fd00:78::1");
  EXPECT_EQ(pair.client.endpoint.get_data_path(), GetParam());
  pair.expect_traffic();
}

TEST_P(Mode, IsUnaffectedWhileAnotherAddressIsAddedAndDeleted) {
  Pair pair{"extra"};
  auto changes = std::async(std::launch::async, run_command,
                            "for step in add delete add delete; do "
                            "ip address $step 10.80.0.1/24 dev extra0 || exit; done");
  while (changes.wait_for(5ms) != std::future_status::ready) pair.expect_traffic();
  changes.get();
  pair.expect_traffic();
  pair.client.endpoint.events.expect_no_event();
  pair.client.adapter.async.expect_no_event();
}

TEST_P(Mode, BreaksWhenItsAddressIsDeletedAndReconnectsOnceItIsRestored) {
  Pair pair{"extra"};
  pair.expect_traffic();
  pair.expect_loss(DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR,
                   [] { run_command("ip address delete 10.78.0.1/24 dev extra0"); });
  run_command("ip address add 10.78.0.1/24 dev extra0");
  pair.wait_for_address();
  pair.reconnect();
  pair.expect_traffic();
}

TEST_P(Mode, OutlivesItsPortGoingDownAndUp) {
  Pair pair{"extra"};
  pair.expect_traffic();
  run_command("ip link set extra0 down");
  // Soft-RoCE fails an RC queue pair that sends while its port is down.
  if (!is_rc())
    pair.client.endpoint.write(pair.client.memory.fill(99).local(), pair.server.memory.remote(), 7);
  run_command("sleep 0.3; ip link set extra0 up");
  if (is_rc()) {
    pair.reconnect();
  } else {
    pair.client.endpoint.requests.expect_completion(7);
    expect_equal_bytes(pair.server.memory.view(), pair.client.memory.view());
  }
  pair.expect_traffic();
  pair.client.adapter.async.expect_no_event();
}

TEST_P(Mode, BreaksAndIdlesWhenItsInterfaceIsDeleted) {
  // The kernel may block the command until the IAs have closed.
  std::future<void> deletion;
  const Pair pair{is_rc() ? "removed0" : "removed1"};
  pair.expect_loss(DAT_ASYNC_ERROR_IA_CATASTROPHIC, [&] {
    deletion = std::async(std::launch::async, run_command,
                          std::string{"ip link delete "} + get_entry_name());
  });
  expect_idle_cpu(0.2);
}

TEST_P(Mode, BreaksAndIdlesWhenItsDeviceIsRemoved) {
  Spy spy;
  const Pair pair{"plain"};
  pair.expect_loss(DAT_ASYNC_ERROR_IA_CATASTROPHIC, [&] { spy.unplug(); });
  // This makes a completion event, if the device still gets a send.
  const Endpoint late = pair.client.adapter.create_endpoint();
  late.connect(pair.listener.address, pair.listener.qualifier, {}, 200'000);
  EXPECT_NE(get_event_number(late.events.wait_for_event()), DAT_CONNECTION_EVENT_ESTABLISHED + 0);
  pair.client.adapter.async.expect_no_event();
  EXPECT_LE(spy.failed_reads, 6) << "each IA has three descriptors";
}

TEST_P(Mode, RecoversFromAFailedDatagram) {
  Spy spy;
  Pair pair{"plain"};
  spy.corrupt_next_datagram = true;
  pair.reconnect();
  pair.expect_traffic();
  EXPECT_FALSE(spy.corrupt_next_datagram);
}

// An emulator can stall for seconds, so the best of ten counts.
TEST_P(Mode, ReportsAKilledPeerWithinASecond) {
  auto min_delay = std::chrono::steady_clock::duration::max();
  for (int attempt = 0; attempt < 10 && min_delay >= 1s; ++attempt) {
    const Side side{"plain"};
    const DAT_CONN_QUAL qualifier = allocate_qualifier();
    Peer peer{Role::idle, qualifier};
    side.endpoint.connect(peer.read_info().address, qualifier);
    side.endpoint.events.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
    EXPECT_EQ(side.endpoint.get_data_path(), GetParam());
    peer.signal(SIGKILL);
    peer.finish();
    const auto kill_time = std::chrono::steady_clock::now();
    side.endpoint.events.expect(DAT_CONNECTION_EVENT_BROKEN);
    min_delay = std::min(min_delay, std::chrono::steady_clock::now() - kill_time);
  }
  EXPECT_LT(min_delay, 1s);
}

TEST(Roce, AnRcAndARudEntryConnectOverRud) {
  for (const auto& [active_entry, passive_entry] : {std::pair{"plain", "rud"}, {"rud", "plain"}}) {
    Pair pair{active_entry, passive_entry};
    EXPECT_EQ(pair.client.endpoint.get_data_path(), "rud");
    pair.expect_traffic();
  }
}

TEST(Roce, ARawDatagramFollowsItsGidToAnotherIndex) {
  Spy spy;
  const Pair pair{"extra"};
  const Endpoint client = pair.client.adapter.create_endpoint(make_datagram_attributes(256));
  const Endpoint server = pair.server.adapter.create_endpoint(make_datagram_attributes(256));
  client.connect(pair.listener.address, pair.listener.qualifier);
  server.accept(get_arrival_data(pair.listener.arrivals.wait_for_event()).cr_handle);
  auto peer =
      get_extension_data(client.events.expect(DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED)).remote_ah;
  // Returns the GID index of the address handle that the datagram needed.
  const auto deliver = [&] {
    const auto get_ah_attrs = [&] {
      const std::lock_guard guard{spy.mutex};
      return spy.ud_ah_attrs;
    };
    const size_t before = get_ah_attrs().size();
    DAT_LMR_TRIPLET from = pair.client.memory.local(0, 8);
    server.receive(pair.server.memory.local(), 1);
    assert_success(dat_ib_post_send_ud(client, 1, &from, &peer, make_cookie(2), 0));
    client.requests.expect_completion(2);
    server.receives.expect_completion(1);
    return get_ah_attrs().at(before).grh.sgid_index;
  };
  const int old_index = deliver();
  // That address handle keeps the old index in use.
  pair.expect_loss(DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR,
                   [] { run_command("ip address delete 10.78.0.1/24 dev extra0"); });
  run_command("ip address add 10.78.0.1/24 dev extra0");
  pair.wait_for_address();
  EXPECT_NE(deliver(), old_index);
}

TEST(Roce, SendsFromReadOnlyPages) {
  Pair pair{"plain"};
  char* constant = pair.client.adapter.map_pages(4 * kib);
  constant[100] = 'x';
  ASSERT_EQ(mprotect(constant, 4 * kib, PROT_READ), 0);
  const Region source =
      pair.client.adapter.register_memory(constant, 4 * kib, DAT_MEM_PRIV_LOCAL_READ_FLAG);
  pair.client.endpoint.write(source.local(), pair.server.memory.remote(), 1);
  pair.client.endpoint.requests.expect_completion(1);
  expect_equal_bytes(pair.server.memory.view(0, 4 * kib), source.view());
}

TEST(Roce, ConnectingToAnotherLinkTypeEndsInAnEventAndAMessage) {
  for (const auto& [active_entry, passive_entry] : {std::pair{"plain", "udp"}, {"udp", "plain"}}) {
    const Side client{active_entry};
    const Side server{passive_entry};
    const Listener listener = server.adapter.listen();
    for (const Address& address : {listener.address, server.adapter.get_ip_address()}) {
      const Endpoint endpoint = client.adapter.create_endpoint();
      const OutputCapture errors{STDERR_FILENO};
      endpoint.connect(address, listener.qualifier);
      const DAT_EVENT event = endpoint.events.wait_for_event();
      const std::string message = errors.finish();
      EXPECT_EQ(get_event_number(event), DAT_CONNECTION_EVENT_UNREACHABLE + 0);
      EXPECT_NE(message.find("give both the same `link`"), std::string::npos) << message;
    }
  }
}

TEST(UdOnly, ADeviceWithoutRcUsesRudByDefault) {
  Pair pair{"plain"};
  EXPECT_EQ(pair.client.endpoint.get_data_path(), "rud");
  pair.expect_traffic();
}

/// Connects over `entry`, and gives the attributes of every address handle and RC queue pair.
std::vector<ibv_ah_attr> record_ah_attributes(const char* entry, uint16_t pkey_index) {
  Spy spy;
  Pair{entry}.expect_traffic();
  EXPECT_EQ(spy.pkey_indexes, std::vector(4, pkey_index)) << "each IA has a UD and an RC QP";
  EXPECT_EQ(spy.rc_ah_attrs.size(), 2U);
  EXPECT_GE(spy.ud_ah_attrs.size(), 2U);
  spy.rc_ah_attrs.insert(spy.rc_ah_attrs.end(), spy.ud_ah_attrs.begin(), spy.ud_ah_attrs.end());
  return spy.rc_ah_attrs;
}

TEST(Infiniband, RoutesByLidAlone) {
  for (const ibv_ah_attr& ah_attr : record_ah_attributes("plain", 0)) {
    EXPECT_EQ(ah_attr.dlid, 7);
    EXPECT_EQ(ah_attr.sl, 0);
    EXPECT_EQ(ah_attr.is_global, 0);
  }
}

TEST(Infiniband, PassesOnServiceLevelPartitionAndGlobalRouting) {
  for (const ibv_ah_attr& ah_attr : record_ah_attributes("routed", Spy::added_pkey_index)) {
    EXPECT_EQ(ah_attr.dlid, 7);
    EXPECT_EQ(ah_attr.sl, 3);
    EXPECT_EQ(ah_attr.is_global, 1);
    EXPECT_NE(ah_attr.grh.dgid.global.interface_id, 0U);
    EXPECT_EQ(ah_attr.grh.hop_limit, 9);
    EXPECT_EQ(ah_attr.grh.traffic_class, 32);
  }
}

}  // namespace
}  // namespace fabrics
