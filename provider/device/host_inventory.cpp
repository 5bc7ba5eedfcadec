#include "device/host_inventory.h"

#include <dirent.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netpacket/packet.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <format>
#include <memory>
#include <ranges>

#include "base/file.h"
#include "base/file_descriptor.h"
#include "base/launcher.h"
#include "base/linux.h"
#include "base/scope_exit.h"
#include "base/strings.h"
#include "device/routes.h"

namespace dapple {
namespace {

/// IFF_LOWER_UP, whose header clashes with <net/if.h>. IFF_RUNNING can lag it by a second.
constexpr unsigned has_carrier = 1U << 16;

int read_file_integer(const std::string& path, int default_value) {
  return static_cast<int>(
      parse_integer(trim_whitespace(read_file_text(path))).value_or(default_value));
}

/// std::filesystem's iterator would end the process when memory is short.
std::vector<std::string> list_directory(const std::string& path) {
  std::vector<std::string> names;
  DIR* directory = opendir(path.c_str());
  if (directory == nullptr) return names;
  const ScopeExit close{[directory] { closedir(directory); }};
  while (const dirent* entry = readdir(directory)) {
    if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
  }
  std::ranges::sort(names);
  return names;
}

std::optional<Ip> parse_socket_address(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    return Ip::from_v4(ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr));
  }
  if (address.sa_family != AF_INET6) return std::nullopt;
  Ip ip;
  std::memcpy(ip.bytes.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, 16);
  return ip;
}

uint8_t get_prefix_length(const ifaddrs& entry) {
  const auto mask =
      entry.ifa_netmask != nullptr ? parse_socket_address(*entry.ifa_netmask) : std::nullopt;
  if (!mask) return 0;
  int length = mask->is_v4() ? -16 : 0;  // The bits that mark a mapped IPv4 address.
  for (const uint8_t byte : mask->bytes) length += std::popcount(byte);
  return length;
}

/// getifaddrs lets a long hardware address run past the end of `sll_addr`.
const uint8_t* get_hardware_address(const sockaddr* address) {
  return reinterpret_cast<const uint8_t*>(address) + offsetof(sockaddr_ll, sll_addr);
}

void read_hardware_address(const ifaddrs& entry, Interface& interface) {
  const auto& link = *reinterpret_cast<const sockaddr_ll*>(entry.ifa_addr);
  const uint8_t* own = get_hardware_address(entry.ifa_addr);
  interface.index = static_cast<unsigned>(link.sll_ifindex);
  if (link.sll_hatype == ARPHRD_INFINIBAND && link.sll_halen == 20 && entry.ifa_broadaddr) {
    // RFC 4391: four bytes of flags and QPN, then the GID. The broadcast GID contains the P_Key.
    std::memcpy(interface.hardware_gid.bytes.data(), own + 4, 16);
    const uint8_t* broadcast = get_hardware_address(entry.ifa_broadaddr);
    interface.pkey = static_cast<uint16_t>(broadcast[8] << 8 | broadcast[9]);
  } else if (link.sll_halen == 6) {
    interface.hardware_gid = Ip{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, static_cast<uint8_t>(own[0] ^ 2),
                                 own[1], own[2], 0xff, 0xfe, own[3], own[4], own[5]}};
  }
}

Interface& find_or_add_interface(const ifaddrs& entry, std::vector<Interface>& interfaces) {
  const std::string_view label = entry.ifa_name;
  const std::string_view name = label.substr(0, label.find(':'));
  const auto known = std::ranges::find(interfaces, name, &Interface::name);
  if (known != interfaces.end()) return *known;
  Interface& added = interfaces.emplace_back();
  added.name = name;
  added.up = (entry.ifa_flags & IFF_UP) != 0 && (entry.ifa_flags & has_carrier) != 0;
  added.loopback = (entry.ifa_flags & IFF_LOOPBACK) != 0;
  added.is_dummy = added.loopback || (entry.ifa_flags & (IFF_NOARP | IFF_POINTOPOINT)) == IFF_NOARP;
  return added;
}

