// The limits of docs/reliability.md and docs/security.md, each at its value and just past it. The
// values are written out here, so that a change in the provider or in the manual fails a scenario.
#include <netinet/in.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <print>

#include "test/stress/fixture.h"
#include "test/stress/scenarios.h"

namespace dapple::stress {
namespace {

constexpr auto default_flags = DAT_COMPLETION_DEFAULT_FLAG;

void require_error(DAT_RETURN code, DAT_RETURN_TYPE expected, std::string_view call) {
  require(DAT_GET_TYPE(code) == expected, "{} returned {} instead of {}", call,
          format_return_code(code), format_return_code(expected));
}

/// Checks a timeout of `expected` seconds that began at `start`.
void require_elapsed(Clock::time_point start, double expected, std::string_view description) {
  const double elapsed = get_seconds_since(start);
  std::println("{} after {:.2f} s", description, elapsed);
  require(elapsed > 0.9 * expected && elapsed < 1.1 * expected + 1 + settings.slack_seconds,
          "{} after {:.2f} s instead of {} s", description, elapsed, expected);
}

Endpoint create_endpoint(const Node& node, const EndpointConfig& config) {
  return {node.adapter, node.events, node.events, node.events, config};
}

void wait_for_successes(const Node& node, int count) {
  for (int i = 0; i < count; ++i) get_completion(node.expect(DAT_DTO_COMPLETION_EVENT), "a post");
}

/// Two IAs of this process, one of which listens.
struct NodePair {
  Node client;
  Node server;
  Listener listener{server.adapter, server.events, qualifier};
};

struct ConnectedPair : NodePair {
  explicit ConnectedPair(const EndpointConfig& config)
      : active{create_endpoint(client, config)}, passive{create_endpoint(server, config)} {
    connect_pair(client, active, server, passive);
  }
  Endpoint active;
  Endpoint passive;
};

/// A UDP socket on every loopback address, which simulates IAs that never respond.
class UnresponsivePeers {
 public:
  explicit UnresponsivePeers(const Node& node) {
    require(std::getenv("PRIVATE_NETWORK") != nullptr,
            "this scenario binds every address; run it through scripts/stress");
    std::memcpy(&template_, node.adapter.address().get(), sizeof template_);
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_ANY)}, {}};
    require(
        bind(socket_.get_fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0,
        "bind: {}", get_errno_text());
  }

  /// The IA address of peer `index`, in the format of docs/wire.md.
  [[nodiscard]] Address get_address(std::uint32_t index) const {
    const std::uint32_t ip = 127U << 24 | (1 + index / 60'000) << 16 | (1 + index % 60'000);
    sockaddr_in6 address = template_;
    address.sin6_port = htons(ip & 0xffff);
    address.sin6_flowinfo = htonl((ip & 0xffff0000) | port);
    address.sin6_addr.s6_addr32[3] = htonl(ip);
    return Address{reinterpret_cast<const sockaddr*>(&address)};
  }
  [[nodiscard]] const Socket& get_socket() const { return socket_; }

 private:
  static constexpr std::uint16_t port = 7000;
  Socket socket_ = make_socket(AF_INET, SOCK_DGRAM, 0);
  sockaddr_in6 template_{};
};

/// `create` must succeed until the IA has 1,048,576 objects of its kind, and again after a free.
void fill_object_table(std::string_view kind, int existing_count,
                       const std::function<DAT_RETURN(const Adapter&, DAT_HANDLE*)>& create,
                       DAT_RETURN (*free_object)(DAT_HANDLE)) {
  constexpr int limit = 1 << 20;
  ChildProcesses children;
  children.start([&] {
    const Adapter adapter{settings.entry};
    DAT_HANDLE last = nullptr;
    for (int count = existing_count; count < limit; ++count) {
      const DAT_RETURN code = create(adapter, &last);
      require(code == DAT_SUCCESS, "creating {} number {} failed: {}", kind, count + 1,
              format_return_code(code));
    }
    DAT_HANDLE extra = nullptr;
    require_error(create(adapter, &extra), DAT_INSUFFICIENT_RESOURCES, kind);
    check(free_object(last), "a free");
    check(create(adapter, &extra), "a creation after a free");
    std::println("{} x {} in {} MiB", limit, kind, get_resident_bytes() / long{mib});
    check(dat_ia_close(adapter.ia(), DAT_CLOSE_ABRUPT_FLAG), "dat_ia_close");
    std::exit(EXIT_SUCCESS);  // The Adapter's handles are no longer valid.
  });
  children.join();
}

