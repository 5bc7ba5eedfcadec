#include "bench/virtual-clock.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Each read takes time, so that a loop that waits for the clock ends.
static const int64_t clock_read_nanoseconds = 25, nanoseconds_per_second = 1'000'000'000;
static _Atomic int64_t virtual_nanoseconds = 1'000'000'000'000;

_Thread_local long clock_read_count;

void advance_clock(int64_t nanoseconds) { virtual_nanoseconds += nanoseconds; }

int clock_gettime(clockid_t clock_id, struct timespec* tp) {
  if (clock_id != CLOCK_MONOTONIC) return (int)syscall(SYS_clock_gettime, clock_id, tp);
  ++clock_read_count;
  const int64_t now = virtual_nanoseconds += clock_read_nanoseconds;
  *tp = (struct timespec){now / nanoseconds_per_second, now % nanoseconds_per_second};
  return 0;
}

// Timeouts never expire. The progress thread therefore stays in standby, and the caller keeps the
// lock's bias, as beside a caller that polls at full speed.
int ppoll(struct pollfd* fds, nfds_t nfds, [[maybe_unused]] const struct timespec* timeout,
          const sigset_t* ss) {
  return (int)syscall(SYS_ppoll, fds, nfds, nullptr, ss, NSIG / 8);
}
