// Memory regions, and what a fork does to them.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <set>
#include <string>

#include "library.h"

// libibverbs exports these two for its drivers, and verbs.h does not declare them.
extern "C" int ibv_dontfork_range(void* base, size_t size);
extern "C" int ibv_dofork_range(void* base, size_t size);

namespace device_model {
namespace {

// Pinning is slow from about here, at some 10 GiB a second.
constexpr size_t large_region_size = 64 << 20;
constexpr size_t pinned_bytes_per_microsecond = 10 << 10;

struct PageRange {
  PageRange(uintptr_t address, size_t length)
      : start{address & -uintptr_t(getpagesize())},
        end{(address + length + getpagesize() - 1) & -uintptr_t(getpagesize())} {}
  PageRange(void* address, size_t length)
      : PageRange{reinterpret_cast<uintptr_t>(address), length} {}
  auto operator<=>(const PageRange&) const = default;

  [[nodiscard]] bool overlaps(const PageRange& other) const {
    return start < other.end && other.start < end;
  }
  [[nodiscard]] bool contains(const PageRange& other) const {
    return start <= other.start && other.end <= end;
  }
  int advise(int advice) const {
    return madvise(reinterpret_cast<void*>(start), end - start, advice);  // NOLINT(*-int-to-ptr)
  }

  uintptr_t start;
  uintptr_t end;
};

/// The state of libibverbs/memory.c, and the regions that a fork can affect.
struct MemoryState {
  std::mutex mutex;
  bool is_fork_initialized = false;
  bool is_too_late = false;
  std::multiset<PageRange> dontfork_ranges;
  std::set<ibv_mr*> regions;
};
MemoryState& memory = *new MemoryState;

bool is_old_kernel() { return std::getenv("DEVICE_MODEL_OLD_KERNEL") != nullptr; }

void simulate_pin_delay(size_t length) {
  if (length < large_region_size) return;
  run_slow_call(std::chrono::microseconds{length / pinned_bytes_per_microsecond}, true);
}

/// Only the first and last page are tried, so that a large region costs no memory.
bool can_pin(void* start, size_t length, bool for_writing) {
  const int advice = for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  // A kernel before 5.14 cannot tell.
  if (PageRange{&device_model_controls, 1}.advise(advice) != 0) return true;
  return PageRange{start, 1}.advise(advice) == 0 &&
         PageRange{static_cast<char*>(start) + length - 1, 1}.advise(advice) == 0;
}

/// An old kernel has made each private mapping without MADV_DONTFORK copy-on-write. The model takes
/// the worst case, in which the parent writes first and so leaves the pinned pages to the child.
void detach_copy_on_write_regions() {
  const std::lock_guard guard{memory.mutex};
  std::ifstream smaps{"/proc/self/smaps"};
  PageRange mapping{nullptr, 0};
  for (std::string line; std::getline(smaps, line);) {
    if (size_t dash = 0; line.find('-') < line.find(' ')) {
      mapping.start = std::stoul(line, &dash, 16);
      mapping.end = std::stoul(line.substr(dash + 1), nullptr, 16);
    }
    if (!line.starts_with("VmFlags:") || line.contains(" dc") || line.contains(" sh")) continue;
    for (ibv_mr* region : memory.regions) {
      if (!mapping.overlaps({region->addr, region->length})) continue;
      const std::lock_guard context_guard{get_context(region).lock};
      get_context(region).commands.call(command::DetachPages{region->handle});
    }
  }
}

[[gnu::constructor]] void register_fork_handler() {
  if (is_old_kernel()) pthread_atfork(nullptr, detach_copy_on_write_regions, nullptr);
}

}  // namespace

void mark_memory_pinned() {
  const std::lock_guard guard{memory.mutex};
  memory.is_too_late = !memory.is_fork_initialized;
}

}  // namespace device_model

using namespace device_model;

int ibv_fork_init() {
  const std::lock_guard guard{memory.mutex};
  memory.is_fork_initialized = !memory.is_too_late;
  return memory.is_too_late ? EINVAL : 0;
}

ibv_fork_status ibv_is_fork_initialized() {
  if (!is_old_kernel()) return IBV_FORK_UNNEEDED;
  return memory.is_fork_initialized ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_dontfork_range(void* base, size_t size) {
  const std::lock_guard guard{memory.mutex};
  if (!memory.is_fork_initialized) return 0;
  const PageRange range{base, size};
  if (std::ranges::none_of(memory.dontfork_ranges,
                           [&](auto& each) { return each.contains(range); })) {
    const size_t huge_page_size = device_model_controls.huge_page_size;
    if (huge_page_size != 0 && (range.start | range.end) % huge_page_size != 0) {
      errno = EINVAL;
      return -1;
    }
    if (range.advise(MADV_DONTFORK) != 0) return -1;
  }
  memory.dontfork_ranges.insert(range);
  return 0;
}

int ibv_dofork_range(void* base, size_t size) {
  const std::lock_guard guard{memory.mutex};
  if (!memory.is_fork_initialized) return 0;
  const PageRange range{base, size};
  require(!memory.dontfork_ranges.extract(range).empty(), "ibv_dofork_range is unbalanced");
  range.advise(MADV_DOFORK);
  for (const PageRange& other : memory.dontfork_ranges) {
    if (other.overlaps(range)) other.advise(MADV_DONTFORK);
  }
  return 0;
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  if (should_fail(__func__)) return fail_with_errno(ENOMEM);
  constexpr int remote_writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  if (length == 0 || ((access & remote_writes) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0)) {
    return fail_with_errno(EINVAL);
  }
  // `ib_access_writable` counts the right to bind windows too.
  if (!can_pin(addr, length, (access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0)) {
    return fail_with_errno(EFAULT);
  }
  if (ibv_dontfork_range(addr, length) != 0) return nullptr;
  simulate_pin_delay(length);
  const Number key = make_key(
      pd, {pd, reinterpret_cast<uintptr_t>(addr), length, static_cast<unsigned>(access), 0});
  auto* region = new ibv_mr{pd->context, pd, addr, length, key, key, key};
  device_model_controls.last_region = addr;
  const std::lock_guard guard{memory.mutex};
  memory.regions.insert(region);
  return region;
}

int ibv_dereg_mr(ibv_mr* mr) {
  const std::unique_ptr<ibv_mr> own{mr};
  {
    const std::lock_guard guard{memory.mutex};
    memory.regions.erase(mr);
  }
  destroy_key(mr->pd, mr->handle);
  simulate_pin_delay(mr->length);
  return ibv_dofork_range(mr->addr, mr->length);
}
