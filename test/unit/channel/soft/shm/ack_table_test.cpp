#include "channel/soft/shm/ack_table.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

/// The table reads the slots that it writes, as its peer would.
class AckTable : public testing::Test, private soft::AckListener {
 protected:
  bool on_out_of_band_ack(soft::MessageAck ack) override {
    received.push_back(ack.executed);
    return ack.executed < 7;
  }

  shm::AckTable::Slots slots{};
  shm::AckTable table{slots, slots};
  shm::AckTable::Reader reader{*this, {}, 1};
  std::vector<uint32_t> received;
};

TEST_F(AckTable, KeepsALastAckUntilItsSlotIsClaimedAgain) {
  const shm::AckSlot* first = table.claim(1, {5, 6});
  for (uint32_t id = 2; id <= shm::AckTable::slot_count; ++id) {
    ASSERT_NE(table.claim(id, {}), nullptr);
  }
  EXPECT_EQ(table.claim(99, {}), nullptr);
  table.release(*first);
  table.attach(reader);
  EXPECT_EQ(table.read(reader), (soft::MessageAck{5, 6}));
  EXPECT_EQ(table.claim(99, {7, 8}), first);
  EXPECT_EQ(table.read(reader), std::nullopt);
}

TEST_F(AckTable, PollsASlotOnlyWhileItsAckIsAwaited) {
  shm::AckSlot& slot = *table.claim(1, {5, 0});
  table.attach(reader);
  EXPECT_EQ(table.get_awaited_mask(), 0U);
  table.begin_awaiting(reader);
  EXPECT_EQ(table.get_awaited_mask(), reader.slot_mask);
  EXPECT_FALSE(table.poll(0));
  EXPECT_TRUE(table.poll(reader.slot_mask));
  EXPECT_FALSE(table.poll(reader.slot_mask));
  EXPECT_FALSE(table.has_new_ack(reader.slot_mask));
  slot.write({7, 0});
  EXPECT_TRUE(table.has_new_ack(reader.slot_mask));
  EXPECT_TRUE(table.poll(reader.slot_mask));
  EXPECT_EQ(table.get_awaited_mask(), 0U);
  EXPECT_EQ(received, (std::vector<uint32_t>{5, 7}));
}

}  // namespace
}  // namespace dapple::unit
