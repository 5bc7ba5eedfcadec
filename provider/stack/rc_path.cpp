#include "stack/rc_path.h"

#include "channel/rc/rc_channel.h"

namespace dapple {

RcPath::RcPath(rc::VerbsResources& device)
    : cm::DataPath{{.id = Path::rc,
                    .name = "rc",
                    .connections = &Counters::connections_rc,
                    // RC acknowledgements are not ordered with DREQ and DREP. This is many round
                    // trips of any fabric.
                    .completion_grace = 100ms}},
      device_{device} {}

void RcPath::fill_default_offer(cm::Offer& offer) const {
  offer.mtu = device_.mtu();
  offer.reads_in = device_.reads_in();
}

/// A request must carry the QPN, so the active side creates its queue pair before the path is
/// chosen.
Result<void> RcPath::prepare(const LocalEnd& local) {
  if (cm::is_srq_in_software(local.queues)) return {};
  auto channel = std::make_unique<rc::RcChannel>(device_, local.queues, local.observer);
  if (auto created = channel->create(); !created) return created;
  local.offer.qpn = channel->qpn();
  local.channel = std::move(channel);
  return {};
}

bool RcPath::add_to_offer(const LocalEnd& local, cm::Peer& /*peer*/) {
  return local.offer.qpn != 0;
}

cm::DataPath::Suitability RcPath::get_suitability(const EndpointQueues& queues,
                                                  const cm::Offer& /*request*/) {
  if (cm::is_srq_in_software(queues)) return Suitability::impossible;
  // If a local peer moved the SRQ to software, no other peer could use RC with it.
  return queues.shared != nullptr ? Suitability::preferred : Suitability::possible;
}

Result<cm::DataPath::Opened> RcPath::open(const LocalEnd& local, const RemoteEnd& remote,
                                          OpenObserver& observer) {
  if (!local.is_active_side) {
    if (auto prepared = prepare(local); !prepared) return forward_error(prepared);
  }
  local.offer.mtu = device_.path_mtu(remote.offer.mtu);
  return static_cast<rc::RcChannel&>(*local.channel)
      .connect({remote.peer_address, remote.offer.qpn, local.offer.mtu, remote.offer.reads_in},
               [&observer](const Result<void>& result) { observer.on_opened(result); })
      .transform([](rc::RcChannel::Connected timing) {
        return timing == rc::RcChannel::Connected::now ? Opened::now : Opened::later;
      });
}

}  // namespace dapple