struct Underlay {
  bool exists = false;
  uint32_t megabits = 0;
  int numa_node = -1;
};
// A VLAN on a bridge on a VLAN on a bond on a NIC has five layers.
constexpr int max_stacking_depth = 8;

/// The fastest NIC at or under an interface. The speed that a virtual interface reports is
/// arbitrary, except that of a bond, which sums its active members.
/// Appends the interfaces under `name` to `lower_interfaces`.
Underlay find_underlay(const std::string& name, int depth,
                       std::vector<std::string>& lower_interfaces) {
  const std::string directory = "/sys/class/net/" + name;
  const auto speed = [&] {
    return static_cast<uint32_t>(std::max(0, read_file_integer(directory + "/speed", 0)));
  };
  if (access((directory + "/device").c_str(), F_OK) == 0) {
    return {true, speed(), read_file_integer(directory + "/device/numa_node", -1)};
  }
  Underlay best;
  constexpr std::string_view lower = "lower_";
  for (const std::string& entry : list_directory(directory)) {
    if (depth == 0 || !entry.starts_with(lower)) continue;
    const std::string lower_name = entry.substr(lower.size());
    lower_interfaces.push_back(lower_name);
    const Underlay below = find_underlay(lower_name, depth - 1, lower_interfaces);
    if (below.exists && below.megabits >= best.megabits) best = below;
  }
  if (access((directory + "/bonding").c_str(), F_OK) == 0)
    best.megabits = std::max(best.megabits, speed());
  return best;
}

void read_interface_details(Interface& interface, int socket) {
  ifreq request{};
  interface.name.copy(request.ifr_name, IFNAMSIZ - 1);
  if (ioctl(socket, SIOCGIFMTU, &request) == 0) interface.mtu = request.ifr_mtu;
  if (ioctl(socket, SIOCGIFINDEX, &request) == 0) interface.index = request.ifr_ifindex;

  // /sys shows the namespace that mounted it, which need not be this process's.
  const std::string directory = "/sys/class/net/" + interface.name;
  if (read_file_integer(directory + "/ifindex", 0) != static_cast<int>(interface.index)) return;
  interface.bridge = access((directory + "/bridge").c_str(), F_OK) == 0;
  interface.enslaved = access((directory + "/master").c_str(), F_OK) == 0;
  const Underlay hardware =
      find_underlay(interface.name, max_stacking_depth, interface.lower_interfaces);
  interface.has_hardware = hardware.exists;
  interface.megabits = hardware.megabits;
  interface.numa_node = hardware.numa_node;
}

/// The setting matters only between two interfaces, so a host with one need not read it.
void mark_strict_filters(std::vector<Interface>& interfaces) {
  auto addressed = interfaces | std::views::filter([](const Interface& each) {
                     return !each.loopback && !each.addresses.empty();
                   });
  if (std::ranges::distance(addressed) < 2) return;
  for (Interface& each : addressed) each.has_strict_filter = has_strict_rp_filter(each.name);
}

void mark_routes(std::vector<Interface>& interfaces) {
  for (const RouteEntry& route : scan_routes()) {
    const auto interface = std::ranges::find(interfaces, route.interface_index, &Interface::index);
    if (interface == interfaces.end()) continue;
    interface->routed = true;
    if (route.is_default) interface->is_dummy = interface->loopback;
    interface->default_route |= route.is_default;
    if (route.source && std::ranges::count(interface->route_sources, *route.source) == 0) {
      interface->route_sources.push_back(*route.source);
    }
  }
}

