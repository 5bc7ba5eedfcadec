#include "channel/soft/rud/reorder_buffer.h"

#include <gtest/gtest.h>

#include <numeric>

#include "test/unit/property.h"

namespace dapple::unit {
namespace {

/// Packet n contains the records 2n and 2n + 1. Sequence numbers wrap at packet 3.
struct PacketReceiver {
  using ReceiveResult = rud::ReorderBuffer::ReceiveResult;
  static constexpr uint32_t first = UINT32_MAX - 2;

  ReceiveResult receive(int number) {
    rud::PacketHeader header{};
    header.sequence = first + number;
    const std::array<uint8_t, 7> records{
        1, 0, static_cast<uint8_t>(2 * number), 1, 0, static_cast<uint8_t>(2 * number + 1), 0};
    return reorder_buffer.accept(header, bytes_of(records), [this](Bytes record) {
      delivered.push_back(std::to_integer<int>(record[0]));
    });
  }
  [[nodiscard]] rud::PacketHeader make_ack() const {
    rud::PacketHeader header{};
    reorder_buffer.fill_ack_fields(header);
    return header;
  }

  rud::ReorderBuffer reorder_buffer{first};
  std::vector<int> delivered;
};

TEST(ReorderBuffer, DeliversOnceAndInOrderWhateverTheOrderOfArrival) {
  unit::holds_for_all([](const std::vector<uint8_t>& numbers) {
    PacketReceiver packets;
    for (const uint8_t number : numbers) packets.receive(number % 16);
    for (int number = 0; number < 16; ++number) packets.receive(number);
    std::vector<int> all(32);
    std::iota(all.begin(), all.end(), 0);
    RC_ASSERT(packets.delivered == all);
    RC_ASSERT(uint32_t{packets.make_ack().ack} == PacketReceiver::first + 16);
  });
}

TEST(ReorderBuffer, ReportsItsGaps) {
  PacketReceiver packets;
  for (const int number : {0, 2, 10}) packets.receive(number);
  EXPECT_EQ(packets.make_ack().ack, PacketReceiver::first + 1);
  EXPECT_EQ(packets.make_ack().flags, rud::flag_gaps);
  std::array<uint8_t, rud::max_window_packets / 8> bitmap{};
  EXPECT_EQ(packets.reorder_buffer.write_bitmap(bitmap), 2U);
  EXPECT_EQ(bitmap[0], 2);
  EXPECT_EQ(bitmap[1], 2);
}

TEST(ReorderBuffer, IsUrgentWhenAGapOpensReachesTheLossThresholdOrCloses) {
  using enum rud::ReorderBuffer::ReceiveResult;
  PacketReceiver packets;
  EXPECT_EQ(packets.receive(0), in_order);
  EXPECT_EQ(packets.receive(2), out_of_order);
  EXPECT_EQ(packets.receive(3), buffered);
  EXPECT_EQ(packets.receive(4), out_of_order);
  EXPECT_EQ(packets.receive(5), buffered);
  EXPECT_EQ(packets.receive(1), out_of_order);
  EXPECT_EQ(packets.receive(6), in_order);
}

TEST(ReorderBuffer, BuffersNothingTwiceOrBeyondItsWindow) {
  using enum rud::ReorderBuffer::ReceiveResult;
  PacketReceiver packets;
  EXPECT_EQ(packets.receive(rud::max_window_packets), beyond_window);
  EXPECT_EQ(packets.receive(0), in_order);
  EXPECT_EQ(packets.receive(rud::max_window_packets), out_of_order);
  EXPECT_EQ(packets.receive(0), duplicate);
  EXPECT_EQ(packets.receive(rud::max_window_packets), duplicate);
}

TEST(ReorderBuffer, RejectsARecordThatExceedsItsPacket) {
  const std::array<uint8_t, 5> records{3, 0, 7, 8, 9};
  EXPECT_TRUE(rud::ReorderBuffer::is_well_formed(bytes_of(records)));
  EXPECT_FALSE(rud::ReorderBuffer::is_well_formed(bytes_of(records).first(4)));
}

TEST(ReorderBuffer, BuffersAtMost16MiB) {
  using enum rud::ReorderBuffer::ReceiveResult;
  rud::ReorderBuffer buffer{0};
  const std::vector<std::byte> padding(32 << 10);
  const auto receive = [&](uint32_t sequence) {
    rud::PacketHeader header{};
    header.sequence = sequence;
    return buffer.accept(header, padding, [](Bytes /*record*/) {});
  };
  constexpr uint32_t max_count = (16 << 20) / (32 << 10);
  for (uint32_t sequence = 1; sequence <= max_count; ++sequence) {
    ASSERT_NE(receive(sequence), beyond_window);
  }
  EXPECT_EQ(receive(max_count + 1), beyond_window);
  EXPECT_EQ(receive(0), out_of_order);
  EXPECT_EQ(receive(max_count + 1), in_order);
}

}  // namespace
}  // namespace dapple::unit
