#pragma once

#include <memory>
#include <string>
#include <vector>

#include "config/option_table.h"

namespace dapple {

class Ep;
class Ia;

/// Connects an IA to the diagnostics layer above it. The IA owns its observer. Every call but
/// `on_process_exit` is made with the IA's lock held.
class IaObserver {
 public:
  /// Called once the IA's link is open.
  using Factory = std::unique_ptr<IaObserver> (*)(Ia& ia, std::string entry_name,
                                                  std::vector<Setting> settings);

  virtual ~IaObserver() = default;

  virtual void on_established(Ep& ep) noexcept = 0;
  /// Called while `ep` still has its connection.
  virtual void on_connection_ended(Ep& ep, bool is_broken) noexcept = 0;
  /// Adds the traffic of `ep` since the last call to the IA's counters.
  virtual void count_traffic(Ep& ep) noexcept = 0;
  /// Called after the IA's objects have been destroyed.
  virtual void on_close() noexcept = 0;
  /// Called in place of `on_close` if the process exits with the IA open.
  virtual void on_process_exit() noexcept = 0;
};

}  // namespace dapple
