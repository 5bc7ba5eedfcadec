#include "config/key_secret.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/file_descriptor.h"
#include "config/options.h"

namespace dapple {
namespace {

constexpr std::string_view new_key_remedy = "create one with `dapple-run --new-key PATH`";

/// A container's secret belongs to root, and the process reads it through a group. So group access
/// is accepted if the group is one of this process's, and the file is read-only.
Result<void> check_key_permissions(const std::string& path, int file, const struct stat& status) {
  const mode_t mode = status.st_mode & ACCESSPERMS;
  if ((mode & (S_IRWXG | S_IRWXO)) == 0) return {};
  struct statvfs mount{};
  const bool is_mount_read_only = fstatvfs(file, &mount) == 0 && (mount.f_flag & ST_RDONLY) != 0;
  const bool is_read_only = is_mount_read_only || (mode & (S_IWUSR | S_IWGRP)) == 0;
  const bool is_own_group = status.st_gid == getegid() || group_member(status.st_gid) != 0;
  if ((mode & S_IRWXO) == 0 && is_read_only && is_own_group) return {};

  const bool can_chmod = !is_mount_read_only && (geteuid() == status.st_uid || geteuid() == 0);
  return make_config_error(
      "the key file \"{}\" is accessible to other users (mode {:03o}, group {}); {}", path, mode,
      status.st_gid,
      can_chmod ? "run `chmod 600` on it, and create a new key if they may have read it"
                : "mount it with mode 0440 and a group of this process (in Kubernetes, defaultMode "
                  "and fsGroup), or use a private copy made with `install -m 600`");
}

}  // namespace

Result<std::span<const std::byte>> read_key_secret(const std::string& path, SecretBuffer& buffer) {
  // O_NONBLOCK keeps a FIFO from blocking the open.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  const int error = errno;
  const FileDescriptor file{descriptor};
  if (!file && error == EACCES) {
    return make_config_error(
        "cannot open the key file \"{}\": {}; user {} needs read access to it and to its "
        "directory (for a Kubernetes Secret, set fsGroup)",
        path, get_errno_text(error), geteuid());
  }
  if (!file) {
    return append_non_ascii_hint(
        make_config_error(
            "cannot open the key file \"{}\": {}; check `key_file` on this host, or {}", path,
            get_errno_text(error), new_key_remedy)
            .error(),
        path);
  }
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    return make_config_error("the key file \"{}\" is not a regular file; {}", path, new_key_remedy);
  }
  if (const auto checked = check_key_permissions(path, file.get(), status); !checked) {
    return forward_error(checked);
  }

  size_t size = 0;
  while (size < buffer.size()) {
    const ssize_t byte_count = read(file.get(), buffer.data() + size, buffer.size() - size);
    if (byte_count == 0) break;
    if (byte_count < 0 && errno != EINTR) {
      return make_config_error("cannot read the key file \"{}\": {}", path, get_errno_text(errno));
    }
    size += std::max<ssize_t>(byte_count, 0);
  }
  if (size < min_secret_size || size > max_secret_size) {
    return make_config_error("the key file \"{}\" is too {}: a key has {} to {} bytes; {}", path,
                             size > max_secret_size ? "long" : "short", min_secret_size,
                             max_secret_size, new_key_remedy);
  }
  return std::span{buffer}.first(size);
}

}  // namespace dapple
