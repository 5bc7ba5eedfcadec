#include "device/fork_protection.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <map>
#include <mutex>

#include "base/bytes.h"
#include "base/log.h"
#include "base/no_cancel.h"
#include "device/page_snapshot.h"
#include "device/spawn_wrappers.h"
#include "device/verbs_library.h"

// glibc exports its list of open streams, and declares it in no header.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
extern FILE* _IO_list_all;
void _IO_list_lock();
void _IO_list_unlock();
void _IO_list_resetlock();
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace dapple {
namespace {

enum class ForkProtection {
  disabled,
  enabled,
  too_late,  ///< Another user of libibverbs had pinned memory before `ibv_fork_init`.
};
std::atomic<ForkProtection> fork_protection{ForkProtection::disabled};

/// The MADV_DONTFORK pages of each registration, by the registration's address and length.
using ProtectedRanges = std::multimap<std::pair<void*, size_t>, AddressRange>;

/// Its members belong to `mutex`, which stays locked throughout a fork.
struct ForkState {
  std::mutex mutex;
  ProtectedRanges* ranges = nullptr;  ///< Never freed, since a fork may follow the destructors.
  PageSnapshot snapshot;
  FILE* first_stream = nullptr;
};
constinit ForkState fork_state;

/// In the child, glibc resets the lock of every listed stream before any fork handler runs. So the
/// list must start after the last stream that the child lacks until the snapshot is restored.
void unlist_protected_streams() {
  fork_state.first_stream = _IO_list_all;
  constexpr size_t stream_lock_size = 16;
  for (FILE* stream = _IO_list_all; stream != nullptr; stream = stream->_chain) {
    if (fork_state.snapshot.overlaps(stream, sizeof(FILE)) ||
        fork_state.snapshot.overlaps(stream->_lock, stream_lock_size)) {
      _IO_list_all = stream->_chain;
    }
  }
}

void capture_protected_pages() try {
  if (fork_protection == ForkProtection::too_late) {
    return log::warn_once(
        "fork can corrupt registered memory on this kernel, since another library used libibverbs "
        "before Dapple could call ibv_fork_init; set RDMAV_FORK_SAFE=1");
  }
  if (fork_state.ranges == nullptr) return;
  std::vector<AddressRange> ranges;
  for (const auto& [key, range] : *fork_state.ranges) ranges.push_back(range);
  if (const int error = fork_state.snapshot.capture(std::move(ranges))) {
    log::warn("fork: the child gets no copy of the registered memory: {}", get_errno_text(error));
  }
} catch (const std::bad_alloc&) {
  log::warn("fork: the child gets no copy of the registered memory: out of memory");
}

void prepare_fork() {
  const CancelDisableGuard no_cancel;
  fork_state.mutex.lock();
  _IO_list_lock();
  capture_protected_pages();
  unlist_protected_streams();
}

void finish_fork_in_parent() {
  _IO_list_all = fork_state.first_stream;
  _IO_list_unlock();
  fork_state.snapshot.discard();
  fork_state.mutex.unlock();
}

void finish_fork_in_child() {
  fork_state.snapshot.restore();
  _IO_list_all = fork_state.first_stream;
  _IO_list_resetlock();
  fork_state.ranges = nullptr;
  fork_state.mutex.unlock();
}

/// libibverbs rounds a range to base pages, for which madvise fails in a hugetlb mapping. It counts
/// references, so it leaves alone a range that has been marked here at the right page size.
bool protect_range(void* address, size_t length) {
  const std::lock_guard guard{fork_state.mutex};
  if (fork_state.ranges == nullptr) fork_state.ranges = new ProtectedRanges;
  const auto entry = fork_state.ranges->emplace(std::pair{address, length}, AddressRange{});
  const auto start = reinterpret_cast<uintptr_t>(address);
  for (const uintptr_t page_size : std::array<uintptr_t, 3>{
           static_cast<uintptr_t>(getpagesize()), uintptr_t{2} << 20, uintptr_t{1} << 30}) {
    entry->second = {start & -page_size, (start + length + page_size - 1) & -page_size};
    if (ibv_dontfork_range(memory_at(entry->second.start), entry->second.size()) == 0) return true;
    if (errno != EINVAL) break;
  }
  fork_state.ranges->erase(entry);
  return false;
}

void unprotect_range(void* address, size_t length) {
  const std::lock_guard guard{fork_state.mutex};
  if (fork_state.ranges == nullptr) return;
  const auto entry = fork_state.ranges->find({address, length});
  if (entry == fork_state.ranges->end()) return;
  ibv_dofork_range(memory_at(entry->second.start), entry->second.size());
  fork_state.ranges->erase(entry);
}

}  // namespace

void enable_fork_protection() {
  [[maybe_unused]] static const bool once = [] {
    if (kernel_copies_pinned_pages()) return true;
    const int error = ibv_fork_init();
    if (error == ENOMEM ||
        pthread_atfork(prepare_fork, finish_fork_in_parent, finish_fork_in_child) != 0) {
      throw std::bad_alloc{};
    }
    fork_protection = error == 0 ? ForkProtection::enabled : ForkProtection::too_late;
    return true;
  }();
}

ibv_mr* register_program_memory(ibv_pd* domain, void* address, size_t length, int access) {
  if (fork_protection != ForkProtection::disabled) install_spawn_wrappers();
  if (fork_protection != ForkProtection::enabled)
    return ibv_reg_mr(domain, address, length, access);
  if (!protect_range(address, length)) return nullptr;
  if (ibv_mr* region = ibv_reg_mr(domain, address, length, access)) return region;
  const int error = errno;
  unprotect_range(address, length);
  errno = error;
  return nullptr;
}

int deregister_memory(ibv_mr* region) {
  void* const address = region->addr;
  const size_t length = region->length;
  const int error = ibv_dereg_mr(region);
  if (error == 0 && fork_protection == ForkProtection::enabled) unprotect_range(address, length);
  return error;
}

}  // namespace dapple
