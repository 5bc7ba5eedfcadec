#include "resource/work.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

void push_work(WorkQueue& queue, uint64_t cookie, uint16_t segments) {
  WorkRequest& work = queue.next();
  work = {cookie, 0, 0, Op::send, 0, segments, 0, 0, 0, 0};
  std::fill_n(work.segments(), segments, Segment{cookie, 1, 1});
  queue.push();
}

TEST(WorkQueue, KeepsItsDepthAndOrderAcrossTheWrap) {
  WorkQueue queue{3, 1};
  queue.restart_at(UINT32_MAX - 4);
  for (uint64_t next = 0, oldest = 0; oldest < 10; ++oldest) {
    while (!queue.full()) push_work(queue, next++, 1);
    EXPECT_EQ(queue.size(), 3U);
    EXPECT_EQ(queue.front().cookie, oldest);
    queue.pop();
  }
}

TEST(WorkQueue, ReshapesOnlyIfItsContentsFit) {
  WorkQueue queue{4, 4};
  push_work(queue, 1, 1);
  push_work(queue, 2, 3);
  EXPECT_FALSE(queue.reshape(1, 4));
  EXPECT_FALSE(queue.reshape(4, 2));
  ASSERT_TRUE(queue.reshape(2, 3));
  EXPECT_TRUE(queue.full());
  queue.pop();
  EXPECT_EQ(queue.front().segments()[2].addr, 2U);
}

TEST(WorkRequest, ScattersAndGathersAnyRangeOfItsSegments) {
  const std::string_view text = "abcdefghijklmn";
  for (uint32_t offset = 0; offset < text.size(); ++offset) {
    for (size_t size = 0; offset + size <= text.size(); ++size) {
      std::string memory(text.size(), '.');
      const auto start = reinterpret_cast<uintptr_t>(memory.data());
      WorkQueue queue{1, 3};
      push_work(queue, 0, 3);
      WorkRequest& work = queue.front();
      std::ranges::copy(
          std::array<Segment, 3>{{{start + 11, 3, 0}, {start + 10, 1, 0}, {start, 10, 0}}},
          work.segments());
      const std::string_view part = text.substr(offset, size);
      work.scatter(offset, std::as_bytes(std::span{part}));
      ASSERT_EQ(memory.substr(11) + memory[10] + memory.substr(0, 10),
                std::string(text.size(), '.').replace(offset, size, part));
      std::string back(size, '?');
      work.gather(offset, reinterpret_cast<std::byte*>(back.data()), size);
      ASSERT_EQ(back, part);
    }
  }
}

}  // namespace
}  // namespace dapple::unit
