#include "cm/lookup/lookup.h"

#include <algorithm>
#include <format>

#include "base/log.h"
#include "base/scope_exit.h"

namespace dapple::cm {
namespace {

// A QPN has 24 bits. In a response, this bit is set if the port needs a global route header.
constexpr uint32_t needs_grh_bit = 1U << 31;

// These lie below the kernel's ephemeral ports.
constexpr PortRange default_lookup_ports{20'000, 32'767};
// This many qualifiers on one host can hash to the same port and still be found.
constexpr uint32_t ports_per_qualifier = 4;
// With `ports`, IAs take the highest free port. This many cover the ranks of a large node.
constexpr uint32_t ports_in_range = 256;
// The number of addresses that the first round queries, which is enough on most hosts. Each round
// doubles it.
constexpr size_t initial_fanout = 32;
// If a query has more clients than this, only the oldest retransmits it.
constexpr size_t max_retransmitting_client_count = 16;

/// The status of a response is a Fabric, optionally with `other_user`, or one of the other three
/// values.
namespace status {
constexpr uint8_t not_found = 0;
constexpr uint8_t fabric_bits = 0x0f;
constexpr uint8_t other_user = 0x40;
constexpr uint8_t rejected_without_key = 0x80;
constexpr uint8_t rejected_with_key = 0x81;
}  // namespace status

/// Returns the addresses to query if `requested` means the local host: `local`, `requested` and
/// loopback.
std::vector<Ip> get_local_host_addresses(const Ip& requested, const Ip& local) {
  std::vector<Ip> addresses{local};
  for (const Ip& ip : {requested, Ip::from_v4(INADDR_LOOPBACK)}) {
    if (ip.is_loopback() && ip.is_v4() == local.is_v4() && std::ranges::count(addresses, ip) == 0) {
      addresses.push_back(ip);
    }
  }
  return addresses;
}

}  // namespace

std::vector<uint16_t> get_lookup_ports(uint64_t qualifier, const std::optional<PortRange>& range) {
  const auto [low, high] = range.value_or(default_lookup_ports);
  const uint32_t width = high - low + 1U;
  std::vector<uint16_t> ports(std::min(width, range ? ports_in_range : ports_per_qualifier));
  const uint64_t first = mix(0, qualifier) % width;
  for (uint32_t i = 0; i < ports.size(); ++i) {
    ports[i] = range ? high - i : low + (first + i) % width;
  }
  return ports;
}

Lookup::Lookup(LookupTransport& transport, const Settings& settings, const Link& link,
               Counters& counters, Random& random)
    : transport_{transport},
      settings_{settings},
      link_{link},
      counters_{counters},
      random_{random} {
  transport.set_lookup(*this);
}

LookupTransport::ClaimResult Lookup::claim(uint64_t qualifier, LookupTransport::Sharing sharing) {
  using enum LookupTransport::ClaimResult;
  if (settings_.ip.empty()) return impossible;
  auto result = impossible;
  claims_.insert(qualifier);
  const ScopeExit undo{[&] {
    if (result != claimed && result != claimed_locally) claims_.erase(qualifier);
  }};
  result = transport_.claim(qualifier, sharing);
  return result;
}

void Lookup::release(uint64_t qualifier) {
  if (claims_.erase(qualifier) != 0) transport_.release(qualifier);
}

Bytes Lookup::sign(const LookupPacket& packet, const TransportAddress& sender) {
  outgoing_.packet = packet;
  if (settings_.key == nullptr) return bytes_of(outgoing_.packet);
  outgoing_.signature = settings_.key->sign(bytes_of(packet), sender);
  return bytes_of(outgoing_);
}

std::optional<Mismatch> Lookup::find_mismatch(Bytes datagram,
                                              const TransportAddress& sender) const {
  const JobKey* key = settings_.key;
  const bool is_signed = datagram.size() == sizeof(SignedPacket);
  if (key == nullptr && !is_signed) return {};
  if (key != nullptr && is_signed) {
    const auto [packet, signature] = load<SignedPacket>(datagram.data());
    if (key->verify(bytes_of(packet), sender, signature)) return {};
  }
  return classify_key_mismatch(key, is_signed);
}

/// Adds `client` to the query for the host and qualifier unless it is there, and returns the
/// query's token. If this throws std::bad_alloc, `cancel` frees what it has allocated.
uint32_t Lookup::subscribe(Client& client, const TransportAddress& peer_address,
                           uint64_t qualifier) {
  Subscription& subscription = subscriptions_[&client];
  if (subscription.token != 0) return subscription.token;
  std::list<Client*> node{&client};
  subscription.key = mix(peer_address.hash(), qualifier);
  uint32_t& token = tokens_[subscription.key];
  if (token == 0) token = random_.draw_unused_id(queries_);
  Query& query = queries_.try_emplace(token, Query{qualifier, peer_address.qpn}).first->second;
  subscription.position = node.begin();
  query.clients.splice(query.clients.end(), node);
  return subscription.token = token;
}

/// Clients may cancel in `notify`, and the last one to do so destroys `query`.
void Lookup::notify_clients(const Query& query, std::invocable<Client&> auto notify) {
  for (Client* client : std::vector(std::from_range, query.clients)) notify(*client);
}

Result<void> Lookup::start_query(Client& client, const TransportAddress& peer_address,
                                 uint64_t qualifier) {
  if (peer_address.qpn != 0) qualifier = make_adapter_qualifier(peer_address.qpn);
  const Ip& host = peer_address.ip;
  const Ip& local = settings_.ip;
  const bool is_local_host = host.is_loopback() || host == Ip::from_v4(INADDR_ANY);
  if (local.empty() || (!is_local_host && host.is_v4() != local.is_v4())) {
    return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
                "cannot connect to {}: this IA has no IP address of that family; name an interface "
                "that has one in dat.conf, or pass the peer's IA address",
                host.to_string());
  }
  const uint32_t token = subscribe(client, peer_address, qualifier);
  Query& query = queries_.at(token);
  if (query.clients.size() > max_retransmitting_client_count && query.clients.front() != &client)
    return {};
  const LookupPacket packet{PacketType::lookup, 0, 0, token, qualifier, settings_.user + 1, {}};
  const std::vector<Ip> hosts =
      is_local_host ? get_local_host_addresses(host, local) : std::vector{host};
  for (const Ip& ip : hosts) {
    if (transport_.send_local_query(ip, qualifier, sign(packet, {}))) return {};
  }
  return send_udp_queries(query, packet, hosts);
}

