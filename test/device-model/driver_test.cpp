// The differences between the drivers of real RDMA devices, on the device model.
// test/suites/device-model.sh gives each group of tests the profiles that it is about.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <future>
#include <list>
#include <thread>

#include "ranks.h"

namespace device_model {
namespace {

/// Pauses a host's port, and resumes it on destruction.
class PausedPort {
 public:
  explicit PausedPort(uint32_t host) : host_{host} { get_controls().pause_port(host, true); }
  PausedPort(const PausedPort&) = delete;
  PausedPort& operator=(const PausedPort&) = delete;
  ~PausedPort() { pause_(host_, false); }

 private:
  uint32_t host_;
  decltype(Controls::pause_port) pause_ = get_controls().pause_port;
};

/// A raw UD endpoint at each end, and the first one's handle for the second.
struct DatagramLink {
  DatagramLink(const Rank& sender, const Rank& receiver)
      : from{sender},
        to{receiver},
        client{from.adapter.create_endpoint(make_datagram_attributes(256))},
        server{to.adapter.create_endpoint(make_datagram_attributes(256))} {
    client.connect(to.listener.address, to.listener.qualifier);
    server.accept(get_arrival_data(to.listener.arrivals.wait_for_event()).cr_handle);
    peer =
        get_extension_data(client.events.expect(DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED)).remote_ah;
  }
  void post(uint64_t id) {
    DAT_LMR_TRIPLET message = from.memory.local(0, 8);
    server.receive(to.memory.local(), id);
    assert_success(dat_ib_post_send_ud(client, 1, &message, &peer, make_cookie(id), 0));
  }
  void expect_delivery(uint64_t id) const {
    client.requests.expect_completion(id);
    server.receives.expect_completion(id);
  }

