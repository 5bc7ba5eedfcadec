#include "channel/soft/shm/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/file.h"

namespace dapple::shm {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;
// The kernel's default overflowuid.
constexpr uid_t unmapped_user_id = 65534;

FileDescriptor fail_with_errno(int error) {
  errno = error;
  return {};
}

FileDescriptor require_fd_budget(FileDescriptor fd) {
  return !fd || fd.is_within_fd_budget() ? std::move(fd) : fail_with_errno(EDQUOT);
}

/// Whether the user namespace maps every id, as the initial one does. User 65534 is then `nobody`.
bool are_all_users_mapped() try {
  return read_file_text("/proc/self/uid_map").ends_with(" 4294967295\n");
} catch (const std::bad_alloc&) {
  return false;
}

FileDescriptor require_own_user(FileDescriptor fd) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (!fd || getsockopt(fd.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return {};
  if (peer.uid != geteuid()) return fail_with_errno(EPERM);
  return peer.uid != unmapped_user_id || are_all_users_mapped() ? std::move(fd)
                                                                : fail_with_errno(EOVERFLOW);
}

FileDescriptor open_socket(std::string_view name,
                           int (*bind_or_connect)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  FileDescriptor fd =
      require_fd_budget(FileDescriptor{socket(AF_UNIX, SOCK_STREAM | socket_flags, 0)});
  const bool is_open = fd && bind_or_connect(fd.get(), reinterpret_cast<sockaddr*>(&address),
                                             offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
  return is_open ? std::move(fd) : FileDescriptor{};
}

/// A msghdr with space for one descriptor.
struct FdMessage {
  explicit FdMessage(Buffer data) : payload{data.data(), data.size()} {}

  iovec payload;
  alignas(cmsghdr) std::array<std::byte, CMSG_LEN(sizeof(int))> control{};
  msghdr header{nullptr, 0, &payload, 1, control.data(), control.size(), 0};
};

}  // namespace

FileDescriptor bind_abstract_name(std::string_view name) { return open_socket(name, bind); }

FileDescriptor connect_to_own_user(std::string_view name) {
  return require_own_user(open_socket(name, connect));
}

FileDescriptor accept_own_user(const FileDescriptor& listener) {
  return require_fd_budget(
      require_own_user(FileDescriptor{accept4(listener.get(), nullptr, nullptr, socket_flags)}));
}

bool send_with_fd(const FileDescriptor& socket, Bytes message, const FileDescriptor& attached) {
  FdMessage outgoing{{const_cast<std::byte*>(message.data()), message.size()}};
  store(outgoing.control.data(), cmsghdr{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS});
  store(outgoing.control.data() + CMSG_LEN(0), attached.get());
  if (!attached) outgoing.header.msg_controllen = 0;
  return sendmsg(socket.get(), &outgoing.header, MSG_NOSIGNAL) == std::ssize(message);
}

ReceivedMessage receive_with_fd(const FileDescriptor& socket, Buffer message) {
  FdMessage incoming{message};
  const long size = recvmsg(socket.get(), &incoming.header, MSG_CMSG_CLOEXEC);
  const bool has_fd = size > 0 && incoming.header.msg_controllen == incoming.control.size() &&
                      load<cmsghdr>(incoming.control.data()).cmsg_type == SCM_RIGHTS;
  return {size, FileDescriptor{has_fd ? load<int>(incoming.control.data() + CMSG_LEN(0)) : -1},
          size > 0 && !has_fd && (incoming.header.msg_flags & MSG_CTRUNC) != 0};
}

}  // namespace dapple::shm
