// The loader prefers a preloaded library only to one that is requested by its soname. This dlopen
// maps every other name of a DAT library, such as "/opt/ofed/lib/libdat2.so", to Dapple's.
#include <dlfcn.h>
#include <string.h>

#include "dat_compat/preload/libraries.h"

// dlopen searches the RPATH of the object that contains its return address, so the call below must
// be a jump. POWER cannot jump into another library, and so has no redirection.
#if defined(__x86_64__) || defined(__aarch64__)

/// Whether `name` is `library`, with or without `major` and further numbers after it.
static bool is_library(const char* name, const char* library, char major) {
  const size_t length = strlen(library);
  if (strncmp(name, library, length) != 0) return false;
  name += length;
  return name[0] == '\0' || (name[0] == '.' && name[1] == major && (!name[2] || name[2] == '.'));
}

static const char* redirect_path(const char* file) {
  if (file == nullptr) return nullptr;
  const char* slash = strrchr(file, '/');
  const char* name = slash != nullptr ? slash + 1 : file;
  if (is_library(name, "libdat2.so", '2')) return get_library_path(dat2);
  if (is_library(name, "libdat.so", '1')) return get_library_path(dat1);
  return file;
}

void* dlopen(const char* file, int mode) {
  void* (*next)(const char*, int) = dlsym(RTLD_NEXT, "dlopen");
  __attribute__((musttail)) return next(redirect_path(file), mode);
}

#endif
