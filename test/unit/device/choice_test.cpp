#include "device/choice.h"

#include <array>

#include "test/unit/device/host_fixture.h"

namespace dapple {
namespace {

class PortChoice : public HostFixture {};

TEST_F(PortChoice, AutoTakesLoopbackThenBridgesThenInterfacesThenRoceThenInfiniBand) {
  EXPECT_EQ(describe_choice("auto"), "UDP (127.0.0.1 on lo)");
  add_interface("docker0", {"172.17.0.1"});
  add_interface("eth0", {"10.0.0.1"}).up = false;
  add_interface("eth1", {"fe80::1"});
  EXPECT_EQ(describe_choice("auto"), "UDP (172.17.0.1 on docker0)");
  add_interface("eth2", {"fd00::2", "10.2.0.1"});
  EXPECT_EQ(describe_choice("auto"), "UDP (10.2.0.1 on eth2)");
  add_roce("mlx5_0", add_interface("eth3", {"10.3.0.1"}));
  EXPECT_EQ(describe_choice("auto"), "mlx5_0 port 1 (RoCE, GID 3, 10.3.0.1 on eth3)");
  add_infiniband("mlx5_1");
  EXPECT_EQ(describe_choice("auto"), "mlx5_1 port 1 (InfiniBand, LID 21, no IP address)");
  EXPECT_EQ(describe_choice("auto link=udp"), "UDP (10.2.0.1 on eth2)");
  EXPECT_EQ(describe_choice("lo 0"), "UDP (127.0.0.1 on lo)");
}

TEST_F(PortChoice, NumaDecidesOnlyAmongEquals) {
  add_interface("eth0", {"10.0.0.1"}).numa_node = 0;
  add_interface("eth1", {"10.0.0.2"}).numa_node = 1;
  DevicePort& first = add_infiniband("mlx5_0", 0);
  add_infiniband("mlx5_1", 1);
  EXPECT_EQ(choose("auto").value().port.device, "mlx5_0");
  host.numa_node = 1;
  EXPECT_EQ(choose("auto").value().port.device, "mlx5_1");
  EXPECT_EQ(choose("auto link=udp").value().port.interface, "eth1");
  first.megabits *= 2;
  host.interfaces[1].megabits = 25'000;
  EXPECT_EQ(choose("auto").value().port.device, "mlx5_0");
  EXPECT_EQ(choose("auto link=udp").value().port.interface, "eth0");
}

TEST_F(PortChoice, RocePrefersARoutableV2Ipv4GidByDefault) {
  add_roce("mlx5_0", add_interface("eth0", {"fd00::1", "10.0.0.1"}));
  for (const char* entry : {"mlx5_0 1", "eth0 0", "auto", "10.0.0.0/24"}) {
    EXPECT_EQ(describe_choice(entry), "mlx5_0 port 1 (RoCE, GID 5, 10.0.0.1 on eth0)") << entry;
  }
  EXPECT_EQ(choose("fd00::1").value().port.gid_index, 3);
  EXPECT_EQ(choose("mlx5_0 1 gid=0").value().port.gid_index, 0);
  EXPECT_TRUE(fails_with(choose("auto gid=6"), invalid_setting_code, "one of: 0, 1, 2, 3, 4, 5"));
}

TEST_F(PortChoice, RoceIgnoresAnotherNamespacesGidEvenIfTheIndexIsLocal) {
  Interface& own = add_interface("eth0", {"10.0.0.1"});
  Interface foreign = own;
  foreign.addresses = {{parse_ip("10.5.0.1"), "eth0"}};
  add_roce("mlx5_0", foreign);
  EXPECT_TRUE(fails_with(choose("mlx5_0 1"), unreachable_code, "in this network namespace"));
  EXPECT_EQ(describe_choice("auto"), "UDP (10.0.0.1 on eth0)");
}

TEST_F(PortChoice, TheMtuFitsTheInterfaceAndTheOption) {
  Interface& vlan = add_interface("eth0.7", {"10.0.0.1"});
  add_roce("mlx5_0", vlan);
  EXPECT_EQ(choose("auto").value().port.mtu, IBV_MTU_4096);
  EXPECT_EQ(choose("auto mtu=512").value().port.mtu, IBV_MTU_512);
  vlan.mtu = 1500;
  EXPECT_EQ(choose("auto mtu=2048").value().port.mtu, IBV_MTU_1024);
}

TEST_F(PortChoice, InfiniBandTakesItsAddressAndPartitionFromIpoib) {
  add_infiniband("mlx5_0");
  const DevicePort& second = add_infiniband("mlx5_0");
  add_ipoib("ib1", "10.0.0.1", second, 0xffff);
  add_ipoib("ib1.8001", "10.1.0.1", second, 0x8001);
  EXPECT_EQ(describe_choice("mlx5_0 1"), "mlx5_0 port 1 (InfiniBand, LID 11, no IP address)");
  EXPECT_EQ(describe_choice("mlx5_0 2"), "mlx5_0 port 2 (InfiniBand, LID 12, 10.0.0.1 on ib1)");
  EXPECT_EQ(choose("mlx5_0 2 pkey=1").value().port.interface, "ib1.8001");
  EXPECT_EQ(choose("ib1.8001 0").value().port.pkey, 0x8001);
  EXPECT_EQ(choose("mlx5_0 2").value().port.pkey, 0);
}

TEST_F(PortChoice, APartitionKeyMatchesEitherMembershipAndPrefersFull) {
  constexpr std::array<uint16_t, 5> table{0xffff, 0x0001, 0x8001, 0x0002, 0};
  const auto find_index = [&](uint16_t pkey) {
    Port port;
    port.pkey = pkey;
    return find_pkey_index(port, table);
  };
  EXPECT_EQ(find_index(0x0001).value(), 2);
  EXPECT_EQ(find_index(0x8002).value(), 3);
  EXPECT_TRUE(
      fails_with(find_index(0x8003), invalid_setting_code, "0xffff, 0x0001, 0x8001, 0x0002"));
  EXPECT_TRUE(fails_with(find_index(0x8000), invalid_setting_code, "not in partition 0x8000"));
}

TEST_F(PortChoice, TheDefaultPartitionIsTheFirstFullMemberAndThenStays) {
  Port port;
  const auto find_index = [&](const std::vector<uint16_t>& table) {
    return find_pkey_index(port, table).value();
  };
  EXPECT_EQ(find_index({0xffff, 0x800b}), 0);
  EXPECT_EQ(find_index({0x7fff, 0x8000, 0x800b, 0x800c}), 2);
  EXPECT_EQ(find_index({0, 0x8000, 0x7fff, 0x000b}), 2);
  EXPECT_EQ(find_index({0, 0}), 0);
  EXPECT_EQ(find_index({}), 0);
  port.active_pkey = 0x800b;
  EXPECT_EQ(find_index({0x800a, 0x800b}), 1);
  EXPECT_EQ(find_index({0x7fff, 0x800c}), 1);
}

TEST_F(PortChoice, AnUnusableDeviceIsExplainedAndANamedOneNeverFallsBack) {
  add_interface("eth0", {"10.0.0.1"});
  DevicePort& port = add_infiniband("mlx5_0");
  port.state = IBV_PORT_INIT;
  const auto choice = choose("auto");
  EXPECT_EQ(choice.value().port.fabric, Fabric::udp);
  EXPECT_NE(choice->warnings.at(0).find("start a subnet manager"), std::string::npos);
  EXPECT_TRUE(choose("auto link=udp").value().warnings.empty());
  EXPECT_TRUE(choose("eth0").value().warnings.empty());

  port.state = IBV_PORT_DOWN;
  EXPECT_TRUE(fails_with(choose("mlx5_0 0"), unreachable_code, "mlx5_0 port 1 is down"));
  EXPECT_TRUE(fails_with(choose("auto link=verbs"), unreachable_code, "is down"));
  EXPECT_TRUE(fails_with(choose("mlx5_0 2"), invalid_setting_code, "has no port 2"));
  EXPECT_TRUE(fails_with(choose("mlx5_0 link=udp"), invalid_setting_code, "name an interface"));
  EXPECT_TRUE(
      fails_with(choose("eth0 link=verbs"), device_not_found_code, "no RDMA port serves eth0"));

  add_infiniband("mlx5_0");
  EXPECT_EQ(choose("mlx5_0 0").value().port.number, 2);
}

TEST_F(PortChoice, AnUnusableInterfaceFailsWithItsCause) {
  add_interface("eth0", {"10.0.0.1"}).up = false;
  add_interface("eth1", {"fe80::1"});
  EXPECT_TRUE(fails_with(choose("eth0"), unreachable_code, "ip link set eth0 up"));
  EXPECT_TRUE(fails_with(choose("eth1"), unreachable_code, "routable IPv6"));
  EXPECT_TRUE(fails_with(choose("auto link=verbs"), device_not_found_code, "no RDMA device"));
  host.interfaces[0].up = false;
  EXPECT_TRUE(fails_with(choose("auto"), unreachable_code, "ip link set lo up"));
}

}  // namespace
}  // namespace dapple