/// The bytes that the loopback interface has carried, with their headers.
std::uint64_t get_loopback_bytes() {
  std::ifstream interfaces{"/proc/self/net/dev"};
  std::uint64_t bytes = 0;
  for (std::string word; interfaces >> word;) {
    if (word == "lo:" && interfaces >> bytes) return bytes;
  }
  fail("/proc/self/net/dev does not list lo");
}

/// Posts too many sends on each of `connection_count` connections whose peer has no receive. The
/// peer must be sent between `expected_bytes` and a quarter more, and the rest once it has
/// receives.
void check_uncredited_bytes(int connection_count, bool uses_srq, std::size_t expected_bytes) {
  constexpr std::size_t message_size = 2 * kib;
  const int message_count = uses_srq ? 256 : 16;
  const NodePair nodes;
  const Buffer source{nodes.client.adapter, message_size};
  const Buffer destination{nodes.server.adapter, message_size};
  const Handle srq =
      uses_srq ? nodes.server.adapter.make_srq(connection_count * message_count, 1) : Handle{};
  const auto post_receive = [&](const Endpoint& endpoint) {
    DAT_LMR_TRIPLET segment = destination.local();
    check(uses_srq ? dat_srq_post_recv(srq.get(), 1, &segment, {})
                   : dat_ep_post_recv(endpoint.get(), 1, &segment, {}, default_flags),
          "posting a receive");
  };
  EndpointConfig config{message_count, message_count, 1, 4, message_size};
  std::vector<std::pair<Endpoint, Endpoint>> pairs;
  for (int i = 0; i < connection_count; ++i) {
    Endpoint active = create_endpoint(nodes.client, config);
    config.srq = srq.get();
    Endpoint passive = create_endpoint(nodes.server, config);
    config.srq = nullptr;
    connect_pair(nodes.client, active, nodes.server, passive);
    // The first acknowledgement tells the sender whether its peer uses an SRQ.
    post_receive(passive);
    active.send({}, 0);
    wait_for_successes(nodes.server, 1);
    wait_for_successes(nodes.client, 1);
    pairs.emplace_back(std::move(active), std::move(passive));
  }
  nodes.client.expect_no_event();

  const std::uint64_t initial_bytes = get_loopback_bytes();
  for (const auto& [active, passive] : pairs) {
    for (int i = 0; i < message_count; ++i) active.send(source.local(), 0);
  }
  ChildProcesses{}.wait_until("the uncredited data", [&] {
    return get_loopback_bytes() - initial_bytes >= expected_bytes * 9 / 10;
  });
  nodes.client.expect_no_event();
  const std::uint64_t sent_bytes = get_loopback_bytes() - initial_bytes;
  const std::uint64_t retransmitted_bytes = nodes.client.get_counter("resends") * 1500;
  std::println("{} connections{} sent {} bytes without credit", connection_count,
               uses_srq ? " to an SRQ" : "", sent_bytes);
  require(sent_bytes <= expected_bytes * 5 / 4 + retransmitted_bytes, "expected about {} bytes",
          expected_bytes);

  for (const auto& [active, passive] : pairs) {
    for (int i = 0; i < message_count; ++i) post_receive(passive);
  }
  wait_for_successes(nodes.server, connection_count * message_count);
  wait_for_successes(nodes.client, connection_count * message_count);
}

void check_queue_depth() {
  constexpr int limit = 1 << 18;
  const ConnectedPair pair{{.receives = limit, .requests = limit}};
  for (int i = 0; i < limit; ++i) pair.active.send({}, i);
  require_error(dat_ep_post_send(pair.active.get(), 0, nullptr, {}, default_flags),
                DAT_INSUFFICIENT_RESOURCES, "dat_ep_post_send to a full queue");
  const auto post_receive = [](const Endpoint& endpoint) {
    return dat_ep_post_recv(endpoint.get(), 0, nullptr, {}, default_flags);
  };
  for (int i = 0; i < limit; ++i) check(post_receive(pair.active), "dat_ep_post_recv");
  require_error(post_receive(pair.active), DAT_INSUFFICIENT_RESOURCES,
                "dat_ep_post_recv to a full queue");
  for (int i = 0; i < limit; ++i) check(post_receive(pair.passive), "dat_ep_post_recv");
  wait_for_successes(pair.server, limit);
  wait_for_successes(pair.client, limit);
}

