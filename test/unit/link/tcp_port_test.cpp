#include "link/tcp_port.h"

#include <sys/resource.h>

#include "test/unit/link/link_fixture.h"

namespace dapple::unit {
namespace {

constexpr StreamToken test_token{std::byte{1}, std::byte{2}};

/// An attempt to open a stream, and its result.
struct StreamAttempt {
  OnStream make_callback() {
    return [this](std::unique_ptr<ByteStream> result) {
      ++call_count;
      stream = std::move(result);
      pending.reset();
    };
  }

  std::unique_ptr<PendingStream> pending;
  std::unique_ptr<ByteStream> stream;
  int call_count = 0;
};

class TcpPortTest : public LinkFixture {
 protected:
  void SetUp() override {
    LinkFixture::SetUp();
    server.emplace(progress, Options{});
    client.emplace(progress, Options{});
    accepted.pending = server->link->accept_stream(test_token, accepted.make_callback());
    ASSERT_TRUE(accepted.pending);
  }

  /// Returns whether `client` gets a stream with `token`.
  bool connect_stream(const StreamToken& token) {
    connected.call_count = 0;
    connected.pending =
        client->link->connect_stream(server->get_address(), 0, token, connected.make_callback());
    EXPECT_EQ(connected.call_count, 0);
    EXPECT_TRUE(wait_until([&] { return !connected.pending; }));
    return connected.stream != nullptr;
  }

  std::optional<TestLink> server;
  std::optional<TestLink> client;
  StreamAttempt accepted;
  StreamAttempt connected;
};

TEST(TcpHello, IsRejectedIfTruncatedOrIfAFixedByteDiffers) {
  const TcpHello hello{.kind = TcpHello::Kind::tunnel};
  EXPECT_EQ(parse_tcp_hello(bytes_of(hello)), hello);
  EXPECT_FALSE(parse_tcp_hello(bytes_of(hello).first(sizeof hello - 1)));
  for (size_t index = 0; index < sizeof hello; ++index) {
    auto bytes = std::bit_cast<std::array<std::byte, sizeof hello>>(hello);
    bytes[index] ^= std::byte{0x40};
    EXPECT_FALSE(parse_tcp_hello(bytes)) << index;
  }
}

TEST_F(TcpPortTest, TokenAdmitsOneStream) {
  EXPECT_FALSE(connect_stream({std::byte{9}}));
  EXPECT_EQ(accepted.call_count, 0);
  EXPECT_TRUE(connect_stream(test_token));
  EXPECT_TRUE(accepted.stream);
  EXPECT_FALSE(connect_stream(test_token));
  EXPECT_EQ(accepted.call_count, 1);
  EXPECT_EQ(server->counters.dropped_tcp_connections, 2U);
}

TEST_F(TcpPortTest, CancelledAcceptAdmitsNoStream) {
  accepted.pending.reset();
  EXPECT_FALSE(connect_stream(test_token));
  EXPECT_EQ(accepted.call_count, 0);
}

TEST_F(TcpPortTest, HelloMayArriveInPartsAndLaterBytesBelongToTheStream) {
  const struct {
    TcpHello hello{.kind = TcpHello::Kind::stream_request, .token = test_token};
    std::array<char, 2> payload{'o', 'k'};
  } message;
  const FileDescriptor socket = connect_client(server->get_address(), bytes_of(message).first(5));
  EXPECT_FALSE(wait_until([&] { return accepted.call_count != 0; }, 20ms));
  const Bytes rest = bytes_of(message).subspan(5);
  ASSERT_EQ(write(socket.get(), rest.data(), rest.size()), std::ssize(rest));
  ASSERT_TRUE(wait_until([&] { return accepted.stream != nullptr; }));
  std::array<char, 2> payload{};
  EXPECT_EQ(accepted.stream->receive({{{payload.data(), payload.size()}}}), payload.size());
  EXPECT_EQ(payload, message.payload);
}

TEST_F(TcpPortTest, GarbageIsDroppedAndCounted) {
  const std::string_view request = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
  const FileDescriptor socket =
      connect_client(server->get_address(), std::as_bytes(std::span{request}));
  EXPECT_TRUE(wait_until([&] { return is_disconnected(socket); }));
  EXPECT_EQ(server->counters.dropped_tcp_connections, 1U);
}

TEST_F(TcpPortTest, SlowClientsAreLimitedTimeOutAndBlockNoStream) {
  constexpr size_t excess_count = 10;
  std::vector<FileDescriptor> sockets;
  while (sockets.size() < TcpPort::max_half_open_count + excess_count) {
    sockets.push_back(connect_client(server->get_address(), bytes_of('\1')));
  }
  StreamAttempt unused;
  unused.pending = server->link->accept_stream({std::byte{7}}, unused.make_callback());
  EXPECT_TRUE(connect_stream(test_token));
  EXPECT_EQ(server->counters.dropped_tcp_connections, excess_count);

  EXPECT_TRUE(wait_until([&] { return unused.call_count == 1; }));
  EXPECT_FALSE(unused.stream);
  EXPECT_TRUE(std::ranges::all_of(sockets, is_disconnected));
  EXPECT_EQ(server->counters.dropped_tcp_connections, sockets.size());
}

TEST_F(TcpPortTest, StreamsStayWithinTheDescriptorBudget) {
  rlimit original{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &original), 0);
  const ScopeExit restore{[&] { setrlimit(RLIMIT_NOFILE, &original); }};
  // The budget ends just after the client's socket.
  const rlim_t first_free = FileDescriptor{dup(0)}.get();
  const rlimit limit{(first_free + 1) * 4 / 3, original.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  const FileDescriptor last_in_budget{dup(0)};
  EXPECT_FALSE(client->link->connect_stream(server->get_address(), 0, test_token, {}));

  const TcpHello hello{.kind = TcpHello::Kind::stream_request, .token = test_token};
  const FileDescriptor socket = connect_client(server->get_address(), bytes_of(hello));
  EXPECT_TRUE(wait_until([&] { return accepted.call_count == 1; }));
  EXPECT_FALSE(accepted.stream);
}

TEST(SocketPair, SkipsAPortWhoseTcpSideIsInUseOrElseHasUdpOnly) {
  // No other program binds this loopback address, so the lower port is free.
  const Ip ip = Ip::from_v4(INADDR_LOOPBACK + 0x4450);
  SocketPair first = SocketPair::open(ip, 0, {}).value();
  const auto port = static_cast<uint16_t>(first.udp.local_address().qpn);
  first.udp = {};

  const SocketPair lower =
      SocketPair::open(ip, 0, PortRange{static_cast<uint16_t>(port - 8), port}).value();
  EXPECT_TRUE(lower.tcp_listener);
  EXPECT_LT(lower.udp.local_address().qpn, port);

  const SocketPair udp_only = SocketPair::open(ip, 0, PortRange{port, port}).value();
  EXPECT_FALSE(udp_only.tcp_listener);
  EXPECT_EQ(udp_only.tcp_error, EADDRINUSE);
}

}  // namespace
}  // namespace dapple::unit
