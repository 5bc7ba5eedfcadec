#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "address/address.h"

namespace dapple::ud {

/// The peers that an IA's datagram endpoints have resolved. The consumer's address handle is a
/// number in here, one per peer. It stays valid as long as the IA, since programs free a handle and
/// keep using a copy of it. Every member needs the IA's lock.
class AddressHandleTable {
 public:
  static constexpr size_t max_peer_count = 1 << 20;

  /// `on_unused` is called when a peer's handle has been freed as often as it was given out.
  explicit AddressHandleTable(std::function<void(const TransportAddress&)> on_unused)
      : on_unused_{std::move(on_unused)} {}

  /// Returns the handle of `peer`, and counts a reference. Throws std::bad_alloc when full.
  uint64_t acquire_handle(const TransportAddress& peer);
  /// Null if `handle` is not in this table.
  [[nodiscard]] const TransportAddress* find(uint64_t handle) const {
    return handle - 1 < peers_.size() ? &peers_[handle - 1].peer_address : nullptr;
  }
  /// `handle` must be in this table.
  void release(uint64_t handle);

 private:
  struct Entry {
    TransportAddress peer_address;
    uint64_t reference_count = 0;
  };

  std::function<void(const TransportAddress&)> on_unused_;
  std::deque<Entry> peers_;
  std::unordered_map<TransportAddress, uint64_t, TransportAddress::Hash> handles_;
};

}  // namespace dapple::ud
