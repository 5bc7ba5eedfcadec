#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace dapple::cm {

/// The identity that a process reports, for display only. A peer may put any bytes into `host`.
struct ProcessIdentity {
  /// A host's name up to its first dot. A longer one is a '~' and its last 15 characters, which is
  /// where the nodes of a cluster differ.
  using HostName = std::array<char, 16>;

  static HostName shorten_host_name(std::string_view name);
  /// Reads the identity from the kernel and the launcher's environment variables.
  static ProcessIdentity get_current();

  [[nodiscard]] std::string_view host_name() const {
    const std::string_view padded{host.data(), host.size()};
    return padded.substr(0, padded.find('\0'));
  }

  HostName host{};
  uint32_t pid = 0;  ///< 0 until the peer has sent it, and for OFA's provider.
  std::optional<uint32_t> rank{};
};

}  // namespace dapple::cm
