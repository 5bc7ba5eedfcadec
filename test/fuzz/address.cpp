// Reads any 28 bytes as an address, and reads back the address of any IA.
#include "address/address.h"

#include <cstring>

#include "test/fuzz/targets.h"

namespace dapple::fuzz {
namespace {

/// The address of a virtual function or an EFA device keeps its GID when truncated to 16 bytes.
void check_addresses_with_gids(Input& input) {
  const bool efa = input.ConsumeBool();
  Ip gid{{0xfe, 0x80}};
  input.ConsumeData(&gid.bytes[8], 8);
  gid.bytes[11] = 0xff;
  gid.bytes[12] = 0xfe;
  const Ip host = Ip::from_v4(input.ConsumeIntegral<uint32_t>());
  const auto qpn = input.ConsumeIntegralInRange<uint32_t>(1, efa ? 0xffff : 0xffffff);
  const TransportAddress peer =
      efa ? TransportAddress{encode_efa_address(gid, host), qpn}
          : TransportAddress{gid, qpn, input.ConsumeIntegralInRange<uint16_t>(1, 0xbfff), true};
  const Fabric fabric = efa ? Fabric::efa : Fabric::infiniband;
  sockaddr_in6 address = make_inet6_address(fabric, peer, 0);
  std::memset(reinterpret_cast<char*>(&address) + 16, input.ConsumeIntegral<uint8_t>(),
              sizeof address - 16);
  const auto target =
      read_address(reinterpret_cast<const sockaddr*>(&address), fabric, {Ip{{0xfe, 0x80}}, 4000});
  require((efa && !has_address_form(Fabric::udp, host)) ||
              (target && target->location == peer && target->location.ip == peer.ip),
          "16 bytes of an address contain its GID");
}

}  // namespace

void fuzz_addresses(Input& input) {
  const Fabric fabric = input.PickValueInArray({Fabric::udp, Fabric::roce, Fabric::infiniband});
  const bool by_lid = fabric == Fabric::infiniband;
  const TransportAddress own{Ip::from_v4(input.ConsumeIntegral<uint32_t>()), 4000};

  const TransportAddress peer{
      Ip::from_v4(input.ConsumeIntegral<uint32_t>()),
      input.ConsumeIntegralInRange<uint32_t>(1, fabric == Fabric::udp ? 0xffff : 0xffffff),
      by_lid ? input.ConsumeIntegralInRange<uint16_t>(1, 0xbfff) : uint16_t{}};
  for (const sockaddr_in6& address :
       {make_inet6_address(fabric, peer, 0), make_inet_address(fabric, peer, peer.ip)}) {
    const auto target = read_address(reinterpret_cast<const sockaddr*>(&address), fabric, own);
    require(!has_address_form(fabric, peer.ip) ||
                (target && target->kind == Target::Kind::adapter && target->location == peer),
            "an IA's address names that IA");
  }

  sockaddr_in6 any{};
  const auto family = input.PickValueInArray<sa_family_t>({AF_INET6, AF_INET, 0});
  input.ConsumeData(&any, sizeof any);
  if (family != 0) any.sin6_family = family;
  const auto* address = reinterpret_cast<const sockaddr*>(&any);
  const auto target = read_address(address, fabric, own);
  require(target ? !target->location.to_string().empty() : !target.error().message.empty(),
          "an address is read, or rejected with a reason");
  require(!target || target->location.qpn >> 24 == 0, "a QPN has 24 bits");
  require(read_socket_address(address).has_value() ==
              (any.sin6_family == AF_INET || any.sin6_family == AF_INET6),
          "only IP addresses are socket addresses");
  check_addresses_with_gids(input);
}

}  // namespace dapple::fuzz
