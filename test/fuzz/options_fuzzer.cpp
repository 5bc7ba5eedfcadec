// The first line is instance data, and each later one an environment variable.
#include <cstdint>
#include <cstdlib>

#include "base/strings.h"
#include "config/option_table.h"
#include "device/choice.h"

namespace {

using namespace dapple;

HostInventory make_small_inventory() {
  HostInventory inventory;
  inventory.host_name = "node1";
  inventory.local_rank = 3;
  Interface& ethernet = inventory.interfaces.emplace_back();
  ethernet.name = "eth0";
  ethernet.up = true;
  ethernet.addresses = {{Ip::from_v4(0x0a000001), "eth0"}};
  RdmaDevice& device = inventory.rdma_devices.emplace_back();
  device.name = "mlx5_0";
  device.ports = {{1, Fabric::infiniband, IBV_PORT_ACTIVE, 7, IBV_MTU_4096, 1, 1, {GidEntry{}}}};
  return inventory;
}

void require(bool condition) {
  if (!condition) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input{reinterpret_cast<const char*>(data), size};
  const std::string_view instance_data = input.substr(0, input.find('\n'));
  const auto parsed =
      parse_configuration(instance_data, split_words(input.substr(instance_data.size()), "\n"));
  if (!parsed) {
    const std::string line = log::escape_control_characters(parsed.error().message);
    require(!line.empty() && !line.contains('\n'));
    return 0;
  }

  const Options& options = parsed->options;
  require(!options.selector.empty() && options.port <= 255 && options.ack_retry <= 7 &&
          options.sl <= 15 && (!options.ports || options.ports->low <= options.ports->high));
  const HostInventory inventory = make_small_inventory();
  const auto choice = make_port_filter(inventory, options).and_then([&](const PortFilter& filter) {
    return choose_port(inventory, filter, options);
  });
  require(choice ? !choice->port.reason.empty() : !choice.error().message.empty());
  return 0;
}
