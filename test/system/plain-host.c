// plain-host RULE: checks one rule that a provider must follow inside the consumer's process.
// It is a C program that loads libdat2 privately, as a language binding or an MPI plug-in does,
// and opens the entry "dapple".
#include <dat2/udat.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fenv.h>
#include <glob.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define DAT(name) ((__typeof__(&(name)))dlsym(registry, #name))

enum { fd_limit = 1024, qualifier = 4791 };

static void* registry;

static void require(bool condition, const char* text, int line) {
  if (condition) return;
  fprintf(stderr, "line %d: not true: %s\n", line, text);
  exit(1);
}

// A listener makes the provider start everything that it starts lazily.
static DAT_IA_HANDLE open_and_listen(void) {
  DAT_IA_HANDLE ia = nullptr;
  DAT_EVD_HANDLE async = nullptr;
  DAT_EVD_HANDLE requests = nullptr;
  DAT_PSP_HANDLE listener = nullptr;
  REQUIRE(!DAT(dat_ia_openv)("dapple", 8, &async, &ia, 2, 0, DAT_FALSE));
  REQUIRE(!DAT(dat_evd_create)(ia, 8, nullptr, DAT_EVD_CR_FLAG, &requests));
  REQUIRE(!DAT(dat_psp_create)(ia, qualifier, requests, DAT_PSP_CONSUMER_FLAG, &listener));
  return ia;
}

static void close_ia(DAT_IA_HANDLE ia) { REQUIRE(!DAT(dat_ia_close)(ia, DAT_CLOSE_ABRUPT_FLAG)); }

static size_t count_paths(const char* pattern) {
  glob_t paths;
  REQUIRE(!glob(pattern, 0, nullptr, &paths));
  const size_t count = paths.gl_pathc;
  globfree(&paths);
  return count;
}

static unsigned long long read_signal_set(const char* status_path, const char* format) {
  FILE* status = fopen(status_path, "re");
  REQUIRE(status);
  unsigned long long set = 0;
  bool found = false;
  for (char line[256]; !found && fgets(line, sizeof line, status);) {
    found = sscanf(line, format, &set) == 1;
  }
  fclose(status);
  REQUIRE(found);
  return set;
}

static void check_no_leaks(void) {
  const size_t descriptors = count_paths("/proc/self/fd/*");
  for (int round = 0; round < 3; ++round) {
    DAT_IA_HANDLE ia = open_and_listen();
    REQUIRE(count_paths("/proc/self/task/*") > 1);
    close_ia(ia);
    // A joined thread stays listed for a moment.
    for (int wait = 0; wait < 2000 && count_paths("/proc/self/task/*") > 1; ++wait) usleep(10000);
    REQUIRE(count_paths("/proc/self/task/*") == 1);
    REQUIRE(count_paths("/proc/self/fd/*") == descriptors);
  }
}

static void check_signal_state(void) {
  // The C library keeps two signals for its threads, and nothing can block KILL and STOP.
  const unsigned long long reserved_signals =
      3ULL << 31 | 1ULL << (SIGKILL - 1) | 1ULL << (SIGSTOP - 1);
  const char* own = "/proc/self/status";
  const unsigned long long ignored = read_signal_set(own, "SigIgn: %llx") | reserved_signals;
  const unsigned long long blocked = read_signal_set(own, "SigBlk: %llx");
  DAT_IA_HANDLE ia = open_and_listen();
  REQUIRE((read_signal_set(own, "SigCgt: %llx") & ~reserved_signals) == 0);
  REQUIRE((read_signal_set(own, "SigIgn: %llx") | reserved_signals) == ignored);
  REQUIRE(read_signal_set(own, "SigBlk: %llx") == blocked);

  usleep(100000);  // A new thread starts with everything blocked, whatever its mask will be.
  glob_t threads;
  REQUIRE(!glob("/proc/self/task/*/status", 0, nullptr, &threads));
  size_t unblocked_thread_count = 0;
  for (size_t i = 0; i < threads.gl_pathc; ++i) {
    unblocked_thread_count +=
        (read_signal_set(threads.gl_pathv[i], "SigBlk: %llx") | reserved_signals) != ~0ULL;
  }
  REQUIRE(threads.gl_pathc > 1 && unblocked_thread_count == 1);
  globfree(&threads);
  close_ia(ia);
}

static void check_close_on_exec(void) {
  for (int fd = 0; fd < fd_limit; ++fd) fcntl(fd, F_SETFD, FD_CLOEXEC);
  DAT_IA_HANDLE ia = open_and_listen();
  for (int fd = 0; fd < fd_limit; ++fd) REQUIRE(fcntl(fd, F_GETFD) != 0);
  close_ia(ia);
}

