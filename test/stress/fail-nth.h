// The controls of the preloaded fail-nth.c, which a program finds with dlsym.
#pragma once

#include <stdbool.h>

struct FailNth {
  /// Fails the provider's nth call from now, and all calls in the `duration_ms` after it. With
  /// `verbs` those are verbs calls, else allocations and calls that make a descriptor or thread.
  void (*arm)(long nth, long duration_ms, bool verbs);
  /// The name of the first call that was failed since `arm`, or null.
  const char* (*get_first_failed_call)(void);
  /// The blocks of memory or, after `verbs`, the verbs objects that the provider has not freed.
  long (*get_allocation_count)(void);
};
