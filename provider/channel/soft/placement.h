#pragma once

#include <atomic>
#include <cstdint>

#include "base/bytes.h"

namespace dapple::soft {

/// Copies the end of an RDMA write. A program may spin on its last bytes and clear them, so those
/// are stored last, once, and with a single store wherever a cache line allows it.
inline void copy_write_tail(std::byte* to, Bytes from) {
  const size_t size = from.size();
  const size_t in_last_line = (reinterpret_cast<uintptr_t>(to) + size - 1) % 64 + 1;
  const auto copy_with_last_word = [&]<class Word>(Word) {
    using Unaligned [[gnu::aligned(1), gnu::may_alias]] = Word;
    const size_t body = size - sizeof(Word);
    copy_bytes(to, from.data(), body);
    const auto last = load<Word>(from.data() + body);
    if (reinterpret_cast<uintptr_t>(to + body) % sizeof(Word) == 0) {
      __atomic_store_n(reinterpret_cast<Word*>(to + body), last, __ATOMIC_RELEASE);
    } else {
      __atomic_signal_fence(__ATOMIC_RELEASE);
#ifndef __x86_64__
      __atomic_thread_fence(__ATOMIC_RELEASE);
#endif
      *reinterpret_cast<volatile Unaligned*>(to + body) = last;
    }
  };
  const size_t last_line_size = std::min(size, in_last_line);
  if (last_line_size >= 8) return copy_with_last_word(uint64_t{});
  if (last_line_size >= 4) return copy_with_last_word(uint32_t{});
  // The last word straddles two lines, so it goes byte by byte, upwards.
  const size_t body = size - std::min<size_t>(size, 8);
  copy_bytes(to, from.data(), body);
  for (size_t i = body; i < size; ++i) {
    __atomic_store_n(reinterpret_cast<uint8_t*>(to + i), static_cast<uint8_t>(from[i]),
                     __ATOMIC_RELEASE);
  }
}

}  // namespace dapple::soft