/// Endpoints and EVDs with an attribute one past its limit cannot be created.
void check_attributes_past_limits() {
  const Node node;
  const auto require_rejected = [&](const EndpointConfig& config, std::string_view attribute) {
    try {
      create_endpoint(node, config);
    } catch (const std::runtime_error& error) {
      return std::println("{}: {}", attribute, error.what());
    }
    fail("dat_ep_create accepted {} past its limit", attribute);
  };
  require_rejected({.receives = (1 << 18) + 1}, "max_recv_dtos");
  require_rejected({.requests = (1 << 18) + 1}, "max_request_dtos");
  require_rejected({.segments = 33}, "max_request_iov");
  require_rejected({.message_size = 4097, .datagram = true}, "max_message_size of a UD endpoint");
  const EventQueue max_length_evd{node.adapter, 1 << 20, DAT_EVD_DTO_FLAG};
  DAT_EVD_HANDLE evd = nullptr;
  require(dat_evd_create(node.adapter.ia(), (1 << 20) + 1, nullptr, DAT_EVD_DTO_FLAG, &evd) !=
              DAT_SUCCESS,
          "dat_evd_create accepted a length past its limit");
}

void check_segment_count() {
  constexpr int limit = 32;
  const ConnectedPair pair{{.segments = limit, .message_size = kib}};
  const Buffer source{pair.client.adapter, limit};
  const Buffer destination{pair.server.adapter, limit};
  fill_pattern(source.bytes(), settings.seed);
  std::vector<DAT_LMR_TRIPLET> gather;
  std::vector<DAT_LMR_TRIPLET> scatter;
  for (int i = 0; i <= limit; ++i) {
    gather.push_back(source.local(i % limit, 1));
    scatter.push_back(destination.local(i % limit, 1));
  }
  const auto post_send = [&](int count) {
    return dat_ep_post_send(pair.active.get(), count, gather.data(), {}, default_flags);
  };
  const auto post_receive = [&](int count) {
    return dat_ep_post_recv(pair.passive.get(), count, scatter.data(), {}, default_flags);
  };
  require_error(post_send(limit + 1), DAT_INVALID_PARAMETER, "a send of 33 segments");
  require_error(post_receive(limit + 1), DAT_INVALID_PARAMETER, "a receive of 33 segments");
  check(post_receive(limit), "a receive of 32 segments");
  check(post_send(limit), "a send of 32 segments");
  wait_for_successes(pair.server, 1);
  verify_pattern(destination.bytes(), settings.seed, "a message of 32 segments");
}

void check_outstanding_reads() {
  constexpr int count = 128 + 1;
  const ConnectedPair pair{{.requests = count, .reads = count, .message_size = kib}};
  const Buffer source{pair.server.adapter, count * kib};
  const Buffer destination{pair.client.adapter, count * kib};
  fill_pattern(source.bytes(), settings.seed);
  for (int i = 0; i < count; ++i) {
    const DAT_RMR_TRIPLET remote = source.remote();
    pair.active.read(destination.local(i * kib, kib),
                     {remote.virtual_address + i * kib, kib, remote.rmr_context}, i);
  }
  wait_for_successes(pair.client, count);
  verify_pattern(destination.bytes(), settings.seed, "129 reads");
}

