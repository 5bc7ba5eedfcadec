#include "link/rail_matching.h"

#include <gtest/gtest.h>

#include <format>

#include "base/strings.h"

namespace dapple::unit {
namespace {

/// Each IPv4 address starts another NIC.
RailAddresses make_rail_addresses(std::string_view list) {
  RailAddresses addresses;
  uint8_t nic_count = 0;
  for (const std::string_view word : split_words(list)) {
    const Ip ip = Ip::parse(word).value();
    nic_count += ip.is_v4() ? 1 : 0;
    addresses.push_back({ip, 4000, static_cast<uint8_t>(nic_count - 1), 24});
  }
  return addresses;
}

/// The primary address of each list is its first.
std::string describe_paths(std::string_view local_list, std::string_view remote_list) {
  const RailAddresses local = make_rail_addresses(local_list);
  const RailAddresses remote = make_rail_addresses(remote_list);
  std::vector<std::string> paths;
  for (const RailPath& path : match_rails(local, 0, remote, remote[0].get_transport_address())) {
    paths.push_back(std::format("{}>{} {}", local[path.local_index].ip.to_string(),
                                path.remote_address.ip.to_string(),
                                static_cast<int8_t>(path.rail_index)));
  }
  return join(paths, ", ");
}

TEST(RailMatching, PairsBySubnetWithTheSameIndicesOnBothSides) {
  EXPECT_EQ(describe_paths("1.0.0.1 2.0.0.1", "2.0.0.2 1.0.0.2"),
            "1.0.0.1>2.0.0.2 -1, 1.0.0.1>1.0.0.2 0, 2.0.0.1>2.0.0.2 1");
  EXPECT_EQ(describe_paths("2.0.0.2 1.0.0.2", "1.0.0.1 2.0.0.1"),
            "2.0.0.2>1.0.0.1 -1, 1.0.0.2>1.0.0.1 0, 2.0.0.2>2.0.0.1 1");
}

TEST(RailMatching, PairsOneSubnetInOrderAndAddsLinkLocalPaths) {
  EXPECT_EQ(describe_paths("1.0.0.1 fe80::1 1.0.0.3 fe80::3", "1.0.0.2 fe80::2 1.0.0.4 1.0.0.6"),
            "1.0.0.1>1.0.0.2 0, fe80::1>fe80::2 0, 1.0.0.3>1.0.0.4 1");
}

TEST(RailMatching, PairsRoutedNicsInOrderButNoAddressThatBothHostsHave) {
  EXPECT_EQ(describe_paths("1.0.0.1 9.0.0.1 2.0.0.1", "3.0.0.1 4.0.0.1 9.0.0.1"),
            "1.0.0.1>3.0.0.1 0, 2.0.0.1>4.0.0.1 1");
}

TEST(RailList, IsRejectedIfTruncatedTooLongOrOutOfRange) {
  std::vector<RailAddress> list{make_rail_addresses("1.0.0.1")[0]};
  const auto get_bytes = [&] { return std::as_bytes(std::span{list}); };
  EXPECT_TRUE(parse_rail_addresses(get_bytes()));
  EXPECT_FALSE(parse_rail_addresses(get_bytes().subspan(1)));
  list.resize(RailAddresses::static_capacity + 1, list[0]);
  EXPECT_FALSE(parse_rail_addresses(get_bytes()));
  const Ip ip = list[0].ip;
  for (const RailAddress& invalid :
       {RailAddress{ip, 1, max_rail_count, 24}, RailAddress{ip, 1, 0, 33},
        make_rail_addresses("127.0.0.1")[0]}) {
    EXPECT_FALSE(parse_rail_addresses(bytes_of(invalid)));
  }
}

}  // namespace
}  // namespace dapple::unit
