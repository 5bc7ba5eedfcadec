#include "diagnostics/stall_detector.h"

#include <unistd.h>

#include "base/scope_exit.h"

namespace dapple {
namespace {

// Half of the default keep-alive time, so that the warning comes well before a connection breaks.
constexpr Duration stall_warning_time = 30s;
// The warning is late by at most twice this interval.
constexpr Duration stall_scan_interval = 2s;
// With steps of 0.2 ms, an IA of any size spends under 1% of a core on scans.
constexpr Duration stall_scan_step_interval = 25ms;

std::string_view describe_stall_cause(const StatusScan::PeerSummary& peer, Path path) {
  if (peer.stall_reason == StatusScan::StallReason::receive) {
    return "the peer has posted no receive";
  }
  if (path == Path::shm) return "the peer does not read its ring, and may be stopped";
  if (path == Path::rc) return "the peer has posted no receive, or the link is down";
  if (peer.idle_time >= stall_warning_time / 2) {
    return "no packet arrives from the peer; it may be stopped, or the network may be down";
  }
  return "packets arrive from the peer, but it acknowledges no data; check the route and the MTU";
}

}  // namespace

StallDetector::StallDetector(Ia& ia, ScanState& scan_state) : ia_{ia}, scan_state_{scan_state} {
  ia_.progress().scheduler().schedule_timer(timer_, Clock::now() + stall_scan_interval);
}

void StallDetector::run_scan_step() {
  Scheduler& scheduler = ia_.progress().scheduler();
  scheduler.schedule_timer(timer_, Clock::now() + stall_scan_interval);
  if (!scan_) scan_.emplace(ia_, scan_state_, StatusScan::Listing::none);
  scan_->run_step();
  if (!scan_->is_finished()) {
    return scheduler.schedule_timer(timer_, Clock::now() + stall_scan_step_interval);
  }
  const ScopeExit reset_scan{[this] { scan_.reset(); }};
  log_new_stalls(scan_->get_stalled_peers());
}

void StallDetector::log_new_stalls(const StatusScan::PeerSummaries& peers) {
  std::set<StatusScan::PeerKey> stalled_peers;
  for (const auto& [key, peer] : peers) {
    if (peer.stall_time < stall_warning_time) continue;
    stalled_peers.insert(key);
    if (logged_peers_.contains(key)) continue;
    log::warn("requests to {} have made no progress for {} s: {}; see dapple-info --pid {}",
              peer.describe(ia_.stack().port().fabric), peer.stall_time / 1s,
              describe_stall_cause(peer, std::get<Path>(key)), getpid());
  }
  logged_peers_ = std::move(stalled_peers);
}

}  // namespace dapple
