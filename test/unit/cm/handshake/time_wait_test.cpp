// The record of ended handshakes.
#include "cm/handshake/time_wait.h"
#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(TimeWait, KeepsAKeyForItsLingerTime) {
  cm::TimeWait ended;
  ended.add(1, Time{});
  ended.add(2, Time{1s});
  EXPECT_EQ(ended.next_expiry(), Time{cm::TimeWait::linger});
  ended.expire(ended.next_expiry());
  EXPECT_FALSE(ended.contains(1));
  EXPECT_TRUE(ended.contains(2));
  ended.expire(Time{1h});
  EXPECT_EQ(ended.next_expiry(), never);
}

TEST(TimeWait, EvictsTheOldestWhenItIsFull) {
  cm::TimeWait ended;
  for (uint64_t key = 0; key <= cm::TimeWait::max_entry_count; ++key) ended.add(key, Time{});
  EXPECT_EQ(ended.size(), cm::TimeWait::max_entry_count);
  EXPECT_FALSE(ended.contains(0));
  EXPECT_TRUE(ended.contains(1));
}

}  // namespace
}  // namespace dapple::unit
