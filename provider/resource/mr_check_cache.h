#pragma once

#include <algorithm>
#include <cstdint>

#include "resource/regions.h"

namespace dapple {

/// The region that a queue's last segment was validated against. Another segment in it needs no
/// lookup. A default one covers nothing.
class MrCheckCache {
 public:
  MrCheckCache() = default;
  /// `key` must be valid. A segment may have at most `max_length` bytes.
  MrCheckCache(Regions& regions, uint32_t key, uint32_t max_length)
      : key_{key}, generation_{regions.generation()} {
    const Region& region = *regions.find(key);
    address_ = region.address;
    length_ = region.length;
    max_length_ = std::min<uint64_t>(max_length, region.length);
  }

  [[nodiscard]] bool covers(const Segment& segment, const Regions& regions) const {
    // An empty segment wraps around in the third test, and an address below the region in the last.
    return generation_ == regions.generation() && segment.lkey == key_ &&
           segment.length - 1 < max_length_ && segment.addr - address_ <= length_ - segment.length;
  }

 private:
  uint64_t address_ = 0;
  uint64_t length_ = 0;
  uint32_t key_ = 0;
  uint32_t generation_ = 0;
  uint32_t max_length_ = 0;  ///< It is at most `length_`.
};

}  // namespace dapple
