// The preloaded stub whose soname is libdat.so.1.
#include "dat_compat/preload/forwarders.h"

/// This stub is preloaded first, so it also receives every lookup that names no symbol version,
/// such as a tracer's dlsym(RTLD_NEXT). Those of a DAT 2.0 process must reach DAT 2.0.
static enum DatVersion select_dat_version(void) {
  return is_dat_version_used(dat2) && !is_dat_version_used(dat1) ? dat2 : dat1;
}

#define EXPORT_ROW(name, arity, first, in_dat2, in_dat1) EXPORT_##in_dat1(name, arity)
DAPPLE_DAT_FUNCTIONS(EXPORT_ROW)
FORWARD_ALL(dat_ia_openv)
FORWARD_REGISTERS(dat_registry_list_providers)
FORWARD_REGISTERS(dat_strerror)
