#include "device/rails.h"

#include "test/unit/device/host_fixture.h"

namespace dapple {
namespace {

class RailChoice : public HostFixture {
 protected:
  Interface& add_nic(const std::string& name, const std::vector<const char*>& addresses,
                     uint32_t megabits = 25'000) {
    Interface& nic = add_interface(name, addresses);
    nic.has_hardware = true;
    nic.megabits = megabits;
    return nic;
  }

  std::string describe_with_rails(std::string_view instance_data) {
    const Port port = choose(instance_data).value().port;
    return describe_port(port) + describe_rails(port);
  }
};

TEST_F(RailChoice, AutoTakesEachNicThatIsAsFastAsTheBestOnce) {
  add_nic("eth0", {"10.0.0.1"}, 1000);
  add_nic("eth1", {"10.1.0.1", "10.1.0.2"});
  add_nic("eth2", {"10.2.0.1"}).default_route = true;
  add_nic("eth3", {"10.3.0.1"}).up = false;
  add_nic("eth4", {});
  add_nic("eth4.10", {"10.4.0.1"}).lower_interfaces = {"eth4"};
  add_nic("eth4.11", {"10.5.0.1"}).lower_interfaces = {"eth4"};
  add_interface("docker0", {"172.17.0.1"});
  EXPECT_EQ(describe_with_rails("auto"),
            "UDP (10.2.0.1 on eth2) with the rails eth1, eth2, eth4.10");
}

TEST_F(RailChoice, DevicesTakesThoseListedAndOneNameStaysOne) {
  add_nic("eth0", {"10.0.0.1"}, 1000);
  add_nic("eth1", {"10.1.0.1"});
  add_nic("eth2", {"10.2.0.1"});
  host.local_rank = 1;
  EXPECT_EQ(describe_with_rails("auto devices=eth2:eth0"),
            "UDP (10.0.0.1 on eth0) with the rails eth2, eth0");
  EXPECT_EQ(describe_with_rails("auto devices=eth1"), "UDP (10.1.0.1 on eth1)");
  EXPECT_EQ(describe_with_rails("eth1 devices=eth2:eth0"), "UDP (10.1.0.1 on eth1)");
  EXPECT_EQ(describe_with_rails("10.0.0.0/8"), "UDP (10.1.0.1 on eth1) with the rails eth1, eth2");
}

TEST_F(RailChoice, AStrictFilterPutsEveryRankOnTheFirstItem) {
  add_nic("eth0", {"10.0.0.1"});
  add_nic("eth1", {"10.1.0.1"}).has_strict_filter = true;
  host.local_rank = 1;
  EXPECT_EQ(describe_with_rails("auto devices=eth0:eth1"),
            "UDP (10.0.0.1 on eth0) with the rails eth0, eth1");
}

TEST_F(RailChoice, ALinkLocalAddressIsUsedOnlyInASharedSubnet) {
  add_nic("eth0", {"10.0.0.1", "fe80::1"});
  add_nic("eth1", {"10.0.0.2", "fe80::2"});
  add_nic("eth2", {"10.2.0.1", "fe80::3"});
  EXPECT_EQ(choose("eth1")->port.rails.at(0).link_local_ip, parse_ip("fe80::2"));
  EXPECT_TRUE(choose("eth2")->port.rails.empty());
  EXPECT_TRUE(choose("auto")->port.rails.at(2).link_local_ip.empty());
}

TEST_F(RailChoice, NicsBeyondTheLimitAreLeftOutButNeverThePrimaryOne) {
  for (size_t index = 0; index < max_rail_count + 2; ++index) {
    add_nic(std::format("eth{}", index), {std::format("10.{}.0.1", index).c_str()});
  }
  host.interfaces.back().default_route = true;
  const Port port = choose("auto").value().port;
  EXPECT_EQ(port.rails.size(), max_rail_count);
  EXPECT_EQ(port.rails.back().ip, port.ip);
}

}  // namespace
}  // namespace dapple
