#include "base/file.h"

#include <array>
#include <cstdio>
#include <memory>

namespace dapple {

std::string read_file_text(const std::string& path) {
  const auto close = [](FILE* file) { std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file{std::fopen(path.c_str(), "re")};
  std::string text;
  std::array<char, 4096> block{};
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
  }
  return text;
}

}  // namespace dapple
