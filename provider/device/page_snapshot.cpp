#include "device/page_snapshot.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "base/bytes.h"
#include "base/file_descriptor.h"
#include "base/memory_map.h"

namespace dapple {
namespace {

std::vector<AddressRange> merge_ranges(std::vector<AddressRange> ranges) {
  std::ranges::sort(ranges, {}, &AddressRange::start);
  std::vector<AddressRange> merged;
  for (const AddressRange& range : ranges) {
    if (merged.empty() || range.start > merged.back().end) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

}  // namespace

std::vector<PageSnapshot::Extent> PageSnapshot::find_private_extents(
    std::vector<AddressRange> ranges) {
  ranges = merge_ranges(std::move(ranges));
  std::vector<Extent> extents;
  for (MemoryMapReader maps; const auto mapping = maps.read_next();) {
    for (auto range = std::ranges::upper_bound(ranges, mapping->start, {}, &AddressRange::end);
         range != ranges.end() && range->start < mapping->end; ++range) {
      const AddressRange part{std::max(range->start, mapping->start),
                              std::min(range->end, mapping->end)};
      if (mapping->is_shared) {
        madvise(memory_at(part.start), part.size(), MADV_DOFORK);
      } else if ((mapping->protection & PROT_READ) != 0) {
        extents.push_back({part, mapping->protection, 0});
      }
    }
  }
  return extents;
}

int PageSnapshot::allocate(std::vector<Extent> extents) {
  if (extents.empty()) return 0;
  const size_t page_size = getpagesize();
  size_t size = (extents.size() * sizeof(Extent) + page_size - 1) / page_size * page_size;
  for (Extent& extent : extents) {
    extent.offset = size;
    size += extent.range.size();
  }
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return errno;
  mapping_size_ = size;
  extents_ = {static_cast<Extent*>(mapping), extents.size()};
  std::ranges::uninitialized_copy(extents, extents_);
  return 0;
}

int PageSnapshot::capture(std::vector<AddressRange> ranges) {
  // Unlike memcpy, this cannot fault if another thread unmaps a range meanwhile.
  const FileDescriptor memory{open("/proc/self/mem", O_RDONLY | O_CLOEXEC)};
  if (!memory) return errno;
  if (const int error = allocate(find_private_extents(std::move(ranges)))) return error;
  for (const Extent& extent : extents_) {
    for (size_t done = 0; done < extent.range.size();) {
      const ssize_t count =
          pread(memory.get(), get_mapping() + extent.offset + done, extent.range.size() - done,
                static_cast<off_t>(extent.range.start + done));
      if (count <= 0) break;
      done += count;
    }
  }
  return 0;
}

bool PageSnapshot::overlaps(const void* address, size_t size) const {
  const auto start = reinterpret_cast<uintptr_t>(address);
  const auto extent = std::ranges::upper_bound(extents_, start, {},
                                               [](const Extent& each) { return each.range.end; });
  return extent != extents_.end() && extent->range.start < start + size;
}

void PageSnapshot::restore() {
  if (extents_.empty()) return;
  for (const auto& [range, protection, offset] : extents_) {
    mremap(get_mapping() + offset, range.size(), range.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
           memory_at(range.start));
    mprotect(memory_at(range.start), range.size(), protection);
  }
  discard();
}

void PageSnapshot::discard() {
  if (!extents_.empty()) munmap(get_mapping(), mapping_size_);
  extents_ = {};
}

}  // namespace dapple
