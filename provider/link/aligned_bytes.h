#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace dapple {

/// Uninitialised bytes that start on a cache line. The kernel copies unaligned buffers at half
/// speed.
class AlignedBytes {
 public:
  /// Throws std::bad_alloc. Aligned `new` cannot be used: MVAPICH2 replaces `free`, but not the
  /// `aligned_alloc` that it calls.
  explicit AlignedBytes(size_t size)
      : storage_{std::make_unique_for_overwrite<std::byte[]>(size + line - 1)} {}

  [[nodiscard]] std::byte* get() const {
    return storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % line;
  }

 private:
  static constexpr size_t line = 64;

  std::unique_ptr<std::byte[]> storage_;
};

}  // namespace dapple
