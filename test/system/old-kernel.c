// old-kernel 3.10|4.18 COMMAND...: runs it with the system calls, socket options and flags that
// this version of Linux lacks denied, with the error that it gives for each.
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <seccomp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/// The kernel numbers each of these sets upwards, so a version lacks all from some number on.
struct kernel {
  const char* version;
  int first_call;
  int first_socket_option;
  int first_udp_option;
  int first_ip_option;
  int first_advice;
  int first_fcntl;
  int lacks_tmpfile;
};

enum { syscall_end = 512, option_end = 128, ip_option_end = 32, advice_end = 32 };

static scmp_filter_ctx filter;
static int failed;

static void deny_options(int level, int first, int end_option) {
  for (int option = first; option < end_option; ++option) {
    for (int get = 0; get < 2; ++get) {
      failed |= seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOPROTOOPT),
                                 get ? SCMP_SYS(getsockopt) : SCMP_SYS(setsockopt), 2,
                                 SCMP_A1_32(SCMP_CMP_EQ, level), SCMP_A2_32(SCMP_CMP_EQ, option));
    }
  }
}

static void add_rules(const struct kernel* kernel) {
  for (int call = kernel->first_call; call < syscall_end; ++call) {
    failed |= seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), call, 0);
  }
  deny_options(SOL_SOCKET, kernel->first_socket_option, option_end);
  deny_options(IPPROTO_UDP, kernel->first_udp_option, option_end);
  deny_options(IPPROTO_IP, kernel->first_ip_option, ip_option_end);
  for (int advice = kernel->first_advice; advice < advice_end; ++advice) {
    failed |= seccomp_rule_add(filter, SCMP_ACT_ERRNO(EINVAL), SCMP_SYS(madvise), 1,
                               SCMP_A2_32(SCMP_CMP_EQ, advice));
  }
  failed |= seccomp_rule_add(filter, SCMP_ACT_ERRNO(EINVAL), SCMP_SYS(fcntl), 1,
                             SCMP_A1_32(SCMP_CMP_GE, kernel->first_fcntl));
  // Before Linux 5.7 this took a privilege that a job does not have.
  failed |= seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(setsockopt), 2,
                             SCMP_A1_32(SCMP_CMP_EQ, SOL_SOCKET),
                             SCMP_A2_32(SCMP_CMP_EQ, SO_BINDTODEVICE));
  if (!kernel->lacks_tmpfile) return;
  failed |= seccomp_rule_add(filter, SCMP_ACT_ERRNO(EISDIR), SCMP_SYS(openat), 1,
                             SCMP_A2_32(SCMP_CMP_MASKED_EQ, O_TMPFILE, O_TMPFILE));
}

int main(int argc, char** argv) {
  // The first of each that 3.10 lacks: SO_BUSY_POLL, UDP_NO_CHECK6_TX, IP_CHECKSUM, MADV_WIPEONFORK
  // and F_ADD_SEALS. For 4.18: SO_TXTIME, UDP_GRO, IP_RECVERR_RFC4884, MADV_COLD, and no fcntl.
  const struct kernel kernels[] = {{"3.10", SCMP_SYS(sched_setattr), 46, 101, 23, 18, 1033, 1},
                                   {"4.18", SCMP_SYS(rseq) + 1, 61, 104, 26, 20, 1039, 0}};
  for (int i = 0; argc > 2 && i < 2; ++i) {
    if (strcmp(argv[1], kernels[i].version) != 0) continue;
    filter = seccomp_init(SCMP_ACT_ALLOW);
    if (filter) add_rules(&kernels[i]);
    if (filter && !failed && !seccomp_load(filter)) execvp(argv[2], &argv[2]);
    perror("old-kernel");
    return 1;
  }
  fprintf(stderr, "usage: old-kernel 3.10|4.18 COMMAND...\n");
  return 2;
}
