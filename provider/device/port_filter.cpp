#include "device/port_filter.h"

#include <algorithm>
#include <format>
#include <functional>

#include "base/strings.h"

namespace dapple {
namespace {

template <class... Args>
std::unexpected<Error> make_not_found_error(std::format_string<Args...> text, Args&&... args) {
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE, text, std::forward<Args>(args)...);
}

/// Joins the first few, so that a host with hundreds of interfaces still gets a short line.
std::string join_truncated(std::vector<std::string> items) {
  constexpr size_t max_item_count = 8;
  if (items.size() > max_item_count) {
    items.resize(max_item_count);
    items.emplace_back("...");
  }
  return items.empty() ? "none" : join(items, ", ");
}

InterfaceAddresses filter_addresses(const Interface& interface,
                                    std::predicate<const InterfaceAddress&> auto allowed) {
  InterfaceAddresses allowed_interface{&interface, {}};
  for (const InterfaceAddress& address : interface.addresses) {
    if (allowed(address)) allowed_interface.addresses.push_back(address.ip);
  }
  // On lo, 127.0.0.1 sorts before any service address that was put there.
  std::ranges::stable_sort(allowed_interface.addresses, std::greater{}, get_address_priority);
  return allowed_interface;
}

InterfaceAddresses list_addresses(const Interface& interface) {
  return filter_addresses(interface, [](const InterfaceAddress&) { return true; });
}

PortFilter make_filter_matching(const HostInventory& host, std::string reason,
                                std::predicate<const InterfaceAddress&> auto allowed) {
  PortFilter filter;
  filter.reason = std::move(reason);
  for (const Interface& interface : host.interfaces) {
    InterfaceAddresses allowed_interface = filter_addresses(interface, allowed);
    if (!allowed_interface.addresses.empty())
      filter.allowed_interfaces.push_back(std::move(allowed_interface));
  }
  return filter;
}

PortFilter make_host_filter(const HostInventory& host, std::string reason, uint32_t port,
                            const RdmaDevice* device = nullptr) {
  PortFilter filter{std::move(reason), device, port, device == nullptr, {}};
  for (const Interface& each : host.interfaces)
    filter.allowed_interfaces.push_back(list_addresses(each));
  return filter;
}

std::unexpected<Error> make_no_address_error(const HostInventory& host,
                                             std::string_view requested) {
  std::vector<std::string> present;
  for (const Interface& interface : host.interfaces) {
    for (const auto& [ip, label, prefix_length] : interface.addresses) {
      if (!ip.is_link_local()) present.push_back(ip.to_string());
    }
  }
  return make_not_found_error(
      "no interface here has {}; use auto or one of this host's addresses ({})", requested,
      join_truncated(present));
}

Result<PortFilter> make_address_filter(const HostInventory& host, const Ip& ip) {
  PortFilter filter =
      make_filter_matching(host, std::format("it has the address {}", ip.to_string()),
                           [&](const InterfaceAddress& address) { return address.ip == ip; });
  if (filter.allowed_interfaces.empty() && ip.is_loopback() &&
      ip.is_v4()) {  // All of 127/8 is local.
    const auto loopback = std::ranges::find(host.interfaces, true, &Interface::loopback);
    if (loopback != host.interfaces.end()) filter.allowed_interfaces.push_back({&*loopback, {ip}});
  }
  if (filter.allowed_interfaces.empty())
    return make_no_address_error(host, "the address " + ip.to_string());
  return filter;
}

Result<PortFilter> make_subnet_filter(const HostInventory& host, const Ip& network,
                                      std::string_view length) {
  const int64_t max_prefix_length = network.is_v4() ? 32 : 128;
  const auto bits = parse_integer(length);
  if (!bits || *bits < 0 || *bits > max_prefix_length) {
    return make_config_error("\"{}/{:.80}\" is not a subnet; give a prefix length from 0 to {}",
                             network.to_string(), length, max_prefix_length);
  }
  const std::string requested = std::format("an address in {}/{}", network.to_string(), *bits);
  PortFilter filter = make_filter_matching(
      host, "it has " + requested,
      [&](const InterfaceAddress& address) { return is_in_subnet(address.ip, network, *bits); });
  if (filter.allowed_interfaces.empty()) return make_no_address_error(host, requested);
  return filter;
}

std::optional<PortFilter> make_device_filter(const HostInventory& host, std::string_view selector,
                                             uint32_t port,
                                             bool (*is_equal)(std::string_view, std::string_view)) {
  for (const RdmaDevice& device : host.rdma_devices) {
    if (is_equal(device.name, selector))
      return make_host_filter(host, "the device was named", port, &device);
  }
  for (const Interface& interface : host.interfaces) {
    if (is_equal(interface.name, selector)) {
      return PortFilter{"the interface was named", nullptr, 0, false, {list_addresses(interface)}};
    }
  }
  PortFilter alias = make_filter_matching(
      host, "an alias of the interface was named",
      [&](const InterfaceAddress& each) { return is_equal(each.label, selector); });
  if (alias.allowed_interfaces.empty()) return std::nullopt;
  return alias;
}

/// "node1" and "node1.cluster" are one host; "node1.a" and "node1.b" are not.
bool is_same_host(std::string_view left, std::string_view right) {
  const auto first_label = [](std::string_view name) { return name.substr(0, name.find('.')); };
  return equals_ignoring_case(left, right) || equals_ignoring_case(first_label(left), right) ||
         equals_ignoring_case(left, first_label(right));
}

std::optional<Result<PortFilter>> make_host_name_filter(const HostInventory& host,
                                                        std::string_view selector) {
  if (equals_ignoring_case(selector, "localhost")) {
    return make_address_filter(host, Ip::from_v4(INADDR_LOOPBACK));
  }
  const auto names = [&](const Ip& ip) {
    return std::ranges::any_of(host.local_names, [&](const LocalName& local) {
      return local.ip == ip && is_same_host(local.name, selector);
    });
  };
  PortFilter listed = make_filter_matching(
      host, std::format("/etc/hosts gives its address for {}", selector),
      [&](const InterfaceAddress& each) { return !each.ip.is_loopback() && names(each.ip); });
  if (!listed.allowed_interfaces.empty()) return listed;
  // Many hosts map their own name to loopback, which no other host could reach.
  if (is_same_host(selector, host.host_name))
    return make_host_filter(host, "this host was named", 0);
  for (const LocalName& local : host.local_names) {
    if (is_same_host(local.name, selector)) return make_address_filter(host, local.ip);
  }
  return std::nullopt;
}

std::unexpected<Error> make_unknown_selector_error(const HostInventory& host,
                                                   std::string_view selector) {
  std::vector<std::string> rdma_devices;
  std::vector<std::string> interfaces;
  for (const RdmaDevice& device : host.rdma_devices) rdma_devices.push_back(device.name);
  for (const Interface& each : host.interfaces) {
    if (each.up) interfaces.push_back(each.name);
  }
  return make_not_found_error(
      "\"{:.80}\" is not an RDMA device, interface or name of this host; use auto, an RDMA "
      "device (here: {}) or an interface (here: {})",
      selector, join_truncated(rdma_devices), join_truncated(interfaces));
}

Result<PortFilter> parse_selector(const HostInventory& host, std::string_view selector,
                                  uint32_t port) {
  if (selector == "auto") return make_host_filter(host, "auto", port);
  const auto equals_exactly = [](std::string_view a, std::string_view b) { return a == b; };
  if (auto filter = make_device_filter(host, selector, port, equals_exactly)) return *filter;
  if (const auto ip = Ip::parse(selector)) return make_address_filter(host, *ip);

  if (const size_t slash = selector.find('/'); slash != std::string_view::npos) {
    const std::string_view before = selector.substr(0, slash);
    const std::string_view after = selector.substr(slash + 1);
    if (const auto network = Ip::parse(before)) return make_subnet_filter(host, *network, after);
    if (const auto number = parse_integer(after); number && *number >= 0 && *number <= UINT8_MAX) {
      selector = before;
      port = static_cast<uint32_t>(*number);
    }
  }
  if (auto filter = make_device_filter(host, selector, port, equals_ignoring_case)) return *filter;
  if (auto filter = make_host_name_filter(host, selector)) return *filter;
  return append_non_ascii_hint(make_unknown_selector_error(host, selector).error(), selector);
}

}  // namespace

