// All pages of a mapping have the same permissions, and those that lie past the end of its file
// come last. So the last page of each mapping in a range represents the rest. Reading
// /proc/self/maps takes milliseconds in a process with thousands of mappings, so the common case is
// decided by a few system calls, which Linux 3.10 has too.
#include "objects/page_access.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>

#include "base/bytes.h"
#include "base/memory_map.h"

namespace dapple {
namespace {

// An RDMA device takes longer to pin this much than the kernel takes to list 10,000 mappings.
constexpr uint64_t huge_range_size = 64 << 20;

/// Whole pages, from the one at `first` to the one at `last`.
struct PageRange {
  uint64_t first;
  uint64_t last;
};

uint64_t get_page_size() { return getpagesize(); }

bool is_resident(uint64_t page) {
  unsigned char state = 0;
  return mincore(memory_at(page), 1, &state) == 0 && (state & 1) != 0;
}

/// The kernel reads a word to compare it, and moves no waiters.
bool can_read(uint64_t page) {
  uint32_t other = 0;
  return syscall(SYS_futex, page, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, &other, 0) >= 0 ||
         errno != EFAULT;
}

/// The kernel ORs zero into a word atomically, which loses no write of another thread. The private
/// form of the call loops for ever on a read-only page before Linux 3.15. This form may fail for a
/// driver's pages although they can be written.
bool can_write(uint64_t page) {
  uint32_t other = 0;
  // A thread that waits on the word is woken needlessly only if the word has this unusual value.
  constexpr int unlikely_value = 0x5A3;
  constexpr int operation = FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, unlikely_value);
  return syscall(SYS_futex, &other, FUTEX_WAKE_OP, 0, 0, page, operation) >= 0 || errno != EFAULT;
}

/// Whether the pages lie in one mapping. The page behind them must be mapped: growing them in place
/// with mremap then always fails, with EFAULT if they cross the end of a mapping.
bool is_one_mapping(PageRange range) {
  const uint64_t length = range.last - range.first + get_page_size();
  return syscall(SYS_mremap, range.first, length, length + get_page_size(), 0) != -1 ||
         errno != EFAULT;
}

/// Whether `probe` passes for the last page of each mapping in a range that has a mapped page
/// behind it.
bool passes_in_each_mapping(PageRange range, bool (*probe)(uint64_t page)) {
  if (range.first == range.last || is_one_mapping(range)) return probe(range.last);
  const uint64_t middle =
      range.first + (range.last - range.first) / get_page_size() / 2 * get_page_size();
  return passes_in_each_mapping({range.first, middle}, probe) &&
         passes_in_each_mapping({middle + get_page_size(), range.last}, probe);
}

bool passes_everywhere(PageRange range, bool (*probe)(uint64_t page)) {
  return probe(range.last) &&
         (range.first == range.last ||
          passes_in_each_mapping({range.first, range.last - get_page_size()}, probe));
}

/// Checks against /proc/self/maps. Empty if that cannot be read.
std::optional<PageFault> check_listed_mappings(PageRange range, bool writing) {
  for (MemoryMapReader maps; const auto mapping = maps.read_next();) {
    if (mapping->end <= range.first) continue;
    if ((mapping->protection & (PROT_READ | PROT_WRITE)) == 0) return PageFault::unreadable;
    if (writing && (mapping->protection & PROT_WRITE) == 0) return PageFault::read_only;
    if (mapping->has_file && !can_read(std::min(mapping->end - get_page_size(), range.last))) {
      return PageFault::past_end_of_file;
    }
    if (mapping->end > range.last) return PageFault::none;
  }
  return std::nullopt;
}

}  // namespace

PageFault check_pages(uint64_t address, uint64_t length, bool writing) {
  const uint64_t page_mask = ~(get_page_size() - 1);
  const PageRange range{address & page_mask, (address + length - 1) & page_mask};
  // With MS_ASYNC, msync only checks for unmapped pages.
  if (address == 0 ||
      (msync(memory_at(range.first), address + length - range.first, MS_ASYNC) != 0 &&
       errno == ENOMEM)) {
    return PageFault::unmapped;
  }
  const auto probe = writing ? can_write : can_read;
  const bool sparse = length >= huge_range_size && !is_resident(range.last);
  if (!sparse && passes_everywhere(range, probe)) return PageFault::none;
  if (const auto listed = check_listed_mappings(range, writing)) return *listed;
  if (!passes_everywhere(range, can_read)) return PageFault::unreadable;
  return passes_everywhere(range, probe) ? PageFault::none : PageFault::read_only;
}

std::string_view describe(PageFault fault) {
  switch (fault) {
    case PageFault::none:
      break;
    case PageFault::unmapped:
      return "they are not all mapped";
    case PageFault::unreadable:
      return "some of them cannot be read";
    case PageFault::read_only:
      return "some of them are read-only; request no write privilege";
    case PageFault::past_end_of_file:
      return "some of them lie past the end of the file that is mapped there, or its file system "
             "is full";
  }
  return "they can be used";
}

}  // namespace dapple
