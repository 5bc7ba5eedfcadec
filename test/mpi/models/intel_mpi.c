// A MODEL of a rank of Intel MPI up to 2018. It is not Intel MPI, and shares no code with it. It
// follows the start-up that the reference manual and public logs describe. The threshold for
// RLIMIT_MEMLOCK is not public, so the model rejects every finite limit.
#include <sys/resource.h>

#include "test/mpi/models/traffic.h"

/// Null means the first adapter that opens.
static const char* get_adapter_name(void) {
  const char* device = strchr(get_variable("I_MPI_DEVICE", ""), ':');
  char* list = getenv("I_MPI_DAPL_PROVIDER_LIST");
  if (list != nullptr) return strtok(list, ",");
  return get_variable("I_MPI_DAPL_PROVIDER", device != nullptr ? device + 1 : nullptr);
}

static DAT_IA_HANDLE start_dapl(void) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) {
    fputs("DAPL startup: RLIMIT_MEMLOCK too small\n", stderr);
    return nullptr;
  }
  dat_library = dlopen(get_variable("I_MPI_DAT_LIBRARY", "libdat2.so.2"), RTLD_NOW);
  return dat_library != nullptr ? open_listed_adapter(get_adapter_name(), max_listed_count)
                                : nullptr;
}

int main(void) {
  const char* fabrics = getenv("I_MPI_FABRICS");
  const bool tries_dapl = fabrics != nullptr
                              ? strstr(fabrics, "dapl") != nullptr
                              : strcmp(get_variable("I_MPI_DEVICE", ""), "sock") != 0;
  DAT_IA_HANDLE ia = tries_dapl ? start_dapl() : nullptr;
  if (ia != nullptr) {
    run_transfer(ia, strcmp(get_variable("PMI_RANK", "0"), "0") != 0, /*uses_read=*/true);
    return 0;
  }
  const char* fallback = get_variable("I_MPI_FALLBACK", fabrics != nullptr ? "0" : "1");
  exit_unless(!tries_dapl || strcmp(fallback, "0") != 0,
              "dapl fabric is not available and fallback fabric is not enabled");
  puts("using tcp");
  return 0;
}
