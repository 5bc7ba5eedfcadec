#pragma once

#include <map>
#include <optional>

#include "device/routes.h"

namespace dapple {

/// The subnet of an IA's interface, where another interface is in that subnet too. The kernel then
/// routes all traffic through one of them, whatever the source address.
///
/// Overriding the route makes the peer learn this interface's MAC address by ARP, and send to it. A
/// strict rp_filter drops such packets. So with that filter, the route is overridden only for a
/// host that overrides its own: it then uses another ARP table, which the filter keeps correct.
class SharedSubnet {
 public:
  /// Returns nothing if no other interface has a route into the subnet of `ip`. `is_primary` is
  /// false for the further addresses of an IA, which never override a route under a strict
  /// rp_filter.
  static std::optional<SharedSubnet> find(const Ip& ip, unsigned interface_index, bool is_primary);

  /// Whether datagrams for `host` must be forced through the IA's interface.
  bool needs_override(const Ip& host);
  /// Whether to send `host` a PacketType::route_notice with each handshake message.
  bool needs_notice(const Ip& host) { return is_primary_ && find_misrouted(host) != nullptr; }
  void on_notice(const Ip& host);
  enum class StreamRoute { kernel, bound_to_interface, none };
  /// How a TCP connection with `host` must be routed at present.
  StreamRoute select_stream_route(const Ip& host);
  [[nodiscard]] const std::string& get_interface() const { return interface_; }
  [[nodiscard]] bool has_strict_filter() const { return has_strict_filter_; }
  /// Warns once if data for `host` leaves by another interface.
  void warn_if_misrouted(const Ip& host);

 private:
  struct Host {
    bool is_remote;
    bool is_misrouted;  ///< The kernel's route to it leaves by another interface.
    bool has_sent_notice = false;
  };

  SharedSubnet(const Ip& ip, const RouteEntry& route, bool is_primary);
  /// Returns null unless `host` is in the subnet.
  Host* find_host(const Ip& host);
  /// Returns null unless `host` is misrouted.
  Host* find_misrouted(const Ip& host);

  Ip ip_;
  RouteEntry route_;
  std::string interface_;
  bool has_strict_filter_ = false;
  bool is_primary_;
  bool has_warned_ = false;
  std::map<decltype(Ip::bytes), Host> hosts_;
};

}  // namespace dapple
