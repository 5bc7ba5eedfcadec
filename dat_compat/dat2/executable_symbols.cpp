#include "dat_compat/dat2/executable_symbols.h"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "base/file_descriptor.h"

namespace dapple::dat2 {

std::string read_executable_symbol_names() {
  // Each rank reads them when it starts.
  constexpr uint64_t max_names_size = 64 << 20;
  const FileDescriptor file{open("/proc/self/exe", O_RDONLY | O_CLOEXEC)};
  const auto read_at = [&](uint64_t offset, void* to, size_t size) {
    return std::cmp_equal(pread(file.get(), to, size, static_cast<off_t>(offset)), size);
  };
  Elf64_Ehdr header{};
  if (!read_at(0, &header, sizeof header)) return {};
  Elf64_Shdr section{};
  const auto read_section = [&](size_t index) {
    return read_at(header.e_shoff + index * sizeof section, &section, sizeof section);
  };
  for (size_t index = 0; index < header.e_shnum && read_section(index); ++index) {
    if (section.sh_type != SHT_SYMTAB) continue;
    if (!read_section(section.sh_link) || section.sh_size > max_names_size) return {};
    std::string names(section.sh_size, '\0');
    return read_at(section.sh_offset, names.data(), names.size()) ? names : "";
  }
  return {};
}

}  // namespace dapple::dat2
