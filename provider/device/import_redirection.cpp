#include "device/import_redirection.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <tuple>

#include "base/bytes.h"
#include "base/file_descriptor.h"

namespace dapple {
namespace {

/// The loader's count of loaded objects at the last complete scan.
std::atomic<unsigned long long> redirected_load_count{0};

struct ImportScan {
  std::span<const ImportRedirection> redirections;
  unsigned long long load_count = 0;
  /// A write to this file passes through RELRO, so no page's protection has to change.
  FileDescriptor memory{};
};

/// The values of an object's dynamic section, by tag.
using DynamicValues = std::array<uintptr_t, DT_JMPREL + 1>;

DynamicValues read_dynamic_section(const dl_phdr_info& object) {
  DynamicValues values{};
  for (const ElfW(Phdr) & segment : std::span{object.dlpi_phdr, object.dlpi_phnum}) {
    if (segment.p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<ElfW(Dyn)*>(memory_at(object.dlpi_addr + segment.p_vaddr));
    if (entry == _DYNAMIC) break;
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag <= DT_JMPREL) values.at(entry->d_tag) = entry->d_un.d_val;
    }
  }
  // The loader relocates these in place, unless the section is read-only.
  for (const int tag : {DT_STRTAB, DT_SYMTAB, DT_RELA, DT_JMPREL}) {
    if (values.at(tag) != 0 && values.at(tag) < object.dlpi_addr)
      values.at(tag) += object.dlpi_addr;
  }
  return values;
}

void redirect_object_imports(const dl_phdr_info& object, const ImportScan& scan) {
  const DynamicValues dynamic = read_dynamic_section(object);
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(memory_at(dynamic[DT_SYMTAB]));
  const auto* names = reinterpret_cast<const char*>(memory_at(dynamic[DT_STRTAB]));
  const auto redirect_table = [&](int address_tag, int size_tag) {
    for (const ElfW(Rela) & relocation :
         std::span{reinterpret_cast<const ElfW(Rela)*>(memory_at(dynamic.at(address_tag))),
                   dynamic.at(size_tag) / sizeof(ElfW(Rela))}) {
      const size_t symbol_index = ELF64_R_SYM(uint64_t{relocation.r_info});
      if (symbol_index == 0) continue;
      const char* name = names + symbols[symbol_index].st_name;
      const auto match = std::ranges::find_if(scan.redirections, [name](const auto& each) {
        return std::strcmp(each.name, name) == 0;
      });
      if (match == scan.redirections.end()) continue;
      const uintptr_t slot = object.dlpi_addr + relocation.r_offset;
      const auto value = load<uintptr_t>(memory_at(slot));
      // A lazy slot points into its own object, unless another thread is still relocating that.
      const bool is_lazy = address_tag == DT_JMPREL && value > object.dlpi_addr && value < slot;
      if (!is_lazy && value != reinterpret_cast<uintptr_t>(match->original)) continue;
      std::ignore = pwrite(scan.memory.get(), static_cast<const void*>(&match->replacement),
                           sizeof(void*), static_cast<off_t>(slot));
    }
  };
  redirect_table(DT_RELA, DT_RELASZ);
  if (dynamic[DT_PLTREL] == DT_RELA) redirect_table(DT_JMPREL, DT_PLTRELSZ);
}

int visit_loaded_object(dl_phdr_info* object, size_t /*size*/, void* context) {
  auto& scan = *static_cast<ImportScan*>(context);
  if (!scan.memory) {
    if (object->dlpi_adds == redirected_load_count) return 1;
    scan.memory = FileDescriptor{open("/proc/self/mem", O_WRONLY | O_CLOEXEC)};
    if (!scan.memory) return 1;
    scan.load_count = object->dlpi_adds;
  }
  redirect_object_imports(*object, scan);
  return 0;
}

}  // namespace

void* find_function_definition(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  Dl_info object{};
  void* symbol = nullptr;
  // If a non-PIE program takes a function's address, that address is the program's own PLT entry.
  const bool is_plt_entry = dladdr1(address, &object, &symbol, RTLD_DL_SYMENT) != 0 &&
                            symbol != nullptr &&
                            static_cast<ElfW(Sym)*>(symbol)->st_shndx == SHN_UNDEF;
  return is_plt_entry ? dlsym(RTLD_NEXT, name) : address;
}

void redirect_imports(std::span<const ImportRedirection> redirections) {
  ImportScan scan{redirections};
  if (dl_iterate_phdr(visit_loaded_object, &scan) == 0) redirected_load_count = scan.load_count;
}

}  // namespace dapple
