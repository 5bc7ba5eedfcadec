#include "base/file_descriptor.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>

#include "base/no_cancel.h"

namespace dapple {
namespace {

// This is the kernel's default for fs.nr_open. A forked child keeps any descriptor above it.
constexpr int max_tracked_fd_count = 1 << 20;
// A bitmap of the owned descriptors. It is lock-free, because a forked child may take no lock.
std::array<std::atomic<uint64_t>, max_tracked_fd_count / 64> owned_fds;

void close_owned_fds() {
  for (size_t word = 0; word < owned_fds.size(); ++word) {
    if (owned_fds[word] == 0) continue;
    for (uint64_t bits = owned_fds[word].exchange(0); bits != 0; bits &= bits - 1) {
      syscall(SYS_close, word * 64 + std::countr_zero(bits));
    }
  }
}

uint64_t get_fd_bit(int fd) { return uint64_t{1} << (fd % 64); }

}  // namespace

FileDescriptor::FileDescriptor(int fd) : fd_{fd} {
  if (fd < 0 || fd >= max_tracked_fd_count) return;
  [[maybe_unused]] static const int atfork_result =
      pthread_atfork(nullptr, nullptr, close_owned_fds);
  owned_fds[fd / 64] |= get_fd_bit(fd);
}

FileDescriptor::~FileDescriptor() {
  if (fd_ < 0) return;
  if (fd_ < max_tracked_fd_count) owned_fds[fd_ / 64] &= ~get_fd_bit(fd_);
  const int error = errno;
  const CancelDisableGuard no_cancel;
  close(fd_);
  errno = error;
}

bool FileDescriptor::is_within_fd_budget() const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return fd_ >= 0 && static_cast<rlim_t>(fd_) < limit.rlim_cur - limit.rlim_cur / 4;
}

std::unexpected<Error> make_system_error(std::string_view resource_name) {
  const int error = errno;
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE, "cannot create {}: {}{}",
              resource_name, get_errno_text(error), error == EMFILE ? "; raise `ulimit -n`" : "");
}

void raise_event(const FileDescriptor& event) {
  const uint64_t one = 1;
  syscall(SYS_write, event.get(), &one, sizeof one);
}

void clear_event(const FileDescriptor& event) {
  uint64_t count = 0;
  syscall(SYS_read, event.get(), &count, sizeof count);
}

}  // namespace dapple
