#include "channel/soft/record_queue.h"

#include <deque>

#include "test/unit/property.h"

namespace dapple::unit {
namespace {

TEST(RecordQueue, ReturnsItsRecordsInOrderAndCountsTheirBytes) {
  holds_for_all([](const std::vector<uint8_t>& steps) {
    soft::RecordQueue queue;
    std::deque<std::vector<std::byte>> model;
    size_t byte_count = 0;
    for (const uint8_t step : steps) {
      if (step % 2 != 0) {
        queue.push(model.emplace_back(step, std::byte{step}));
        byte_count += soft::RecordQueue::record_overhead + step;
      } else if (!model.empty()) {
        RC_ASSERT(std::ranges::equal(queue.front(), model.front()));
        byte_count -= soft::RecordQueue::record_overhead + model.front().size();
        queue.pop();
        model.pop_front();
      }
      RC_ASSERT(queue.empty() == model.empty() && queue.get_byte_count() == byte_count);
    }
  });
}

}  // namespace
}  // namespace dapple::unit
