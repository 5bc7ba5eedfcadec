#pragma once

#include <unordered_map>

#include "base/counters.h"
#include "channel/channel.h"
#include "channel/ud/address_handle_table.h"
#include "link/link.h"
#include "link/verbs.h"

namespace dapple::ud {

/// What precedes a raw datagram on the link: its type and the target's QPN.
inline constexpr uint32_t raw_header_size = 4;
/// IP fragments a datagram that exceeds the MTU.
inline constexpr uint32_t max_udp_message_size = 4096;

class UdpDatagrams;

/// Delivers the raw datagrams of a UDP or EFA link to their endpoints, by emulated QPNs.
class QpnDemultiplexer {
 public:
  QpnDemultiplexer(Link& link, Counters& counters, Random& random)
      : link_{link}, counters_{counters}, random_{random} {}

  /// False if the datagram is malformed.
  bool deliver(const TransportAddress& from, Bytes datagram);

 private:
  friend class UdpDatagrams;

  Link& link_;
  Counters& counters_;
  Random& random_;
  std::unordered_map<uint32_t, EndpointQueues*> endpoints_;
};

/// A raw UD endpoint on UDP or EFA, whose datagrams travel on the IA's link.
class UdpDatagrams final : public Channel {
 public:
  UdpDatagrams(QpnDemultiplexer& demultiplexer, EndpointQueues& queues,
               const AddressHandleTable& address_handles);
  UdpDatagrams(const UdpDatagrams&) = delete;
  UdpDatagrams& operator=(const UdpDatagrams&) = delete;
  ~UdpDatagrams() override { demultiplexer_.endpoints_.erase(qpn_); }

  [[nodiscard]] uint32_t qpn() const { return qpn_; }
  int post_request(WorkRequest& work) override;
  int post_receive(WorkRequest& /*work*/) override { return 0; }

 private:
  QpnDemultiplexer& demultiplexer_;
  EndpointQueues& queues_;
  const AddressHandleTable& address_handles_;
  uint32_t qpn_ = 0;
};

}  // namespace dapple::ud
