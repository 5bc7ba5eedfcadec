// The validation of acknowledgements.
#include "channel/soft/rud/stream.h"
#include <gtest/gtest.h>
#include "test/unit/recording_link.h"

namespace dapple::unit {
namespace {

TEST(Stream, ReleasesNoPacketForAStaleAckOrAnAckOfUnsentData) {
  constexpr uint32_t first = 100;
  const Time now{};
  RecordingLink link{1};
  Scheduler scheduler{&now};
  Counters counters;
  rud::StreamContext context{link, scheduler, counters};
  rud::Stream stream{context,
                     {link.local_address(), first, 200, link.mtu()},
                     Callback::to<&Scheduler::run_pending_tasks>(&scheduler)};
  std::ranges::fill(stream.reserve(8).first(8), std::byte{1});
  stream.commit(8);
  stream.flush();

  const auto acknowledge = [&](uint32_t missing) {
    rud::PacketHeader header{};
    header.type = PacketType::ack;
    header.window = 16;
    header.ack = missing;
    header.size = sizeof header;
    stream.receive(bytes_of(header), [](Bytes) { return true; });
  };
  for (const uint32_t missing : {first - 1, first, first + 2, first + (1U << 31) - 1, 0U}) {
    acknowledge(missing);
    EXPECT_FALSE(stream.is_idle()) << missing;
  }
  acknowledge(first + 1);
  EXPECT_TRUE(stream.is_idle());
}

}  // namespace
}  // namespace dapple::unit
