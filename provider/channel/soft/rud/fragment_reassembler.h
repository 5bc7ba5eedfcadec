#pragma once

#include <bitset>
#include <map>
#include <vector>

#include "channel/soft/rud/packet.h"

namespace dapple::rud {

/// Reassembles packets that were built before the path MTU fell. Unlike with IP, fragments of
/// different transmissions combine, so loss cannot keep a packet from completing.
class FragmentReassembler {
 public:
  /// Whether `body`, a FragmentHeader and its bytes, can be part of records of at most `max_size`
  /// bytes.
  static bool is_well_formed(Bytes body, size_t max_size) {
    if (body.size() <= sizeof(FragmentHeader)) return false;
    const auto [offset, total] = load<FragmentHeader>(body.data());
    const size_t end = offset + body.size() - sizeof(FragmentHeader);
    return total <= max_size && offset % fragment_unit == 0 &&
           (end == total || (end < total && end % fragment_unit == 0));
  }

  /// Adds a well-formed fragment of packet `number`. Returns the packet's records if they are now
  /// complete, or else an empty vector. Throws std::bad_alloc.
  std::vector<std::byte> add(uint64_t number, Bytes body) {
    const auto [offset, total] = load<FragmentHeader>(body.data());
    const Bytes bytes = body.subspan(sizeof(FragmentHeader));
    auto entry = partial_packets_.find(number);
    if (entry == partial_packets_.end()) {
      // Evicts the newest packet, so that the oldest can always complete.
      if (buffered_bytes_ >= max_window_bytes) erase(std::prev(partial_packets_.end()));
      entry =
          partial_packets_.emplace(number, PartialPacket{std::vector<std::byte>(total), {}}).first;
      buffered_bytes_ += total;
    }
    PartialPacket& packet = entry->second;
    if (packet.records.size() != total) return {};
    std::ranges::copy(bytes, packet.records.begin() + offset);
    for (size_t at = 0; at < bytes.size(); at += fragment_unit) {
      packet.present.set((offset + at) / fragment_unit);
    }
    return packet.present.count() * fragment_unit < total ? std::vector<std::byte>{} : erase(entry);
  }

  /// Drops the fragments of all packets before `number`.
  void erase_before(uint64_t number) {
    while (!partial_packets_.empty() && partial_packets_.begin()->first < number)
      erase(partial_packets_.begin());
  }

 private:
  struct PartialPacket {
    std::vector<std::byte> records;
    std::bitset<(UINT16_MAX + 1) / fragment_unit> present;
  };
  using Map = std::map<uint64_t, PartialPacket>;

  std::vector<std::byte> erase(Map::iterator entry) {
    std::vector<std::byte> records = std::move(entry->second.records);
    buffered_bytes_ -= records.size();
    partial_packets_.erase(entry);
    return records;
  }

  Map partial_packets_;
  size_t buffered_bytes_ = 0;
};

}  // namespace dapple::rud
