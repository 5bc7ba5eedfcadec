// The checks of --self-test. Each moves data both ways between two processes, and compares it.
#pragma once

#include <span>

#include "tools/info/registry.h"
#include "tools/support/socket.h"

namespace dapple::info {

class CheckEndpoint;

struct SelfTestCheck {
  const char* name;
  void (CheckEndpoint::*run)();
};

/// The first is plain sends, which all the others need.
std::span<const SelfTestCheck> get_self_test_checks();

/// The status of a check for which the device lacks a feature.
inline constexpr int check_skipped = 77;

struct CheckRole {
  bool is_active;
  bool prints_result;  ///< Print the data path, or why the check is skipped.
};

/// Runs one side of a check; `socket` leads to the other side. It loads libdat2 and
/// frees nothing but the IA, so it needs a process of its own. Returns 0 or `check_skipped`, or
/// throws.
int run_check(const SelfTestCheck& check, const RegistryLine& entry, const tool::Socket& socket,
              CheckRole role);

/// Exchanges a value with the other side, which must have the same byte order.
template <class T>
void exchange(const tool::Socket& socket, const T& local, T& remote) {
  socket.write({reinterpret_cast<const char*>(&local), sizeof local});
  socket.read({reinterpret_cast<char*>(&remote), sizeof remote});
}

}  // namespace dapple::info
