// IA addresses, complete and truncated.
#include <sys/mman.h>
#include <unistd.h>

#include "address/address.h"
#include "test/unit/property.h"

namespace dapple::unit {
namespace {

Ip parse_ip(std::string_view text) { return Ip::parse(text).value(); }

/// Reads an address that is truncated to `kept_size` bytes, and padded with `fill_byte`.
Result<Target> read_truncated(sockaddr_in6 address, size_t kept_size, uint8_t fill_byte,
                              Fabric fabric, const TransportAddress& local_address) {
  std::memset(reinterpret_cast<char*>(&address) + kept_size, fill_byte, sizeof address - kept_size);
  return read_address(reinterpret_cast<const sockaddr*>(&address), fabric, local_address);
}

bool is_adapter_at(const Result<Target>& target, const TransportAddress& location) {
  return target && target->kind == Target::Kind::adapter && target->location == location;
}

const TransportAddress local_v4{Ip::from_v4(0x0a000001), 4000};

TEST(Address, NamesItsIaInEveryTruncatedForm) {
  holds_for_all([](uint32_t ip, uint16_t port, uint16_t lid) {
    const TransportAddress udp{Ip::from_v4(ip), port | 1U};
    // The first 8 bytes of a RoCE address have no space for the first byte of the IP address.
    const TransportAddress roce{Ip::from_v4(0x0a000000 | (ip & 0xffffff)), (port | 1U) << 8};
    const TransportAddress infiniband{parse_ip("fe80::2:3"), roce.qpn,
                                      static_cast<uint16_t>(lid % 0xbfff + 1)};
    RC_PRE(has_address_form(Fabric::udp, udp.ip));
    for (const auto& [fabric, peer] :
         {std::pair{Fabric::udp, udp}, {Fabric::roce, roce}, {Fabric::infiniband, infiniband}}) {
      for (const size_t kept_size : {8, 16, 24, 28}) {
        RC_ASSERT(is_adapter_at(
            read_truncated(make_inet6_address(fabric, peer, 0), kept_size, 0, fabric, local_v4),
            peer));
      }
      for (const uint8_t garbage : {0x01, 0xa5, 0xff}) {
        const auto address = make_inet6_address(fabric, peer, 0);
        RC_ASSERT(is_adapter_at(read_truncated(address, 16, garbage, fabric, local_v4), peer));
        const auto hinted =
            make_inet_address(fabric, peer, fabric == Fabric::udp ? udp.ip : roce.ip);
        RC_ASSERT(is_adapter_at(read_truncated(hinted, 16, garbage, fabric, local_v4), peer));
      }
    }
  });
}

TEST(Address, KeepsItsHostTagIn16BytesOnIpv4AndIn28OnIpv6) {
  for (const uint16_t tag : {0, 1, 0xda00, 0xffff}) {
    const TransportAddress ipv4{.ip = parse_ip("172.17.0.2"), .qpn = 50063, .host_tag = tag};
    const TransportAddress ipv6{.ip = parse_ip("fd00::2"), .qpn = 50063, .host_tag = tag};
    for (const auto& [address, kept_size, expected] :
         {std::tuple{make_inet6_address(Fabric::udp, ipv4, 0), 16, ipv4},
          {make_inet_address(Fabric::udp, ipv4, ipv4.ip), 16, ipv4},
          {make_inet6_address(Fabric::udp, ipv6, 0), 28, ipv6}}) {
      const auto target = read_truncated(address, kept_size, 0xa5, Fabric::udp, expected);
      ASSERT_TRUE(is_adapter_at(target, expected));
      EXPECT_EQ(target->location.host_tag, tag);
    }
    EXPECT_EQ(get_address_ip(make_inet6_address(Fabric::udp, ipv4, 0)), ipv4.ip);
  }
}

TEST(Address, IsDescribedWithItsPortOnlyOnUdp) {
  EXPECT_EQ(local_v4.describe(Fabric::udp), "10.0.0.1 UDP port 4000");
  EXPECT_EQ(local_v4.describe(Fabric::roce), "10.0.0.1 QPN 4000");
}

TEST(Address, HasANonzeroLidForAnIpAddressThatEndsInTwoZeros) {
  const TransportAddress peer{parse_ip("10.1.0.0"), 77};
  const sockaddr_in6 address = make_inet6_address(Fabric::udp, peer, 0);
  EXPECT_NE(address.sin6_port, 0);
  EXPECT_TRUE(is_adapter_at(read_truncated(address, 8, 0, Fabric::udp, local_v4), peer));
  EXPECT_FALSE(has_address_form(Fabric::udp, parse_ip("10.1.255.255")));
}

TEST(Address, OnIpv6IsCompletedOnlyFromAMatchingPrefix) {
  const TransportAddress local_address{parse_ip("fd00:1::1"), 4000};
  const TransportAddress same_prefix{parse_ip("fd00:1::a:b"), 77};
  const TransportAddress other_prefix{parse_ip("fd00:2::a:b"), 77};
  const auto read = [&](const TransportAddress& peer, size_t kept_size) {
    return read_truncated(make_inet6_address(Fabric::udp, peer, 0), kept_size, 0, Fabric::udp,
                          local_address);
  };
  EXPECT_TRUE(is_adapter_at(read(other_prefix, 28), other_prefix));
  EXPECT_TRUE(is_adapter_at(read(same_prefix, 16), same_prefix));
  EXPECT_EQ(read(other_prefix, 16)->kind, Target::Kind::other_fabric);
  EXPECT_EQ(read(local_v4, 28)->kind, Target::Kind::other_fabric);
}

TEST(Address, OfAnotherFabricIdentifiesThatFabric) {
  const TransportAddress verbs_address{parse_ip("fe80::1"), 77, 5};
  for (const auto& [remote_fabric, peer] :
       {std::pair{Fabric::roce, local_v4}, {Fabric::infiniband, verbs_address}}) {
    for (const auto& address : {make_inet6_address(remote_fabric, peer, 0),
                                make_inet_address(remote_fabric, peer, local_v4.ip)}) {
      const Target target = read_truncated(address, 28, 0, Fabric::udp, local_v4).value();
      EXPECT_EQ(target.kind, Target::Kind::other_fabric);
      EXPECT_EQ(target.fabric, remote_fabric);
    }
  }
}

TEST(Address, WithoutItsHintNamesAHost) {
  for (const uint8_t fill_byte : {0x00, 0xa5}) {
    const auto target = read_truncated(make_inet_address(Fabric::udp, local_v4, local_v4.ip), 8,
                                       fill_byte, Fabric::udp, local_v4);
    EXPECT_EQ(target->kind, Target::Kind::host);
    EXPECT_EQ(target->location.ip, local_v4.ip);
  }
}

TEST(Address, IsRejectedWithAnUnknownFamilyOrAnInvalidLid) {
  EXPECT_EQ(read_truncated({}, 28, 0, Fabric::udp, local_v4).error().code,
            dat_error(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED));
  for (const uint16_t lid : {0, 0xc000}) {
    const auto address = make_inet6_address(Fabric::infiniband, {{}, 77, lid}, 0);
    EXPECT_EQ(read_truncated(address, 28, 0, Fabric::infiniband, local_v4).error().code,
              dat_error(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_MALFORMED));
  }
}

TEST(Address, MayEndAtAPageThatCannotBeRead) {
  const size_t page = getpagesize();
  auto* pages = static_cast<char*>(
      mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(mprotect(pages + page, page, PROT_NONE), 0);
  const sockaddr_in6 address = make_inet6_address(Fabric::udp, local_v4, 0);
  const auto* truncated =
      static_cast<const sockaddr*>(std::memcpy(pages + page - 16, &address, 16));
  EXPECT_TRUE(is_adapter_at(read_address(truncated, Fabric::udp, local_v4), local_v4));
  munmap(pages, 2 * page);
}

}  // namespace
}  // namespace dapple::unit
