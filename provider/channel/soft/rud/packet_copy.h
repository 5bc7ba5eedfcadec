#pragma once

#include <cstdint>
#include <cstring>

#include "base/bytes.h"

namespace dapple::rud {

/// Copies payload into a packet. A long message is copied one packet at a time, and glibc's memcpy
/// sometimes copies such a slice backwards. Copying forwards with prefetch gives UDP 20% more
/// bandwidth.
inline void copy_into_packet(std::byte* to, const std::byte* from, size_t size) {
  constexpr size_t line = 64;
  // Sixteen lines hide the latency of a shared cache.
  constexpr size_t prefetch_distance = 1024;
  if (size < prefetch_distance) return copy_bytes(to, from, size);
  std::memcpy(to, from, line);
  for (size_t at = line - reinterpret_cast<uintptr_t>(to) % line; at + line <= size; at += line) {
    __builtin_prefetch(memory_at(reinterpret_cast<uintptr_t>(from) + at + prefetch_distance));
    std::memcpy(to + at, from + at, line);
  }
  std::memcpy(to + size - line, from + size - line, line);
}

}  // namespace dapple::rud
