#include "channel/soft/rud/packet_copy.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(CopyIntoPacket, CopiesExactlyAtEveryAlignment) {
  for (size_t size = 1020; size < 1100; ++size) {
    std::vector<std::byte> source(size);
    for (size_t i = 0; i < size; ++i) source[i] = static_cast<std::byte>(i % 251 + 1);
    for (size_t offset = 0; offset < 64; ++offset) {
      std::vector<std::byte> packet(size + 128);
      std::vector<std::byte> expected = packet;
      std::memcpy(&expected[offset], source.data(), size);
      rud::copy_into_packet(&packet[offset], source.data(), size);
      ASSERT_EQ(std::memcmp(packet.data(), expected.data(), packet.size()), 0)
          << size << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace dapple::unit
