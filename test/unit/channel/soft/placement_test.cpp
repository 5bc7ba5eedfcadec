#include "channel/soft/placement.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(CopyWriteTail, CopiesExactlyAtEveryAlignment) {
  std::array<std::byte, 80> source{};
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i + 1);
  for (size_t offset = 0; offset < 64; ++offset) {
    for (size_t size = 1; size <= source.size(); ++size) {
      alignas(64) std::array<std::byte, 192> target{};
      auto expected = target;
      std::memcpy(&expected[offset], source.data(), size);
      soft::copy_write_tail(&target[offset], Bytes{source}.first(size));
      ASSERT_EQ(target, expected) << size << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace dapple::unit
