// Reads an ELF file's headers without loading it. The file may be truncated or corrupt.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace dapple::info {

/// A regular file, mapped read-only.
class MappedFile {
 public:
  /// Throws with the cause if `path` is not a readable regular file.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::string_view bytes() const { return {mapping_.get(), size_}; }
  [[nodiscard]] bool contains(std::string_view text) const;

 private:
  size_t size_ = 0;
  std::shared_ptr<char> mapping_;
};

struct ElfHeaders {
  bool is_64_bit = false;
  /// Whether its processor and byte order are this host's. If not, the fields below are empty.
  bool is_native = false;
  bool is_loadable = false;  ///< An executable or a shared library.
  std::string interpreter;
  std::vector<std::string> needed_libraries;
  std::string rpath;
  std::string runpath;
};

bool is_elf(std::string_view bytes);

/// Throws if a header or string lies outside `bytes`.
ElfHeaders parse_elf_headers(std::string_view bytes);

}  // namespace dapple::info
