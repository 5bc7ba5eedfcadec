#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

/// The definition of a verbs function that the shim's definition hides: another shim's, else
/// libibverbs' own.
#define NEXT(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

/// A number from the environment.
static inline unsigned get_env_number(const char* name, unsigned fallback) {
  const char* text = getenv(name);
  return text ? (unsigned)strtoul(text, NULL, 0) : fallback;  // NOLINT(modernize-use-nullptr): C
}
