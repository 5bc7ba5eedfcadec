#pragma once

#include <map>

#include "base/clock.h"
#include "base/counters.h"
#include "link/link.h"
#include "link/shared_subnet.h"
#include "link/udp_socket.h"

namespace dapple {

/// The sending half of a UDP link. It has two sockets on the link's port.
///
/// A datagram counts against its socket's send buffer until it has left the host, and one for a
/// dead host waits 3 s for ARP. So the data socket carries only data for responsive peers, never
/// fragments, and applies backpressure. All else uses the control socket.
class UdpSender {
 public:
  /// `data_socket` and `counters` must outlive this.
  UdpSender(const UdpSocket& data_socket, UdpSocket control_socket, Counters& counters,
            std::optional<SharedSubnet> shared_subnet = {});

  /// As Link::send, for one datagram.
  void send(const TransportAddress& to, Bytes datagram);
  /// As Link::try_send. `segmented` passes all the datagrams to the kernel as one (GSO).
  Link::SendResult try_send(const TransportAddress& to, Bytes datagrams, size_t size,
                            bool segmented);
  /// The route's MTU with the IP and UDP headers, or 0 if there is no route.
  [[nodiscard]] uint32_t route_mtu(const Ip& peer) const {
    return control_socket_.query_route_mtu(peer);
  }

  /// Whether datagrams for `host` leave by the socket's interface, against the kernel's route.
  bool overrides_route(const Ip& host) {
    return shared_subnet_ && shared_subnet_->needs_override(host);
  }
  /// Null unless another interface is in the socket's subnet.
  SharedSubnet* get_shared_subnet() { return shared_subnet_ ? &*shared_subnet_ : nullptr; }
  /// For a link whose failure MultiRailLink logs.
  void disable_send_warning() { warns_of_errors_ = false; }
  void on_route_notice(const Ip& host) {
    if (shared_subnet_) shared_subnet_->on_notice(host);
  }

  /// Must be called with the source of each read.
  void on_received_from(const Ip& host) {
    if (!overflow_.empty()) [[unlikely]] {
      mark_responsive(host);
    }
  }
  /// Returns true once after a send has failed, which may have left an entry in the data socket's
  /// error queue.
  bool take_failure() { return std::exchange(failed_, false); }
  /// Whether the NIC has permanently rejected segmented sends.
  [[nodiscard]] bool cannot_segment() const { return cannot_segment_; }

 private:
  struct Overflow {
    uint32_t unacknowledged_count = 0;
    bool has_responded = false;
  };

  Link::SendResult send_unsegmented(const TransportAddress& to, Bytes datagrams, size_t size);
  int send_on_data_socket(const TransportAddress& to, Bytes datagrams, size_t size);
  void select_interface(const Ip& host);
  bool may_overflow(const Ip& host);
  void mark_responsive(const Ip& host);
  void on_dropped(const TransportAddress& to, int error);

  const UdpSocket& data_socket_;
  UdpSocket control_socket_;
  Counters& counters_;
  std::optional<SharedSubnet> shared_subnet_;
  bool is_interface_selected_ = false;
  bool warns_of_errors_ = true;
  bool failed_ = false;
  bool cannot_segment_ = false;
  int last_error_ = 0;

  /// The hosts that were sent to while the control socket was full.
  std::map<decltype(Ip::bytes), Overflow> overflow_;
  uint32_t unacknowledged_overflow_count_ = 0;
  Time overflow_expiry_{};
};

}  // namespace dapple
