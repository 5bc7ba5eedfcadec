// Real UDP links on loopback, which the test's thread polls.
#pragma once

#include <gtest/gtest.h>

#include <thread>

#include "link/udp_link.h"

namespace dapple::unit {

inline constexpr Ip loopback_ip = Ip::from_v4(INADDR_LOOPBACK);

/// A link, and what it has delivered.
struct TestLink final : Link::Receiver {
  TestLink(Progress& progress, const Options& options, const Ip& ip = loopback_ip) {
    Port port;
    port.ip = ip;
    port.ip_mtu = 1500;
    link = UdpLink::open(port, options, progress, counters).value();
    link->set_receiver(*this);
  }

  void on_datagram(const TransportAddress& from, Bytes datagram) override {
    last_source = from;
    datagrams.emplace_back(datagram.begin(), datagram.end());
  }
  void on_port_closed(const TransportAddress& peer) override { closed_ports.push_back(peer); }
  [[nodiscard]] const TransportAddress& get_address() const { return link->local_address(); }

  Counters counters;
  std::unique_ptr<Link> link;
  TransportAddress last_source;
  std::vector<std::vector<std::byte>> datagrams;
  std::vector<TransportAddress> closed_ports;
};

class LinkFixture : public testing::Test {
 protected:
  void SetUp() override { ASSERT_TRUE(progress.open()); }

  /// Polls until `condition` returns true, and returns false if `timeout` passes first.
  bool wait_until(const std::function<bool()>& condition, Duration timeout = 10s) {
    for (const Time deadline = Clock::now() + timeout; !condition();) {
      if (Clock::now() >= deadline) return false;
      bool has_worked = false;
      for (int i = 0; i < 8; ++i) has_worked |= progress.poll();
      if (!has_worked) std::this_thread::sleep_for(200us);
    }
    return true;
  }

  /// Connects a blocking socket to `address`, and sends `bytes`.
  static FileDescriptor connect_client(const TransportAddress& address, Bytes bytes) {
    FileDescriptor client{socket(AF_INET, SOCK_STREAM, 0)};
    const sockaddr_in6 target = to_socket_address(address.ip, address.qpn, 0);
    EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target), 0);
    EXPECT_EQ(write(client.get(), bytes.data(), bytes.size()), std::ssize(bytes));
    return client;
  }

  /// Discards what `client` has received, and returns whether its connection has ended.
  static bool is_disconnected(const FileDescriptor& client) {
    std::array<char, 256> buffer{};
    const ssize_t size = recv(client.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno != EAGAIN);
  }

  Lock::Lease lock = Lock::lease();
  Progress progress{*lock, {}};
};

}  // namespace dapple::unit
