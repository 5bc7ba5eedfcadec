#include "stack/demultiplexer.h"

#include "base/no_cancel.h"
#include "link/rail_wire.h"

namespace dapple {

DatagramDemultiplexer::DatagramDemultiplexer(const cm::Services& services, cm::Peers& peers,
                                             cm::Manager& manager,
                                             const cm::PingService& ping_service)
    : services_{services}, peers_{peers}, manager_{manager}, ping_service_{ping_service} {
  services.link.set_receiver(*this);
}

void DatagramDemultiplexer::on_datagram(const TransportAddress& from, Bytes datagram) {
  try {
    if (datagram.empty() || !dispatch(from, datagram)) ++services_.counters.dropped_malformed;
  } catch (const std::bad_alloc&) {
    ++services_.counters.dropped_no_room;
  }
}

/// Returns false if `datagram` is malformed.
bool DatagramDemultiplexer::dispatch(const TransportAddress& from, Bytes datagram) {
  const auto type = static_cast<PacketType>(datagram[0]);
  if (type >= PacketType::data && type <= PacketType::reset) [[likely]] {
    return peers_.receive(from, datagram);
  }
  switch (type) {
    case PacketType::handshake:
      return manager_.receive(from, datagram);
    case PacketType::raw:
      return on_raw_datagram && on_raw_datagram(from, datagram);
    case PacketType::ping:
    case PacketType::pong:
      return ping_service_.on_datagram(from, datagram);
    case PacketType::lookup:
    case PacketType::found:
      return dispatch_lookup(from, datagram);
    case PacketType::rail_list:
      return decline_rail_list(services_.link, from, datagram);
    default:
      return false;
  }
}

/// Lookups share the link's UDP port if the `ports` option is set.
bool DatagramDemultiplexer::dispatch_lookup(const TransportAddress& from, Bytes datagram) {
  if (services_.lookup == nullptr) return false;
  const CancelDisableGuard no_cancel;
  const Bytes response = services_.lookup->on_datagram(from, datagram);
  if (!response.empty()) services_.link.send(from, response);
  return true;
}

void DatagramDemultiplexer::on_port_closed(const TransportAddress& peer_address) {
  if (services_.lookup != nullptr) services_.lookup->on_port_closed(peer_address);
  peers_.on_port_closed(peer_address);
}

}  // namespace dapple
