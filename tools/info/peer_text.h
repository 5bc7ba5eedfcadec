// How a peer is written on the command line. Every form in which Dapple or its tools print an
// address is read here.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "address/address.h"

namespace dapple::info {

/// Whoever listens on a qualifier at a host: "HOST:QUALIFIER", or "IP, qualifier N" from the log.
struct ListenerName {
  std::string host;
  uint64_t qualifier;
};

/// A TransportAddress comes from the log's "IP UDP port N", "IP QPN N" or "LID N QPN N". A
/// sockaddr_in6 comes from its own fields: "qpn=N,lid=N[,gid=ADDRESS][,scope=N]", or dapple-dtest's
/// "AF_INET6 GID QPN N LID N".
using PeerName = std::variant<ListenerName, TransportAddress, sockaddr_in6>;

/// These throw tool::UsageError.
PeerName parse_peer(std::string_view text);
uint64_t parse_qualifier(std::string_view text);

/// The address with which the IA at `local` reaches a peer that is not a ListenerName. Throws
/// tool::UsageError rather than return one that leads to a host which the user did not mean.
sockaddr_in6 get_ia_address(const PeerName& peer, const sockaddr_in6& local);

std::string format_ia_address(const sockaddr_in6& address);

}  // namespace dapple::info
