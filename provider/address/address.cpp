#include "address/address.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <format>
#include <optional>

namespace dapple {
namespace {

constexpr uint8_t dapple_signature = 0xda;
// Replaces `dapple_signature` if a host tag follows in place of the SL and the QP type.
constexpr uint8_t tagged_signature = 0xdb;
// Precedes a host tag in the zeros of an IPv4-mapped address. No IPv6 address is in 00da::/16.
constexpr uint16_t host_tag_prefix = 0x00da;
constexpr uint16_t lid_for_zero = 0xffff;
constexpr uint16_t first_multicast_lid = 0xc000;
constexpr size_t min_readable_size = 16;
// Set in the byte before an InfiniBand QPN if the port needs a GRH. The other 7 bits are a hash of
// the GUID.
constexpr uint32_t grh_flag = 0x80;

struct InetAddress {
  uint16_t family;
  Be16 ignored;
  Be32 ip;
  Be16 lid;
  boost::endian::big_uint24_t qpn;
  boost::endian::big_uint24_t check;
};
static_assert(sizeof(InetAddress) == min_readable_size);

uint32_t compute_hint_checksum(const InetAddress& address, Fabric fabric) {
  const uint64_t encoded = uint64_t{address.lid} << 32 | address.qpn;
  return mix(mix(address.ip, static_cast<uint64_t>(fabric) << 32), encoded) >> 40;
}

int get_qpn_bit_count(Fabric fabric) {
  return fabric == Fabric::udp || fabric == Fabric::efa ? 16 : 24;
}

/// Returns the mask of the low IP address bits that are embedded in the first 8 bytes.
uint32_t get_embedded_ip_mask(Fabric fabric) {
  return get_qpn_bit_count(fabric) == 16 ? 0xffffffff : 0xffffff;
}

Ip replace_last_word(Ip ip, uint32_t word) {
  store(reinterpret_cast<std::byte*>(&ip.bytes[12]), Be32{word});
  return ip;
}

bool is_first_half_zero(const Ip& ip) {
  return std::all_of(ip.bytes.begin(), ip.bytes.begin() + 8,
                     [](uint8_t byte) { return byte == 0; });
}

/// If the GID is needed, the address has its halves swapped, so that truncation to 16 bytes keeps
/// the GUID. The other half is the subnet prefix, which the active side shares.
Ip swap_halves(Ip gid) {
  std::rotate(gid.bytes.begin(), gid.bytes.begin() + 8, gid.bytes.end());
  return gid;
}

Ip restore_gid(const Ip& swapped, const Ip& local_address) {
  Ip gid = local_address;
  std::copy_n(swapped.bytes.begin(), 8, gid.bytes.begin() + 8);
  return gid;
}

uint32_t compute_grh_byte(const Ip& gid) {
  return grh_flag | mix(0, load<Le64>(bytes_of(gid).data() + 8)) >> 57;
}

/// Tests the address with a futex call that reads the word and wakes no thread.
bool is_readable(uintptr_t word) {
  return syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, word, 0) == 0 || errno != EFAULT;
}

/// Copies all 28 bytes, or the first 16 if the rest would lie on a page that cannot be read.
__attribute__((no_sanitize("address", "thread"))) WireAddress
read_available_bytes(const sockaddr* address) {
  constexpr uintptr_t page = 4096;
  std::array<uint8_t, sizeof(WireAddress)> bytes{};
  const auto start = reinterpret_cast<uintptr_t>(address);
  const uintptr_t last = start + bytes.size() - 1;
  const bool is_complete =
      (start + min_readable_size - 1) / page == last / page || is_readable(last - last % page);
  const auto* from = reinterpret_cast<const volatile uint8_t*>(address);
  for (size_t i = 0; i < (is_complete ? bytes.size() : min_readable_size); ++i) bytes[i] = from[i];
  return std::bit_cast<WireAddress>(bytes);
}

/// Returns the fabric that the last four bytes name, or nothing if they were truncated.
std::optional<Fabric> get_marked_fabric(const WireAddress& address) {
  if (address.qp_type != qp_type_ud || address.sl > 15) return {};
  const auto fabric = static_cast<Fabric>(address.fabric);
  if (address.mark == dapple_signature &&
      (fabric == Fabric::udp || fabric == Fabric::roce || fabric == Fabric::efa)) {
    return fabric;
  }
  // An InfiniBand address has no signature, so its GID prefix distinguishes it from garbage.
  const Ip gid = address.qpn >> 24 >= grh_flag ? swap_halves(address.gid) : address.gid;
  const bool has_prefix = gid.bytes[0] == 0xfe && gid.bytes[1] >= 0x80;
  if (address.mark == 0 && address.fabric == 0 && has_prefix) return Fabric::infiniband;
  return {};
}

/// Programs keep only 16 bytes of an address, so the tag goes there if the IP address leaves space.
void insert_host_tag(WireAddress& address, uint16_t tag) {
  if (address.gid.is_v4()) {
    store(reinterpret_cast<std::byte*>(address.gid.bytes.data()),
          Be32{uint32_t{host_tag_prefix} << 16 | tag});
  } else {
    address.mark = tagged_signature;
    address.sl = tag >> 8;
    address.qp_type = tag & 0xff;
  }
}

/// Reverses `insert_host_tag`. Returns the tag, or 0 if there is none.
uint16_t extract_host_tag(WireAddress& address) {
  const uint64_t first_half = load<Be64>(bytes_of(address.gid).data());
  if (first_half >> 48 == host_tag_prefix && static_cast<uint32_t>(first_half) == 0) {
    std::fill_n(address.gid.bytes.begin(), sizeof first_half, 0);
    return static_cast<uint16_t>(first_half >> 32);
  }
  if (address.mark != tagged_signature || static_cast<Fabric>(address.fabric) != Fabric::udp)
    return 0;
  address.mark = dapple_signature;
  const uint8_t high_byte = std::exchange(address.sl, 0);
  return high_byte << 8 | std::exchange(address.qp_type, qp_type_ud);
}

Target read_inet(const InetAddress& address, Fabric fabric, const TransportAddress& local_address) {
  const Ip ip = Ip::from_v4(address.ip);
  for (const Fabric hinted : {Fabric::udp, Fabric::roce, Fabric::infiniband, Fabric::efa}) {
    if (address.qpn == 0 || address.check != compute_hint_checksum(address, hinted)) continue;
    // The hint has no space for a GID, so the caller must look the GID up at the host.
    if (hinted == fabric && (local_address.needs_grh || fabric == Fabric::efa)) {
      return {Target::Kind::host, {ip, address.qpn}, fabric};
    }
    const TransportAddress location{hinted == Fabric::infiniband ? Ip{} : ip, address.qpn,
                                    address.lid};
    return {hinted == fabric ? Target::Kind::adapter : Target::Kind::other_fabric, location,
            hinted};
  }
  // On UDP, a host tag is XORed into the low 16 bits of the checksum.
  const uint32_t tag = address.check ^ compute_hint_checksum(address, Fabric::udp);
  if (address.lid == 0 && address.qpn != 0 && address.qpn <= UINT16_MAX && tag <= UINT16_MAX) {
    return {fabric == Fabric::udp ? Target::Kind::adapter : Target::Kind::other_fabric,
            {.ip = ip, .qpn = address.qpn, .host_tag = static_cast<uint16_t>(tag)},
            Fabric::udp};
  }
  return {Target::Kind::host, {ip}, fabric};
}

/// Returns the IP address bits and the QPN that are embedded in the first 8 bytes.
std::pair<uint32_t, uint32_t> unpack_ip(const WireAddress& address, Fabric fabric) {
  const uint32_t low = address.lid == lid_for_zero ? 0 : uint32_t{address.lid};
  return {(address.qpn >> get_qpn_bit_count(fabric)) << 16 | low,
          address.qpn & ((1U << get_qpn_bit_count(fabric)) - 1)};
}

Target read_ip_fabric(const WireAddress& address, Fabric fabric,
                      const TransportAddress& local_address) {
  const auto [embedded_bits, qpn] = unpack_ip(address, fabric);
  const uint32_t mask = get_embedded_ip_mask(fabric);

  // A truncated IPv4 address has a zero first half, so such a GID is trusted only if it is IPv4.
  const bool is_plausible = address.gid.is_v4() || !is_first_half_zero(address.gid) ||
                            (address.gid.is_loopback() && get_marked_fabric(address));
  const bool is_complete = is_plausible && (address.gid.v4() & mask) == embedded_bits;
  const Ip ip = is_complete ? address.gid
                            : replace_last_word(local_address.ip,
                                                (local_address.ip.v4() & ~mask) | embedded_bits);
  // A nonzero first half is an IPv6 prefix, and must match that of the reconstructed address.
  const bool same_prefix =
      is_first_half_zero(address.gid) ||
      std::equal(ip.bytes.begin(), ip.bytes.begin() + 8, address.gid.bytes.begin());
  const bool reachable = same_prefix && ip.is_v4() == local_address.ip.is_v4();
  return {reachable ? Target::Kind::adapter : Target::Kind::other_fabric, {ip, qpn}, fabric};
}

std::unexpected<Error> make_family_error(int family) {
  return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED,
              "address family {} is neither AF_INET nor AF_INET6; pass an IA or IP address",
              family);
}

