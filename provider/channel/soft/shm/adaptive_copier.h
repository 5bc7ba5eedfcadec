#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/bytes.h"
#include "base/clock.h"

namespace dapple::shm {

/// Streaming (non-temporal) stores bypass the cache and write to memory.
enum class StoreType : uint8_t { cached, streaming };

/// Like memcpy. With either store type, a later release store publishes the copied bytes.
void copy_with_store_type(StoreType type, std::byte* to, const std::byte* from, size_t size);

/// Selects the store type for a series of copies of similar size. It periodically times the current
/// type, switches to the other, times that too, and keeps the faster. It uses integer arithmetic
/// only, because the caller may have enabled floating-point traps.
class StoreTypeSelector {
 public:
  /// The cost of a store depends on how its cache line was last written, so timing resumes only
  /// after the new type has overwritten a whole ring.
  static constexpr uint32_t warmup_bytes = 512 << 10;

  /// The type for the next copy. Report that copy with `on_timed_copy` if `needs_timing`, and
  /// otherwise with `on_untimed_copy`.
  [[nodiscard]] StoreType get_store_type() const { return store_type_; }
  [[nodiscard]] bool needs_timing() const { return untimed_bytes_ == 0; }
  void on_untimed_copy(size_t size) { untimed_bytes_ -= std::min<size_t>(size, untimed_bytes_); }
  /// `size` must not be zero.
  void on_timed_copy(size_t size, Duration elapsed);

 private:
  static constexpr uint32_t min_interval_bytes = 2 * warmup_bytes;
  static constexpr uint32_t max_interval_bytes = 128 << 20;
  // The fastest of this many copies is unlikely to include an interrupt.
  static constexpr uint8_t samples_per_type = 3;

  uint32_t cached_ns_per_mib_ = 0;
  uint32_t streaming_ns_per_mib_ = 0;
  uint32_t untimed_bytes_ = min_interval_bytes;
  uint32_t interval_bytes_ = min_interval_bytes;
  uint8_t sample_count_ = 0;
  StoreType store_type_ = StoreType::cached;
};

/// Copies into a ring with the faster store type. A cached store must first invalidate the reader's
/// copy of the line. That is cheap if the two cores share a cache, but otherwise can cost three
/// times as much as a write to memory.
class AdaptiveCopier {
 public:
  void copy(std::byte* to, const std::byte* from, size_t size) {
    if (size < min_streaming_size) return copy_bytes(to, from, size);
    copy_long(to, from, size);
  }

 private:
  static constexpr size_t min_streaming_size = 1024;

  void copy_long(std::byte* to, const std::byte* from, size_t size);

  std::array<StoreTypeSelector, 6> selectors_;  ///< One for each power of two of the size.
};

}  // namespace dapple::shm
