// A MODEL of how Open MPI 1.6 reacts to failures of its udapl BTL, for hosts that lack the real
// stack. Link it with -rdynamic. With the argument "connect", it connects to an unused qualifier.
#include "test/mpi/models/traffic.h"

// NOLINTBEGIN(readability-identifier-naming): these are Open MPI's names.
int ompi_mpi_comm_world;
int MPI_Init(void);

int MPI_Comm_call_errhandler(void* communicator, int) {
  exit_unless(communicator != &ompi_mpi_comm_world, "MPI_ERRORS_ARE_FATAL");
  return 0;
}
// NOLINTEND(readability-identifier-naming)

static DAT_IA_HANDLE ia;

int MPI_Init(void) {
  dat_library = dlopen("libdat2.so.2", RTLD_NOW);
  // The real stack also reads this parameter from files, which Dapple does not see.
  ia = open_listed_adapter(getenv("MODEL_IF_INCLUDE"), /*max_count=*/8);
  if (ia != nullptr && getenv("MODEL_LISTEN_FAILS") != nullptr) {
    CALL(dat_ia_close, ia, DAT_CLOSE_ABRUPT_FLAG);
    ia = nullptr;
  }
  exit_unless(getenv("OMPI_MCA_dpm") == nullptr, "a requested component was not found");
  return 0;
}

static void connect_and_ignore_failure(void) {
  DAT_PZ_HANDLE pz = nullptr;
  DAT_EVD_HANDLE evd = nullptr;
  DAT_EP_HANDLE ep = nullptr;
  DAT_IA_ATTR attributes;
  CALL(dat_pz_create, ia, &pz);
  CALL(dat_evd_create, ia, 8, nullptr, DAT_EVD_CONNECTION_FLAG, &evd);
  CALL(dat_ep_create, ia, pz, nullptr, nullptr, evd, nullptr, &ep);
  CALL(dat_ia_query, ia, nullptr, DAT_IA_FIELD_ALL, &attributes, 0, nullptr);
  DAT(dat_ep_connect)(ep, attributes.ia_address_ptr, 4000, timeout_us, 0, nullptr,
                      DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG);
  DAT_EVENT event;
  for (int i = 0; i < 2000; ++i) {
    DAT(dat_evd_dequeue)(evd, &event);
    usleep(10000);
  }
}

int main(int argc, char**) {
  MPI_Init();
  if (argc > 1) connect_and_ignore_failure();
  puts(ia != nullptr ? "using udapl" : "using tcp");
  return 0;
}
