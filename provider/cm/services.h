#pragma once

#include <functional>
#include <vector>

#include "cm/data_path.h"
#include "cm/identity.h"
#include "cm/lookup/lookup.h"

namespace dapple::cm {

/// The dependencies of an IA's protocols, which do I/O only through these, so that a simulation can
/// replace them all. Each must outlive the protocols.
struct Services {
  Link& link;
  Scheduler& scheduler;
  Counters& counters;
  Random& random;
  const Options& options;

  Lookup* lookup = nullptr;  ///< Needed only to connect to a plain IP address.

  const JobKey* key = nullptr;
  ProcessIdentity identity{};
  uint16_t host_tag = 0;  ///< Identifies this host's network namespace. 0 unless the link is UDP.
  /// Returns the likely reason why a peer does not respond, and the remedy.
  std::function<std::string(const TransportAddress&)> explain_no_response{};

  /// Returns the tag for this IA's address. Hosts with one IP address get equal IA addresses only
  /// if `ports` makes them pick the same ports, so any other address keeps its plain form.
  [[nodiscard]] uint16_t get_published_host_tag() const { return options.ports ? host_tag : 0; }
};

}  // namespace dapple::cm
