#pragma once

#include <cstdint>
#include <utility>

#include "base/clock.h"

namespace dapple {

struct PeerRecord;

/// Counts of the consumer's operations and payload bytes. RDMA counts at the side that posts it.
struct Traffic {
  uint64_t request_count = 0;
  uint64_t receive_count = 0;
  uint64_t send_bytes = 0;
  uint64_t write_bytes = 0;
  uint64_t read_bytes = 0;
  uint64_t receive_bytes = 0;
  uint64_t immediate_bytes = 0;  ///< Of the peer's writes with immediate data.

  [[nodiscard]] uint64_t get_bytes_sent() const { return send_bytes + write_bytes; }
  [[nodiscard]] uint64_t get_bytes_received() const {
    return receive_bytes + immediate_bytes + read_bytes;
  }
};

/// Measures how long a position has not changed, from periodic samples of it.
class StallClock {
 public:
  /// Returns the time since the first of the consecutive samples that had this `position`.
  Duration sample(uint64_t position, Time now) {
    if (std::exchange(position_, position) != position || start_time_ == never) start_time_ = now;
    return now - start_time_;
  }
  void reset() { start_time_ = never; }

 private:
  uint64_t position_ = 0;
  Time start_time_ = never;
};

/// What the diagnostics layer stores in an endpoint. It derives totals and stalls by comparing
/// samples, so that the data path does no work for them.
struct EpSnapshot {
  Traffic counted_traffic;  ///< Already added to the IA's counters.
  StallClock oldest_request;
  StallClock oldest_packet;           ///< Of all packets to the endpoint's peer.
  Time handshake_start_time{};        ///< Of the latest connect, accept or disconnect.
  PeerRecord* peer_record = nullptr;  ///< Set while connected, if `stats_dir` is set.
};

}  // namespace dapple
