#include "link/tcp_fallback.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <sys/resource.h>

#include "base/log.h"
#include "test/unit/link/link_fixture.h"

namespace dapple::unit {
namespace {

constexpr std::array<uint8_t, 8> request_packet{std::to_underlying(PacketType::probe)};
constexpr std::array<uint8_t, 8> response_packet{std::to_underlying(PacketType::raw)};
constexpr TcpHello tunnel_hello{.kind = TcpHello::Kind::tunnel};

Options make_tcp_options() {
  Options options;
  options.link = LinkChoice::tcp;
  return options;
}

/// Makes the kernel drop the UDP datagrams for `target`, as a firewall does, or pass them again.
void set_udp_blocked(const TestLink& target, bool is_blocked) {
  sock_filter instruction{BPF_RET | BPF_K, 0, 0, is_blocked ? 0 : UINT32_MAX};
  const sock_fprog program{1, &instruction};
  int socket_count = 0;
  for (int fd = 0; fd < 1024; ++fd) {
    sockaddr_in6 address{};
    socklen_t size = sizeof address;
    int type = 0;
    socklen_t type_size = sizeof type;
    if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_size) == 0 && type == SOCK_DGRAM &&
        getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
        to_transport_address(address) == target.get_address()) {
      ASSERT_EQ(setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program), 0);
      ++socket_count;
    }
  }
  ASSERT_GT(socket_count, 0);
}

class TcpFallbackTest : public LinkFixture {
 protected:
  /// Retransmits a request every 100 ms until `server`'s response has reached `client`.
  bool exchange(TestLink& client, TestLink& server) {
    client.datagrams.clear();
    server.datagrams.clear();
    Time next_send_time{};
    return wait_until([&] {
      if (Clock::now() >= next_send_time) {
        client.link->send(server.get_address(), bytes_of(request_packet));
        next_send_time = Clock::now() + 100ms;
      }
      if (!std::exchange(server.datagrams, {}).empty()) {
        server.link->send(server.last_source, bytes_of(response_packet));
      }
      return !client.datagrams.empty();
    });
  }
};

/// The parameter is whether UDP is blocked towards the client, and towards the server.
class BlockedUdp : public TcpFallbackTest,
                   public testing::WithParamInterface<std::pair<bool, bool>> {};
INSTANTIATE_TEST_SUITE_P(Directions, BlockedUdp,
                         testing::Values(std::pair{true, false}, std::pair{false, true},
                                         std::pair{true, true}));

TEST_P(BlockedUdp, SwitchesToTcpAndKeepsTheSourceAddresses) {
  TestLink client{progress, {}};
  TestLink server{progress, {}};
  set_udp_blocked(client, GetParam().first);
  set_udp_blocked(server, GetParam().second);
  EXPECT_TRUE(exchange(client, server));
  EXPECT_EQ(client.last_source, server.get_address());
  EXPECT_EQ(server.last_source, client.get_address());
  EXPECT_EQ(server.counters.udp_blocked_peers, 1U);
}

TEST_F(TcpFallbackTest, PeerThatIsOnlySlowToRespondStaysOnUdp) {
  TestLink client{progress, {}};
  TestLink server{progress, {}};
  const int first_free_fd = FileDescriptor{dup(0)}.get();
  const auto has_tunnel = [&] { return fcntl(first_free_fd, F_GETFD) >= 0; };
  size_t request_count = 0;
  for (; !has_tunnel() && request_count < 100; ++request_count) {
    wait_until([] { return false; }, 50ms);
    client.link->send(server.get_address(), bytes_of(request_packet));
  }
  ASSERT_TRUE(has_tunnel());
  EXPECT_TRUE(wait_until([&] { return !has_tunnel(); }));
  EXPECT_EQ(server.datagrams.size(), request_count);
  EXPECT_EQ(client.counters.udp_blocked_peers + server.counters.udp_blocked_peers, 0U);
}

