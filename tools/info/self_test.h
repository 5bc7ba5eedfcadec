// dapple-info --self-test: runs the checks of self_test_checks.h on each RDMA port and data mode.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tools/info/registry.h"
#include "tools/info/report.h"

namespace dapple::info {

struct SelfTest {
  /// Where the other end of each check runs.
  enum class PeerRole { this_host, remote_client, remote_server };

  RegistryLine entry;
  bool entry_only = false;  ///< Test the entry's own port and settings, and not every port.
  PeerRole peer_role = PeerRole::this_host;
  std::string host;     ///< Of a `remote_server`.
  uint16_t tcp_port{};  ///< Of the control connection between the two hosts.
  unsigned seconds{};   ///< For one check.
};

Findings run_self_test(const SelfTest& test);

}  // namespace dapple::info
