#include "tools/register/rewrite.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstdio>
#include <memory>
#include <optional>
#include <sstream>
#include <system_error>

namespace dapple::registration {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<FILE, decltype(&fclose)>;

constexpr off_t max_file_size = off_t{1} << 20;
constexpr mode_t new_file_mode = 0644;

void check_errno(bool succeeded, const char* message) {
  if (!succeeded) throw std::system_error{errno, std::generic_category(), message};
}

File open_for_reading(const fs::path& path, const char* message) {
  File file{fopen(path.c_str(), "re"), fclose};
  check_errno(file != nullptr, message);
  return file;
}

std::optional<struct stat> get_file_status(const fs::path& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) {
    check_errno(errno == ENOENT, "cannot read it");
    return std::nullopt;
  }
  if (S_ISLNK(status.st_mode)) throw std::runtime_error{"it is a link to a missing file"};
  if (!S_ISREG(status.st_mode)) throw std::runtime_error{"it is not a regular file"};
  if (status.st_size > max_file_size) throw std::runtime_error{"it is larger than 1 MiB"};
  return status;
}

std::string read_text(const fs::path& path, size_t size) {
  const File file = open_for_reading(path, "cannot read it");
  std::string text(size, '\0');
  if (fread(text.data(), 1, size, file.get()) != size || fgetc(file.get()) != EOF) {
    throw std::runtime_error{"it changed or failed while being read"};
  }
  if (text.contains('\0')) {
    throw std::runtime_error{"it has NUL bytes, which libdat2 cannot read; save it as UTF-8"};
  }
  return text;
}

/// Access lists and security labels are extended attributes.
void copy_attributes(const fs::path& from, int to) {
  std::string list(XATTR_LIST_MAX, '\0');
  const ssize_t list_size = listxattr(from.c_str(), list.data(), list.size());
  if (list_size < 0 && errno == ENOTSUP) return;
  check_errno(list_size >= 0, "cannot list its attributes");
  std::istringstream names{list.substr(0, list_size)};
  std::string value(XATTR_SIZE_MAX, '\0');
  for (std::string name; std::getline(names, name, '\0');) {
    const ssize_t size = getxattr(from.c_str(), name.c_str(), value.data(), value.size());
    check_errno(size >= 0 && fsetxattr(to, name.c_str(), value.data(), size, 0) == 0,
                "cannot keep its attributes");
  }
}

void replace_file(const fs::path& path, const std::optional<struct stat>& old_status,
                  const std::string& text) {
  check_errno(!old_status || access(path.c_str(), W_OK) == 0, "cannot write it");
  std::string temporary_path = path.parent_path() / ".dapple-register.XXXXXX";
  const int fd = mkostemp(temporary_path.data(), O_CLOEXEC);
  check_errno(fd >= 0, "cannot write in its directory");
  try {
    const File file{fdopen(fd, "w"), fclose};
    check_errno(file && fwrite(text.data(), 1, text.size(), file.get()) == text.size() &&
                    fflush(file.get()) == 0,
                "cannot write it");
    if (old_status) {
      check_errno(fchown(fd, old_status->st_uid, old_status->st_gid) == 0, "cannot keep its owner");
      copy_attributes(path, fd);
    }
    check_errno(fchmod(fd, old_status ? old_status->st_mode & ALLPERMS : new_file_mode) == 0,
                "cannot keep its mode");
    check_errno(fsync(fd) == 0 && rename(temporary_path.c_str(), path.c_str()) == 0,
                "cannot replace it");
  } catch (...) {
    unlink(temporary_path.c_str());
    throw;
  }
}

}  // namespace

bool rewrite_file(const fs::path& path,
                  const std::function<std::string(const std::string&)>& edit) {
  const fs::path target = fs::weakly_canonical(fs::absolute(path));
  // The lock is on the directory, because each rewrite creates a new file.
  const File directory = open_for_reading(target.parent_path(), "cannot open its directory");
  check_errno(flock(fileno(directory.get()), LOCK_EX) == 0, "cannot lock its directory");

  const auto status = get_file_status(target);
  const std::string before = status ? read_text(target, status->st_size) : "";
  const std::string after = edit(before);
  if (after == before) return false;
  replace_file(target, status, after);
  return true;
}

}  // namespace dapple::registration
