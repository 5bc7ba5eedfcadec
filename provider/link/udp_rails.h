#pragma once

#include "link/udp_link.h"

namespace dapple {

/// Opens the link of an IA on UDP: a UdpLink, or a MultiRailLink if `port` has rails. A rail whose
/// sockets cannot be opened is left out.
Result<std::unique_ptr<Link>> open_udp_rails(const Port& port, const Options& options,
                                             Progress& progress, Counters& counters);

}  // namespace dapple
