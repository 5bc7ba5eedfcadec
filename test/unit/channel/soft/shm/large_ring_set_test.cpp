#include "channel/soft/shm/large_ring_set.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>

#include "channel/soft/shm/pipe.h"

namespace dapple::unit {
namespace {

/// One IA with many local peers, each of which has no other peer.
class LargeRingSet : public testing::Test {
 protected:
  struct PipePair {
    explicit PipePair(LargeRingSet& test)
        : local{*layout, 0, Callback::to<&PipePair::ring_doorbell>(this), test.budget,
                test.scheduler},
          remote{*layout, 1, Callback::to<&PipePair::ring_doorbell>(this), remote_budget,
                 test.scheduler} {}
    void ring_doorbell() {}

    shm::Mapping layout = shm::map_segment(shm::create_segment());
    shm::RingBudget remote_budget;
    shm::Pipe local;
    shm::Pipe remote;
  };

  LargeRingSet() {
    for (size_t i = 0; i < 2 * capacity; ++i) pairs.emplace_back(*this);
  }

  /// Transfers about 1 MiB, and returns whether the ring is then large.
  static bool transfer_bulk(shm::Pipe& from, shm::Pipe& to) {
    for (int i = 0; i < 40; ++i) {
      from.write(1 << 20, 0, [](Buffer buffer) {
        std::memset(buffer.data(), 1, buffer.size());
        return buffer.size();
      });
      while (to.has_record()) to.read([](Bytes) { return true; });
    }
    return from.writer().is_large();
  }
  /// Runs one bulk transfer with each of `count` peers, and returns how many have a large ring.
  size_t transfer_with_peers(size_t first, size_t count, bool is_outgoing) {
    now += shm::LargeRingSet::min_idle_time / 2;
    return std::count_if(pairs.begin() + first, pairs.begin() + first + count, [&](PipePair& pair) {
      return is_outgoing ? transfer_bulk(pair.local, pair.remote)
                         : transfer_bulk(pair.remote, pair.local);
    });
  }
  static size_t get_resident_bytes(PipePair& pair) {
    std::vector<unsigned char> pages(sizeof(shm::Layout) / 4096);
    mincore(pair.layout.get(), sizeof(shm::Layout), pages.data());
    return std::ranges::count(pages, 1) * getpagesize();
  }

  static constexpr size_t capacity = shm::LargeRingSet::capacity;
  Time now{1h};
  Scheduler scheduler{&now};
  shm::RingBudget budget;
  std::deque<PipePair> pairs;
};

TEST_F(LargeRingSet, FollowsTheTrafficAndNeverExceedsItsCapacity) {
  for (const bool is_outgoing : {true, false}) {
    for (int i = 0; i < 5; ++i)
      EXPECT_EQ(transfer_with_peers(0, 2 * capacity, is_outgoing), capacity);
    for (int i = 0; i < 3; ++i) transfer_with_peers(capacity, capacity, is_outgoing);
    EXPECT_EQ(transfer_with_peers(capacity, capacity, is_outgoing), capacity);
    EXPECT_EQ(transfer_with_peers(0, capacity, is_outgoing), 0U);
  }
}

TEST_F(LargeRingSet, FreesThePagesOfAnEvictedRing) {
  transfer_with_peers(0, capacity, true);
  EXPECT_GT(get_resident_bytes(pairs.front()), shm::ring_size * 3 / 4);
  for (int i = 0; i < 4; ++i) transfer_with_peers(capacity, capacity, true);
  EXPECT_LE(get_resident_bytes(pairs.front()), 3 * shm::small_ring_size);
}

TEST_F(LargeRingSet, KeepsARingUntilItsRecordsAreRead) {
  transfer_with_peers(0, capacity, true);
  PipePair& pair = pairs.front();
  for (int i = 0; i < 10; ++i)
    ASSERT_TRUE(pair.local.write(1 << 20, 0, [](Buffer buffer) { return buffer.size(); }));
  for (int i = 0; i < 8; ++i) transfer_with_peers(capacity, capacity, true);
  EXPECT_TRUE(pair.local.writer().is_large());

  while (pair.remote.has_record()) pair.remote.read([](Bytes) { return true; });
  for (int i = 0; i < 4; ++i) transfer_with_peers(capacity, capacity, true);
  EXPECT_LE(get_resident_bytes(pair), 3 * shm::small_ring_size);
}

}  // namespace
}  // namespace dapple::unit
