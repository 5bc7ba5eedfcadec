// The UDP sender on real sockets. test/suites/networks.sh gives it a network of its own.
#include <gtest/gtest.h>
#include <poll.h>

#include "link/udp_sender.h"

namespace dapple::networks {
namespace {

class RealSockets : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("REMOTE_NETNS_PID") == nullptr) GTEST_SKIP() << "it needs two private networks";
    own_ip = Ip::parse(std::getenv("LOCAL_ADDRESS")).value();
    data_socket = UdpSocket::open(own_ip, 0, {}).value();
    listener = UdpSocket::open(own_ip, 0, {}).value();
    sender.emplace(data_socket, data_socket.open_control_socket().value(), counters);
  }

  /// The source address of the next datagram that `socket` receives.
  static std::optional<TransportAddress> receive_source(const UdpSocket& socket) {
    pollfd readable{socket.descriptor().get(), POLLIN, 0};
    poll(&readable, 1, 2000);
    std::array<std::byte, 2048> buffer{};
    TransportAddress from;
    return socket.receive(buffer, from) ? std::optional{from} : std::nullopt;
  }

  Ip own_ip;
  UdpSocket data_socket;
  UdpSocket listener;
  Counters counters;
  std::optional<UdpSender> sender;
  std::array<std::byte, 1000> datagram{};
};

TEST_F(RealSockets, ShareOneExclusivePortOnWhichOnlyTheDataSocketReceives) {
  sender->send(listener.local_address(), datagram);
  EXPECT_EQ(receive_source(listener), data_socket.local_address());
  EXPECT_EQ(sender->route_mtu(Ip::from_v4(own_ip.v4() + 1)), 1500U);
  ASSERT_EQ(listener.send(data_socket.local_address(), datagram), 0);
  EXPECT_EQ(receive_source(data_socket), listener.local_address());

  const FileDescriptor other_socket{socket(AF_INET, SOCK_DGRAM, 0)};
  const int yes = 1;
  setsockopt(other_socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  const sockaddr_in6 address = data_socket.get_socket_address(data_socket.local_address());
  EXPECT_NE(bind(other_socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            0);
}

TEST_F(RealSockets, DatagramsThatWaitForDeadHostsDelayNoOthers) {
  // Each host's queue for ARP buffers 212,992 bytes, so these fill the largest send buffer.
  for (uint32_t round = 0; round < 100; ++round) {
    for (uint32_t host = 100; host < 150; ++host) {
      sender->send({Ip::from_v4(own_ip.v4() + host), 4000}, datagram);
    }
  }
  ASSERT_GT(counters.dropped_send_failed, 0U);
  EXPECT_EQ(sender->try_send(listener.local_address(), datagram, datagram.size(), false).bytes,
            datagram.size());
  EXPECT_TRUE(receive_source(listener));
  sender->send(listener.local_address(), datagram);
  EXPECT_TRUE(receive_source(listener));
}

TEST_F(RealSockets, DataThatIsTooLargeForItsRouteIsRejectedAndNotFragmented) {
  const std::array<std::byte, 4000> datagrams{};
  for (const bool segmented : {false, true}) {
    const auto result =
        sender->try_send({Ip::from_v4(own_ip.v4() + 1), 4000}, datagrams, 2000, segmented);
    EXPECT_EQ(result.bytes, 0U);
    EXPECT_EQ(result.status, Link::SendResult::Status::too_large);
  }
}

}  // namespace
}  // namespace dapple::networks
