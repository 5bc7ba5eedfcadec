#include "resource/regions.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(Region, RejectsOutOfBoundsRangesDespiteIntegerOverflow) {
  const Region region{.address = 100, .length = 10};
  EXPECT_TRUE(region.contains_range(100, 10));
  EXPECT_TRUE(region.contains_range(110, 0));
  EXPECT_FALSE(region.contains_range(99, 1));
  EXPECT_FALSE(region.contains_range(101, 10));
  EXPECT_FALSE(region.contains_range(105, UINT64_MAX));
  EXPECT_FALSE(region.contains_range(UINT64_MAX, 102));
}

TEST(Regions, FindsUncachedKeysAndNoRevokedKey) {
  Regions regions;
  for (uint32_t key = 1; key <= 1000; ++key) ASSERT_TRUE(regions.add({.address = key, .key = key}));
  EXPECT_FALSE(regions.add({.key = 1}));
  for (uint32_t key = 1; key <= 1000; ++key) {
    ASSERT_EQ(regions.find(key)->address, key);
    const uint32_t before = regions.generation();
    if (key % 2 == 0) regions.remove(key);
    ASSERT_EQ(regions.find(key) == nullptr, key % 2 == 0);
    ASSERT_EQ(regions.generation() != before, key % 2 == 0);
  }
}

}  // namespace
}  // namespace dapple::unit