Result<PortFilter> make_port_filter(const HostInventory& host, const Options& options,
                                    std::optional<uint32_t> item_index) {
  uint32_t port = options.port;
  if (options.selector != "auto") {
    auto named = parse_selector(host, options.selector, port);
    if (named || options.fallback == Fallback::none || named.error().code == invalid_setting_code) {
      return named;
    }
    port = 0;  // The number was one of the absent device's ports.
  }
  const auto listed = split_words(options.devices, ":");
  if (listed.empty()) return parse_selector(host, "auto", port);
  const size_t item = item_index.value_or(host.local_rank.value_or(0)) % listed.size();
  const std::string origin =
      std::format("item {} of the devices list, {}", item + 1,
                  host.local_rank ? std::format("for local rank {}", *host.local_rank)
                                  : "as no launcher gave a local rank");
  auto filter = parse_selector(host, listed[item], port);
  if (filter) {
    filter->reason = origin;
  } else {
    filter.error().message = origin + ": " + filter.error().message;
  }
  return filter;
}

bool is_candidate_device(const RdmaDevice& device, const PortFilter& filter,
                         const Options& options) {
  if (filter.device != nullptr) return &device == filter.device;
  if (options.link != LinkChoice::automatic) return options.link == LinkChoice::verbs;
  return filter.is_unrestricted ||
         std::ranges::any_of(filter.allowed_interfaces,
                             [](const InterfaceAddresses& allowed_interface) {
                               return !allowed_interface.interface->loopback;
                             });
}

int get_address_priority(const Ip& ip) {
  return (ip.is_link_local() ? 0 : 2) + (ip.is_v4() ? 1 : 0);
}

}  // namespace dapple