Result<void> Lookup::send_udp_queries(Query& query, const LookupPacket& packet,
                                      std::span<const Ip> hosts) {
  const auto source_address = transport_.open_query_socket();
  if (!source_address) return forward_error(source_address);
  if (query.pending_addresses.empty()) {
    std::vector<TransportAddress> addresses;
    for (const uint16_t port : get_lookup_ports(query.qualifier, settings_.ports)) {
      for (const Ip& ip : hosts) addresses.push_back({ip, port});
    }
    query.rejected_addresses.clear();
    query.rejected_addresses.reserve(addresses.size());
    query.pending_addresses = std::move(addresses);
  }
  query.fanout =
      std::clamp<size_t>(2 * query.fanout, initial_fanout, hosts.size() * ports_in_range);
  const Bytes datagram = sign(packet, *source_address);
  size_t remaining_count = query.fanout;
  // A listener that starts late may bind a port that has already responded negatively. Those ports
  // are queried last, since a host rate-limits its "port unreachable" messages.
  for (const auto* addresses : {&query.pending_addresses, &query.rejected_addresses}) {
    for (size_t i = 0; i < addresses->size() && remaining_count != 0; ++i, --remaining_count) {
      transport_.send_query((*addresses)[i], datagram);
    }
  }
  return {};
}

void Lookup::cancel(Client& client) {
  const auto found = subscriptions_.find(&client);
  if (found == subscriptions_.end()) return;
  const auto [key, token, position] = found->second;
  subscriptions_.erase(found);
  if (token != 0) {
    std::list<Client*>& clients = queries_.at(token).clients;
    clients.erase(position);
    if (clients.empty()) queries_.erase(token);
  }
  if (const auto entry = tokens_.find(key);
      entry != tokens_.end() && !queries_.contains(entry->second))
    tokens_.erase(entry);
  if (queries_.empty()) transport_.close_query_sockets();
}

