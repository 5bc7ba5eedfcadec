// Preloaded, fails a chosen call that the provider makes, and tracks the provider's allocations.
#include "fail-nth.h"

#include <errno.h>
#include <ifaddrs.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <time.h>

#include "test/vm/interpose.h"

void* __libc_malloc(size_t size);
void __libc_free(void* block);

static atomic_long countdown, failure_duration_ms, failing_until;
static atomic_bool failing_verbs;
static _Atomic(const char*) first_failed;

static pthread_mutex_t allocations_mutex = PTHREAD_MUTEX_INITIALIZER;
static void* allocations[1 << 14];
static long allocation_count;

static bool is_provider(void* code) {
  struct dl_find_object found;
  return _dl_find_object(code, &found) == 0 && strstr(found.dlfo_link_map->l_name, "/libdapple.so");
}

static long get_time_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool should_fail(void* caller, const char* name, int error) {
  if ((strncmp(name, "ibv_", 4) == 0) != failing_verbs || !is_provider(caller)) return false;
  if (--countdown == 0) {
    failing_until = get_time_ms() + failure_duration_ms;
    first_failed = name;
  } else if (get_time_ms() >= failing_until) {
    return false;
  }
  errno = error;
  return true;
}

static void* track_allocation(void* caller, void* allocation) {
  if (!allocation || !is_provider(caller)) return allocation;
  pthread_mutex_lock(&allocations_mutex);
  if (allocation_count == sizeof allocations / sizeof *allocations) abort();
  allocations[allocation_count++] = allocation;
  pthread_mutex_unlock(&allocations_mutex);
  return allocation;
}

// A verbs object passes through here too, when its library frees it.
void free(void* ptr) {
  pthread_mutex_lock(&allocations_mutex);
  for (long i = allocation_count - 1; i >= 0; --i) {
    if (allocations[i] != ptr) continue;
    allocations[i] = allocations[--allocation_count];
    break;
  }
  pthread_mutex_unlock(&allocations_mutex);
  __libc_free(ptr);
}

#define CALLER __builtin_return_address(0)

// The provider's operator new is linked into it, and calls this.
void* malloc(size_t size) {
  if (failing_verbs) return __libc_malloc(size);
  return should_fail(CALLER, "malloc", ENOMEM) ? nullptr
                                               : track_allocation(CALLER, __libc_malloc(size));
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAILING(type, name, error, failure, parameters, arguments)             \
  type name parameters {                                                       \
    return should_fail(CALLER, #name, error) ? failure : NEXT(name) arguments; \
  }
#define FAILING_AND_TRACKED(type, name, parameters, arguments)                                  \
  type(name) parameters {                                                                       \
    return should_fail(CALLER, #name, ENOMEM) ? nullptr                                         \
                                              : track_allocation(CALLER, NEXT(name) arguments); \
  }
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
FAILING(int, socket, EMFILE, -1, (int family, int type, int protocol), (family, type, protocol))
FAILING(int, accept4, EMFILE, -1, (int fd, __SOCKADDR_ARG from, socklen_t* size, int flags),
        (fd, from, size, flags))
FAILING(int, epoll_create1, EMFILE, -1, (int flags), (flags))
FAILING(int, eventfd, EMFILE, -1, (unsigned count, int flags), (count, flags))
FAILING(int, timerfd_create, EMFILE, -1, (int clock, int flags), (clock, flags))
FAILING(int, memfd_create, EMFILE, -1, (const char* name, unsigned flags), (name, flags))
FAILING(int, getifaddrs, EMFILE, -1, (struct ifaddrs** list), (list))
FAILING(void*, mmap, ENOMEM, MAP_FAILED, (void* at, size_t size, int use, int flags, int fd, off_t from),
        (at, size, use, flags, fd, from))
FAILING(int, pthread_create, EAGAIN, EAGAIN,
        (pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*), void* argument),
        (thread, attributes, run, argument))

#undef ibv_reg_mr
FAILING(struct ibv_device**, ibv_get_device_list, ENOMEM, nullptr, (int* count), (count))
FAILING(struct ibv_context*, ibv_open_device, ENOMEM, nullptr, (struct ibv_device* device), (device))
FAILING(int, ibv_modify_qp, ENOMEM, ENOMEM, (struct ibv_qp* qp, struct ibv_qp_attr* attr, int mask),
        (qp, attr, mask))
FAILING_AND_TRACKED(struct ibv_pd*, ibv_alloc_pd, (struct ibv_context* context), (context))
FAILING_AND_TRACKED(struct ibv_comp_channel*, ibv_create_comp_channel, (struct ibv_context* context), (context))
FAILING_AND_TRACKED(struct ibv_cq*, ibv_create_cq,
       (struct ibv_context* context, int size, void* own, struct ibv_comp_channel* channel, int vector),
       (context, size, own, channel, vector))
FAILING_AND_TRACKED(struct ibv_qp*, ibv_create_qp, (struct ibv_pd* pd, struct ibv_qp_init_attr* attr), (pd, attr))
FAILING_AND_TRACKED(struct ibv_srq*, ibv_create_srq, (struct ibv_pd* pd, struct ibv_srq_init_attr* attr), (pd, attr))
FAILING_AND_TRACKED(struct ibv_ah*, ibv_create_ah, (struct ibv_pd* pd, struct ibv_ah_attr* attr), (pd, attr))
FAILING_AND_TRACKED(struct ibv_mr*, ibv_reg_mr, (struct ibv_pd* pd, void* at, size_t size, int access),
       (pd, at, size, access))
FAILING_AND_TRACKED(struct ibv_mr*, ibv_reg_mr_iova2,
       (struct ibv_pd* pd, void* at, size_t size, uint64_t iova, unsigned access),
       (pd, at, size, iova, access))
// clang-format on

int epoll_ctl(int epfd, int op, int fd, struct epoll_event* event) {
  if (op == EPOLL_CTL_ADD && should_fail(CALLER, "epoll_ctl", ENOSPC)) return -1;
  return NEXT(epoll_ctl)(epfd, op, fd, event);
}

static void arm(long nth, long duration_ms, bool verbs) {
  first_failed = nullptr;
  failing_until = 0;
  failing_verbs = verbs;
  failure_duration_ms = duration_ms;
  countdown = nth;
}

static const char* get_first_failed_call(void) { return first_failed; }
static long get_allocation_count(void) { return allocation_count; }

const struct FailNth fail_nth = {arm, get_first_failed_call, get_allocation_count};
