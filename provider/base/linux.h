// Kernel interfaces that the headers of Linux 3.10 and glibc 2.17 lack. The values are the kernel's
// ABI. A kernel may still reject each of them, so every caller needs a fallback.
#pragma once

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// The numbers of system calls differ by processor.
#if defined(__x86_64__)
#define DAPPLE_CALL_NUMBER(x86_64, aarch64, ppc64) x86_64
#elif defined(__aarch64__)
#define DAPPLE_CALL_NUMBER(x86_64, aarch64, ppc64) aarch64
#elif defined(__powerpc64__)
#define DAPPLE_CALL_NUMBER(x86_64, aarch64, ppc64) ppc64
#endif

// In Linux 3.10, but not in every build of glibc 2.17's headers.
#ifndef IP_UNICAST_IF
#define IP_UNICAST_IF 50
#endif
#ifndef IPV6_UNICAST_IF
#define IPV6_UNICAST_IF 76
#endif
#ifndef SO_REUSEPORT
#define SO_REUSEPORT 15
#endif
#ifndef TCP_USER_TIMEOUT
#define TCP_USER_TIMEOUT 18
#endif

// Linux 3.12. Older kernels return ENOPROTOOPT.
#ifndef TCP_NOTSENT_LOWAT
#define TCP_NOTSENT_LOWAT 25
#endif

// Linux 3.14. Older kernels return ENOSYS.
#ifndef SYS_sched_setattr
#define SYS_sched_setattr DAPPLE_CALL_NUMBER(314, 274, 355)
#define SYS_sched_getattr DAPPLE_CALL_NUMBER(315, 275, 356)
#endif

// Linux 3.17. Older kernels return ENOSYS, and EINVAL to the seals.
#ifndef SYS_getrandom
#define SYS_getrandom DAPPLE_CALL_NUMBER(318, 278, 359)
#endif
#ifndef SYS_memfd_create
#define SYS_memfd_create DAPPLE_CALL_NUMBER(319, 279, 360)
#endif
#ifndef MFD_CLOEXEC
#define MFD_CLOEXEC 1U
#define MFD_ALLOW_SEALING 2U
#endif
#ifndef F_ADD_SEALS
#define F_ADD_SEALS 1033
#define F_GET_SEALS 1034
#define F_SEAL_SEAL 1
#define F_SEAL_SHRINK 2
#define F_SEAL_GROW 4
#define F_SEAL_WRITE 8
#endif

// Linux 4.3, and 4.14 for the private commands. Older kernels return ENOSYS or EINVAL.
#ifndef SYS_membarrier
#define SYS_membarrier DAPPLE_CALL_NUMBER(324, 283, 365)
#endif

// Linux 4.18 and 5.0. Older kernels return ENOPROTOOPT.
#ifndef UDP_SEGMENT
#define UDP_SEGMENT 103
#endif
#ifndef UDP_GRO
#define UDP_GRO 104
#endif

// Linux 5.14. Older kernels return EINVAL.
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

namespace dapple {

/// Commands of membarrier(2).
inline constexpr int membarrier_private_expedited = 1 << 3;
inline constexpr int membarrier_register_private_expedited = 1 << 4;

}  // namespace dapple
