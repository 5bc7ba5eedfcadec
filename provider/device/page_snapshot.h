#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace dapple {

/// The addresses from `start` up to, but not including, `end`.
struct AddressRange {
  [[nodiscard]] size_t size() const { return end - start; }

  uintptr_t start;
  uintptr_t end;
};

/// A copy of MADV_DONTFORK pages, which a forked child inherits and moves to their addresses.
///
/// It lives in one mapping of its own, so `restore` needs neither the heap nor any copied page.
/// It has no destructor: each `capture` is followed by `discard` or `restore`.
class PageSnapshot {
 public:
  /// Copies the private, readable pages in `ranges`, which are page-aligned and may overlap or be
  /// partly unmapped. A shared mapping is never copy-on-write, so it is marked MADV_DOFORK instead.
  /// The heap does not change after the copy. Returns an errno. Throws std::bad_alloc.
  int capture(std::vector<AddressRange> ranges);
  /// Whether any of the `size` bytes at `address` is in the snapshot.
  [[nodiscard]] bool overlaps(const void* address, size_t size) const;
  /// Moves the copies to their original addresses, and empties the snapshot.
  void restore();
  void discard();

 private:
  struct Extent {
    AddressRange range;
    int protection;
    size_t offset;  ///< Of the copy in the snapshot's mapping.
  };

  static std::vector<Extent> find_private_extents(std::vector<AddressRange> ranges);
  int allocate(std::vector<Extent> extents);
  [[nodiscard]] std::byte* get_mapping() const {
    return reinterpret_cast<std::byte*>(extents_.data());
  }

  std::span<Extent> extents_;  ///< Sorted by address, at the start of the mapping.
  size_t mapping_size_ = 0;
};

}  // namespace dapple
