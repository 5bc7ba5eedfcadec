#include "tools/info/overview.h"

#include <array>

#include "config/option_table.h"
#include "device/choice.h"
#include "device/rdma_device.h"

namespace dapple::info {
namespace {

Cell make_cell_unless_negative(int number) { return number < 0 ? Cell{} : Cell{int64_t{number}}; }
Cell make_cell_unless_zero(int64_t number) { return number == 0 ? Cell{} : Cell{number}; }
Cell make_cell_unless_empty(std::string_view text) {
  return text.empty() ? Cell{} : Cell{std::string{text}};
}

std::string get_fabric_key(Fabric fabric) {
  if (fabric == Fabric::udp) return "udp";
  if (fabric == Fabric::efa) return "efa";
  return fabric == Fabric::roce ? "roce" : "infiniband";
}

Configuration read_configuration(std::string_view instance_data) {
  auto configuration = parse_configuration(instance_data, read_process_environment());
  if (!configuration) tool::fail("{}", configuration.error().message);
  for (const std::string& warning : configuration->warnings) log::warn_once(warning);
  return std::move(*configuration);
}

Table make_port_table(const HostInventory& inventory) {
  Table table{"ports",
              "RDMA ports",
              {"device", "port", "fabric", "state", "lid", "mtu", "mbit_s", "numa", "trouble"}};
  for (const RdmaDevice& device : inventory.rdma_devices) {
    const Cell node = make_cell_unless_negative(device.numa_node);
    if (device.open_error) {
      table.rows.push_back({device.name, {}, {}, {}, {}, {}, {}, node, device.open_error->message});
    }
    for (const DevicePort& port : device.ports) {
      const auto active = check_active(device.name, port);
      table.rows.push_back({device.name, int64_t{port.number}, get_fabric_key(port.fabric),
                            std::string{ibv_port_state_str(port.state)},
                            make_cell_unless_zero(port.lid), int64_t{mtu_to_bytes(port.mtu)},
                            make_cell_unless_zero(port.megabits), node,
                            active ? Cell{} : Cell{active.error().message}});
    }
  }
  return table;
}

Table make_gid_table(const HostInventory& inventory) {
  constexpr std::array type_names{"ib", "roce-v1", "roce-v2"};
  Table table{"gids", "GIDs", {"device", "port", "index", "type", "gid", "interface"}};
  for (const RdmaDevice& device : inventory.rdma_devices) {
    for (const DevicePort& port : device.ports) {
      for (const GidEntry& gid : port.gids) {
        Cell owner;
        for (const Interface& each : inventory.interfaces) {
          if (owns_gid(each, gid)) owner = each.name;
        }
        table.rows.push_back({device.name, int64_t{port.number}, int64_t{gid.index},
                              std::string{type_names.at(gid.type)}, gid.value.to_string(), owner});
      }
    }
  }
  return table;
}

Table make_interface_table(const HostInventory& inventory) {
  Table table{"interfaces", "Interfaces", {"name", "up", "mtu", "mbit_s", "numa", "addresses"}};
  for (const Interface& each : inventory.interfaces) {
    std::vector<std::string> addresses;
    for (const InterfaceAddress& address : each.addresses)
      addresses.push_back(address.ip.to_string());
    table.rows.push_back({each.name, each.up, int64_t{each.mtu},
                          make_cell_unless_zero(each.megabits),
                          make_cell_unless_negative(each.numa_node), addresses});
  }
  return table;
}

Table make_choice_record(const Options& options, const Port& port) {
  const bool verbs = port.fabric != Fabric::udp;
  std::vector<std::string> rails;
  for (const Rail& rail : port.rails) rails.push_back(rail.interface);
  return make_record("choice", std::format("What \"{}\" picks", options.selector),
                     {{"fabric", get_fabric_key(port.fabric)},
                      {"device", make_cell_unless_empty(port.device)},
                      {"port", make_cell_unless_zero(port.number)},
                      {"gid", verbs ? Cell{int64_t{port.gid_index}} : Cell{}},
                      {"interface", make_cell_unless_empty(port.interface)},
                      {"ip", port.ip.empty() ? Cell{} : Cell{port.ip.to_string()}},
                      {"rails", rails.empty() ? Cell{} : Cell{rails}},
                      {"mtu", int64_t{verbs ? mtu_to_bytes(port.mtu) : port.ip_mtu}},
                      {"reason", port.reason}});
}

}  // namespace

Findings describe_host_inventory(std::string_view instance_data) {
  const Configuration configuration = read_configuration(instance_data);
  auto inventory = scan_host();
  if (!inventory) tool::fail("{}", inventory.error().message);
  for (RdmaDevice& device : inventory->rdma_devices) open_rdma_device(device);

  Findings report{
      {make_record("host", "Host",
                   {{"name", inventory->host_name},
                    {"bound_to_numa", make_cell_unless_negative(inventory->numa_node)},
                    {"local_rank",
                     inventory->local_rank ? Cell{int64_t{*inventory->local_rank}} : Cell{}}}),
       make_port_table(*inventory), make_gid_table(*inventory), make_interface_table(*inventory)}};
  if (const auto port = open_port(configuration.options)) {
    report.tables.push_back(make_choice_record(configuration.options, *port));
  } else {
    report.failure = port.error().message;
  }

  Table options{"options", "Options", {"key", "value", "source"}};
  for (const auto& [option, value, source] : configuration.settings) {
    options.rows.push_back({std::string{option->key}, value, source});
  }
  report.tables.push_back(std::move(options));
  return report;
}

Findings describe_options(std::string_view instance_data) {
  Findings report;
  for (const auto& [option, value, source] : read_configuration(instance_data).settings) {
    const std::string key{option->key};
    report.tables.push_back(
        make_record(key, key,
                    {{"value", value},
                     {"source", source},
                     {"default", std::string{option->default_value}},
                     {"range", option->syntax.range()},
                     {"variable", option->variable()},
                     {"ofa_variable", make_cell_unless_empty(option->ofa_variable)},
                     {"help", std::string{option->help}}}));
  }
  return report;
}

}  // namespace dapple::info
