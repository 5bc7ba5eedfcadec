#include "tools/run/new_key.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <format>
#include <fstream>
#include <stdexcept>

#include "base/error.h"
#include "base/strings.h"

namespace dapple::run {

void write_new_key(const std::string& path) {
  std::array<uint8_t, 32> secret{};
  if (!std::ifstream{"/dev/urandom"}.read(reinterpret_cast<char*>(secret.data()), secret.size())) {
    throw std::runtime_error{"cannot read /dev/urandom"};
  }
  const std::string text = join(secret, "", "{:02x}") + '\n';

  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) {
    throw std::runtime_error{
        std::format("cannot create the key file \"{}\": {}", path, get_errno_text(errno))};
  }
  errno = ENOSPC;  // This is what a short write means.
  const bool is_written = write(file, text.data(), text.size()) == std::ssize(text);
  if (close(file) == 0 && is_written) return;
  const std::string cause = get_errno_text(errno);
  unlink(path.c_str());
  throw std::runtime_error{std::format("cannot write the key file \"{}\": {}", path, cause)};
}

}  // namespace dapple::run
