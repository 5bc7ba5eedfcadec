#pragma once

#include <gtest/gtest.h>

#include <format>

#include "config/option_table.h"
#include "device/choice.h"
#include "test/unit/device/expectations.h"

namespace dapple {

inline constexpr DAT_RETURN device_not_found_code =
    dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE);
inline constexpr DAT_RETURN unreachable_code =
    dat_error(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE);

inline Ip parse_ip(std::string_view text) { return Ip::parse(text).value(); }

/// Selects ports on a host that the test describes.
class HostFixture : public testing::Test {
 protected:
  HostFixture() {
    host.host_name = "node1.cluster";
    host.interfaces.reserve(16);  // The tests keep references to the elements.
    host.rdma_devices.reserve(16);
    Interface& loopback = add_interface("lo", {"127.0.0.1", "::1"});
    loopback.loopback = loopback.is_dummy = true;
  }

  Interface& add_interface(const std::string& name, const std::vector<const char*>& addresses) {
    Interface& added = host.interfaces.emplace_back();
    added.name = name;
    added.index = host.interfaces.size();
    added.up = true;
    added.mtu = 9000;
    for (const char* address : addresses) added.addresses.push_back({parse_ip(address), name, 24});
    return added;
  }

  DevicePort& add_port(const std::string& name, Fabric fabric, int node) {
    if (host.rdma_devices.empty() || host.rdma_devices.back().name != name) {
      host.rdma_devices.push_back({name, node, {}, {}});
    }
    auto& ports = host.rdma_devices.back().ports;
    const auto number = static_cast<uint8_t>(ports.size() + 1);
    ports.push_back({number, fabric, IBV_PORT_ACTIVE, 0, IBV_MTU_4096, 1U << 30, 100'000, {}});
    return ports.back();
  }

  DevicePort& add_infiniband(const std::string& name, int node = -1) {
    DevicePort& port = add_port(name, Fabric::infiniband, node);
    port.lid = static_cast<uint16_t>(host.rdma_devices.size() * 10 + port.number);
    port.gids = {{parse_ip(std::format("fe80::{}", port.lid)), 0, IBV_GID_TYPE_IB, 0}};
    return port;
  }

  /// As mlx5 fills its table: a v1 and a v2 entry for the link-local GID, then for each address.
  DevicePort& add_roce(const std::string& name, Interface& over) {
    DevicePort& port = add_port(name, Fabric::roce, -1);
    over.hardware_gid = parse_ip(std::format("fe80::ff:fe00:{}", over.index));
    std::vector<Ip> values{over.hardware_gid};
    for (const InterfaceAddress& address : over.addresses) values.push_back(address.ip);
    for (const Ip& value : values) {
      for (const auto type : {IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2}) {
        port.gids.push_back({value, static_cast<uint8_t>(port.gids.size()), type, over.index});
      }
    }
    return port;
  }

  void add_ipoib(const std::string& name, const char* address, const DevicePort& port,
                 uint16_t pkey) {
    Interface& added = add_interface(name, {address});
    added.hardware_gid = port.gids[0].value;
    added.pkey = pkey;
  }

  Result<Choice> choose(std::string_view instance_data) {
    const Options options = parse_configuration(instance_data, {}).value().options;
    return make_port_filter(host, options).and_then([&](const PortFilter& filter) {
      return choose_port(host, filter, options);
    });
  }

  std::string describe_choice(std::string_view instance_data) {
    const auto choice = choose(instance_data);
    return choice ? describe_port(choice->port) : choice.error().message;
  }

  HostInventory host;
};

}  // namespace dapple
