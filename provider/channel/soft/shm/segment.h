#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "base/file_descriptor.h"
#include "channel/soft/shm/ack_table.h"
#include "channel/soft/shm/ring.h"

namespace dapple::shm {

/// The control words of one ring. They are 128 bytes apart, because processors prefetch cache lines
/// in pairs.
struct RingControl {
  alignas(128) std::atomic<uint64_t> consumed;
  /// The ring's reader sets this to request a doorbell. The writer clears it and sends one.
  alignas(128) std::atomic<uint32_t> doorbell_armed;
  /// A ring's pages count against both processes, so it is large only while both are set.
  std::atomic<uint32_t> large_ring_requested;
  std::atomic<uint32_t> large_ring_granted;
  /// Written by the ring's writer.
  alignas(128) AckTable::Slots acks;
};

/// The memory that two IAs share. Ring 0 is written by the side that created it.
struct Layout {
  alignas(4096) std::array<RingControl, 2> control;
  alignas(4096) std::array<std::array<std::byte, ring_size>, 2> rings;
};
static_assert(sizeof(Layout) == 4096 + 2 * ring_size && std::atomic<uint64_t>::is_always_lock_free);

struct Unmap {
  void operator()(Layout* layout) const;
};
using Mapping = std::unique_ptr<Layout, Unmap>;

/// Creates an anonymous file for a Layout, which is freed when its last user exits. Empty on
/// failure, with errno set.
FileDescriptor create_segment();

/// Maps a segment, after checking its size and seals. Null on failure, with errno set.
Mapping map_segment(const FileDescriptor& segment);

/// Populates the whole pages in a range of a segment, on Linux 5.14 and later.
void prefault_pages(Buffer range);
/// Frees the whole pages in a range of a segment, which then read as zeros in both processes.
void discard_pages(Buffer range);
/// Removes those pages from this process's resident set. They keep their contents.
void unmap_pages(Buffer range);

}  // namespace dapple::shm
