#include "channel/soft/shm/adaptive_copier.h"

#include <gtest/gtest.h>

#include <cfenv>
#include <numeric>
#include <vector>

#include "channel/soft/shm/ring.h"

namespace dapple::unit {
namespace {

TEST(AdaptiveCopier, StreamingCopyIsExactAtAnySizeAndAlignment) {
  std::array<uint8_t, 400> source{};
  std::iota(source.begin(), source.end(), 1);
  for (size_t offset = 0; offset < 64; ++offset) {
    for (size_t size = 0; size < 300; ++size) {
      alignas(64) std::array<uint8_t, 400> actual{};
      auto expected = actual;
      std::copy_n(&source[3], size, &expected[offset]);
      shm::copy_with_store_type(shm::StoreType::streaming,
                                reinterpret_cast<std::byte*>(&actual[offset]), &bytes_of(source)[3],
                                size);
      ASSERT_EQ(actual, expected) << size << " bytes at " << offset;
    }
  }
}

TEST(AdaptiveCopier, SelectsTheFasterStoreTypeAndRarelySamplesTheOther) {
  constexpr size_t size = 32 << 10;
  shm::StoreTypeSelector selector;
  std::array<bool, shm::ring_size / size> was_streamed{};
  // A streaming copy takes 1 us, a cached copy over streamed lines takes 2 us more than
  // `cached_time`, and every fifth copy is interrupted.
  const auto count_streaming_copies = [&](Duration cached_time) {
    int count = 0;
    for (int copy = 0; copy < 40'000; ++copy) {
      const bool is_streaming = selector.get_store_type() == shm::StoreType::streaming;
      const bool is_uncached =
          std::exchange(was_streamed[copy % was_streamed.size()], is_streaming);
      const Duration elapsed = is_streaming ? 1us : cached_time + (is_uncached ? 2us : 0us);
      count += is_streaming ? 1 : 0;
      if (selector.needs_timing()) {
        selector.on_timed_copy(size, copy % 5 == 0 ? 1h : elapsed);
      } else {
        selector.on_untimed_copy(size);
      }
    }
    return count;
  };
  EXPECT_LT(count_streaming_copies(1100ns), 400);
  EXPECT_GT(count_streaming_copies(3us), 35'000);
  EXPECT_GT(count_streaming_copies(3us), 39'700);
  EXPECT_LT(count_streaming_copies(500ns), 5000);
}

TEST(AdaptiveCopier, RaisesNoFloatingPointException) {
  const std::vector<std::byte> source(30'000);
  std::vector<std::byte> destination(source.size());
  shm::AdaptiveCopier copier;
  std::feclearexcept(FE_ALL_EXCEPT);
  for (int i = 0; i < 200; ++i) copier.copy(destination.data(), source.data(), source.size());
  EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
}

}  // namespace
}  // namespace dapple::unit
