// libibverbs, loaded only when an RDMA device is opened, so that a host without one need not have
// it.
//
// Code calls the ibv_* functions of <infiniband/verbs.h> as usual. Dapple links its own hidden
// definitions of them, which forward to the library. A function that verbs_library.cpp does not
// list fails at link time; list only those that libibverbs 1.1.7 (RHEL 7.0) exports.
#pragma once

#include <infiniband/verbs.h>

#include "base/error.h"

// The macro calls ibv_reg_mr_iova2, which came with rdma-core 28. The function is in every version.
#undef ibv_reg_mr

// Every version exports these two for its drivers, and verbs.h does not declare them.
extern "C" int ibv_dontfork_range(void* base, size_t size);
extern "C" int ibv_dofork_range(void* base, size_t size);

namespace dapple {

/// Must succeed before the first ibv_* call. Safe from any thread, and quick after one success.
/// The library is never unloaded.
Result<void> load_verbs_library();

/// Whether fork gives the child a copy of pinned pages. False if libibverbs is too old to tell.
bool kernel_copies_pinned_pages();

/// Whether `ibv_query_gid_ex` may be called.
bool verbs_library_has_gid_entries();

}  // namespace dapple
