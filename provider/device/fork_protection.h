// Keeps registered memory intact across fork on kernels before Linux 5.12.
//
// There, fork makes pinned pages copy-on-write. The parent's next store moves it to a new page,
// while the RDMA device keeps using the old one. libibverbs prevents that with MADV_DONTFORK, which
// leaves the child without those pages, and without any stack, heap or data that shares them. So
// Dapple also gives the child a copy of them, as later kernels do.
#pragma once

#include <infiniband/verbs.h>

namespace dapple {

/// Protects all later registrations and driver queues of this process, unless the kernel does.
/// libibverbs must be loaded, and no device may have been opened yet. Throws std::bad_alloc.
void enable_fork_protection();

/// `ibv_reg_mr` for memory that belongs to the program. Returns null, with errno set, on failure.
ibv_mr* register_program_memory(ibv_pd* domain, void* address, size_t length, int access);

/// `ibv_dereg_mr` for any region. Returns an errno.
int deregister_memory(ibv_mr* region);

}  // namespace dapple
