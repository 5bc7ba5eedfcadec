#pragma once

#include <optional>
#include <set>

#include "diagnostics/status_scan.h"

namespace dapple {

/// Scans an IA periodically, and logs one warning for each peer whose requests make no progress.
class StallDetector {
 public:
  StallDetector(Ia& ia, ScanState& scan_state);

 private:
  void run_scan_step();
  void log_new_stalls(const StatusScan::PeerSummaries& peers);

  Ia& ia_;
  ScanState& scan_state_;
  std::optional<StatusScan> scan_;
  std::set<StatusScan::PeerKey> logged_peers_;  ///< A peer is removed when it makes progress.
  Timer timer_{Callback::to<&StallDetector::run_scan_step>(this)};
};

}  // namespace dapple
