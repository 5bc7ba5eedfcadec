#pragma once

#include "objects/ia_observer.h"

namespace dapple {

/// Assembles the diagnostics of one IA: the status socket, the stall warnings, the counters in the
/// log and the statistics file. They run under the IA's lock, on whichever thread polls the IA.
std::unique_ptr<IaObserver> make_monitor(Ia& ia, std::string entry_name,
                                         std::vector<Setting> settings);

}  // namespace dapple