/// Sets up a raw UD exchange with private data of the maximum size, then sends a message of the
/// maximum size.
void check_private_data_and_datagram_size() {
  constexpr std::size_t max_message_size = 4096;
  const NodePair nodes;
  const EndpointConfig config{.message_size = max_message_size, .datagram = true};
  const Endpoint active = create_endpoint(nodes.client, config);
  const Endpoint passive = create_endpoint(nodes.server, config);
  std::vector<std::uint8_t> data = make_pattern(197, settings.seed);
  require_error(dat_ep_connect(active.get(), nodes.server.adapter.address().get(), qualifier,
                               DAT_TIMEOUT_INFINITE, 197, data.data(), DAT_QOS_BEST_EFFORT,
                               DAT_CONNECT_DEFAULT_FLAG),
                DAT_INVALID_PARAMETER, "dat_ep_connect with 197 bytes of private data");
  data.pop_back();
  active.connect(nodes.server.adapter.address(), qualifier, data);
  const ConnectionRequest request{nodes.server.wait_for_event(), true};
  verify_bytes(request.data, data, "the request's private data");
  passive.accept(request, data);
  const DAT_EVENT established = nodes.client.expect(get_established_event_number(true));
  verify_bytes(get_private_data(established), data, "the reply's private data");
  nodes.server.expect(get_established_event_number(true));

  const Buffer source{nodes.client.adapter, max_message_size + 1};
  const Buffer destination{nodes.server.adapter, grh_size + max_message_size};
  fill_pattern(source.bytes(), settings.seed);
  DAT_IB_ADDR_HANDLE peer = get_extension_data(established).remote_ah;
  DAT_LMR_TRIPLET too_long = source.local();
  require_error(
      dat_ib_post_send_ud(active.get(), 1, &too_long, &peer, make_cookie(0), default_flags),
      DAT_LENGTH_ERROR, "a raw UD send of 4,097 bytes");
  passive.receive(destination.local(), 0);
  active.send_datagram(source.local(0, max_message_size), peer, 0);
  get_completion(nodes.server.wait_for_event(), "the raw UD receive");
  verify_bytes(destination.bytes().subspan(grh_size), source.bytes().first(max_message_size),
               "a raw UD message");
}

long count_fds() { return ResourceUsage::measure().fd_count; }

}  // namespace

void run_pz_limit() {
  fill_object_table(
      "PZ", 1,
      [](const Adapter& adapter, DAT_HANDLE* pz) { return dat_pz_create(adapter.ia(), pz); },
      dat_pz_free);
}

void run_object_limits() {
  static std::array<char, 64> memory;
  static DAT_EP_ATTR ep_attributes;
  ep_attributes.max_recv_dtos = ep_attributes.max_request_dtos = 1;
  fill_object_table(
      "EP", 0,
      [](const Adapter& adapter, DAT_HANDLE* ep) {
        return dat_ep_create(adapter.ia(), nullptr, nullptr, nullptr, nullptr, &ep_attributes, ep);
      },
      dat_ep_free);
  fill_object_table(
      "EVD", 1,
      [](const Adapter& adapter, DAT_HANDLE* evd) {
        return dat_evd_create(adapter.ia(), 1, nullptr, DAT_EVD_DTO_FLAG, evd);
      },
      dat_evd_free);
  fill_object_table(
      "CNO", 0,
      [](const Adapter& adapter, DAT_HANDLE* cno) { return dat_cno_create(adapter.ia(), {}, cno); },
      dat_cno_free);
  fill_object_table(
      "LMR", 0,
      [](const Adapter& adapter, DAT_HANDLE* lmr) {
        return dat_lmr_create(adapter.ia(), DAT_MEM_TYPE_VIRTUAL, {.for_va = memory.data()},
                              memory.size(), adapter.pz(), DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA,
                              lmr, nullptr, nullptr, nullptr, nullptr);
      },
      dat_lmr_free);
  fill_object_table(
      "RMR", 0,
      [](const Adapter& adapter, DAT_HANDLE* rmr) { return dat_rmr_create(adapter.pz(), rmr); },
      dat_rmr_free);
  fill_object_table(
      "SRQ", 0,
      [](const Adapter& adapter, DAT_HANDLE* srq) {
        DAT_SRQ_ATTR attributes{1, 1, DAT_SRQ_LW_DEFAULT};
        return dat_srq_create(adapter.ia(), adapter.pz(), &attributes, srq);
      },
      dat_srq_free);
}

void run_post_limits() {
  check_attributes_past_limits();
  check_queue_depth();
  check_segment_count();
  check_outstanding_reads();
  check_private_data_and_datagram_size();
}

