#include "device/port_filter.h"

#include "test/unit/device/host_fixture.h"

namespace dapple {
namespace {

class PortFiltering : public HostFixture {};

TEST_F(PortFiltering, TheLaunchersListIsIndexedByLocalRank) {
  add_infiniband("mlx5_0");
  add_infiniband("mlx5_0");
  add_interface("eth0", {"10.0.0.1"});
  const std::string entry = "auto devices=mlx5_0/2:10.0.0.0/8:gone";
  EXPECT_EQ(choose(entry).value().port.number, 2);
  host.local_rank = 4;
  EXPECT_EQ(describe_choice(entry), "UDP (10.0.0.1 on eth0)");
  host.local_rank = 2;
  EXPECT_TRUE(fails_with(choose(entry), device_not_found_code,
                         "item 3 of the devices list, for local rank 2"));
  EXPECT_EQ(describe_choice("lo devices=eth0"), "UDP (127.0.0.1 on lo)");
}

TEST_F(PortFiltering, ASelectorIsClassifiedByWhatExists) {
  add_interface("mlx5_ib0", {"10.0.0.1"});
  add_interface("mic0", {"10.1.0.1"}).addresses.push_back({parse_ip("10.1.0.2"), "mic0:ib"});
  add_interface("bond0", {"192.168.4.130", "fd00:1::5"});
  EXPECT_EQ(describe_choice("mlx5_ib0 0"), "UDP (10.0.0.1 on mlx5_ib0)");
  EXPECT_EQ(describe_choice("mic0:ib 1"), "UDP (10.1.0.2 on mic0)");
  EXPECT_EQ(describe_choice("10.1.0.2 0"), "UDP (10.1.0.2 on mic0)");
  EXPECT_EQ(describe_choice("BOND0"), "UDP (192.168.4.130 on bond0)");
  EXPECT_EQ(describe_choice("192.168.4.128/25"), "UDP (192.168.4.130 on bond0)");
  EXPECT_EQ(describe_choice("fd00::/16"), "UDP (fd00:1::5 on bond0)");
  EXPECT_EQ(describe_choice("127.0.0.9"), "UDP (127.0.0.9 on lo)");
  EXPECT_TRUE(
      fails_with(choose("192.168.4.0/25"), device_not_found_code, "an address in 192.168.4.0/25"));
  EXPECT_TRUE(fails_with(choose("10.0.0.0/33"), invalid_setting_code, "from 0 to 32"));
  EXPECT_TRUE(fails_with(choose("10.9.9.9"), device_not_found_code, "the address 10.9.9.9"));
  EXPECT_TRUE(fails_with(choose("mlx4_0 1"), device_not_found_code, "an RDMA device (here: none)"));
}

TEST_F(PortFiltering, TheHostsOwnNameIsLoopbackOnlyAsALastResort) {
  host.local_names = {{"node1", parse_ip("127.0.1.1")}};
  EXPECT_EQ(describe_choice("node1 0"), "UDP (127.0.0.1 on lo)");
  add_interface("eth0", {"10.0.0.1"});
  add_interface("eth1", {"10.1.0.1"});
  EXPECT_EQ(describe_choice("NODE1.cluster 0"), "UDP (10.0.0.1 on eth0)");
  host.local_names.push_back({"node1-fast", parse_ip("10.1.0.1")});
  EXPECT_EQ(describe_choice("node1-fast 0"), "UDP (10.1.0.1 on eth1)");
  EXPECT_EQ(describe_choice("localhost 0"), "UDP (127.0.0.1 on lo)");
  EXPECT_TRUE(fails_with(choose("node2 0"), device_not_found_code, "\"node2\" is not"));
}

}  // namespace
}  // namespace dapple
