// Intel MPI up to 2018 rejects DAPL if RLIMIT_MEMLOCK is small, and an ordinary user cannot raise
// the hard limit. Dapple locks no memory without an RDMA device, and checks the limit itself with
// one. So the object that contains Intel MPI's error message is told that there is no limit.
#include <link.h>
#include <string.h>
#include <sys/resource.h>

static const char intel_mpi_message[] = "RLIMIT_MEMLOCK too small";

enum MatchResult { other_object, caller_is_intel_mpi, caller_is_other };

static int match_caller(struct dl_phdr_info* object, size_t, void* return_address) {
  const ElfW(Phdr)* const end = object->dlpi_phdr + object->dlpi_phnum;
  const ElfW(Addr) offset = (ElfW(Addr))return_address - object->dlpi_addr;
  const ElfW(Phdr)* segment = object->dlpi_phdr;
  while (segment != end &&
         (segment->p_type != PT_LOAD || offset - segment->p_vaddr >= segment->p_memsz)) {
    ++segment;
  }
  if (segment == end) return other_object;
  for (segment = object->dlpi_phdr; segment != end; ++segment) {
    if (segment->p_type != PT_LOAD || (segment->p_flags & (PF_R | PF_W)) != PF_R) continue;
    const char* const bytes = (const char*)(object->dlpi_addr + segment->p_vaddr);
    if (memmem(bytes, segment->p_filesz, intel_mpi_message, sizeof intel_mpi_message - 1)) {
      return caller_is_intel_mpi;
    }
  }
  return caller_is_other;
}

// It calls prlimit, since allocators call getrlimit before dlsym can be used.
int getrlimit(__rlimit_resource_t resource, struct rlimit* rlimits) {
  const int result = prlimit(0, resource, nullptr, rlimits);
  if (result == 0 && resource == RLIMIT_MEMLOCK &&
      dl_iterate_phdr(match_caller, __builtin_return_address(0)) == caller_is_intel_mpi) {
    *rlimits = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
  }
  return result;
}

[[gnu::alias("getrlimit")]] int getrlimit64(__rlimit_resource_t resource, struct rlimit64* rlimits);
