#pragma once

#include "cm/data_path.h"
#include "cm/peers/peers.h"

namespace dapple {

/// The software engine over reliable datagrams on the IA's link. Every IA has this path.
class RudPath final : public cm::DataPath {
 public:
  RudPath(cm::Peers& peers, Fabric fabric, AtomicUnit* atomics)
      : cm::DataPath{{.id = Path::rud,
                      .name = fabric == Fabric::udp ? "udp" : "rud",
                      .connections = fabric == Fabric::udp ? &Counters::connections_udp
                                                           : &Counters::connections_rud,
                      // An active side that has aborted has no session. It would never acknowledge
                      // the close record, and the whole peer would be removed as stalled.
                      .closes_before_ready = false}},
        peers_{peers},
        atomics_{atomics} {}

  bool add_to_offer(const LocalEnd& local, cm::Peer& /*peer*/) override {
    return !cm::is_srq_on_device(local.queues);
  }

  Suitability get_suitability(const EndpointQueues& queues, const cm::Offer& /*request*/) override {
    return cm::is_srq_on_device(queues) ? Suitability::impossible : Suitability::possible;
  }

  Result<Opened> open(const LocalEnd& local, const RemoteEnd& remote,
                      OpenObserver& /*opener*/) override {
    local.channel.reset();
    local.channel = peers_.get_session(remote.peer, atomics_)
                        .open_channel(local.queues, local.observer, {local.id, remote.id});
    return Opened::now;
  }

  [[nodiscard]] bool is_drained() const override { return peers_.is_drained(); }

 private:
  cm::Peers& peers_;
  AtomicUnit* atomics_;
};

}  // namespace dapple
