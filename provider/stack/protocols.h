#pragma once

#include <vector>

#include "stack/demultiplexer.h"
#include "stack/rud_path.h"

namespace dapple {

/// The protocols of one IA, connected to each other and to its link. They do I/O only through
/// `services`, so the simulation runs this same assembly. Every call needs the IA's lock.
struct Protocols {
  /// `preferred_paths` are the data paths that are faster than reliable datagrams, the fastest
  /// first. `atomics` is set if software channels must run their atomics on the RDMA device.
  explicit Protocols(cm::Services ia_services, std::vector<cm::DataPath*> preferred_paths = {},
                     AtomicUnit* atomics = nullptr)
      : services{std::move(ia_services)},
        rud_path{peers, services.link.fabric(), atomics},
        paths{std::move(preferred_paths), rud_path} {}

  const cm::Services services;
  cm::Peers peers{services.link, services.scheduler, services.counters, services.random,
                  services.options};
  RudPath rud_path;
  const cm::DataPaths paths;
  cm::PingService ping_service{services, paths.all()};
  cm::Manager manager{services, peers, paths};
  DatagramDemultiplexer demultiplexer{services, peers, manager, ping_service};
};

}  // namespace dapple
