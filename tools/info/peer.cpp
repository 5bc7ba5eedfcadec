#include "tools/info/peer.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "address/ip.h"
#include "dat_compat/include/dapple.h"
#include "tools/info/dat_library.h"

namespace dapple::info {
namespace {

constexpr DAT_TIMEOUT microseconds_per_second = 1'000'000;

/// The operations of <dapple/dapple.h> on one IA. Its inline wrappers need libdat2 linked in.
class OpenEntry {
 public:
  explicit OpenEntry(const RegistryLine& entry) : dat_{entry} {
    setenv("DAPPLE_ADDR", "inet6", 1);  // The form that an IA address is printed in.
    if (const DAT_RETURN code = dat_.open(entry, ia_)) {
      tool::fail("cannot open \"{}\": {}; run dapple-info --check", entry.name,
                 dat_.format_code(code));
    }
  }
  OpenEntry(const OpenEntry&) = delete;
  OpenEntry& operator=(const OpenEntry&) = delete;
  ~OpenEntry() { close_(ia_, DAT_CLOSE_ABRUPT_FLAG); }

  [[nodiscard]] sockaddr_in6 get_local_address() const {
    DAT_IA_ATTR attributes{};
    require(
        DAT_FUNCTION(dat_, dat_ia_query)(ia_, nullptr, DAT_IA_FIELD_ALL, &attributes, 0, nullptr),
        "cannot query the IA");
    return *reinterpret_cast<const sockaddr_in6*>(attributes.ia_address_ptr);
  }

  [[nodiscard]] sockaddr_in6 resolve(const PeerName& peer, unsigned seconds) const {
    const auto* listener = std::get_if<ListenerName>(&peer);
    sockaddr_in6 given =
        listener ? resolve_host(listener->host) : get_ia_address(peer, get_local_address());
    const DAT_CONN_QUAL qualifier = listener ? listener->qualifier : 0;
    sockaddr_in6 full_address{};
    require(operation_(ia_, DAPPLE_OP_RESOLVE, reinterpret_cast<sockaddr*>(&given), qualifier,
                       seconds * microseconds_per_second, &full_address),
            listener
                ? std::format("found no listener for qualifier {} on {}", qualifier, listener->host)
                : "cannot complete that address; choose an --entry on its kind of link");
    return full_address;
  }

  [[nodiscard]] DAPPLE_PING ping(sockaddr_in6 address, unsigned seconds) const {
    DAPPLE_PING response{};
    require(operation_(ia_, DAPPLE_OP_PING, reinterpret_cast<sockaddr*>(&address),
                       seconds * microseconds_per_second, &response),
            std::format("cannot ping {}", format_ia_address(address)));
    return response;
  }

  DAT_EVD_HANDLE listen(uint64_t qualifier) const {
    DAT_EVD_HANDLE requests = nullptr;
    DAT_PSP_HANDLE listener = nullptr;
    require(DAT_FUNCTION(dat_, dat_evd_create)(ia_, 8, nullptr, DAT_EVD_CR_FLAG, &requests),
            "cannot create an EVD");
    require(DAT_FUNCTION(dat_, dat_psp_create)(ia_, qualifier, requests, DAT_PSP_CONSUMER_FLAG,
                                               &listener),
            std::format("cannot listen on qualifier {}", qualifier));
    return requests;
  }

  void reject_next(DAT_EVD_HANDLE requests) const {
    DAT_EVENT event{};
    DAT_COUNT more = 0;
    const DAT_RETURN code =
        DAT_FUNCTION(dat_, dat_evd_wait)(requests, DAT_TIMEOUT_INFINITE, 1, &event, &more);
    if (DAT_GET_TYPE(code) == DAT_INTERRUPTED_CALL) return;
    require(code, "cannot wait for requests");
    DAT_FUNCTION(dat_, dat_cr_reject)(event.event_data.cr_arrival_event_data.cr_handle, 0, nullptr);
  }

 private:
  void require(DAT_RETURN code, const std::string& error_text) const {
    if (code != DAT_SUCCESS) tool::fail("{} ({})", error_text, dat_.format_code(code));
  }

