// Views of raw bytes, and the integers of wire formats. Nothing here needs aligned memory.
#pragma once

#include <boost/endian/arithmetic.hpp>
#include <boost/endian/conversion.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace dapple {

/// Prefetches `line` in exclusive state, so that a later store to it does not stall.
inline void prefetch_to_write(const std::byte* line) {
#ifdef __x86_64__
  // The builtin emits prefetchw only with -mprfchw. A CPU that lacks it executes it as a no-op.
  asm("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, 1);
#endif
}

using Bytes = std::span<const std::byte>;
using Buffer = std::span<std::byte>;

using Le16 = boost::endian::little_uint16_t;
using Le32 = boost::endian::little_uint32_t;
using Le64 = boost::endian::little_uint64_t;
using Be16 = boost::endian::big_uint16_t;
using Be32 = boost::endian::big_uint32_t;
using Be64 = boost::endian::big_uint64_t;

/// Copies a wire struct out, so that a peer cannot change it after it has been checked.
template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(std::byte* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
T load_little(const std::byte* from) {
  return boost::endian::little_to_native(load<T>(from));
}

template <class T>
void store_little(std::byte* to, T value) {
  store(to, boost::endian::native_to_little(value));
}

template <class T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span{&value, 1});
}

/// Converts an address, as DAT and verbs pass it, to a pointer. The caller has validated it.
inline std::byte* memory_at(uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// The maximum size for `copy_short`, in bytes. Most eager messages of MPI stacks fit.
inline constexpr size_t max_short_copy_size = 64;

/// Copies 1 to `max_short_copy_size` bytes with no call, as two chunks that may overlap.
[[gnu::always_inline]] inline void copy_short(std::byte* to, const std::byte* from, size_t size) {
  const auto copy_two_chunks = [&]<size_t chunk_size>() {
    std::memcpy(to, from, chunk_size);
    if (size != chunk_size)
      std::memcpy(to + size - chunk_size, from + size - chunk_size, chunk_size);
  };
  if (size >= 8 && size <= 16) [[likely]] {
    copy_two_chunks.operator()<8>();
  } else if (size > 16) {
    size > 32 ? copy_two_chunks.operator()<32>() : copy_two_chunks.operator()<16>();
  } else if (size >= 4) {
    copy_two_chunks.operator()<4>();
  } else {
    size >= 2 ? copy_two_chunks.operator()<2>() : copy_two_chunks.operator()<1>();
  }
}

/// Copies as memcpy does. Short messages go inline, since a call would cost more than the copy.
inline void copy_bytes(std::byte* to, const std::byte* from, size_t size) {
  if (size - 1 < max_short_copy_size) [[likely]] {
    copy_short(to, from, size);
  } else if (size != 0) {
    std::memcpy(to, from, size);
  }
}

struct PlainCopy {
  void operator()(std::byte* to, const std::byte* from, size_t size) const {
    copy_bytes(to, from, size);
  }
};

}  // namespace dapple
