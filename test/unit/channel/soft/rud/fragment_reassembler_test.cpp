#include "channel/soft/rud/fragment_reassembler.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

std::vector<std::byte> make_fragment(uint16_t total, uint16_t offset, size_t size) {
  std::vector<std::byte> body(sizeof(rud::FragmentHeader) + size);
  store(body.data(), rud::FragmentHeader{offset, total});
  for (size_t i = 0; i < size; ++i) body[sizeof(rud::FragmentHeader) + i] = std::byte(offset + i);
  return body;
}

TEST(FragmentReassembler, CombinesDifferentTransmissionsAndSizes) {
  rud::FragmentReassembler reassembler;
  EXPECT_TRUE(reassembler.add(7, make_fragment(200, 128, 72)).empty());
  EXPECT_TRUE(reassembler.add(7, make_fragment(200, 64, 128)).empty());
  EXPECT_TRUE(reassembler.add(7, make_fragment(64, 0, 64)).empty()) << "it claims another total";
  const std::vector<std::byte> whole = make_fragment(200, 0, 200);
  EXPECT_EQ(reassembler.add(7, make_fragment(200, 0, 64)),
            std::vector(whole.begin() + sizeof(rud::FragmentHeader), whole.end()));
}

TEST(FragmentReassembler, RejectsEmptyUnalignedAndOutOfRangeFragments) {
  EXPECT_TRUE(rud::FragmentReassembler::is_well_formed(make_fragment(200, 128, 72), 200));
  for (const auto& invalid :
       {make_fragment(200, 0, 0), make_fragment(200, 1, 63), make_fragment(200, 0, 65),
        make_fragment(200, 192, 64), make_fragment(201, 0, 64)}) {
    EXPECT_FALSE(rud::FragmentReassembler::is_well_formed(invalid, 200));
  }
}

}  // namespace
}  // namespace dapple::unit
