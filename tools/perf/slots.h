// The buffers that messages cycle through.
#pragma once

#include <bit>
#include <utility>
#include <vector>

#include "tools/perf/benchmark_config.h"

namespace dapple::perf {

/// Message n uses slot n modulo the number of slots. With one slot, the default, every message
/// reuses one buffer, as in ucx_perftest and fi_pingpong.
class Slots {
 public:
  /// Each slot has `header` bytes in front of the payload.
  Slots(const tool::Adapter& adapter, const BenchmarkConfig& config, std::size_t header)
      : buffer_{adapter, config.get_slot_count() * config.get_stride()},
        mask_{config.get_slot_count() - 1},
        stride_{config.get_stride()},
        payload_start_{config.offset + header},
        size_{config.size} {
    const std::uint64_t length = header + config.size;
    for (std::uint64_t i = 0, count = length == 0 ? 0 : config.segments; i < count; ++i) {
      const std::uint64_t start = length * i / count;
      segments_.push_back(buffer_.local(config.offset + start, length * (i + 1) / count - start));
    }
    segment_count_ = static_cast<DAT_COUNT>(segments_.size());
  }

  [[nodiscard]] std::uint64_t count() const { return mask_ + 1; }
  [[nodiscard]] std::uint64_t get_epoch(std::uint64_t message) const {
    return message >> std::countr_one(mask_);
  }
  [[nodiscard]] std::uint64_t get_offset(std::uint64_t message) const {
    return (message & mask_) * stride_;
  }
  [[nodiscard]] tool::Bytes payload(std::uint64_t message) const {
    return buffer_.bytes().subspan(get_offset(message) + payload_start_, size_);
  }
  /// The first slot, as the peer names it.
  [[nodiscard]] DAT_RMR_TRIPLET remote() const {
    const DAT_RMR_TRIPLET whole = buffer_.remote();
    return {whole.virtual_address + payload_start_, static_cast<DAT_SEG_LENGTH>(size_),
            whole.rmr_context};
  }

  [[nodiscard]] DAT_COUNT segment_count() const { return segment_count_; }
  /// The scatter list of a message; valid until the next call.
  DAT_LMR_TRIPLET* segments(std::uint64_t message) {
    if (mask_ != 0) {
      const std::uint64_t shift =
          get_offset(message) - std::exchange(current_offset_, get_offset(message));
      for (DAT_LMR_TRIPLET& segment : segments_) segment.virtual_address += shift;
    }
    return segments_.data();
  }

 private:
  tool::Buffer buffer_;
  std::uint64_t mask_;
  std::uint64_t stride_;
  std::uint64_t payload_start_;
  std::uint64_t size_;
  std::uint64_t current_offset_ = 0;
  std::vector<DAT_LMR_TRIPLET> segments_;
  DAT_COUNT segment_count_ = 0;
};

}  // namespace dapple::perf
