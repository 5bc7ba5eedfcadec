#include "tools/info/elf_file.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "base/file_descriptor.h"
#include "tools/support/failure.h"

// The linker defines this as the running program's ELF header.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("hidden")]] const Elf64_Ehdr __ehdr_start;

namespace dapple::info {
namespace {

[[noreturn]] void fail_at_offset(uint64_t offset) {
  tool::fail("it is truncated or corrupt: its ELF headers refer to offset {}", offset);
}

template <class Struct>
Struct read_struct(std::string_view bytes, uint64_t offset) {
  if (offset > bytes.size() || bytes.size() - offset < sizeof(Struct)) fail_at_offset(offset);
  Struct value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

std::string read_string(std::string_view bytes, uint64_t offset) {
  constexpr size_t max_string_size = 65'536;
  if (offset >= bytes.size()) fail_at_offset(offset);
  const std::string_view rest = bytes.substr(offset, max_string_size);
  return std::string{rest.substr(0, rest.find('\0'))};
}

void parse_dynamic_segment(std::string_view bytes, const std::vector<Elf64_Phdr>& segments,
                           const Elf64_Phdr& dynamic, ElfHeaders& headers) {
  constexpr size_t max_entry_count = 4096;
  std::vector<Elf64_Dyn> entries;
  uint64_t strings = bytes.size();
  for (size_t i = 0; i < std::min(dynamic.p_filesz / sizeof(Elf64_Dyn), max_entry_count); ++i) {
    const auto entry = read_struct<Elf64_Dyn>(bytes, dynamic.p_offset + i * sizeof(Elf64_Dyn));
    if (entry.d_tag == DT_NULL) break;
    entries.push_back(entry);
    if (entry.d_tag != DT_STRTAB) continue;
    for (const Elf64_Phdr& segment : segments) {
      const uint64_t offset = entry.d_un.d_ptr - segment.p_vaddr;
      if (segment.p_type == PT_LOAD && offset < segment.p_filesz)
        strings = segment.p_offset + offset;
    }
  }
  for (const Elf64_Dyn& entry : entries) {
    const auto read_value = [&] { return read_string(bytes, strings + entry.d_un.d_val); };
    if (entry.d_tag == DT_NEEDED) headers.needed_libraries.push_back(read_value());
    if (entry.d_tag == DT_RPATH) headers.rpath = read_value();
    if (entry.d_tag == DT_RUNPATH) headers.runpath = read_value();
  }
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) tool::fail("{}", tool::get_errno_text());
  if (!S_ISREG(status.st_mode)) tool::fail("it is not a regular file");
  const FileDescriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  if (!file) tool::fail("{}", tool::get_errno_text());
  size_ = static_cast<size_t>(status.st_size);
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) tool::fail("mmap failed: {}", tool::get_errno_text());
  mapping_.reset(static_cast<char*>(address), [size = size_](char* start) { munmap(start, size); });
}

bool MappedFile::contains(std::string_view text) const {
  return size_ != 0 && memmem(mapping_.get(), size_, text.data(), text.size()) != nullptr;
}

bool is_elf(std::string_view bytes) { return bytes.starts_with(ELFMAG); }

ElfHeaders parse_elf_headers(std::string_view bytes) {
  const auto header = read_struct<Elf64_Ehdr>(bytes, 0);
  ElfHeaders headers;
  headers.is_64_bit = header.e_ident[EI_CLASS] == ELFCLASS64;
  headers.is_native = headers.is_64_bit && header.e_ident[EI_DATA] == ELFDATA2LSB &&
                      header.e_machine == __ehdr_start.e_machine;
  if (!headers.is_native) return headers;
  headers.is_loadable = header.e_type == ET_EXEC || header.e_type == ET_DYN;

  std::vector<Elf64_Phdr> segments;
  for (size_t i = 0; i < header.e_phnum; ++i) {
    segments.push_back(read_struct<Elf64_Phdr>(bytes, header.e_phoff + i * sizeof(Elf64_Phdr)));
  }
  bool has_dynamic_segment = false;
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type == PT_INTERP) headers.interpreter = read_string(bytes, segment.p_offset);
    if (segment.p_type == PT_DYNAMIC && !std::exchange(has_dynamic_segment, true)) {
      parse_dynamic_segment(bytes, segments, segment, headers);
    }
  }
  return headers;
}

}  // namespace dapple::info
