// Abstract Unix sockets. A name belongs to one boot and one network namespace, and is released when
// its process exits, so a successful connect proves that the owner is alive and on this host.
//
// Each function that returns a descriptor returns an empty one on failure, with errno set. errno is
// EDQUOT if the descriptor would exceed the provider's share of RLIMIT_NOFILE.
#pragma once

#include <string_view>

#include "base/bytes.h"
#include "base/file_descriptor.h"

namespace dapple::shm {

/// Fails with EADDRINUSE if another socket has the name.
FileDescriptor bind_abstract_name(std::string_view name);

/// These fail with EPERM if the other end belongs to another user, and with EOVERFLOW if both ends
/// appear as user 65534, which a user namespace shows for every unmapped user.
FileDescriptor connect_to_own_user(std::string_view name);
FileDescriptor accept_own_user(const FileDescriptor& listener);

/// Sends `message`, and passes `attached` unless that is empty. False on failure, with errno set.
bool send_with_fd(const FileDescriptor& socket, Bytes message, const FileDescriptor& attached);

struct ReceivedMessage {
  long size;  ///< The result of recvmsg(2).
  FileDescriptor attached;
  bool is_fd_dropped;  ///< The sender passed a descriptor that this process could not install.
};
ReceivedMessage receive_with_fd(const FileDescriptor& socket, Buffer message);

}  // namespace dapple::shm
