#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>

namespace dapple {

#ifdef DAPPLE_INVARIANTS
inline constexpr bool checks_invariants = true;
#else
inline constexpr bool checks_invariants = false;
#endif

[[noreturn, gnu::cold]] inline void abort_on_invariant(
    const char* description, std::source_location location = std::source_location::current()) {
  std::fprintf(stderr, "%s:%u: invariant violated: %s\n", location.file_name(), location.line(),
               description);
  std::abort();
}

}  // namespace dapple

/// States what Dapple's own code guarantees, never what a consumer or a peer could make false.
/// Only a build with `--enable-invariants` evaluates the condition, and aborts if it is false.
#define DAPPLE_INVARIANT(condition, description)                                                \
  do {                                                                                          \
    if (::dapple::checks_invariants && !(condition)) ::dapple::abort_on_invariant(description); \
  } while (false)
