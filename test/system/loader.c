// loader LIBRARY [SYMBOL]: opens the library with dlopen, and prints the file that has the symbol.
// loader --list: prints the adapters that libdat2 lists.
//
// Built with -DAS_OPEN_MPI it has the symbol by which Dapple's libdat2 knows an Open MPI process.
#include <dat2/udat.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#ifdef AS_OPEN_MPI
int ompi_mpi_comm_world;
#endif

#define DAT(name) ((__typeof__(&(name)))dlsym(library, #name))

/// Each line has a name and the address family of that adapter.
static int list_adapters(void* library) {
  enum { max_adapter_count = 8 };
  DAT_PROVIDER_INFO adapters[max_adapter_count];
  DAT_PROVIDER_INFO* pointers[max_adapter_count];
  for (int i = 0; i < max_adapter_count; ++i) pointers[i] = &adapters[i];
  DAT_COUNT count = 0;
  if (DAT(dat_registry_list_providers)(max_adapter_count, &count, pointers)) return 1;
  for (int i = 0; i < count; ++i) {
    DAT_EVD_HANDLE async = nullptr;
    DAT_IA_HANDLE ia = nullptr;
    DAT_IA_ATTR attributes;
    if (DAT(dat_ia_openv)(adapters[i].ia_name, 8, &async, &ia, 2, 0, DAT_TRUE) ||
        DAT(dat_ia_query)(ia, nullptr, DAT_IA_FIELD_ALL, &attributes, 0, nullptr)) {
      return 1;
    }
    printf("%s %s\n", adapters[i].ia_name,
           attributes.ia_address_ptr->sa_family == AF_INET ? "inet" : "inet6");
    if (DAT(dat_ia_close)(ia, DAT_CLOSE_ABRUPT_FLAG)) return 1;
  }
  return 0;
}

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const int lists = strcmp(argv[1], "--list") == 0;
  void* library = dlopen(lists ? "libdat2.so.2" : argv[1], RTLD_NOW);
  if (library && lists) return list_adapters(library);
  Dl_info found;
  if (!library || !dladdr(dlsym(library, argc > 2 ? argv[2] : "dat_ia_openv"), &found)) {
    fprintf(stderr, "loader: %s\n", dlerror());
    return 1;
  }
  puts(found.dli_fname);
  return 0;
}
