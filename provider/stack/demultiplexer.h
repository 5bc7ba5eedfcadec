#pragma once

#include <functional>

#include "cm/handshake/manager.h"
#include "cm/ping/ping_service.h"

namespace dapple {

/// Receives every datagram of an IA and passes it to the protocol that its first byte names. Data
/// packets go straight to their peer's session. Every call needs the IA's lock.
class DatagramDemultiplexer final : public Link::Receiver {
 public:
  /// Registers itself as the receiver of `services.link`. All arguments must outlive it.
  DatagramDemultiplexer(const cm::Services& services, cm::Peers& peers, cm::Manager& manager,
                        const cm::PingService& ping_service);
  DatagramDemultiplexer(const DatagramDemultiplexer&) = delete;
  DatagramDemultiplexer& operator=(const DatagramDemultiplexer&) = delete;

  void on_datagram(const TransportAddress& from, Bytes datagram) override;
  void on_port_closed(const TransportAddress& peer_address) override;

  /// Receives the messages of raw UD endpoints. Returns false for a malformed one.
  std::function<bool(const TransportAddress&, Bytes)> on_raw_datagram;

 private:
  bool dispatch(const TransportAddress& from, Bytes datagram);
  bool dispatch_lookup(const TransportAddress& from, Bytes datagram);

  const cm::Services& services_;
  cm::Peers& peers_;
  cm::Manager& manager_;
  const cm::PingService& ping_service_;
};

}  // namespace dapple
