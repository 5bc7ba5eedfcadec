#include "device/local_rank.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <format>
#include <functional>

namespace dapple {
namespace {

constexpr uint32_t max_local_rank_count = 1 << 16;

/// Returns an errno.
int bind_abstract_name(const FileDescriptor& socket, std::string_view name) {
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size) == 0 ? 0 : errno;
}

}  // namespace

std::shared_ptr<const LocalRankClaim> claim_local_rank(std::string_view device_list) {
  // It is never destroyed, since an IA may be opened during exit.
  static auto& current_claim = *new std::atomic<std::weak_ptr<const LocalRankClaim>>;
  if (auto existing = current_claim.load().lock(); existing && existing->process == getpid())
    return existing;
  auto claim = std::make_shared<LocalRankClaim>(
      LocalRankClaim{FileDescriptor{socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)}, getpid(), 0});
  const size_t list_hash = std::hash<std::string_view>{}(device_list);
  for (; claim->local_rank < max_local_rank_count; ++claim->local_rank) {
    const int error = bind_abstract_name(
        claim->socket,
        std::format("dapple/local-rank/{}/{:x}/{}", geteuid(), list_hash, claim->local_rank));
    if (error == EADDRINUSE) continue;
    if (error != 0) break;
    current_claim.store(claim);
    return claim;
  }
  return nullptr;
}

}  // namespace dapple