std::unexpected<Error> make_malformed_error(std::string_view cause) {
  return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_MALFORMED,
              "cannot connect: the address {}; pass the peer's IA address or its IP address",
              cause);
}

std::unexpected<Error> make_missing_gid_error(const TransportAddress& peer,
                                              std::string_view reason) {
  return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
              "cannot connect to {}: {}, and the address was truncated before it; pass at "
              "least its first 16 bytes, or the peer's IP address",
              peer.to_string(), reason);
}

Result<Target> read_efa(const WireAddress& address, const TransportAddress& local_address) {
  const auto [word, qpn] = unpack_ip(address, Fabric::efa);
  const Ip host = Ip::from_v4(word);
  const Ip gid = restore_gid(address.gid, get_efa_gid(local_address.ip));
  if (ends_in_mac(gid) || (get_marked_fabric(address) && !is_first_half_zero(address.gid))) {
    return Target{Target::Kind::adapter, {encode_efa_address(gid, host), qpn}, Fabric::efa};
  }
  if (word != 0) return Target{Target::Kind::host, {host, qpn}, Fabric::efa};
  return make_missing_gid_error({host, qpn}, "EFA finds a peer by its GID");
}

Result<Target> read_infiniband(const WireAddress& address, const TransportAddress& local_address,
                               const KnownGids& known_gids) {
  const uint32_t check = address.qpn >> 24;
  if (address.lid >= first_multicast_lid || (check != 0 && check < grh_flag)) {
    return make_malformed_error("has a LID or QPN that InfiniBand does not allow");
  }
  TransportAddress peer{{}, address.qpn & 0xffffff, address.lid, check != 0};
  const auto matches_checksum = [&](const Ip& gid) {
    return check == 0 || check == compute_grh_byte(gid);
  };
  if (peer.needs_grh) {
    const Ip gid = restore_gid(address.gid, local_address.ip);
    if (!is_first_half_zero(address.gid) && matches_checksum(gid)) peer.ip = gid;
  } else if (address.qp_type == qp_type_ud && address.mark == 0 && address.fabric == 0) {
    peer.ip = address.gid;
  }
  if (peer.ip.empty() && (peer.needs_grh || local_address.needs_grh)) {
    std::vector<Ip> gids = known_gids ? known_gids(peer.lid) : std::vector<Ip>{};
    if (peer.lid == local_address.lid) gids.insert(gids.begin(), local_address.ip);
    const auto gid = std::ranges::find_if(gids, matches_checksum);
    if (gid == gids.end())
      return make_missing_gid_error(peer, "a virtual function needs the peer's GID");
    peer.ip = *gid;
  }
  return Target{Target::Kind::adapter, peer, Fabric::infiniband};
}

}  // namespace

