// The contract of soft::Pipe, for each transport.
#include "channel/soft/pipe.h"

#include <deque>

#include "base/random.h"
#include "channel/soft/shm/pipe.h"
#include "test/unit/channel/soft/session_pair.h"
#include "test/unit/property.h"

namespace dapple::unit {
namespace {

using Record = std::vector<std::byte>;

// Each kind of pipe, with a function that reads all that its peer can see.

class RingEnds {
  void ring_doorbell() {}

  Scheduler scheduler_;
  shm::RingBudget budget_;
  std::unique_ptr<shm::Layout> layout_ = std::make_unique<shm::Layout>();
  Callback doorbell_ = Callback::to<&RingEnds::ring_doorbell>(this);
  shm::Pipe peer_{*layout_, 1, doorbell_, budget_, scheduler_};

 public:
  void drain(auto deliver) {
    while (peer_.has_record()) peer_.read(deliver);
  }

  shm::Pipe pipe{*layout_, 0, doorbell_, budget_, scheduler_};
};

class StreamEnds {
  Time now_{1h};
  sim::StreamNetwork network_;
  SessionEnd writer_{1, 2, now_, network_};
  SessionEnd reader_{2, 1, now_, network_};

 public:
  void drain(auto deliver) {
    now_ += 10us;
    rud::Stream& reader = reader_.session.stream();
    for (const Record& packet : std::exchange(writer_.sent_packets, {}))
      reader.receive(packet, deliver);
    reader.send_ack();
    for (const Record& packet : std::exchange(reader_.sent_packets, {})) {
      writer_.session.stream().receive(packet, deliver);
    }
    now_ += 1ms;
  }

  rud::Pipe& pipe = writer_.session.pipe();
};

template <class Ends>
class PipeContract : public testing::Test {};
using PipeKinds = testing::Types<RingEnds, StreamEnds>;
TYPED_TEST_SUITE(PipeContract, PipeKinds);

TYPED_TEST(PipeContract, DeliversInOrderExactlyWhatEachFillHasReturned) {
  holds_for_all(
      [](uint64_t seed) {
        Random random{seed};
        TypeParam ends;
        std::deque<Record> written;
        std::deque<Record> read;
        const auto drain = [&] {
          ends.pipe.flush();
          ends.drain([&](Bytes record) {
            read.emplace_back(record.begin(), record.end());
            return true;
          });
        };
        for (int i = 0; i < 300; ++i) {
          const size_t size = 1 + random() % (random() % 2 == 0 ? 200 : 100'000);
          int fill_count = 0;
          size_t kept_size = 0;
          const bool is_sent = ends.pipe.write(size, random(), [&](Buffer buffer) {
            ++fill_count;
            RC_ASSERT(buffer.size() <= size &&
                      buffer.size() >= std::min(size, soft::min_fragment_size));
            // A fill may use all of its buffer, and then keep a part of it or none.
            std::memset(buffer.data(), i, buffer.size());
            kept_size =
                std::array{buffer.size(), random() % buffer.size(), size_t{0}}[random() % 3];
            if (kept_size != 0) written.emplace_back(buffer.begin(), buffer.begin() + kept_size);
            return kept_size;
          });
          RC_ASSERT(fill_count <= 1 && is_sent == (kept_size != 0));
          if (fill_count == 0 || random() % 20 == 0) drain();
        }
        drain();
        RC_ASSERT(written.size() > 100U && read == written);
      },
      10);
}

TEST(ShmPipe, KeepsShortRecordsInOrderWithTheOthers) {
  RingEnds ends;
  uint32_t written = 0;
  uint32_t read = 0;
  uint32_t short_count = 0;
  const auto fill = [&](Buffer buffer) {
    store(buffer.data(), written++);
    return buffer.size();
  };
  for (int batch = 0; batch < 100; ++batch) {
    for (int i = 0; i < 30; ++i) {
      if (ends.pipe.write_short(40, fill)) {
        ++short_count;
      } else {
        ASSERT_TRUE(ends.pipe.write(40, 0, fill));
      }
    }
    ends.pipe.flush();
    ends.drain([&](Bytes record) {
      EXPECT_EQ(record.size(), 40U);
      EXPECT_EQ(load<uint32_t>(record.data()), read++);
      return true;
    });
  }
  EXPECT_EQ(read, 3000U);
  EXPECT_GT(short_count, 2900U);
}

TYPED_TEST(PipeContract, FillsUpAndHasFreeSpaceAgainOnceThePeerHasRead) {
  TypeParam ends;
  const auto write = [&] {
    return ends.pipe.write(1000, 0, [](Buffer buffer) { return buffer.size(); });
  };
  int count = 0;
  while (count < 10'000 && write()) ++count;
  EXPECT_LT(count, 1000);
  ends.pipe.flush();
  ends.drain([](Bytes) { return true; });
  EXPECT_TRUE(write());
}

}  // namespace
}  // namespace dapple::unit
