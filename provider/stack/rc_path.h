#pragma once

#include "channel/rc/verbs_resources.h"
#include "cm/data_path.h"

namespace dapple {

/// An RC queue pair on the IA's RDMA device. It is the only path that OFA's provider has.
class RcPath final : public cm::DataPath {
 public:
  explicit RcPath(rc::VerbsResources& device);

  void fill_default_offer(cm::Offer& offer) const override;
  Result<void> prepare(const LocalEnd& local) override;
  bool add_to_offer(const LocalEnd& local, cm::Peer& peer) override;
  Suitability get_suitability(const EndpointQueues& queues, const cm::Offer& request) override;
  Result<Opened> open(const LocalEnd& local, const RemoteEnd& remote,
                      OpenObserver& observer) override;

 private:
  rc::VerbsResources& device_;
};

}  // namespace dapple
