#pragma once

#include <string_view>
#include <utility>

#include "base/error.h"

namespace dapple {

/// Owns a file descriptor. A forked child closes all owned descriptors, or it would keep its
/// parent's ports open and hide its parent's death. Closing is no cancellation point, and leaves
/// errno as it was.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  /// Takes a system call's result; a negative one leaves this empty.
  explicit FileDescriptor(int fd);
  FileDescriptor(FileDescriptor&& other) noexcept : fd_{std::exchange(other.fd_, -1)} {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  explicit operator bool() const { return fd_ >= 0; }
  [[nodiscard]] int get() const { return fd_; }

  /// Whether Dapple may keep this descriptor for an optional feature. The top quarter of
  /// RLIMIT_NOFILE is reserved for the program. False for an empty descriptor.
  [[nodiscard]] bool is_within_fd_budget() const;

 private:
  int fd_ = -1;
};

/// Builds an error from errno, for a system call that has just failed to create `resource_name`.
std::unexpected<Error> make_system_error(std::string_view resource_name);

/// Increment and reset an eventfd. Neither is a cancellation point.
void raise_event(const FileDescriptor& event);
void clear_event(const FileDescriptor& event);

}  // namespace dapple