void run_message_size_limit() {
  constexpr std::size_t limit = std::size_t{2} << 30;
  const ConnectedPair pair{{.segments = 2, .message_size = limit}};
  const Buffer local{pair.client.adapter, limit + 1};
  const Buffer remote{pair.server.adapter, limit + 1};
  const auto require_equal = [&](std::string_view operation) {
    wait_for_successes(pair.client, 1);
    verify_bytes(remote.bytes().first(limit), local.bytes().first(limit), operation);
  };
  fill_pattern(local.bytes(), settings.seed);
  pair.passive.receive(remote.local(0, limit), 0);
  pair.active.send(local.local(0, limit), 0);
  require_equal("a send of 2 GiB");
  fill_pattern(local.bytes(), settings.seed + 1);
  pair.active.write(local.local(0, limit), remote.remote(), 0);
  require_equal("a write of 2 GiB");
  fill_pattern(remote.bytes(), settings.seed + 2);
  pair.active.read(local.local(0, limit), remote.remote(), 0);
  require_equal("a read of 2 GiB");

  DAT_EP_HANDLE ep = pair.active.get();
  DAT_LMR_TRIPLET too_long = local.local();
  const DAT_RMR_TRIPLET target = remote.remote();
  for (const DAT_RETURN code :
       {dat_ep_post_send(ep, 1, &too_long, {}, default_flags),
        dat_ep_post_rdma_write(ep, 1, &too_long, {}, &target, default_flags),
        dat_ep_post_rdma_read(ep, 1, &too_long, {}, &target, default_flags)}) {
    require_error(code, DAT_LENGTH_ERROR, "a post of 2 GiB and one byte");
  }
}

void run_uncredited_limits() {
  check_uncredited_bytes(1, false, 16 * kib);
  check_uncredited_bytes(1, true, 256 * kib);
  check_uncredited_bytes(128, false, mib);
}