TEST_F(TcpFallbackTest, PeerThatStopsAfterItsHelloIsNotCountedAsBlocked) {
  TestLink server{progress, {}};
  const FileDescriptor socket = connect_client(server.get_address(), bytes_of(tunnel_hello));
  EXPECT_FALSE(wait_until([&] { return server.counters.udp_blocked_peers != 0; }, 300ms));
  EXPECT_FALSE(is_disconnected(socket));
}

TEST_F(TcpFallbackTest, WarnsOfAFirewallOnlyIfThePeerRespondsAndIsNotOverloaded) {
  // The peer sends one datagram through its tunnel, and never acknowledges a UDP probe.
  const auto has_warning = [&](TestLink& server, std::optional<TunnelControl> reply) {
    const struct {
      TcpHello hello = tunnel_hello;
      TunnelFrameHeader frame{sizeof response_packet, sizeof response_packet};
      std::array<uint8_t, 8> datagram = response_packet;
    } message;
    log::configure(log::Level::warn, "");
    testing::internal::CaptureStderr();
    const FileDescriptor socket = connect_client(server.get_address(), bytes_of(message));
    size_t received_size = 0;
    const auto reply_to_echo_requests = [&] {
      TunnelFrameHeader frame{};
      if (recv(socket.get(), &frame, sizeof frame, MSG_DONTWAIT) <= 0) return false;
      received_size += sizeof frame;
      if (!reply || received_size <= sizeof(TcpHello)) return false;
      frame.segment_size = std::to_underlying(*reply);
      EXPECT_EQ(write(socket.get(), &frame, sizeof frame), std::ssize(bytes_of(frame)));
      return received_size == sizeof(TcpHello) + 7 * sizeof frame;
    };
    EXPECT_EQ(wait_until(reply_to_echo_requests, reply ? 30s : 1s), reply.has_value());
    return testing::internal::GetCapturedStderr().contains("UDP does not pass");
  };
  // A link must outlive the polls of its progress engine.
  TestLink first{progress, {}};
  TestLink second{progress, {}};
  TestLink third{progress, {}};
  EXPECT_TRUE(has_warning(first, TunnelControl::echo_reply));
  EXPECT_FALSE(has_warning(second, TunnelControl::overloaded_echo_reply));
  EXPECT_FALSE(has_warning(third, std::nullopt));
}

TEST_F(TcpFallbackTest, TunnelClosesOnceUdpPassesAgain) {
  TestLink client{progress, {}};
  TestLink server{progress, {}};
  const int first_free_fd = FileDescriptor{dup(0)}.get();
  set_udp_blocked(server, true);
  ASSERT_TRUE(exchange(client, server));
  set_udp_blocked(server, false);
  EXPECT_TRUE(wait_until([&] { return fcntl(first_free_fd, F_GETFD) < 0; }));
  EXPECT_TRUE(exchange(client, server));
  EXPECT_LT(fcntl(first_free_fd, F_GETFD), 0);
}

TEST_F(TcpFallbackTest, SimultaneousConnectsAndASelfConnectLoseNoDatagram) {
  TestLink first{progress, make_tcp_options()};
  TestLink second{progress, make_tcp_options()};
  set_udp_blocked(first, true);
  set_udp_blocked(second, true);
  first.link->send(second.get_address(), bytes_of(response_packet));
  second.link->send(first.get_address(), bytes_of(response_packet));
  first.link->send(first.get_address(), bytes_of(response_packet));
  EXPECT_TRUE(
      wait_until([&] { return first.datagrams.size() == 2 && second.datagrams.size() == 1; }));
}

