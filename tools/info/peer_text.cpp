#include "tools/info/peer_text.h"

#include <arpa/inet.h>

#include <bit>
#include <charconv>

#include "address/ip.h"
#include "base/strings.h"
#include "tools/info/report.h"

namespace dapple::info {
namespace {

constexpr std::string_view peer_forms =
    "HOST:QUALIFIER, [IPV6]:QUALIFIER, \"IP UDP port N\", \"IP QPN N\", \"LID N QPN N\" or "
    "qpn=N,lid=N";

/// The parts of an address, in whichever spelling it came.
struct AddressFields {
  std::optional<Ip> ip;
  std::optional<uint32_t> qpn;
  std::optional<uint32_t> lid;
  std::optional<uint32_t> scope;
  std::optional<uint64_t> qualifier;
  bool is_sockaddr_in = false;
};

uint32_t parse_address_field(std::string_view name, std::string_view text, uint32_t max_value) {
  const auto value = parse_integer(text);
  if (!value || *value < 0 || *value > max_value) {
    tool::fail<tool::UsageError>("{} takes a number from 0 to {:#x}, not \"{}\"", name, max_value,
                                 text);
  }
  return static_cast<uint32_t>(*value);
}

std::string_view strip_brackets(std::string_view host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

AddressFields parse_address_fields(std::string_view text) {
  AddressFields fields;
  const std::vector<std::string_view> words = split_words(text, ",;=() \t\r\n");
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string name = to_lower_case(words[i]);
    const auto value = [&] {
      if (++i == words.size()) tool::fail<tool::UsageError>("{} needs a value", name);
      // A number that is copied out of a sentence may bring the sentence's punctuation.
      return words[i].substr(0, words[i].find_last_not_of(":.") + 1);
    };
    if (name == "qpn" || name == "port") {
      fields.qpn = parse_address_field(name, value(), UINT32_MAX);
    } else if (name == "lid") {
      fields.lid = parse_address_field(name, value(), UINT16_MAX);
    } else if (name == "scope") {
      fields.scope = parse_address_field(name, value(), UINT32_MAX);
    } else if (name == "qualifier") {
      fields.qualifier = parse_qualifier(value());
    } else if (name == "af_inet") {
      fields.is_sockaddr_in = true;
    } else if (const auto ip = Ip::parse(strip_brackets(words[i])); ip && !fields.ip) {
      fields.ip = ip;
    } else if (name != "gid" && name != "udp" && name != "tcp" && name != "af_inet6") {
      tool::fail<tool::UsageError>("\"{}\" is not part of {}", words[i], peer_forms);
    }
  }
  return fields;
}

PeerName make_peer_name(const AddressFields& fields, std::string_view text) {
  const Ip ip = fields.ip.value_or(Ip{});
  const uint32_t qpn = fields.qpn.value_or(0);
  const auto lid = static_cast<uint16_t>(fields.lid.value_or(0));
  if (qpn == 0 && fields.ip && fields.qualifier)
    return ListenerName{ip.to_string(), *fields.qualifier};
  if (qpn == 0 || (lid == 0 && ip.empty())) {
    tool::fail<tool::UsageError>("\"{}\" names no IA; write {}", text, peer_forms);
  }
  // The IP address in a sockaddr_in with a LID is that of IPoIB, and no GID.
  if (lid == 0 || fields.is_sockaddr_in) return TransportAddress{lid == 0 ? ip : Ip{}, qpn, lid};
  return sockaddr_in6{AF_INET6, htons(lid), htonl(qpn), std::bit_cast<in6_addr>(ip),
                      htonl(fields.scope.value_or(0))};
}

Fabric get_fabric(const sockaddr_in6& local) {
  const auto wire = std::bit_cast<WireAddress>(local);
  return wire.mark != 0 ? static_cast<Fabric>(wire.fabric) : Fabric::infiniband;
}

sockaddr_in6 make_ia_address(const TransportAddress& location, Fabric fabric) {
  if ((location.lid != 0) != (fabric == Fabric::infiniband)) {
    tool::fail<tool::UsageError>(
        "{} is no address on {}, which this entry uses; choose another with --entry",
        location.to_string(), get_fabric_name(fabric));
  }
  if (location.qpn >> (fabric == Fabric::udp ? 16 : 24) != 0) {
    tool::fail<tool::UsageError>("QPN {} is too large for {}", location.qpn,
                                 get_fabric_name(fabric));
  }
  return make_inet6_address(fabric, location, 0);
}

}  // namespace

uint64_t parse_qualifier(std::string_view text) {
  const bool hexadecimal = text.starts_with("0x");
  const char* last = text.data() + text.size();
  uint64_t value = 0;
  const auto [end, error] =
      std::from_chars(text.data() + (hexadecimal ? 2 : 0), last, value, hexadecimal ? 16 : 10);
  if (error != std::errc{} || end != last) {
    tool::fail<tool::UsageError>("\"{}\" is not a qualifier, which is a number of up to 64 bits",
                                 text);
  }
  return value;
}

PeerName parse_peer(std::string_view text) {
  text = trim_whitespace(text);
  if (text.find_first_of("=, \t") != std::string_view::npos)
    return make_peer_name(parse_address_fields(text), text);
  const size_t colon = text.rfind(':');
  const std::string_view host_text = text.substr(0, colon);
  const std::string_view host = strip_brackets(host_text);
  if (colon == std::string_view::npos || host.empty() ||
      (host == host_text && host.contains(':'))) {
    tool::fail<tool::UsageError>("\"{}\" is not {}", text, peer_forms);
  }
  // The resolver would take "2" for 0.0.0.2, and "10.9.2" for 10.9.0.2.
  if (in_addr partial_address{};
      !Ip::parse(host) && inet_aton(std::string{host}.c_str(), &partial_address) != 0) {
    tool::fail<tool::UsageError>("\"{}\" is neither a host name nor a whole IP address", host);
  }
  return ListenerName{std::string{host}, parse_qualifier(text.substr(colon + 1))};
}

sockaddr_in6 get_ia_address(const PeerName& peer, const sockaddr_in6& local) {
  const Fabric fabric = get_fabric(local);
  if (const auto* location = std::get_if<TransportAddress>(&peer))
    return make_ia_address(*location, fabric);

  // Off InfiniBand, the fields called LID and QPN also contain the end of the IP address.
  const auto& given = std::get<sockaddr_in6>(peer);
  const auto target =
      read_address(reinterpret_cast<const sockaddr*>(&given), fabric, {get_address_ip(local)});
  if (fabric == Fabric::infiniband || !target || target->kind != Target::Kind::adapter)
    return given;
  const Ip& reached = target->location.ip;
  const auto named = get_address_ip(given);
  if (!named.empty() && named != reached) {
    return make_ia_address({named, ntohl(given.sin6_flowinfo)}, fabric);
  }
  if (reached.is_v4() && reached.v4() >> 24 == 0) {
    tool::fail<tool::UsageError>(
        "on {}, that LID and QPN would mean the host {}; write \"IP QPN N\", or choose "
        "an InfiniBand entry with --entry",
        get_fabric_name(fabric), reached.to_string());
  }
  return given;
}

std::string format_ia_address(const sockaddr_in6& address) {
  const auto gid = std::bit_cast<Ip>(address.sin6_addr);
  return std::format("qpn={:#x},lid={:#x},gid={},scope={:#x}", ntohl(address.sin6_flowinfo),
                     ntohs(address.sin6_port), gid.to_string(), ntohl(address.sin6_scope_id));
}

}  // namespace dapple::info
