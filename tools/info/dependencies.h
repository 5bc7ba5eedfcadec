// Finds the libraries of a program as the loader would. Unlike ldd, it executes nothing.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/info/elf_file.h"

namespace dapple::info {

struct ElfObject {
  std::filesystem::path path;
  MappedFile file;
  ElfHeaders headers;
};

struct Dependencies {
  std::vector<ElfObject> objects;  ///< The program first. No DAT library is among them.
  std::vector<std::string> missing_libraries;
  bool links_dat1 = false;
  bool links_dat2 = false;
};

Dependencies find_dependencies(ElfObject program);

}  // namespace dapple::info
