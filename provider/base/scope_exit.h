#pragma once

#include <utility>

namespace dapple {

/// Runs an action when its scope ends, also by an exception or by the cancellation of the thread.
/// The action must not throw.
template <class Action>
class ScopeExit {
 public:
  explicit ScopeExit(Action action) : action_{std::move(action)} {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { action_(); }

 private:
  Action action_;
};

}  // namespace dapple
