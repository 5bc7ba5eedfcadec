// IA addresses, and how they are read after a program has truncated them. See docs/wire.md.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "address/fabric.h"
#include "address/ip.h"
#include "base/bytes.h"
#include "base/error.h"
#include "base/random.h"

namespace dapple {

/// The maximum number of NICs that an IA on UDP uses.
inline constexpr size_t max_rail_count = 8;

/// The destination of datagrams to an IA.
struct TransportAddress {
  Ip ip;           ///< The IP address or GID. Empty if InfiniBand routes by LID alone.
  uint32_t qpn{};  ///< The QPN, or the port on UDP.
  uint16_t lid{};  ///< On InfiniBand only.
  /// On InfiniBand: the port accepts only packets with a global route header (GRH), so its GID is
  /// needed too. This applies to virtual functions, and those of one HCA may share a LID.
  bool needs_grh{};
  /// On UDP: a hash that identifies the host's network namespace, or 0 if unknown. It tells apart
  /// hosts that have the same IP address, and takes no part in comparisons.
  uint16_t host_tag{};

  /// Ignores the GID if there is a LID, since a peer's GID is not always known.
  bool operator==(const TransportAddress& other) const {
    return qpn == other.qpn && lid == other.lid && (lid != 0 || ip == other.ip);
  }
  [[nodiscard]] uint64_t hash() const;
  /// Returns "?" if memory is short, so that logging never interrupts error handling.
  [[nodiscard]] std::string to_string() const noexcept;
  /// As `to_string`, but for messages: on UDP it names the port as a firewall rule needs it.
  [[nodiscard]] std::string describe(Fabric fabric) const noexcept;

  struct Hash {
    size_t operator()(const TransportAddress& location) const { return location.hash(); }
  };
};

/// The 28 bytes of an IA address, overlaid on sockaddr_in6. The handshake carries them too.
struct WireAddress {
  /// In a handshake message, `mark` and `fabric` contain the host tag.
  [[nodiscard]] uint16_t get_host_tag() const { return mark << 8 | fabric; }
  void set_host_tag(uint16_t tag) {
    mark = tag >> 8;
    fabric = tag & 0xff;
  }
  uint16_t family;
  Be16 lid;
  Be32 qpn;
  Ip gid;
  uint8_t mark;    ///< A signature that distinguishes Dapple's UDP, RoCE and EFA addresses from
                   ///< InfiniBand's.
  uint8_t fabric;  ///< A Fabric, if `mark` is set.
  uint8_t sl;
  uint8_t qp_type;
};
static_assert(sizeof(WireAddress) == sizeof(sockaddr_in6));

inline constexpr uint8_t qp_type_rc = 2;
inline constexpr uint8_t qp_type_ud = 4;

/// The destination that a consumer's address denotes.
struct Target {
  enum class Kind {
    adapter,  ///< The IA at `location`.
    host,     ///< The listener on the qualifier at `location.ip`, which must have `location.qpn` if
              ///< that is set.
    other_fabric,  ///< An IA on a fabric or IP version that the local IA cannot reach.
  };
  Kind kind;
  TransportAddress location;
  Fabric fabric;
};

const char* get_fabric_name(Fabric fabric);

/// An EFA GID is link-local, so its bytes 4 to 7 are zero. A TransportAddress stores the host's
/// IPv4 address there, or 0, for programs that truncate an address before the GID.
Ip encode_efa_address(const Ip& gid, const Ip& host);
Ip get_efa_gid(const Ip& encoded);
Ip get_efa_host(const Ip& encoded);
/// Whether a GID ends in an EUI-64 made from a MAC address, which distinguishes it from garbage.
bool ends_in_mac(const Ip& gid);

/// Returns false for x.y.255.255, whose LID field would equal that of x.y.0.0.
bool has_address_form(Fabric fabric, const Ip& ip);

sockaddr_in6 make_inet6_address(Fabric fabric, const TransportAddress& location, uint8_t sl);

/// Returns the AF_INET form: `ip`, with the LID, the QPN and a checksum as a hint in sin_zero.
sockaddr_in6 make_inet_address(Fabric fabric, const TransportAddress& location, const Ip& ip);

/// Returns the IP address or GID in an AF_INET6 IA address, without the host tag.
Ip get_address_ip(const sockaddr_in6& address);

/// Returns the GIDs that are known to have `lid`.
using KnownGids = std::function<std::vector<Ip>(uint16_t lid)>;

/// Reads an address as seen from the IA at `local_address`. Only its first 16 bytes need exist, and
/// only the first 8 need be valid, unless the peer is on IPv6, or needs a GID that is not known
/// here.
Result<Target> read_address(const sockaddr* address, Fabric fabric,
                            const TransportAddress& local_address,
                            const KnownGids& known_gids = {});

/// Reads a plain IP address, with its port in place of the QPN.
Result<TransportAddress> read_socket_address(const sockaddr* address);

/// Convert to and from a socket address of the IP address's family.
inline sockaddr_in6 to_socket_address(const Ip& ip, uint32_t port, unsigned interface_index) {
  sockaddr_in6 address{};
  address.sin6_port = htons(port);
  if (ip.is_v4()) {
    address.sin6_family = AF_INET;
    address.sin6_flowinfo = htonl(ip.v4());  // This field has the offset of sockaddr_in::sin_addr.
  } else {
    address.sin6_family = AF_INET6;
    address.sin6_addr = std::bit_cast<in6_addr>(ip);
    address.sin6_scope_id = interface_index;
  }
  return address;
}

inline TransportAddress to_transport_address(const sockaddr_in6& address) {
  return {address.sin6_family == AF_INET ? Ip::from_v4(ntohl(address.sin6_flowinfo))
                                         : std::bit_cast<Ip>(address.sin6_addr),
          ntohs(address.sin6_port)};
}

}  // namespace dapple