uint64_t TransportAddress::hash() const {
  const uint64_t encoded = mix(lid, uint64_t{qpn} << 16);
  if (lid != 0) return encoded;
  const auto* bytes = reinterpret_cast<const std::byte*>(ip.bytes.data());
  return mix(mix(encoded, load<Le64>(bytes)), load<Le64>(bytes + 8));
}

std::string TransportAddress::to_string() const noexcept try {
  if (lid != 0) return std::format("LID {:#x} QPN {:#x}", lid, qpn);
  return qpn != 0 ? std::format("{} QPN {}", ip.to_string(), qpn) : ip.to_string();
} catch (const std::bad_alloc&) {
  return "?";
}

std::string TransportAddress::describe(Fabric fabric) const noexcept try {
  if (fabric != Fabric::udp || qpn == 0) return to_string();
  return std::format("{} UDP port {}", ip.to_string(), qpn);
} catch (const std::bad_alloc&) {
  return "?";
}

const char* get_fabric_name(Fabric fabric) {
  if (fabric == Fabric::udp) return "UDP";
  if (fabric == Fabric::efa) return "EFA";
  return fabric == Fabric::roce ? "RoCE" : "InfiniBand";
}

Ip encode_efa_address(const Ip& gid, const Ip& host) {
  Ip encoded = gid;
  store(reinterpret_cast<std::byte*>(&encoded.bytes[4]), Be32{host.is_v4() ? host.v4() : 0});
  return encoded;
}

