#include "link/udp_link.h"

#include "test/unit/link/link_fixture.h"

namespace dapple::unit {
namespace {

using UdpLinkTest = LinkFixture;

TEST_F(UdpLinkTest, ReceiveBufferOverflowIsCountedAndReducesTheWindow) {
  TestLink sender{progress, {}};
  TestLink receiver{progress, {}};
  const uint32_t initial_capacity = receiver.link->capacity(1000);
  const std::vector<std::byte> datagram(60'000, std::byte{std::to_underlying(PacketType::raw)});
  // More than the 8 MiB that the link requests.
  size_t sent_count = 200;
  for (size_t i = 0; i < sent_count; ++i) sender.link->send(receiver.get_address(), datagram);
  // The kernel reports drops with the next datagram that it queues.
  ASSERT_TRUE(wait_until([&] {
    sender.link->send(receiver.get_address(), Bytes{datagram}.first(8));
    ++sent_count;
    return receiver.link->has_recent_overflow();
  }));
  EXPECT_TRUE(wait_until([&] {
    return receiver.counters.dropped_socket_overflow + receiver.datagrams.size() == sent_count;
  }));
  EXPECT_LT(receiver.link->capacity(1000), initial_capacity);
}

TEST(ReceiveCapacity, ShrinksToAQuarterAtMostAndRecovers) {
  ReceiveCapacity capacity{1 << 20};
  const uint32_t initial_size = capacity.get_size();
  Time now{1h};
  for (int i = 0; i < 10; ++i) capacity.on_overflow(now);
  EXPECT_EQ(capacity.get_size(), initial_size / 4 * 3) << "one burst of drops counts once";
  for (int i = 0; i < 10; ++i) capacity.on_overflow(now += 100ms);
  EXPECT_EQ(capacity.get_size(), initial_size / 4);
  for (int i = 0; i < 12; ++i) {
    EXPECT_TRUE(capacity.is_reduced());
    capacity.recover(now += ReceiveCapacity::recovery_interval);
  }
  EXPECT_EQ(capacity.get_size(), initial_size);
}

}  // namespace
}  // namespace dapple::unit
