#include "link/rail_matching.h"

#include <bitset>

namespace dapple {
namespace {

using AddressPointers = boost::container::static_vector<const RailAddress*, max_rail_count>;

bool is_same_subnet(const RailAddress& left, const RailAddress& right) {
  return is_in_subnet(left.ip, right.ip, std::max(left.prefix_length, right.prefix_length));
}

/// Returns the routable address of each NIC. One that the other host has too cannot lead there.
AddressPointers list_nics(const RailAddresses& addresses, const RailAddresses& other_addresses) {
  AddressPointers nics;
  std::bitset<max_rail_count> is_listed;
  for (const RailAddress& address : addresses) {
    if (address.is_link_local_v6() || is_listed[address.nic_index] ||
        std::ranges::contains(other_addresses, address.ip, &RailAddress::ip)) {
      continue;
    }
    is_listed.set(address.nic_index);
    nics.push_back(&address);
  }
  return nics;
}

/// Returns the partner in `second` of each element of `first`, or null.
AddressPointers find_partners(const AddressPointers& first, AddressPointers second) {
  AddressPointers partners(first.size(), nullptr);
  for (const bool needs_same_subnet : {true, false}) {
    for (size_t index = 0; index < first.size(); ++index) {
      const auto partner = std::ranges::find_if(second, [&](const RailAddress* other) {
        return needs_same_subnet ? is_same_subnet(*first[index], *other)
                                 : first[index]->ip.is_v4() == other->ip.is_v4();
      });
      if (partners[index] != nullptr || partner == second.end()) continue;
      partners[index] = *partner;
      second.erase(partner);
    }
  }
  return partners;
}

const RailAddress* find_link_local(const RailAddresses& addresses, uint8_t nic_index) {
  const auto found = std::ranges::find_if(addresses, [&](const RailAddress& address) {
    return address.nic_index == nic_index && address.is_link_local_v6();
  });
  return found != addresses.end() ? &*found : nullptr;
}

}  // namespace

std::vector<RailPath> match_rails(const RailAddresses& local_addresses, uint8_t primary_index,
                                  const RailAddresses& remote_addresses,
                                  const TransportAddress& remote_primary) {
  std::vector<RailPath> paths{{remote_primary, primary_index, RailPath::no_rail}};
  uint8_t rail_index = 0;
  const auto add_path = [&](const RailAddress& local, const RailAddress& remote) {
    const auto local_index = static_cast<uint8_t>(&local - local_addresses.data());
    if (local_index == primary_index && remote.get_transport_address() == remote_primary) {
      paths.front().rail_index = rail_index;
    } else {
      paths.push_back({remote.get_transport_address(), local_index, rail_index});
    }
  };

  AddressPointers first = list_nics(local_addresses, remote_addresses);
  AddressPointers second = list_nics(remote_addresses, local_addresses);
  const bool is_local_first = local_addresses[primary_index].ip.bytes < remote_primary.ip.bytes;
  if (!is_local_first) std::swap(first, second);
  const AddressPointers partners = find_partners(first, second);
  for (size_t index = 0; index < first.size(); ++index) {
    if (partners[index] == nullptr) continue;
    const RailAddress& local = *(is_local_first ? first : partners)[index];
    const RailAddress& remote = *(is_local_first ? partners : first)[index];
    add_path(local, remote);
    const RailAddress* local_v6 = find_link_local(local_addresses, local.nic_index);
    const RailAddress* remote_v6 = find_link_local(remote_addresses, remote.nic_index);
    if (local_v6 != nullptr && remote_v6 != nullptr && is_same_subnet(local, remote)) {
      add_path(*local_v6, *remote_v6);
    }
    ++rail_index;
  }
  return paths;
}

}  // namespace dapple