  /// Of a host's addresses, takes one in the local IA's family.
  [[nodiscard]] sockaddr_in6 resolve_host(const std::string& host) const {
    addrinfo* first = nullptr;
    if (const int error = getaddrinfo(host.c_str(), nullptr, nullptr, &first)) {
      tool::fail("cannot find the host \"{}\": {}", host, gai_strerror(error));
    }
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list{first, freeaddrinfo};
    const auto local = get_address_ip(get_local_address());
    const int family = local.is_v4() || local.is_link_local() ? AF_INET : AF_INET6;
    const addrinfo* chosen = first;
    while (chosen != nullptr && chosen->ai_family != family) chosen = chosen->ai_next;
    if (chosen == nullptr) chosen = first;
    sockaddr_in6 address{};
    std::memcpy(&address, chosen->ai_addr, std::min<size_t>(chosen->ai_addrlen, sizeof address));
    return address;
  }

  DatLibrary dat_;
  decltype(&dat_extension_op) operation_ = DAT_FUNCTION(dat_, dat_extension_op);
  decltype(&dat_ia_close) close_ = DAT_FUNCTION(dat_, dat_ia_close);
  DAT_IA_HANDLE ia_ = nullptr;
};

Cell resolve_host_name(const Ip& ip) {
  sockaddr_in6 address{};
  address.sin6_family = AF_INET6;
  address.sin6_addr = std::bit_cast<in6_addr>(ip);
  sockaddr_in ipv4_address{AF_INET, 0, {htonl(ip.v4())}, {}};
  std::array<char, NI_MAXHOST> name{};
  const int error = getnameinfo(ip.is_v4() ? reinterpret_cast<sockaddr*>(&ipv4_address)
                                           : reinterpret_cast<sockaddr*>(&address),
                                ip.is_v4() ? sizeof ipv4_address : sizeof address, name.data(),
                                name.size(), nullptr, 0, NI_NAMEREQD);
  return error == 0 ? Cell{std::string{name.data()}} : Cell{};
}

Findings describe_peer(const sockaddr_in6& address) {
  // On UDP and RoCE the GID is the IP address. InfiniBand's is link-local, and names no host.
  const auto gid = get_address_ip(address);
  const bool is_ip = gid.is_v4() || (!gid.empty() && gid.bytes[0] != 0xfe);
  return {{make_record("peer", "Peer",
                       {{"address", format_ia_address(address)},
                        {"ip", is_ip ? Cell{gid.to_string()} : Cell{}},
                        {"host", is_ip ? resolve_host_name(gid) : Cell{}}})}};
}

}  // namespace

Findings resolve_peer(const RegistryLine& entry, const PeerName& peer, unsigned seconds) {
  const auto* given = std::get_if<sockaddr_in6>(&peer);
  // An address as this tool prints it is complete, so it needs no IA on such a link.
  if (given && given->sin6_scope_id != 0 && !get_address_ip(*given).empty()) {
    return describe_peer(*given);
  }
  return describe_peer(OpenEntry{entry}.resolve(peer, seconds));
}

Findings ping_peer(const RegistryLine& entry, const PeerName& peer, unsigned count,
                   unsigned seconds) {
  const OpenEntry ia{entry};
  const sockaddr_in6 address = std::holds_alternative<ListenerName>(peer)
                                   ? ia.resolve(peer, seconds)
                                   : get_ia_address(peer, ia.get_local_address());
  std::vector<int64_t> round_trips;
  DAPPLE_PING response{};
  int64_t max_size = 0;
  while (round_trips.size() < count) {
    response = ia.ping(address, seconds);
    round_trips.push_back(static_cast<int64_t>(response.round_trip_ns));
    max_size = std::max<int64_t>(max_size, response.largest_packet);
  }
  std::ranges::sort(round_trips);
  const std::string path{response.data_path,
                         strnlen(response.data_path, sizeof response.data_path)};
  return {{make_record("ping", "Ping",
                       {{"address", format_ia_address(address)},
                        {"data_path", path},
                        {"largest_packet", max_size},
                        {"answers", int64_t{count}},
                        {"round_trip_min_ns", round_trips.front()},
                        {"round_trip_median_ns", round_trips[round_trips.size() / 2]},
                        {"round_trip_max_ns", round_trips.back()}})}};
}

void listen_as_peer(const RegistryLine& entry, uint64_t qualifier,
                    const std::function<void(const Findings&)>& announce) {
  const OpenEntry ia{entry};
  DAT_EVD_HANDLE requests = ia.listen(qualifier);
  announce({{make_record("listener", "Listening until interrupted",
                         {{"address", format_ia_address(ia.get_local_address())},
                          {"qualifier", std::to_string(qualifier)}})}});
  for (;;) ia.reject_next(requests);
}

}  // namespace dapple::info
