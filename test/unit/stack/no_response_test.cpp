// The explanation of a peer that does not respond.
#include "stack/no_response.h"
#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(NoResponse, IsAttributedToAFirewallOnlyWithinOneNetwork) {
  const auto ip = [](const char* text) { return Ip::parse(text).value(); };
  const std::array subnets{Subnet{"eth0", ip("10.1.0.1"), ip("255.255.255.0")},
                           Subnet{"eth1", ip("10.2.0.1"), ip("255.255.0.0")}};
  Port port;
  port.fabric = Fabric::udp;
  port.interface = "eth0";
  port.ip = subnets[0].address;
  for (const auto& [peer, remedy] :
       {std::pair{"10.1.0.9", "firewall"},
        {"10.2.7.9", "network 10.2.0.0/16, which is eth1 here; name eth1"},
        {"10.3.0.9", "(10.3.0.9) is on a network that this host has no"}}) {
    const std::string text = dapple::explain_no_response(port, ip(peer), subnets);
    EXPECT_TRUE(text.starts_with("this IA is on eth0 (10.1.0.1 in 10.1.0.0/24)")) << text;
    EXPECT_NE(text.find(remedy), std::string::npos) << text;
    EXPECT_EQ(text.ends_with("firewall"), remedy == std::string_view{"firewall"}) << text;
  }
}

}  // namespace
}  // namespace dapple::unit
