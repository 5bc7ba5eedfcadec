// --resolve, --ping and --listen: what needs an open IA.
#pragma once

#include <functional>

#include "tools/info/peer_text.h"
#include "tools/info/registry.h"
#include "tools/info/report.h"

namespace dapple::info {

/// Finds a peer's full IA address, and the host that it is on.
Findings resolve_peer(const RegistryLine& entry, const PeerName& peer, unsigned seconds);

Findings ping_peer(const RegistryLine& entry, const PeerName& peer, unsigned count,
                   unsigned seconds);

/// Announces an IA that can be resolved and pinged, and keeps it until a signal ends the process.
[[noreturn]] void listen_as_peer(const RegistryLine& entry, uint64_t qualifier,
                                 const std::function<void(const Findings&)>& announce);

}  // namespace dapple::info
