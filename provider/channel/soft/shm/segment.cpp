#include "channel/soft/shm/segment.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdlib>

#include "base/linux.h"

namespace dapple::shm {
namespace {

/// For kernels without memfd_create. The file is unlinked at once.
FileDescriptor create_unlinked_file() {
  std::array name = std::to_array("/dev/shm/dapple-XXXXXX");
  FileDescriptor file{mkostemp(name.data(), O_CLOEXEC)};
  if (!file || unlink(name.data()) != 0) return {};
  // Without fallocate, the first access to a page would raise SIGBUS if /dev/shm is full.
  return fallocate(file.get(), 0, 0, sizeof(Layout)) == 0 ? std::move(file) : FileDescriptor{};
}

void advise_pages(Buffer range, int advice) {
  const auto start = frame::round_up(reinterpret_cast<uintptr_t>(range.data()), getpagesize());
  const auto end = reinterpret_cast<uintptr_t>(range.data() + range.size()) & -getpagesize();
  if (start < end) madvise(memory_at(start), end - start, advice);
}

bool kernel_has_memfd() { return syscall(SYS_memfd_create, nullptr, 0) == 0 || errno != ENOSYS; }

/// Set if segments are files in /dev/shm, where a freed page might not be allocated again.
std::atomic<bool> uses_dev_shm = false;

}  // namespace

void Unmap::operator()(Layout* layout) const { munmap(layout, sizeof *layout); }

FileDescriptor create_segment() {
  // Growing a file past this limit raises SIGXFSZ.
  rlimit file_size{};
  if (getrlimit(RLIMIT_FSIZE, &file_size) != 0 || file_size.rlim_cur < sizeof(Layout)) {
    errno = EFBIG;
    return {};
  }
  FileDescriptor segment{
      static_cast<int>(syscall(SYS_memfd_create, "dapple", MFD_CLOEXEC | MFD_ALLOW_SEALING))};
  if (!segment && errno == ENOSYS) return create_unlinked_file();
  // With the seals, the file cannot shrink while it is mapped.
  const bool is_created =
      segment && ftruncate(segment.get(), sizeof(Layout)) == 0 &&
      fcntl(segment.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  return is_created ? std::move(segment) : FileDescriptor{};
}

Mapping map_segment(const FileDescriptor& segment) {
  struct stat status{};
  if (fstat(segment.get(), &status) != 0) return {};
  const int seals = fcntl(segment.get(), F_GET_SEALS);
  const bool is_sealed = seals >= 0 && (seals & F_SEAL_SHRINK) != 0;
  if (status.st_size != sizeof(Layout) || (!is_sealed && kernel_has_memfd())) {
    errno = EPROTO;
    return {};
  }
  if (!is_sealed) uses_dev_shm = true;
  void* memory =
      mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, segment.get(), 0);
  if (memory == MAP_FAILED) return {};
  madvise(memory, sizeof(Layout), MADV_DONTFORK);
  // With a huge page, even an idle peer would cost 2 MiB.
  madvise(memory, sizeof(Layout), MADV_NOHUGEPAGE);
  return Mapping{static_cast<Layout*>(memory)};
}

void prefault_pages(Buffer range) { advise_pages(range, MADV_POPULATE_WRITE); }
void discard_pages(Buffer range) {
  advise_pages(range, uses_dev_shm ? MADV_DONTNEED : MADV_REMOVE);
}
void unmap_pages(Buffer range) { advise_pages(range, MADV_DONTNEED); }

}  // namespace dapple::shm
