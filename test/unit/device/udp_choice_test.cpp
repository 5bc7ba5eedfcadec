#include "device/udp_choice.h"

#include "test/unit/device/host_fixture.h"

namespace dapple {
namespace {

class UdpChoice : public HostFixture {};

TEST_F(UdpChoice, ABridgeWithTheDefaultRouteIsPreferred) {
  Interface& bridge = add_interface("br0", {"10.0.0.1"});
  bridge.bridge = true;
  add_interface("eth1", {"10.1.0.1"});
  EXPECT_EQ(describe_choice("auto"), "UDP (10.1.0.1 on eth1)");
  bridge.default_route = true;
  EXPECT_EQ(describe_choice("auto"), "UDP (10.0.0.1 on br0)");
}

TEST_F(UdpChoice, ABridgeOnANicIsPreferredToItsMember) {
  add_interface("eth0", {"10.0.0.1"}).megabits = 1000;
  Interface& member = add_interface("eth1", {"10.1.0.9"});
  Interface& bridge = add_interface("br-storage", {"10.1.0.1"});
  member.enslaved = bridge.bridge = bridge.has_hardware = true;
  member.megabits = bridge.megabits = 100'000;
  EXPECT_EQ(describe_choice("auto"), "UDP (10.1.0.1 on br-storage)");
  EXPECT_EQ(describe_choice("eth1"), "UDP (10.1.0.9 on eth1)");
}

TEST_F(UdpChoice, AnAddressOnLoopbackCountsAsThatOfTheUplinkWhoseRoutesUseIt) {
  for (const char* address : {"192.0.2.80", "10.50.0.1"}) {
    host.interfaces[0].addresses.push_back({parse_ip(address), "lo"});
  }
  add_interface("eno1", {"10.0.0.1"}).megabits = 1000;
  Interface& uplink = add_interface("lan0", {"fe80::1"});
  uplink.megabits = 100'000;
  EXPECT_EQ(describe_choice("auto"), "UDP (10.0.0.1 on eno1)") << "no route leads to those on lo";
  uplink.routed = true;
  EXPECT_EQ(describe_choice("auto"), "UDP (192.0.2.80 on lo)") << "the kernel too takes the first";
  uplink.route_sources = {parse_ip("10.50.0.1")};
  EXPECT_EQ(describe_choice("auto"), "UDP (10.50.0.1 on lo)");
  EXPECT_EQ(describe_choice("lo 0"), "UDP (127.0.0.1 on lo)");
  uplink.up = false;
  EXPECT_EQ(describe_choice("auto"), "UDP (10.0.0.1 on eno1)");
}

TEST_F(UdpChoice, ANicPrecedesTheVirtualInterfacesThatDependOnIt) {
  add_interface("tun0", {"10.8.0.1"}).default_route = true;
  Interface& vxlan = add_interface("vxlan0", {"10.9.0.1"});
  vxlan.lower_interfaces = {"bond0", "eth0"};
  Interface& nic = add_interface("eth0", {"10.0.0.1"});
  vxlan.default_route = vxlan.has_hardware = nic.has_hardware = true;
  for (const uint32_t megabits : {0U, 25'000U}) {
    nic.megabits = vxlan.megabits = megabits;
    EXPECT_EQ(describe_choice("auto"), "UDP (10.0.0.1 on eth0)") << megabits;
  }
  nic.addresses.clear();
  EXPECT_EQ(describe_choice("auto"), "UDP (10.9.0.1 on vxlan0)");
}

TEST_F(UdpChoice, AutoSkipsAddressesThatCannotBeUsed) {
  add_interface("dummy0", {"10.96.0.10"}).is_dummy = true;
  add_interface("eth0", {"10.0.255.255"});
  Interface& six = add_interface("eth1", {"fd00::1", "fd00::2"});
  six.tentative = {parse_ip("fd00::1")};
  EXPECT_EQ(describe_choice("auto"), "UDP (fd00::2 on eth1)");
  six.tentative.push_back(parse_ip("fd00::2"));
  EXPECT_TRUE(fails_with(choose("eth1"), unreachable_code, "tentative or a duplicate"));
}

}  // namespace
}  // namespace dapple
