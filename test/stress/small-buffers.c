// Preloaded, caps socket buffers as the default net.core.rmem_max and wmem_max do. A network
// namespace cannot lower those for itself.
#include <stdio.h>
#include <sys/socket.h>

#include "test/vm/interpose.h"

int setsockopt(int fd, int level, int optname, const void* optval, socklen_t optlen) {
  static const int default_limit = 212992;
  if (level == SOL_SOCKET && (optname == SO_RCVBUF || optname == SO_SNDBUF) &&
      *(const int*)optval > default_limit) {
    optval = &default_limit;
    fputs("capped a socket buffer\n", stderr);
  }
  return NEXT(setsockopt)(fd, level, optname, optval, optlen);
}
