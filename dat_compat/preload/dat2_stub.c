// The preloaded stub whose soname is libdat2.so.2.
#include <dlfcn.h>

#include "dat_compat/preload/forwarders.h"

static enum DatVersion select_dat_version(void) { return dat2; }

#define EXPORT_ROW(name, arity, first, in_dat2, in_dat1) EXPORT_##in_dat2(name, arity)
DAPPLE_DAT_FUNCTIONS(EXPORT_ROW)
FORWARD_ALL(dat_ia_openv)
FORWARD_ALL(dat_extension_op)
FORWARD_REGISTERS(dat_registry_add_provider)
FORWARD_REGISTERS(dat_registry_list_providers)
FORWARD_REGISTERS(dat_registry_remove_provider)
FORWARD_REGISTERS(dat_strerror)
FORWARD_REGISTERS(dats_get_ia_handle)

/// libdat2's constructor sets variables that MVAPICH2 reads before its first DAT call. A failure to
/// load is reported by that call.
[[gnu::constructor]] static void load_libdat2_if_linked(void) {
  if (is_dat_version_used(dat1) || is_dat_version_used(dat2)) {
    dlopen(get_library_path(dat2), RTLD_NOW | RTLD_LOCAL);
  }
}