void run_pending_request_limit() {
  constexpr int unreserved_count = 1 << 17;
  constexpr int limit = unreserved_count + unreserved_count / 8;
  constexpr int reserved_count_per_peer = 128;
  set_fd_limit(4096);
  const Node server;
  const Listener listener{server.adapter, server.events, qualifier};
  std::deque<Node> clients;
  std::vector<Endpoint> endpoints;
  // Makes `count` requests from a new IA, which must all be delivered, and one that is rejected.
  const auto add_client = [&](int count) {
    const Node& client = clients.emplace_back();
    const auto connect = [&] {
      endpoints.emplace_back(client.create_endpoint()).connect(server.adapter.address(), qualifier);
    };
    for (int i = 0; i < count; ++i) connect();
    for (int i = 0; i < count; ++i) server.expect(DAT_CONNECTION_REQUEST_EVENT);
    connect();
    client.expect(DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
  };
  const auto start = Clock::now();
  add_client(unreserved_count);
  for (int count = unreserved_count; count < limit; count += reserved_count_per_peer)
    add_client(reserved_count_per_peer);
  add_client(0);
  std::println("{} requests are pending after {:.1f} s, in {} MiB", limit, get_seconds_since(start),
               get_resident_bytes() / long{mib});
}

void run_outstanding_request_limit() {
  constexpr std::uint64_t limit = 128;
  const Node node;
  const UnresponsivePeers peers{node};
  const auto start = Clock::now();
  std::vector<Endpoint> endpoints;
  // Each request ends with its number as private data.
  for (std::uint64_t number = 0; number <= limit; ++number) {
    endpoints.emplace_back(node.create_endpoint())
        .connect(peers.get_address(0), qualifier, to_private_data(number));
  }
  std::set<std::uint64_t> received;
  std::size_t packet_count = 0;
  // This covers the first transmissions, and as many retransmissions.
  for (; packet_count < 2 * limit; ++packet_count) {
    require(is_readable(peers.get_socket(), 20s), "only {} requests were sent", received.size());
    const Packet packet = receive_packet(peers.get_socket());
    require(packet.size() > sizeof limit, "a request has only {} bytes", packet.size());
    received.insert(parse_private_data(ConstBytes{packet}.last(sizeof limit)));
  }
  // The last request stays queued, and fails together with the others.
  require(received.size() == limit && !received.contains(limit),
          "{} different requests were sent, and the limit is {}", received.size(), limit);
  for (std::uint64_t number = 0; number <= limit; ++number)
    node.expect(DAT_CONNECTION_EVENT_UNREACHABLE);
  require_elapsed(start, settings.seconds, "UNREACHABLE");
}

void run_peer_limit() {
  constexpr std::uint32_t limit = 1 << 18;
  const Node node;
  const UnresponsivePeers peers{node};
  const Endpoint endpoint = node.create_endpoint();
  const auto start = Clock::now();
  for (std::uint32_t index = 0; index < limit; ++index) {
    endpoint.connect(peers.get_address(index), qualifier);
    endpoint.disconnect();
    node.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
    check(dat_ep_reset(endpoint.get()), "dat_ep_reset");
  }
  const double elapsed = get_seconds_since(start);
  std::println("{} peers after {:.1f} s, in {} MiB", limit, elapsed,
               get_resident_bytes() / long{mib});
  require(elapsed < 60, "the first peers have expired, so the table is not full");
  endpoint.connect(peers.get_address(limit), qualifier);
  DAT_EVENT event{};
  require(node.try_wait(event, 5s), "a connect past the limit did not fail within 5 s");
  require_event(event, DAT_CONNECTION_EVENT_UNREACHABLE);
}

void run_close_timeouts() {
  auto& address = make_shared_object<Address>();
  auto& barrier = make_shared_object<Barrier>(2);
  ChildProcesses children;
  const pid_t peer = children.start([&] {
    const Node node;
    const Listener listener{node.adapter, node.events, qualifier};
    address = node.adapter.address();
    barrier.wait();
    const std::array endpoints{node.create_endpoint(), node.create_endpoint()};
    for (const Endpoint& endpoint : endpoints) {
      endpoint.accept({node.wait_for_event(), false});
      node.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
      barrier.wait();
    }
    sleep_for(get_hang_timeout());
  });
  barrier.wait();
  const Node node;
  const std::array endpoints{node.create_endpoint(), node.create_endpoint()};
  for (const Endpoint& endpoint : endpoints) {
    endpoint.connect(address, qualifier);
    node.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
    barrier.wait();
  }
  ChildProcesses::stop(peer);
  auto start = Clock::now();
  endpoints[0].disconnect();
  node.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
  require_elapsed(start, 2, "DISCONNECTED");
  start = Clock::now();
  check(dat_ia_close(node.adapter.ia(), DAT_CLOSE_ABRUPT_FLAG), "dat_ia_close");
  const double elapsed = get_seconds_since(start);
  std::println("dat_ia_close returned after {:.2f} s", elapsed);
  require(elapsed < 1.5 + settings.slack_seconds, "dat_ia_close waited longer than 1 s");
  children.kill(peer);
  std::exit(EXIT_SUCCESS);  // The Node's handles are no longer valid.
}

void run_fd_limits() {
  const Node server;
  long previous_count = count_fds();
  const auto require_new_fds = [&](long max_count, std::string_view description) {
    const long added = count_fds() - std::exchange(previous_count, count_fds());
    std::println("{} descriptors for {}", added, description);
    require(added <= max_count, "expected at most {} descriptors for {}", max_count, description);
  };
  const Node client;
  require_new_fds(10, "an IA");
  const Listener listener{server.adapter, server.events, qualifier};
  require_new_fds(4, "a qualifier");
  const Endpoint active = client.create_endpoint();
  const Endpoint passive = server.create_endpoint();
  connect_pair(client, active, server, passive);
  require_new_fds(2, "the two ends of a local peer's socket");

  // Only the last quarter of the limit is free, where no optional descriptor may be.
  const Node late_client;
  constexpr int fd_limit = 128;
  set_fd_limit(fd_limit);
  std::vector<Socket> sockets;
  while (sockets.empty() || sockets.back().get_fd() < fd_limit * 3 / 4 - 1)
    sockets.push_back(make_socket(AF_UNIX, SOCK_DGRAM, 0));
  previous_count = count_fds();
  const Listener late_listener{server.adapter, server.events, qualifier + 1};
  settings.path = "udp";
  const Endpoint late_active = late_client.create_endpoint();
  const Endpoint late_passive = server.create_endpoint();
  connect_pair(late_client, late_active, server, late_passive);
  require_new_fds(0, "a qualifier and a local peer past three quarters of the limit");
}

}  // namespace dapple::stress
