// Prints the time of a call into a shared library, to show what a loader setting costs.
// Built with -shared, it is an empty module for LD_AUDIT.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

unsigned la_version(unsigned version) { return version; }

static double get_cpu_time_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return 1e9 * (double)now.tv_sec + (double)now.tv_nsec;
}

int main(void) {
  enum { call_count = 2000000, run_count = 9 };
  double min_ns = 1e9;
  for (int run = 0; run < run_count; ++run) {
    const double start_ns = get_cpu_time_ns();
    unsigned seed = 1;
    for (int i = 0; i < call_count; ++i) rand_r(&seed);
    const double ns = (get_cpu_time_ns() - start_ns) / call_count;
    if (ns < min_ns) min_ns = ns;
  }
  printf("%.1f ns\n", min_ns);
  return 0;
}
