#include "diagnostics/stats_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>

#include "base/error.h"
#include "base/format.h"
#include "base/log.h"
#include "base/no_cancel.h"

namespace dapple {
namespace {

std::string make_absolute_path(std::string_view path) {
  std::string directory(PATH_MAX, '\0');
  if (path.starts_with('/') || getcwd(directory.data(), directory.size()) == nullptr) {
    return std::string{path};
  }
  return std::format("{}/{}", directory.c_str(), path);
}

/// Returns 0, or the errno value for the first component that is missing and cannot be created.
int create_directories(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string prefix = path.substr(0, end);
    if (access(prefix.c_str(), F_OK) == 0) continue;
    if (mkdir(prefix.c_str(), 0777) != 0 && errno != EEXIST) return errno;
  }
  return 0;
}

}  // namespace

StatsFile::StatsFile(std::string_view directory, std::string_view file_name)
    : directory_{make_absolute_path(directory)},
      path_{std::format("{}/{}", directory_, file_name)},
      temporary_path_{std::format("{}/.{}.tmp", directory_, file_name)} {}

void StatsFile::write(std::string_view content, bool is_final) {
  const CancelDisableGuard no_cancel;
  const std::lock_guard guard{mutex_};
  if (is_final_) return;
  is_final_ = is_final;
  int error = replace_content(content);
  if (error == ENOENT) {
    error = create_directories(directory_);
    if (error == 0) error = replace_content(content);
  }
  if (error == 0) return;
  log::warn_once(std::format("cannot write statistics to stats_dir={}: {}; the job is not affected",
                             directory_, get_errno_text(error)));
}

int StatsFile::replace_content(std::string_view content) const {
  // A write past this limit would raise SIGXFSZ, which terminates the process.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && content.size() > limit.rlim_cur) {
    return EFBIG;
  }
  // O_EXCL follows no symbolic link and opens no FIFO in a shared directory.
  const int fd = open(temporary_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (fd < 0) return errno;
  int error = 0;
  while (!content.empty() && error == 0) {
    const ssize_t size = ::write(fd, content.data(), content.size());
    if (size >= 0) content.remove_prefix(size);
    if (size < 0 && errno != EINTR) error = errno;
  }
  // NFS reports an exceeded quota only here.
  if (close(fd) != 0 && error == 0) error = errno;
  if (error == 0 && std::rename(temporary_path_.c_str(), path_.c_str()) != 0) error = errno;
  if (error != 0) unlink(temporary_path_.c_str());
  return error;
}

}  // namespace dapple
