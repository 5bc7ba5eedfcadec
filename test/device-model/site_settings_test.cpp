// Partitions and quality of service, as an administrator configures them.
#include <filesystem>
#include <fstream>

#include "ranks.h"
#include "rdma_cm.h"

namespace device_model {
namespace {

TEST(Partition, HostsWithALimitedDefaultKeyUseTheirFullMembership) {
  for (const char* table : {"0x7fff 0x800b", "0 0x8000 0x7fff 0x800b"}) {
    const ScopedEnvironmentVariable pkeys{"DEVICE_MODEL_PKEYS", table};
    const Rank first{1};
    const Rank second{2};
    Link{first, second}.expect_traffic();
  }
}

TEST(Partition, ALimitedMemberReachesAFullMember) {
  const Rank full{1};
  const ScopedEnvironmentVariable pkeys{"DEVICE_MODEL_PKEYS", "0 0x7fff"};
  const Rank limited{2};
  Link{limited, full}.expect_traffic();
}

TEST(Partition, TwoLimitedMembersCannotConnect) {
  const ScopedEnvironmentVariable pkeys{"DEVICE_MODEL_PKEYS", "0x7fff 0x800b"};
  const ScopedEnvironmentVariable option{"DAPPLE_PKEY", "0x7fff"};
  const Rank first{1};
  const Rank second{2};
  const Endpoint endpoint = first.adapter.create_endpoint();
  endpoint.connect(second.listener.address, second.listener.qualifier, {}, 200'000);
  endpoint.events.expect(DAT_CONNECTION_EVENT_TIMED_OUT);
}

/// Connects two new IAs. Their address handles and RC queue pairs must all have these values.
void expect_qos(int traffic_class, int service_level) {
  const Rank first{1};
  const Rank second{2};
  Link{first, second}.expect_traffic();
  for (const Controls::Qos* qos : {&get_controls().last_ah_qos, &get_controls().last_qp_qos}) {
    EXPECT_EQ(qos->traffic_class, traffic_class);
    EXPECT_EQ(qos->service_level, service_level);
  }
}

TEST(RoceQos, FollowsRdmaCmUnlessOptionsAreGiven) {
  expect_qos(0, 0);
  const ScopedControl tos{rdma_cm_controls.default_roce_tos, uint8_t{106}};
  const ScopedControl priority{rdma_cm_controls.service_level, uint8_t{3}};
  expect_qos(106, 3);
  {
    const ScopedEnvironmentVariable option{"DAPPLE_SL", "5"};
    expect_qos(106, 5);
  }
  {
    const ScopedEnvironmentVariable option{"DAPPLE_TRAFFIC_CLASS", "0"};
    expect_qos(0, 0);
  }
  const ScopedEnvironmentVariable ofa_variable{"DAPL_TCLASS", "32"};
  expect_qos(32, 0);
}

TEST(RoceQos, ReadsConfigfsWithoutRdmaCm) {
  const std::filesystem::path directory = "/sys/kernel/config/rdma_cm/mlx5_0/ports/1";
  std::filesystem::create_directories(directory);
  std::ofstream{directory / "default_roce_tos"} << "162\n";
  expect_qos(162, 0);
  std::filesystem::remove(directory / "default_roce_tos");
}

}  // namespace
}  // namespace device_model
