#pragma once

#include <map>
#include <string>
#include <tuple>

#include "cm/identity.h"
#include "diagnostics/stats_file.h"
#include "diagnostics/wait_sampler.h"
#include "objects/ep.h"

namespace dapple {

/// The totals of all connections to one process over one data path. It outlives the connections.
struct PeerRecord {
  struct PacketCounts {
    uint64_t sent = 0;
    uint64_t lost = 0;
  };

  TransportAddress address;
  cm::ProcessIdentity identity;
  const char* path_name = "";
  Traffic traffic;
  PacketCounts packets;
  PacketCounts last_stream_packets;  ///< A new session's stream starts again at 0.
  /// The Unix time at which a connection first broke or the port was reported closed, or 0.
  int64_t break_time_us = 0;
  bool is_broken = false;
};

/// Implements `stats_dir`: keeps the totals of each peer, and writes the IA's statistics file in
/// the format of docs/counters.md. Every call needs the IA's lock.
///
/// A process that is killed writes nothing more. So the file is also written at open, at growing
/// intervals, and when the first peers fail, since the launcher then kills the other ranks.
class StatsRecorder {
 public:
  /// `wait_sampler` must take no sample after this is destroyed.
  StatsRecorder(Ia& ia, std::string_view entry_name, WaitSampler& wait_sampler);

  /// Throws std::bad_alloc. The endpoint's traffic then counts for an unknown peer.
  void on_established(Ep& ep);
  void on_connection_ended(Ep& ep, bool is_broken);
  void record_traffic(Ep& ep, const Traffic& increase);
  /// `state` is "closed" or "exited".
  void write_final_file(std::string_view state);

 private:
  /// The hash of the peer's address, its process id, and the data path.
  using PeerKey = std::tuple<uint64_t, uint32_t, Path>;

  void record_break(PeerRecord& peer);
  void update_next_endpoints();
  void write_checkpoint();
  [[nodiscard]] std::string format_document(std::string_view state);

  Ia& ia_;
  const WaitSampler& wait_sampler_;
  std::string constant_fields_;
  StatsFile file_;
  std::map<PeerKey, PeerRecord> peers_;
  PeerRecord datagram_peers_;  ///< Raw UD endpoints do not count by peer.
  PeerRecord unknown_peers_;
  int early_checkpoint_count_ = 0;
  Duration checkpoint_interval_ = 1s;
  ObjectCursor update_cursor_;
  Timer checkpoint_timer_{Callback::to<&StatsRecorder::write_checkpoint>(this)};
};

}  // namespace dapple