  const Rank& from;
  const Rank& to;
  Endpoint client;
  Endpoint server;
  DAT_IB_ADDR_HANDLE peer{};
};

/// Keeps the first bytes of an address, as an MPI (16) or dtest (8) does.
Address truncate_address(const Address& whole, size_t kept_size, int fill_byte) {
  Address part;
  std::memset(&part.raw, fill_byte, sizeof part.raw);
  std::memcpy(&part.raw, &whole.raw, kept_size);
  return part;
}

bool contains(const std::string& text, const char* part) { return text.contains(part); }

void wait_for_slow_calls(int count) {
  wait_until([count] { return get_controls().slow_calls_running == count; });
}

class AnyDevice : public testing::Test {
 protected:
  Rank first{1};
  Rank second{2};
};

TEST_F(AnyDevice, ReachesOtherHostsBy16BytesOfTheirAddresses) {
  const Rank third{3};
  for (const int fill_byte : {0, 0xa7}) {
    Link{first, second, truncate_address(second.adapter.address, 16, fill_byte)}.expect_traffic();
    Link{first, third, truncate_address(third.adapter.address, 16, fill_byte)}.expect_traffic();
  }
}

TEST_F(AnyDevice, SendsRawDatagramsToAnotherHost) {
  DatagramLink link{first, second};
  for (uint64_t id = 0; id < 8; ++id) link.post(id);
  for (uint64_t id = 0; id < 8; ++id) link.expect_delivery(id);
}

TEST_F(AnyDevice, KeepsOneAddressHandleForEachHost) {
  constexpr int hosts = 3;
  std::list<Rank> ranks;
  for (int rank = 0; rank < 4 * hosts; ++rank) ranks.emplace_back(1 + rank % hosts);
  for (const Rank& from : ranks) {
    for (auto to = ranks.begin(); &*to != &from; ++to) Link{from, *to}.expect_traffic();
  }
  EXPECT_EQ(get_controls().address_handles, hosts * std::ssize(ranks));
}

TEST_F(AnyDevice, FreesIdleAddressHandlesAtTheDeviceLimit) {
  const Rank third{3};
  const Rank local_peer{1};
  Link{local_peer, third}.expect_traffic();
  Link{first, second}.expect_traffic();
  // A send keeps its address handle until its slot is used again.
  DAPPLE_PING ping{};
  for (int i = 0; i < 128; ++i)
    assert_success(dapple_ping(first.adapter.ia, first.adapter.address, test_timeout_us, &ping));
  // `third` has its address handle for host 1, and `first` has to free the one for host 2.
  const ScopedControl limit{get_controls().max_address_handle_count,
                            get_controls().address_handles.load()};
  Link{first, third}.expect_traffic();
}

TEST_F(AnyDevice, AcceptsTheReportedDepthAndRejectsMoreAtCreation) {
  DAT_EP_ATTR deep = make_default_attributes();
  deep.max_request_dtos = first.adapter.limits.max_dto_per_ep;
  deep.max_request_iov = deep.max_rdma_read_iov = deep.max_rdma_write_iov = 1;
  for (const int segments : {1, first.adapter.limits.max_iov_segments_per_dto}) {
    deep.max_request_iov = segments;
    Endpoint client = first.adapter.create_endpoint();
    const DAT_RETURN made = dat_ep_create(first.adapter.ia, first.adapter.pz, client.receives,
                                          client.requests, client.events, &deep, &client.handle);
    if (segments > 1 && DAT_GET_TYPE(made) == DAT_INSUFFICIENT_RESOURCES) continue;
    assert_success(made);
    const Endpoint server = second.adapter.create_endpoint();
    client.connect(second.listener.address, second.listener.qualifier);
    accept_connection(second.listener, client, server);
    expect_message_delivered(client, server);
  }
}

TEST_F(AnyDevice, QueuesWhatAPausedPortCannotSend) {
  const Link link{first, second};
  std::vector<Endpoint> active_endpoints;
  {
    const PausedPort pause{1};
    // These requests exceed the send queue's capacity.
    for (int i = 0; i < 100; ++i) {
      for (const Rank* target : {&first, &second}) {
        active_endpoints.push_back(first.adapter.create_endpoint_like(link.client));
        active_endpoints.back().connect(target->adapter.address, 1, {}, DAT_TIMEOUT_INFINITE);
      }
    }
    EXPECT_EQ(first.adapter.get_counter("dropped_send_failed"), 0U);
  }
  for (const Endpoint& each : active_endpoints) assert_success(dat_ep_free(each));
  link.expect_traffic();
}

TEST_F(AnyDevice, KeepsItsOwnBuffersFromAForkedChild) {
  const Adapter fresh;
  void* buffers = get_controls().last_region;
  ASSERT_EQ(msync(buffers, 1, MS_ASYNC), 0);
  const pid_t child = fork();
  if (child == 0) _exit(msync(buffers, 1, MS_ASYNC) == 0 ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

/// It creates no PZ, which would need the device too.
std::string open_ia_and_get_link() {
  DAT_EVD_HANDLE async = nullptr;
  DAT_IA_HANDLE ia = nullptr;
  assert_success(dat_ia_open(get_entry_name(), 8, &async, &ia));
  DAT_PROVIDER_ATTR provider{};
  assert_success(dat_ia_query(ia, nullptr, 0, nullptr, DAT_PROVIDER_FIELD_ALL, &provider));
  std::string link = find_named_value(provider.provider_specific_attr,
                                      provider.num_provider_specific_attr, "DAPPLE_LINK");
  assert_success(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
  return link;
}

TEST(BringUp, AnyFailureFallsBackToUdpAndLogsTheCause) {
  int failures = 0;
  for (const char* call :
       {"ibv_open_device", "ibv_alloc_pd", "ibv_reg_mr", "ibv_create_comp_channel", "ibv_create_cq",
        "ibv_create_qp", "ibv_modify_qp"}) {
    // From some count on, the IA needs no more such calls, and opens on the device.
    for (int passed = 0;; ++passed) {
      const ScopedControl before{get_controls().calls_before_failure, passed};
      const ScopedControl failing{get_controls().failing_call, call};
      const OutputCapture errors{STDERR_FILENO};
      const std::string link = open_ia_and_get_link();
      const std::string output = errors.finish();
      if (link != "UDP") break;
      EXPECT_EQ(get_controls().queue_pairs, 0);
      // A process gives each warning once.
      if (failures++ == 0) {
        EXPECT_TRUE(contains(output, "not RDMA: cannot open")) << output;
      }
    }
  }
  EXPECT_GE(failures, 10);
}

TEST(BringUp, FailsTheOpenWithLinkVerbs) {
  const ScopedEnvironmentVariable verbs{"DAPPLE_LINK", "verbs"};
  const ScopedControl failing{get_controls().failing_call, "ibv_reg_mr"};
  DAT_EVD_HANDLE async = nullptr;
  DAT_IA_HANDLE ia = nullptr;
  expect_error(DAT_INSUFFICIENT_RESOURCES, dat_ia_open(get_entry_name(), 8, &async, &ia));
}

class RcDevice : public AnyDevice {
 protected:
  Link link{first, second};
};

TEST_F(RcDevice, HasNoAckTimeoutWithAnAckTimerOf0) {
  EXPECT_EQ(get_controls().last_ack_timeout, 20);
  const ScopedEnvironmentVariable timer{"DAPPLE_ACK_TIMER", "0"};
  const Rank no_timeout_rank{1};
  Link{no_timeout_rank, no_timeout_rank}.expect_traffic();
  EXPECT_EQ(get_controls().last_ack_timeout, 0);
}

TEST_F(RcDevice, MovesTrafficWhile8GiBAreRegisteredAndFreed) {
  constexpr size_t size = size_t{8} << 30;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) GTEST_SKIP() << "this host does not overcommit 8 GiB";
  const auto run_during_traffic = [&](auto call) {
    std::future<void> result;
    {
      const ScopedControl blocked{get_controls().block_slow_calls, true};
      result = std::async(std::launch::async, call);
      wait_for_slow_calls(1);
      link.expect_traffic();
      expect_error(DAT_INVALID_STATE, dat_pz_free(first.adapter.pz));
    }
    result.get();
  };
  Region huge;
  run_during_traffic(
      [&] { huge = first.adapter.register_memory(static_cast<char*>(pages), size); });
  run_during_traffic([&] { assert_success(dat_lmr_free(huge.lmr)); });
  munmap(pages, size);
}

TEST_F(RcDevice, ACloseWaitsForARegistrationOnAnotherThread) {
  constexpr size_t size = 64 * mib;
  char* pages = first.adapter.map_pages(size);
  std::future<DAT_RETURN> registration;
  std::future<DAT_RETURN> close;
  {
    const ScopedControl blocked{get_controls().block_slow_calls, true};
    registration =
        std::async(std::launch::async, [ia = first.adapter.ia, pz = first.adapter.pz, pages] {
          DAT_LMR_HANDLE lmr = nullptr;
          return dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, {.for_va = pages}, size, pz,
                                DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &lmr, nullptr, nullptr,
                                nullptr, nullptr);
        });
    wait_for_slow_calls(1);
    close = std::async(std::launch::async, [&] { return first.adapter.close(); });
    EXPECT_EQ(close.wait_for(50ms), std::future_status::timeout);
  }
  registration.get();
  assert_success(close.get());
}

TEST_F(RcDevice, FreesTheAddressHandleOfARawDatagramPeer) {
  DatagramLink datagrams{first, second};
  const int before = get_controls().address_handles;
  datagrams.post(1);
  datagrams.expect_delivery(1);
  EXPECT_EQ(get_controls().address_handles, before + 1);
  assert_success(dat_ib_ud_ah_free(datagrams.client, &datagrams.peer));
  EXPECT_EQ(get_controls().address_handles, before);
}

class Mellanox : public RcDevice {};

TEST_F(Mellanox, BindsAWindow) {
  ASSERT_GT(second.adapter.limits.max_rmrs, 0);
  DAT_RMR_HANDLE rmr = nullptr;
  assert_success(dat_rmr_create(second.adapter.pz, &rmr));
  DAT_LMR_TRIPLET part = second.memory.local(0, 64);
  DAT_RMR_TRIPLET window = second.memory.remote(0, 64);
  assert_success(dat_rmr_bind(rmr, second.memory.lmr, &part, DAT_MEM_PRIV_REMOTE_WRITE_FLAG,
                              DAT_VA_TYPE_VA, link.server, make_cookie(1),
                              DAT_COMPLETION_DEFAULT_FLAG, &window.rmr_context));
  link.server.requests.expect(DAT_RMR_BIND_COMPLETION_EVENT);
  link.client.write(first.memory.fill().local(0, 64), window, 2);
  link.client.requests.expect_completion(2);
  expect_equal_bytes(second.memory.view(0, 64), first.memory.view(0, 64));
}

TEST_F(Mellanox, KeepsItsAddressThroughAFailedDatagram) {
  const Address before = first.adapter.address;
  get_controls().corrupt_next_datagram = true;
  Link{first, second}.expect_traffic();
  EXPECT_FALSE(get_controls().corrupt_next_datagram);
  EXPECT_TRUE(before.is_same_ia(first.adapter.limits.ia_address_ptr));
  link.expect_traffic();
  first.adapter.async.expect_no_event();
}

TEST_F(Mellanox, FreesAnEndpointAndItsSrqWithoutWaitingForTheLastReceive) {
  const ScopedControl suppressed{get_controls().suppress_last_wqe_event, true};
  const int before = get_controls().queue_pairs;
  DAT_PZ_HANDLE zone = second.adapter.create_pz();
  DAT_SRQ_ATTR shape{4, 1, 0};
  DAT_SRQ_HANDLE srq = nullptr;
  assert_success(dat_srq_create(second.adapter.ia, zone, &shape, &srq));
  Endpoint server = second.adapter.create_endpoint();
  DAT_EP_ATTR attributes = make_default_attributes();
  assert_success(dat_ep_create_with_srq(second.adapter.ia, zone, server.receives, server.requests,
                                        server.events, srq, &attributes, &server.handle));
  const Endpoint client = first.adapter.create_endpoint();
  client.connect(second.listener.address, second.listener.qualifier);
  accept_connection(second.listener, client, server);
  assert_success(dat_ep_free(client));
  assert_success(dat_ep_free(server));
  assert_success(dat_srq_free(srq));
  assert_success(dat_pz_free(zone));
  // The model checks the order in which the three are destroyed.
  wait_until([&] { return get_controls().queue_pairs == before; });
}

TEST(LocalPeers, OtherConnectionsProgressWhileTheDeviceStallsAnAtomic) {
  const ScopedEnvironmentVariable shared_memory{"DAPPLE_SHM", "on"};
  const Rank client{1};
  const Rank server{1};
  const Link atomics{client, server};
  const Link other{client, server};
  ASSERT_EQ(atomics.client.get_data_path(), "shm");
  server.memory.word(0) = 5;
  DAT_LMR_TRIPLET result = client.memory.local(0, 8);
  const DAT_RMR_TRIPLET word = server.memory.remote(0, 8);
  {
    const PausedPort pause{1};
    assert_success(dat_ib_post_fetch_and_add(atomics.client, 2, &result, make_cookie(1), &word, 0));
    for (int round = 0; round < 10; ++round) other.expect_traffic();
    atomics.client.requests.expect_no_event();
  }
  atomics.client.requests.expect_completion(1);
  EXPECT_EQ(client.memory.word(0), 5U);
  EXPECT_EQ(server.memory.word(0), 7U);
}

class Roce : public RcDevice {
 protected:
  /// Connects to a process on a host that never responds.
  Endpoint connect_to_dead_host(uint8_t host, uint8_t process) const {
    Address address = second.adapter.address;
    auto* bytes = reinterpret_cast<uint8_t*>(&address.raw);
    bytes[3] = bytes[23] = 100 + host;
    bytes[7] += process;
    const Endpoint endpoint = first.adapter.create_endpoint();
    endpoint.connect(address, 1, {}, DAT_TIMEOUT_INFINITE);
    return endpoint;
  }
};

TEST_F(Roce, ServesTrafficAndPingsWhileConnectingToDeadHosts) {
  const int before = get_controls().dead_host_resolution_count;
  const ScopedControl blocked{get_controls().block_slow_calls, true};
  for (uint8_t host = 0; host < 4; ++host) {
    for (uint8_t process = 0; process < 8; ++process) connect_to_dead_host(host, process);
  }
  wait_for_slow_calls(4);
  link.expect_traffic();
  DAPPLE_PING ping{};
  assert_success(dapple_ping(second.adapter.ia, first.adapter.address, test_timeout_us, &ping));
  EXPECT_EQ(get_controls().dead_host_resolution_count - before, 4)
      << "the processes of a host share its address handle";
}

TEST_F(Roce, CachesAFailedAddressResolution) {
  const int before = get_controls().dead_host_resolution_count;
  const auto start = std::chrono::steady_clock::now();
  assert_success(dat_ep_free(connect_to_dead_host(0, 0)));
  wait_until([&] { return first.adapter.get_counter("dropped_send_failed") != 0; });
  for (uint8_t process = 1; process < 8; ++process)
    assert_success(dat_ep_free(connect_to_dead_host(0, process)));
  link.expect_traffic();
  // An attempt takes a second, and its failure is cached for two.
  EXPECT_LE(get_controls().dead_host_resolution_count - before,
            1 + (std::chrono::steady_clock::now() - start) / 3s);
}

TEST_F(Roce, ConnectsAQueuePairUnlockedWhileItsEndpointIsFreed) {
  const int before = get_controls().queue_pairs;
  const ScopedControl only{get_controls().block_only_modify_qp, true};
  const Endpoint client = first.adapter.create_endpoint();
  Endpoint server = second.adapter.create_endpoint();
  DAT_PZ_HANDLE zone = second.adapter.create_pz();
  assert_success(dat_ep_create(second.adapter.ia, zone, server.receives, server.requests,
                               server.events, nullptr, &server.handle));
  {
    const ScopedControl blocked{get_controls().block_slow_calls, true};
    client.connect(second.listener.address, second.listener.qualifier);
    server.accept(second.listener.wait_for_request());
    wait_for_slow_calls(1);
    link.expect_traffic();
    client.events.expect_no_event();
    assert_success(dat_ep_free(server));
    assert_success(dat_pz_free(zone));
  }
  EXPECT_NE(get_event_number(client.events.wait_for_event()), DAT_CONNECTION_EVENT_ESTABLISHED + 0);
  wait_until([&] { return get_controls().queue_pairs == before; });
}

TEST_F(Roce, QueuesRawDatagramsInOrderUntilTheirAddressHandleIsReady) {
  DatagramLink datagrams{first, second};
  {
    const ScopedControl blocked{get_controls().block_slow_calls, true};
    for (uint64_t id = 0; id < 4; ++id) datagrams.post(id);
    link.expect_traffic();
    datagrams.client.requests.expect_no_event();
  }
  for (uint64_t id = 0; id < 4; ++id) datagrams.expect_delivery(id);
}

TEST_F(Roce, AFirstRawDatagramIsTransmittedThoughItsEndpointIsFreedAtOnce) {
  DatagramLink datagrams{first, second};
  datagrams.post(1);
  assert_success(dat_ep_free(datagrams.client));
  datagrams.server.receives.expect_completion(1);
}

class Irdma : public RcDevice {};

TEST_F(Irdma, ReportsAnAddressChangeAfterAFailedDatagram) {
  const Address before = first.adapter.address;
  const OutputCapture errors{STDERR_FILENO};
  get_controls().corrupt_next_datagram = true;
  first.adapter.create_endpoint().connect(second.listener.address, 1);
  first.adapter.async.expect(DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR);
  const std::string output = errors.finish();
  EXPECT_TRUE(contains(output, "cannot restart")) << output;
  link.client.expect_final_event(DAT_CONNECTION_EVENT_BROKEN);
  const Address after = Address::from_sockaddr(first.adapter.limits.ia_address_ptr);
  EXPECT_FALSE(before.is_same_ia(after));
  Link{first, second}.expect_traffic();
  Link{second, first, after}.expect_traffic();
}

/// Hosts 1 and 2 share a LID.
class VirtualFunction : public AnyDevice {};

TEST_F(VirtualFunction, FindsTheGidOfAn8ByteAddressAfterReceivingFromIt) {
  const Rank third{3};
  for (const Rank* unknown_peer : std::array<const Rank*, 2>{&second, &third}) {
    const Address short_form = truncate_address(unknown_peer->adapter.address, 8, 0);
    const OutputCapture errors{STDERR_FILENO};
    const DAT_RETURN result =
        dat_ep_connect(first.adapter.create_endpoint(), short_form, 1, test_timeout_us, 0, nullptr,
                       DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG);
    const std::string output = errors.finish();
    expect_error(DAT_INVALID_ADDRESS, result);
    EXPECT_TRUE(contains(output, "needs the peer's GID")) << output;
    Link{*unknown_peer, first}.expect_traffic();
    Link{first, *unknown_peer, short_form}.expect_traffic();
  }
}

TEST_F(VirtualFunction, LooksUpTheGidOfAnInetAddress) {
  const ScopedEnvironmentVariable form{"DAPPLE_ADDR", "inet"};
  const Rank third{3};
  Link{first, third}.expect_traffic();
}

}  // namespace
}  // namespace device_model
