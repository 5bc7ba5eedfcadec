#include "channel/soft/shm/adaptive_copier.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <bit>

namespace dapple::shm {
namespace {

Time read_clock_after_stores() {
  // A locked instruction drains the store buffer. ThreadSanitizer cannot compile a fence.
  std::atomic_flag{}.test_and_set();
  return Clock::now();
}

}  // namespace

void copy_with_store_type([[maybe_unused]] StoreType type, std::byte* to, const std::byte* from,
                          size_t size) {
#ifdef __SSE2__
  constexpr size_t cache_line_size = 64;
  if (type == StoreType::streaming && size >= cache_line_size) {
    const size_t start = -reinterpret_cast<uintptr_t>(to) % cache_line_size;
    const size_t end = size - (size - start) % cache_line_size;
    for (size_t line = start; line < end; line += cache_line_size) {
#pragma GCC unroll 4
      for (size_t offset = line; offset < line + cache_line_size; offset += sizeof(__m128i))
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + offset), load<__m128i>(from + offset));
    }
    _mm_sfence();
    // The first cache line is written last, because the reader polls it.
    std::memcpy(to + end, from + end, size - end);
    size = start;
  }
#endif
  std::memcpy(to, from, size);
}

void StoreTypeSelector::on_timed_copy(size_t size, Duration elapsed) {
  const uint64_t elapsed_ns = std::clamp<Duration>(elapsed, 0s, 1s) / 1ns;
  const auto cost =
      static_cast<uint32_t>(std::min<uint64_t>((elapsed_ns << 20) / size, UINT32_MAX));
  uint32_t& min_cost =
      store_type_ == StoreType::cached ? cached_ns_per_mib_ : streaming_ns_per_mib_;
  min_cost = sample_count_ % samples_per_type == 0 ? cost : std::min(min_cost, cost);
  if (++sample_count_ == samples_per_type) {
    store_type_ = store_type_ == StoreType::cached ? StoreType::streaming : StoreType::cached;
    untimed_bytes_ = warmup_bytes;
  }
  if (sample_count_ < 2 * samples_per_type) return;
  // Cached stores may be a quarter slower, because streaming makes the reader fetch from memory.
  const StoreType faster_type =
      5 * uint64_t{streaming_ns_per_mib_} < 4 * uint64_t{cached_ns_per_mib_} ? StoreType::streaming
                                                                             : StoreType::cached;
  // Here `store_type_` is the type on trial, not the one in use before this measurement.
  const bool has_changed = faster_type == store_type_;
  untimed_bytes_ = interval_bytes_ =
      has_changed ? min_interval_bytes : std::min(2 * interval_bytes_, max_interval_bytes);
  store_type_ = faster_type;
  sample_count_ = 0;
}

[[gnu::noinline]] void AdaptiveCopier::copy_long(std::byte* to, const std::byte* from,
                                                 size_t size) {
  StoreTypeSelector& selector =
      selectors_[std::min<size_t>(std::bit_width(size / min_streaming_size), selectors_.size()) -
                 1];
  if (!selector.needs_timing()) [[likely]] {
    copy_with_store_type(selector.get_store_type(), to, from, size);
    return selector.on_untimed_copy(size);
  }
  const Time start = read_clock_after_stores();
  copy_with_store_type(selector.get_store_type(), to, from, size);
  selector.on_timed_copy(size, read_clock_after_stores() - start);
}

}  // namespace dapple::shm
