#include "channel/soft/shm/ring.h"

#include <deque>

#include "base/random.h"
#include "channel/soft/shm/segment.h"
#include "test/unit/property.h"

namespace dapple::unit {
namespace {

/// Both ends of a ring, and a copy of each record that has not been read.
class CheckedRing {
 public:
  /// Writes a record that repeats `word`. False if the ring is full.
  bool write(size_t size, uint32_t word, uintptr_t alignment_hint = 0) {
    return writer.write(size, alignment_hint, [&](Buffer buffer) {
      const std::vector<uint32_t> words(size / sizeof word + 1, word);
      std::memcpy(buffer.data(), words.data(), size);
      expected_records.emplace_back(buffer.begin(), buffer.end());
      return size;
    });
  }

  /// False if a record differs from the one that was written.
  bool read_batch() {
    bool matches = true;
    const shm::ReadResult result = reader.read([&](Bytes record) {
      matches = !expected_records.empty() && record.size() == expected_records.front().size() &&
                std::memcmp(record.data(), expected_records.front().data(), record.size()) == 0;
      if (matches) expected_records.pop_front();
      return matches;
    });
    return matches && result != shm::ReadResult::corrupt;
  }
  bool read_all() {
    bool matches = true;
    while (matches && reader.has_record()) matches = read_batch();
    return matches && expected_records.empty();
  }

  std::unique_ptr<shm::Layout> layout = std::make_unique<shm::Layout>();
  std::byte* memory = layout->rings[0].data();
  shm::RingWriter writer{memory, layout->control[0].consumed};
  shm::RingReader reader{memory, layout->control[0].consumed};
  std::deque<std::vector<std::byte>> expected_records;
};

TEST(Ring, CarriesRecordsOfAnySizeWhileItGrowsAndShrinks) {
  holds_for_all([](uint64_t seed) {
    Random random{seed};
    CheckedRing ring;
    for (int i = 0; i < 600; ++i) {
      if (random() % 50 == 0) ring.writer.grow([](Buffer) {});
      if (random() % 100 == 0)
        ring.writer.shrink([](Buffer range) { std::memset(range.data(), 0, range.size()); });
      const size_t size = 1 + random() % (random() % 2 == 0 ? 600 : 12'000);
      if (random() % 100 == 0) RC_ASSERT(ring.read_all());
      if (!ring.write(size, i, random())) RC_ASSERT(ring.read_batch());
    }
    RC_ASSERT(ring.read_all());
    RC_ASSERT(ring.writer.bytes_written() == ring.reader.bytes_read());
  });
}

TEST(Ring, NeverParsesStalePayloadAsAHeader) {
  CheckedRing ring;
  // The 10-bit epoch wraps around once.
  for (uint64_t epoch = 0; epoch < 1100; ++epoch) {
    const uint32_t next_epoch_header = shm::frame::get_epoch_bits((epoch + 1) * shm::ring_size) | 8;
    for (size_t offset = 0; offset < shm::small_ring_size; offset += 8000) {
      ASSERT_TRUE(ring.write(7000 + epoch % 13 * 64, next_epoch_header));
      ASSERT_TRUE(ring.read_all());
    }
  }
}

TEST(Ring, ReportsFreeSpaceEvenIfAnotherWriteHasSeenItFirst) {
  CheckedRing ring;
  size_t written = 0;
  while (written <= shm::ring_size && ring.write(1000, 1)) written += 1000;
  EXPECT_LE(written, shm::small_ring_size);
  EXPECT_FALSE(ring.writer.has_free_space(1000));
  EXPECT_TRUE(ring.read_all());
  EXPECT_TRUE(ring.write(1000, 2));
  EXPECT_TRUE(ring.writer.has_free_space(1000));
}

TEST(Ring, ReportsARecordThatExtendsPastTheEndAsCorrupt) {
  CheckedRing ring;
  ring.writer.grow([](Buffer) {});
  while (ring.writer.bytes_written() < shm::ring_size - 20'000) {
    ASSERT_TRUE(ring.write(8000, 0) && ring.read_all());
  }
  shm::frame::get_header(ring.memory + ring.reader.bytes_read()) =
      shm::frame::get_epoch_bits(0) | 30'000;
  EXPECT_EQ(ring.reader.read([](Bytes) { return true; }), shm::ReadResult::corrupt);
}

}  // namespace
}  // namespace dapple::unit
