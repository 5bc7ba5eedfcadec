#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "channel/channel.h"
#include "channel/soft/rud/stream_stats.h"
#include "cm/identity.h"
#include "config/option_table.h"
#include "diagnostics/wait_sampler.h"
#include "link/link.h"

namespace dapple {

namespace cm {
class Connection;
}
class Ep;
class Evd;

/// The state that all scans of one IA share.
struct ScanState {
  /// A clock that stops while this process is suspended, so that a suspension is not a stall.
  Time get_running_time();

  std::string entry_name;
  std::vector<Setting> settings;
  WaitSampler wait_sampler;
  Time last_scan_time = Clock::now();
  Time running_time{};
  uint64_t poll_count = 0;  ///< Dequeues and waits on all EVDs that take completions.
  Time last_poll_time{};    ///< In running time.
  uint64_t failed_send_count = 0;
  std::optional<Time> last_failed_send_time{};  ///< In running time.
};

/// One pass over an IA's EVDs and endpoints, in steps short enough not to delay traffic. The IA's
/// lock is held for each step, and any object may change between two steps. The scan updates the
/// counters, finds requests that make no progress, and can write the lines of
/// base/status_protocol.h.
class StatusScan {
 public:
  enum class Listing { none, peers, connections };

  /// What a connection waits for. A `WaitReason`, or the end of a connect or disconnect.
  enum class StallReason { none, receive, window, peer, handshake };

  /// The connections to one peer over one data path, taken together.
  struct PeerSummary {
    /// The peer's rank, process, host and address, as far as known.
    [[nodiscard]] std::string describe(Fabric fabric) const;

    TransportAddress peer_address;
    cm::ProcessIdentity identity;
    const char* path = "";
    std::optional<rud::StreamStats> stream;  ///< Only on reliable datagrams.
    std::optional<Duration> idle_time;       ///< Since the last packet; not on shm.
    RailStatuses rails;
    uint32_t connection_count = 0;
    uint64_t request_count = 0;
    uint64_t receives_completed = 0;
    uint64_t bytes_sent = 0;
    uint64_t bytes_received = 0;
    StallReason stall_reason =
        StallReason::none;  ///< That of the connection which has waited longest.
    Duration stall_time{};
    bool needs_receive = false;  ///< The peer has a message for which no receive is posted.
  };
  using PeerKey = std::tuple<uint64_t, Path>;
  using PeerSummaries = std::map<PeerKey, PeerSummary>;

  /// `ia` and `state` must outlive it.
  StatusScan(Ia& ia, ScanState& state, Listing listing);

  /// Returns the lines of the next step. After std::bad_alloc, the output is incomplete.
  std::string run_step();
  [[nodiscard]] bool is_finished() const { return phase_ == Phase::finished; }

  /// With `Listing::none`, the peers for which a request is stalled. Valid once finished.
  [[nodiscard]] const PeerSummaries& get_stalled_peers() const { return peers_; }

 private:
  enum class Phase { settings, evds, endpoints, peers, totals, finished };

  void scan_next_item(std::string& lines);
  void scan_object(const Evd& evd);
  void scan_object(Ep& ep, std::string& lines);
  PeerSummary& get_peer_summary(const cm::Connection& connection);
  void record_activity();
  void write_settings(std::string& lines) const;
  void write_totals(std::string& lines) const;

  Ia& ia_;
  ScanState& state_;
  Listing listing_;
  Phase phase_ = Phase::settings;
  Time now_{};
  ObjectCursor cursor_;
  PeerSummaries peers_;
  uint64_t connection_count_ = 0;
  uint64_t poll_count_ = 0;
  uint64_t queued_completion_count_ = 0;
  bool has_blocked_waiter_ = false;
};

}  // namespace dapple