Ip get_efa_gid(const Ip& encoded) { return encode_efa_address(encoded, {}); }

Ip get_efa_host(const Ip& encoded) { return Ip::from_v4(load<Be32>(bytes_of(encoded).data() + 4)); }

bool ends_in_mac(const Ip& gid) { return gid.bytes[11] == 0xff && gid.bytes[12] == 0xfe; }

bool has_address_form(Fabric fabric, const Ip& ip) {
  return fabric == Fabric::infiniband || !ip.is_v4() || (ip.v4() & 0xffff) != lid_for_zero;
}

sockaddr_in6 make_inet6_address(Fabric fabric, const TransportAddress& location, uint8_t sl) {
  WireAddress address{AF_INET6, location.lid, location.qpn, location.ip, 0, 0, sl, qp_type_ud};
  if (fabric == Fabric::efa) address.gid = swap_halves(get_efa_gid(location.ip));
  if (location.needs_grh) {
    address.gid = swap_halves(location.ip);
    address.qpn = compute_grh_byte(location.ip) << 24 | location.qpn;
  }
  if (fabric != Fabric::infiniband) {
    const Ip ip = fabric == Fabric::efa ? get_efa_host(location.ip) : location.ip;
    const uint32_t word = ip.v4() & get_embedded_ip_mask(fabric);
    const auto low = static_cast<uint16_t>(word);
    address.lid = low == 0 ? lid_for_zero : low;
    address.qpn = (word >> 16) << get_qpn_bit_count(fabric) | location.qpn;
    address.mark = dapple_signature;
    address.fabric = static_cast<uint8_t>(fabric);
  }
  if (location.host_tag != 0) insert_host_tag(address, location.host_tag);
  return load<sockaddr_in6>(bytes_of(address).data());
}

sockaddr_in6 make_inet_address(Fabric fabric, const TransportAddress& location, const Ip& ip) {
  InetAddress address{AF_INET, 0, ip.v4(), location.lid, location.qpn, 0};
  address.check = compute_hint_checksum(address, fabric) ^ location.host_tag;
  sockaddr_in6 padded{};
  store(reinterpret_cast<std::byte*>(&padded), address);
  return padded;
}

Ip get_address_ip(const sockaddr_in6& address) {
  auto wire = load<WireAddress>(bytes_of(address).data());
  extract_host_tag(wire);
  return wire.gid;
}

Result<Target> read_address(const sockaddr* address, Fabric fabric,
                            const TransportAddress& local_address, const KnownGids& known_gids) {
  const auto* bytes = reinterpret_cast<const std::byte*>(address);
  const auto family = load<uint16_t>(bytes);
  if (family == AF_INET) return read_inet(load<InetAddress>(bytes), fabric, local_address);
  if (family != AF_INET6) return make_family_error(family);

  WireAddress wire = read_available_bytes(address);
  const uint16_t host_tag = extract_host_tag(wire);
  if (wire.qpn == 0) {
    // Truncated to 16 bytes, ::1 is zeros followed by garbage.
    const bool local = is_first_half_zero(wire.gid) && !wire.gid.is_v4();
    return Target{Target::Kind::host, {local ? Ip::from_v4(INADDR_LOOPBACK) : wire.gid}, fabric};
  }
  if (wire.lid == 0) return make_malformed_error("has a QPN but no LID");
  if (const auto marked = get_marked_fabric(wire); marked && marked != fabric) {
    return Target{Target::Kind::other_fabric, {wire.gid}, *marked};
  }
  if (fabric == Fabric::efa) return read_efa(wire, local_address);
  if (fabric == Fabric::infiniband) return read_infiniband(wire, local_address, known_gids);
  Target target = read_ip_fabric(wire, fabric, local_address);
  if (fabric == Fabric::udp) target.location.host_tag = host_tag;
  return target;
}

Result<TransportAddress> read_socket_address(const sockaddr* address) {
  const int family = address->sa_family;
  if (family != AF_INET && family != AF_INET6) return make_family_error(family);
  sockaddr_in6 padded{};
  std::memcpy(&padded, address, family == AF_INET ? sizeof(sockaddr_in) : sizeof padded);
  return to_transport_address(padded);
}

}  // namespace dapple
