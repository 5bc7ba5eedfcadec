// Two connected processes, of which one ends without disconnecting. Its argument says how: `exit`,
// `close`, `fail` or `kill`. The other has no argument, and waits for the connection to break.
#include <signal.h>

#include "test/mpi/models/traffic.h"

int main(int argc, char** argv) {
  dat_library = dlopen("libdat2.so.2", RTLD_NOW | RTLD_GLOBAL);
  exit_unless(dat_library != nullptr, "libdat2.so.2 is missing");
  DAT_IA_HANDLE ia = open_listed_adapter(nullptr, 1);
  DAT_PZ_HANDLE pz = nullptr;
  DAT_EVD_HANDLE completions = nullptr;
  DAT_EVD_HANDLE connections = nullptr;
  DAT_EP_HANDLE ep = nullptr;
  const DAT_DTO_COOKIE cookie = {};
  CALL(dat_pz_create, ia, &pz);
  CALL(dat_evd_create, ia, 8, nullptr, DAT_EVD_DTO_FLAG, &completions);
  CALL(dat_evd_create, ia, 8, nullptr, DAT_EVD_CONNECTION_FLAG, &connections);
  CALL(dat_ep_create, ia, pz, completions, completions, connections, nullptr, &ep);
  if (argc == 1) {
    CALL(dat_ep_post_recv, ep, 0, nullptr, cookie, DAT_COMPLETION_DEFAULT_FLAG);
    accept_peer(ia, ep, (DAT_RMR_TRIPLET){});
    wait_for_event(connections, DAT_CONNECTION_EVENT_ESTABLISHED);
    wait_for_event(connections, DAT_CONNECTION_EVENT_BROKEN);
    return 0;
  }

  connect_to_peer(ep);
  wait_for_event(connections, DAT_CONNECTION_EVENT_ESTABLISHED);
  CALL(dat_ep_post_send, ep, 0, nullptr, cookie, DAT_COMPLETION_DEFAULT_FLAG);
  wait_for_event(completions, DAT_DTO_COMPLETION_EVENT);
  if (strcmp(argv[1], "kill") == 0) raise(SIGKILL);
  if (strcmp(argv[1], "close") == 0) {
    // Open MPI's MPI_Finalize makes this call, and the program may then skip the exit handlers.
    exit_unless(DAT(dat_ia_close)(ia, DAT_CLOSE_GRACEFUL_FLAG) != DAT_SUCCESS, "the IA has closed");
    _exit(0);
  }
  return strcmp(argv[1], "fail") == 0;
}
