// Queries to a peer that need no connection, for dapple-info. Each call blocks until the response
// arrives, and unlocks `guard` while it sleeps. It fails if the peer is unreachable or `timeout`
// expires.
#pragma once

#include "objects/ia.h"

namespace dapple {

struct PingResult {
  Duration round_trip;
  uint32_t max_packet_size;
  const char* data_path;
};

Result<PingResult> ping_peer(Ia& ia, LockGuard& guard, const sockaddr* address,
                             DAT_TIMEOUT timeout);

/// Finds the whole IA address behind one that a program has truncated, or behind an IP address and
/// a qualifier.
Result<sockaddr_in6> resolve_peer(Ia& ia, LockGuard& guard, const sockaddr* address,
                                  DAT_CONN_QUAL qualifier, DAT_TIMEOUT timeout);

}  // namespace dapple