static void check_fork(void) {
  DAT_IA_HANDLE ia = open_and_listen();
  const pid_t child = fork();
  if (child == 0) exit(0);
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  close_ia(ia);
  close_ia(open_and_listen());
}

static DAT_EVENT wait_for_event(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER expected_number) {
  DAT_EVENT event;
  DAT_COUNT remaining_count = 0;
  REQUIRE(!DAT(dat_evd_wait)(evd, 20'000'000, 1, &event, &remaining_count));
  REQUIRE(event.event_number == expected_number);
  return event;
}

// Connects two endpoints of `ia`, and writes 16 MiB from one to the other.
static void stream_to_self(DAT_IA_HANDLE ia, DAT_CONN_QUAL port) {
  static char memory[2][1 << 18];
  DAT_IA_ATTR attributes;
  DAT_PZ_HANDLE pz = nullptr;
  DAT_EVD_HANDLE evd = nullptr;
  DAT_PSP_HANDLE listener = nullptr;
  DAT_EP_HANDLE endpoints[2] = {};
  REQUIRE(!DAT(dat_ia_query)(ia, nullptr, DAT_IA_FIELD_ALL, &attributes, 0, nullptr));
  REQUIRE(!DAT(dat_pz_create)(ia, &pz));
  REQUIRE(!DAT(dat_evd_create)(ia, 8, nullptr, DAT_EVD_DEFAULT_FLAG, &evd));
  REQUIRE(!DAT(dat_psp_create)(ia, port, evd, DAT_PSP_CONSUMER_FLAG, &listener));
  for (int i = 0; i < 2; ++i)
    REQUIRE(!DAT(dat_ep_create)(ia, pz, evd, evd, evd, nullptr, &endpoints[i]));
  REQUIRE(!DAT(dat_ep_connect)(endpoints[0], attributes.ia_address_ptr, port, DAT_TIMEOUT_INFINITE,
                               0, nullptr, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
  const DAT_EVENT request = wait_for_event(evd, DAT_CONNECTION_REQUEST_EVENT);
  REQUIRE(!DAT(dat_cr_accept)(request.event_data.cr_arrival_event_data.cr_handle, endpoints[1], 0,
                              nullptr));
  for (int i = 0; i < 2; ++i) wait_for_event(evd, DAT_CONNECTION_EVENT_ESTABLISHED);

  DAT_LMR_HANDLE lmr = nullptr;
  DAT_LMR_TRIPLET source = {(uintptr_t)memory[0], sizeof memory[0], 0};
  DAT_RMR_TRIPLET target = {(uintptr_t)memory[1], sizeof memory[1], 0};
  REQUIRE(!DAT(dat_lmr_create)(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = memory},
                               sizeof memory, pz, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &lmr,
                               &source.lmr_context, &target.rmr_context, nullptr, nullptr));
  for (int i = 0; i < 64; ++i) {
    REQUIRE(!DAT(dat_ep_post_rdma_write)(endpoints[0], 1, &source, (DAT_DTO_COOKIE){}, &target,
                                         DAT_COMPLETION_DEFAULT_FLAG));
    const DAT_EVENT completion = wait_for_event(evd, DAT_DTO_COMPLETION_EVENT);
    REQUIRE(completion.event_data.dto_completion_event_data.status == DAT_DTO_SUCCESS);
  }
}

// The provider's threads inherit the traps, so an inexact result on any thread raises SIGFPE.
static void check_fp_environment(void) {
  REQUIRE(!fesetround(FE_UPWARD) && !feclearexcept(FE_ALL_EXCEPT));
  // This fails on processors that cannot trap. The exception flags are still checked there.
  feenableexcept(FE_ALL_EXCEPT);
  const int enabled_traps = fegetexcept();
  DAT_IA_HANDLE ia = open_and_listen();
  stream_to_self(ia, qualifier + 1);
  close_ia(ia);
  REQUIRE(fetestexcept(FE_ALL_EXCEPT) == 0);
  REQUIRE(fegetround() == FE_UPWARD && fegetexcept() == enabled_traps);
}

int main(int argc, char** argv) {
  static const struct {
    const char* name;
    void (*check)(void);
  } rules[] = {{"leaves-nothing", check_no_leaks},
               {"leaves-signals", check_signal_state},
               {"closes-on-exec", check_close_on_exec},
               {"survives-fork", check_fork},
               {"preserves-fp-environment", check_fp_environment}};

  registry = dlopen("libdat2.so.2", RTLD_NOW | RTLD_LOCAL);
  REQUIRE(registry && argc == 2);
  for (size_t i = 0; i < sizeof rules / sizeof *rules; ++i) {
    if (strcmp(argv[1], rules[i].name) != 0) continue;
    rules[i].check();
    return 0;
  }
  fprintf(stderr, "plain-host: no rule %s\n", argv[1]);
  return 2;
}
