#pragma once

#include <sys/mman.h>

#include <array>
#include <cinttypes>
#include <cstdint>
#include <cstdio>
#include <optional>

namespace dapple {

/// Reads this process's mappings from /proc/self/maps, in the order of their addresses. The caller
/// must have disabled cancellation.
class MemoryMapReader {
 public:
  struct Mapping {
    uintptr_t start;
    uintptr_t end;
    int protection;  ///< PROT_READ, PROT_WRITE and PROT_EXEC.
    bool is_shared;
    bool has_file;
  };

  MemoryMapReader() = default;
  MemoryMapReader(const MemoryMapReader&) = delete;
  MemoryMapReader& operator=(const MemoryMapReader&) = delete;
  ~MemoryMapReader() {
    if (file_ != nullptr) std::fclose(file_);
  }

  /// Empty after the last mapping, and if the file cannot be read.
  std::optional<Mapping> read_next() {
    uintptr_t start = 0;
    uintptr_t end = 0;
    std::array<char, 4> flags{};
    uint64_t inode = 0;
    if (file_ == nullptr) return std::nullopt;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the kernel writes these.
    if (std::fscanf(file_, "%" SCNxPTR "-%" SCNxPTR " %4c %*s %*s %" SCNu64 "%*[^\n]", &start, &end,
                    flags.data(), &inode) != 4) {
      return std::nullopt;
    }
    const int protection = (flags[0] == 'r' ? PROT_READ : 0) | (flags[1] == 'w' ? PROT_WRITE : 0) |
                           (flags[2] == 'x' ? PROT_EXEC : 0);
    return Mapping{start, end, protection, flags[3] == 's', inode != 0};
  }

 private:
  FILE* file_ = std::fopen("/proc/self/maps", "re");
};

}  // namespace dapple
