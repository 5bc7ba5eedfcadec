// A MODEL of a rank of HP-MPI or Platform MPI. It is not that product, and shares no code with it.
// It follows the start-up in the HP-MPI User's Guide, on a host that has no RDMA kernel module.
// test/suites/stacks.sh has the model of its mpirun.
#include "test/mpi/models/traffic.h"

int main(void) {
  const char* order = get_variable("MPI_IC_ORDER", "ibv:vapi:udapl:psm:mx:gm:elan:tcp");
  const bool is_required = strstr(order, "UDAPL") != nullptr;
  // Without this variable, detection needs the kernel module.
  if (getenv("MPI_HASIC_UDAPL") != nullptr && (is_required || strstr(order, "udapl") != nullptr)) {
    dat_library = dlopen("libdat2.so", RTLD_NOW | RTLD_GLOBAL);
  }
  if (dat_library == nullptr) {
    exit_unless(!is_required, "the interconnect UDAPL is not available");
    puts("using tcp");
    return 0;
  }
  DAT_IA_HANDLE ia = open_listed_adapter(nullptr, /*max_count=*/10);
  exit_unless(ia != nullptr, "no uDAPL adapter opens");
  run_transfer(ia, strcmp(get_variable("MPI_RANKID", "0"), "0") != 0, /*uses_read=*/false);
  return 0;
}
