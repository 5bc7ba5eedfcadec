// Fork handlers alone cannot give a child the MADV_DONTFORK pages that it needs. It uses its stack
// before the first handler runs, and before glibc 2.29 `system` forks without running any.
#pragma once

namespace dapple {

/// Redirects the program's calls of `fork`, `popen` and `posix_spawn` to run on a temporary stack,
/// and those of an old `system` to an equivalent that uses vfork. It is quick unless a library has
/// been loaded since the last call.
void install_spawn_wrappers();

}  // namespace dapple