TEST_F(TcpFallbackTest, PeerThatDoesNotReadFillsOnlyItsOwnQueue) {
  TestLink sender{progress, make_tcp_options()};
  TestLink receiver{progress, make_tcp_options()};
  ASSERT_TRUE(exchange(sender, receiver));
  constexpr size_t segment_size = 1001;
  std::vector<std::byte> batch(60 * segment_size - 1);
  for (size_t i = 0; i < batch.size(); ++i) batch[i] = static_cast<std::byte>(i % 251);

  size_t batch_count = 0;
  Link::SendResult result{};
  for (; batch_count < 1000; ++batch_count) {
    result = sender.link->try_send(receiver.get_address(), batch, segment_size);
    if (result.bytes == 0) break;
  }
  EXPECT_EQ(result.status, Link::SendResult::Status::queue_full);
  EXPECT_EQ(sender.link->try_send(sender.get_address(), batch, segment_size).bytes, batch.size());

  ASSERT_TRUE(wait_until([&] { return receiver.datagrams.size() == 60 * batch_count; }));
  for (size_t i = 0; i < receiver.datagrams.size(); ++i) {
    const Bytes rest = Bytes{batch}.subspan(i % 60 * segment_size);
    ASSERT_TRUE(
        std::ranges::equal(receiver.datagrams[i], rest.first(std::min(rest.size(), segment_size))))
        << i;
  }
}

TEST_F(TcpFallbackTest, RefusedConnectReportsAClosedPort) {
  TestLink client{progress, make_tcp_options()};
  const TransportAddress closed = SocketPair::open(loopback_ip, 0, {})->udp.local_address();
  client.link->send(closed, bytes_of(request_packet));
  ASSERT_TRUE(wait_until([&] { return !client.closed_ports.empty(); }));
  EXPECT_EQ(client.closed_ports.front(), closed);
}

TEST_F(TcpFallbackTest, InvalidFrameEndsItsTunnelAndIsCounted) {
  TestLink server{progress, {}};
  const struct {
    TcpHello hello = tunnel_hello;
    TunnelFrameHeader frame{100, 0};
  } message;
  const FileDescriptor socket = connect_client(server.get_address(), bytes_of(message));
  EXPECT_TRUE(wait_until([&] { return is_disconnected(socket); }));
  EXPECT_EQ(server.counters.dropped_tcp_connections, 1U);
  EXPECT_TRUE(server.datagrams.empty());
}

TEST_F(TcpFallbackTest, TunnelsBeyondTheDescriptorBudgetEvictTheOldestUnlessItIsNew) {
  TestLink server{progress, {}};
  std::vector<FileDescriptor> clients;
  while (clients.size() < 100) {
    clients.push_back(connect_client(server.get_address(), bytes_of(tunnel_hello)));
  }
  rlimit original{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &original), 0);
  const ScopeExit restore{[&] { setrlimit(RLIMIT_NOFILE, &original); }};
  const rlim_t budget_end = (FileDescriptor{dup(0)}.get() + 20) / 3 * 3;
  const rlimit limit{budget_end / 3 * 4, original.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);

  EXPECT_TRUE(wait_until([&] { return std::ranges::count_if(clients, is_disconnected) >= 80; }));
  EXPECT_FALSE(is_disconnected(clients.front()));
  EXPECT_TRUE(wait_until([&] {
    const FileDescriptor late_client = connect_client(server.get_address(), bytes_of(tunnel_hello));
    return wait_until([&] { return is_disconnected(clients.front()); }, 100ms);
  }));
  EXPECT_LE(FileDescriptor{dup(0)}.get(), static_cast<int>(budget_end));
}

TEST_F(TcpFallbackTest, UnresponsivePeersTakeABoundedNumberOfDescriptors) {
  TestLink client{progress, make_tcp_options()};
  // The kernel completes each connection, and nothing accepts it.
  std::vector<SocketPair> peers;
  while (peers.size() < 2 * TcpFallback::max_connecting_count) {
    peers.push_back(SocketPair::open(loopback_ip, 0, {}).value());
  }
  const size_t first_free_fd = FileDescriptor{dup(0)}.get();
  for (const SocketPair& peer : peers) {
    client.link->send(peer.udp.local_address(), bytes_of(request_packet));
  }
  EXPECT_EQ(FileDescriptor{dup(0)}.get() - first_free_fd, TcpFallback::max_connecting_count);
}

}  // namespace
}  // namespace dapple::unit
