// The program's own definitions of some verbs calls, which the provider reaches before the
// library's.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

namespace fabrics {

/// Records the verbs calls of the IAs that are opened during its lifetime, and injects faults.
struct Spy {
  /// The partition that it adds to the port's table, and its index.
  static constexpr uint16_t added_pkey = 0x8123;
  static constexpr uint16_t added_pkey_index = 2;

  Spy();
  ~Spy();
  Spy(const Spy&) = delete;
  Spy& operator=(const Spy&) = delete;

  /// Does what the kernel does to the users of a device that is removed: one fatal event, and
  /// then descriptors that are always ready and fail with EIO.
  void unplug();

  std::atomic<bool> corrupt_next_datagram = false;
  std::atomic<bool> unplugged = false;
  std::atomic<int> failed_reads = 0;

  std::mutex mutex;
  std::vector<ibv_ah_attr> ud_ah_attrs;
  std::vector<ibv_ah_attr> rc_ah_attrs;
  std::vector<uint16_t> pkey_indexes;
  std::set<int> event_descriptors;
  std::set<ibv_context*> notified_contexts;
  int always_ready;  ///< Once unplugged. It is watched wherever an event descriptor is.
};

}  // namespace fabrics