/// The kernel does not bind an IPv6 address until it knows that no other host has it.
bool can_be_bound(const sockaddr& address) {
  if (address.sa_family != AF_INET6) return true;
  const FileDescriptor test{socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  return !test || bind(test.get(), &address, sizeof(sockaddr_in6)) == 0 || errno != EADDRNOTAVAIL;
}

Result<std::vector<Interface>> scan_interfaces() {
  const auto make_scan_error = [] {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
                "cannot list the network interfaces: {}; check `ulimit -n`, and that netlink "
                "sockets are allowed",
                get_errno_text(errno));
  };
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return make_scan_error();
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list{first, freeifaddrs};

  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    Interface& interface = find_or_add_interface(*entry, interfaces);
    if (entry->ifa_addr == nullptr) continue;
    if (const auto ip = parse_socket_address(*entry->ifa_addr)) {
      interface.addresses.push_back({*ip, entry->ifa_name, get_prefix_length(*entry)});
      if (!ip->is_link_local() && !can_be_bound(*entry->ifa_addr))
        interface.tentative.push_back(*ip);
    } else if (entry->ifa_addr->sa_family == AF_PACKET) {
      read_hardware_address(*entry, interface);
    }
  }

  int descriptor = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0) return make_scan_error();
  const std::unique_ptr<int, void (*)(int*)> closer{&descriptor, [](int* open) { close(*open); }};
  for (Interface& interface : interfaces) {
    read_interface_details(interface, descriptor);
    // Some NICs also have IFF_NOARP.
    interface.is_dummy &= !interface.has_hardware;
  }
  mark_routes(interfaces);
  mark_strict_filters(interfaces);
  return interfaces;
}

/// Reads the file itself, since the resolver would also query a name server.
std::vector<LocalName> scan_local_names(const std::vector<Interface>& interfaces) {
  std::vector<LocalName> names;
  const std::string hosts = read_file_text("/etc/hosts");
  for (std::string_view line : split_words(hosts, "\n")) {
    line = trim_whitespace(line.substr(0, line.find('#')));
    const std::string_view address = line.substr(0, line.find_first_of(whitespace_characters));
    const auto ip = Ip::parse(address);
    const auto has_address = [&](const Interface& interface) {
      return std::ranges::count(interface.addresses, *ip, &InterfaceAddress::ip) > 0;
    };
    if (!ip || !(ip->is_loopback() || std::ranges::any_of(interfaces, has_address))) continue;
    for (const std::string_view name : split_words(line.substr(address.size()))) {
      names.push_back({std::string{name}, *ip});
    }
  }
  return names;
}

/// Returns -1 for an unbound process, whose current node would select an arbitrary port.
int get_bound_numa_node() {
  unsigned cpu = 0;
  unsigned node = 0;
  cpu_set_t allowed;
  if (syscall(SYS_getcpu, &cpu, &node, nullptr) != 0 ||
      sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return -1;
  const std::string cpus =
      read_file_text(std::format("/sys/devices/system/node/node{}/cpulist", node));
  for (const std::string_view range : split_words(cpus, ",\n")) {
    const int64_t first = parse_integer(range.substr(0, range.find('-'))).value_or(0);
    const int64_t last = parse_integer(range.substr(range.find('-') + 1)).value_or(-1);
    for (int64_t each = first; each <= last && each < CPU_SETSIZE; ++each) CPU_CLR(each, &allowed);
  }
  return CPU_COUNT(&allowed) == 0 ? static_cast<int>(node) : -1;
}

}  // namespace

Result<HostInventory> scan_host() {
  auto interfaces = scan_interfaces();
  if (!interfaces) return forward_error(interfaces);

  HostInventory host;
  utsname system{};
  uname(&system);
  host.host_name = system.nodename;
  host.interfaces = std::move(*interfaces);
  host.local_names = scan_local_names(host.interfaces);
  host.numa_node = get_bound_numa_node();
  host.local_rank = get_launcher_local_rank();
  // From /sys, since libibverbs omits a device that it has no driver for, and may print warnings.
  const std::string directory = "/sys/class/infiniband/";
  for (const std::string& name : list_directory(directory)) {
    host.rdma_devices.push_back(
        {name, read_file_integer(directory + name + "/device/numa_node", -1), {}, {}});
  }
  return host;
}

}  // namespace dapple
