#include "dat_compat/preload/libraries.h"

#include <dat2/udat.h>
#include <dlfcn.h>
#include <linux/limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char* const sonames[] = {[dat1] = "libdat.so.1", [dat2] = "libdat2.so.2"};

// dladdr would take the loader's lock, which another thread may have held at a fork. Preloaded
// objects precede all that dlopen adds, so the part of the list that is read here never changes.
const char* get_stub_path(void) {
  const struct link_map* object = _r_debug.r_map;
  while (object != nullptr && object->l_ld != _DYNAMIC) object = object->l_next;
  return object != nullptr ? object->l_name : "";
}

size_t get_installation_length(void) {
  const char* const path = get_stub_path();
  size_t length = 0;
  for (const char* match = path; (match = strstr(match, "/preload/")) != nullptr; ++match) {
    length = (size_t)(match - path);
  }
  return length;
}

const char* get_library_path(enum DatVersion version) {
  static const char suffixes[][32] = {[dat1] = "/dat1/libdat.so.1", [dat2] = "/dat2/libdat2.so.2"};
  // Concurrent callers store the same bytes. The loader has opened the stub's path, so it fits.
  static char paths[2][PATH_MAX + sizeof suffixes[0]];
  const size_t length = get_installation_length();
  memcpy(paths[version], get_stub_path(), length);
  memcpy(paths[version] + length, suffixes[version], sizeof suffixes[version]);
  return paths[version];
}

static bool has_dependency(const struct dl_phdr_info* object, const ElfW(Dyn) * entries,
                           const char* soname) {
  ElfW(Addr) strings = 0;
  for (const ElfW(Dyn)* entry = entries; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
  }
  // The loader relocates the address, unless the dynamic section is read-only.
  if (strings < object->dlpi_addr) strings += object->dlpi_addr;
  for (const ElfW(Dyn)* entry = entries; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != DT_NEEDED) continue;
    if (strcmp((const char*)(strings + entry->d_un.d_val), soname) == 0) return true;
  }
  return false;
}

static int match_dat_user(struct dl_phdr_info* object, size_t, void* version_pointer) {
  const enum DatVersion version = *(const enum DatVersion*)version_pointer;
  const char* const file_name = strrchr(object->dlpi_name, '/');
  if (file_name != nullptr && strcmp(file_name + 1, sonames[version]) == 0) return true;
  for (size_t i = 0; i < object->dlpi_phnum; ++i) {
    if (object->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
    const ElfW(Addr) entries = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
    return has_dependency(object, (const ElfW(Dyn)*)entries, sonames[version]);
  }
  return false;
}

bool is_dat_version_used(enum DatVersion version) {
  return dl_iterate_phdr(match_dat_user, &version) != 0;
}

static DAT_RETURN fail_call(void) { return DAT_CLASS_ERROR | DAT_PROVIDER_NOT_FOUND; }

void* load_dat_function(enum DatVersion version, const char* name) {
  void* const library = dlopen(get_library_path(version), RTLD_NOW | RTLD_LOCAL);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function != nullptr) return function;
  dprintf(STDERR_FILENO, "dapple: error: cannot load %s: %s\n", name, dlerror());
  return (void*)fail_call;
}
