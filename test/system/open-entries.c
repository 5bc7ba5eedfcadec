// open-entries NAME...: opens and closes each registry entry, prints "NAME: TYPE SUBTYPE", and
// fails if a descriptor is left open. libdat2 is loaded privately and never linked.
//
// With CONNECT_QPN and CONNECT_LID set, or CONNECT_IP, each IA also connects to qualifier 4000
// there, with a timeout of CONNECT_SECONDS or else 2, and prints its connection events.
#include <arpa/inet.h>
#include <dat2/udat.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#define DAT(name) ((__typeof__(&(name)))dlsym(registry, #name))

enum { second = 1000000 };

static void* registry;

static int count_open_fds(void) {
  int count = 0;
  for (int fd = 0; fd < 1024; ++fd) count += fcntl(fd, F_GETFD) >= 0;
  return count;
}

static DAT_RETURN connect_and_print_events(DAT_IA_HANDLE ia, void* address) {
  DAT_PZ_HANDLE pz = nullptr;
  DAT_EVD_HANDLE events = nullptr;
  DAT_EP_HANDLE ep = nullptr;
  DAT_RETURN code = DAT(dat_pz_create)(ia, &pz);
  if (!code) code = DAT(dat_evd_create)(ia, 8, nullptr, DAT_EVD_CONNECTION_FLAG, &events);
  if (!code) code = DAT(dat_ep_create)(ia, pz, nullptr, nullptr, events, nullptr, &ep);
  if (code) return code;
  const char* seconds = getenv("CONNECT_SECONDS");
  const DAT_TIMEOUT timeout = (seconds ? strtoul(seconds, nullptr, 10) : 2) * second;
  code = DAT(dat_ep_connect)(ep, address, 4000, timeout, 0, nullptr, DAT_QOS_BEST_EFFORT,
                             DAT_CONNECT_DEFAULT_FLAG);
  DAT_EVENT event;
  DAT_COUNT remaining_count = 0;
  for (DAT_TIMEOUT event_timeout = 20 * second;
       !code && !DAT(dat_evd_wait)(events, event_timeout, 1, &event, &remaining_count);
       event_timeout = second) {
    printf("event %#x\n", event.event_number);
  }
  return code;
}

static DAT_RETURN connect_if_requested(DAT_IA_HANDLE ia) {
  const char* qpn = getenv("CONNECT_QPN");
  const char* lid = getenv("CONNECT_LID");
  const char* ip = getenv("CONNECT_IP");
  if (ip)
    return connect_and_print_events(
        ia, &(struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {inet_addr(ip)}});
  if (!qpn || !lid) return DAT_SUCCESS;
  return connect_and_print_events(
      ia, &(struct sockaddr_in6){.sin6_family = AF_INET6,
                                 .sin6_port = htons(strtoul(lid, nullptr, 0)),
                                 .sin6_flowinfo = htonl(strtoul(qpn, nullptr, 0))});
}

int main(int argc, char** argv) {
  registry = dlopen("libdat2.so.2", RTLD_NOW | RTLD_LOCAL);
  if (!registry) return 2;
  const int descriptors = count_open_fds();
  for (int i = 1; i < argc; ++i) {
    DAT_IA_HANDLE ia = nullptr;
    DAT_EVD_HANDLE async = nullptr;
    DAT_RETURN code = DAT(dat_ia_openv)(argv[i], 8, &async, &ia, 2, 0, DAT_FALSE);
    if (!code) code = connect_if_requested(ia);
    if (!code) code = DAT(dat_ia_close)(ia, DAT_CLOSE_ABRUPT_FLAG);
    const char* type = "unknown to dat_strerror";
    const char* subtype = "";
    DAT(dat_strerror)(code, &type, &subtype);
    printf("%s: %s %s\n", argv[i], type, subtype);
  }
  if (count_open_fds() == descriptors) return 0;
  fprintf(stderr, "open-entries: descriptors leaked\n");
  return 1;
}
