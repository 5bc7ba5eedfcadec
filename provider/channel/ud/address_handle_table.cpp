#include "channel/ud/address_handle_table.h"

namespace dapple::ud {

uint64_t AddressHandleTable::acquire_handle(const TransportAddress& peer) {
  auto found = handles_.find(peer);
  if (found == handles_.end()) {
    if (peers_.size() == max_peer_count) throw std::bad_alloc{};
    peers_.emplace_back();
    found = handles_.emplace(peer, peers_.size()).first;
  }
  Entry& entry = peers_[found->second - 1];
  entry = {peer, entry.reference_count + 1};
  return found->second;
}

void AddressHandleTable::release(uint64_t handle) {
  Entry& entry = peers_[handle - 1];
  if (entry.reference_count != 0) --entry.reference_count;
  if (entry.reference_count == 0) on_unused_(entry.peer_address);
}

}  // namespace dapple::ud