Bytes Lookup::on_datagram(const TransportAddress& from, Bytes datagram) {
  const bool has_valid_size =
      datagram.size() == sizeof(LookupPacket) || datagram.size() == sizeof(SignedPacket);
  const auto packet = has_valid_size ? load<LookupPacket>(datagram.data()) : LookupPacket{};
  if (packet.type == PacketType::lookup)
    return make_response(from, packet, find_mismatch(datagram, from));
  if (packet.type == PacketType::found) {
    // The token binds a response to its query, so the signature covers no address.
    on_response(from, packet, /*is_authentic=*/!find_mismatch(datagram, {}));
  } else {
    ++counters_.dropped_malformed;
  }
  return {};
}

Bytes Lookup::make_response(const TransportAddress& from, const LookupPacket& query,
                            std::optional<Mismatch> mismatch) {
  const bool other_user = query.qpn - 1 != settings_.user;
  const bool is_claimed_here =
      claims_.contains(query.qualifier) &&
      !(other_user && transport_.is_claimed_by(query.qpn - 1, query.qualifier));
  if (is_claimed_here && !mismatch) {
    const TransportAddress& local = link_.local_address();
    const auto status = static_cast<uint8_t>(static_cast<uint8_t>(link_.fabric()) |
                                             (other_user ? status::other_user : 0));
    return sign({PacketType::found, status, local.lid, query.token, query.qualifier,
                 local.qpn | (local.needs_grh ? needs_grh_bit : 0), local.ip},
                {});
  }
  uint8_t status = status::not_found;
  if (is_claimed_here) {
    log::warn("rejecting a lookup of qualifier {} from {}: {}", uint64_t{query.qualifier},
              from.ip.empty() ? "this host" : from.ip.to_string(), describe_mismatch(*mismatch));
    status = settings_.key != nullptr ? status::rejected_with_key : status::rejected_without_key;
  }
  outgoing_.packet = {PacketType::found, status, 0, query.token, query.qualifier, 0, {}};
  return bytes_of(outgoing_.packet);
}

void Lookup::on_response(const TransportAddress& from, const LookupPacket& response,
                         bool is_authentic) {
  const auto found = queries_.find(response.token);
  if (found == queries_.end() || found->second.qualifier != response.qualifier) return;
  Query& query = found->second;
  if (response.status == status::not_found) return on_negative_response(query, from);
  if (response.status >= status::rejected_without_key) {
    const Mismatch mismatch =
        classify_key_mismatch(settings_.key, response.status == status::rejected_with_key);
    return notify_clients(query, [mismatch](Client& client) { client.on_mismatch(mismatch); });
  }
  const auto fabric = static_cast<Fabric>(response.status & status::fabric_bits);
  if (!is_authentic || fabric == Fabric{}) {
    ++counters_.dropped_malformed;
    return;
  }
  const uint32_t qpn = response.qpn & ~needs_grh_bit;
  if (query.qpn != 0 && query.qpn != qpn) {
    if (!from.ip.empty()) return on_negative_response(query, from);
    return notify_clients(query, [](Client& client) { client.on_listener_not_found(); });
  }
  if ((response.status & status::other_user) != 0) {
    log::warn_once(std::format(
        "qualifier {} at {} belongs to another user, and user {} has no listener there; if that is "
        "not the peer you meant, start your own server first",
        query.qualifier, from.ip.to_string(), settings_.user));
  }
  const Target target{fabric == link_.fabric() ? Target::Kind::adapter : Target::Kind::other_fabric,
                      {response.gid, qpn, response.lid, qpn != response.qpn},
                      fabric};
  notify_clients(query, [&target](Client& client) { client.on_listener_found(target); });
}

void Lookup::on_port_closed(const TransportAddress& peer_address, Bytes original_datagram) {
  if (original_datagram.size() >= sizeof(LookupPacket)) {
    const auto packet = load<LookupPacket>(original_datagram.data());
    const auto found = queries_.find(packet.token);
    if (found != queries_.end() && packet.type == PacketType::lookup) {
      on_negative_response(found->second, peer_address);
    }
    return;
  }
  for (auto next = queries_.begin(); next != queries_.end();)
    on_negative_response((next++)->second, peer_address);
}

/// The clients may cancel, which destroys `query`.
void Lookup::on_negative_response(Query& query, const TransportAddress& from) {
  if (std::erase(query.pending_addresses, from) == 0) return;
  query.rejected_addresses.push_back(from);
  if (query.pending_addresses.empty())
    notify_clients(query, [](Client& client) { client.on_listener_not_found(); });
}

}  // namespace dapple::cm
