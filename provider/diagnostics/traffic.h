// Derives an IA's traffic counters from the counters of its endpoints.
#pragma once

#include <optional>

#include "channel/soft/rud/stream_stats.h"
#include "objects/ep.h"

namespace dapple {

/// The totals of `ep` since it was created, or since the consumer reset its counters.
Traffic get_traffic(const Ep& ep);

/// Adds the traffic of `ep` since the last call to the IA's counters, and returns it.
Traffic collect_traffic(Ep& ep);

void add_traffic(Traffic& total, const Traffic& increment);

/// Empty unless `connection` uses reliable datagrams and its peer has not been lost.
std::optional<rud::StreamStats> get_stream_stats(const cm::Connection& connection);

/// The increase of a counter that may have been reset to 0 between the two readings.
constexpr uint64_t get_increase(uint64_t previous, uint64_t current) {
  return current >= previous ? current - previous : current;
}

}  // namespace dapple
