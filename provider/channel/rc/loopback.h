#pragma once

#include <deque>
#include <unordered_map>

#include "channel/rc/rc_channel.h"

namespace dapple::rc {

/// Gives software channels access to the RDMA device, through a queue pair per zone that is
/// connected to itself: for atomics, which must be atomic against the device's own, and for window
/// binds. Every member needs the IA's lock, and spins for at most `max_completion_spin_time`.
class Loopback final : public AtomicUnit {
 public:
  explicit Loopback(const VerbsResources& resources) : resources_{resources} {}

  void advance(const Zone& zone, const Atomic& atomic,
               const std::shared_ptr<DeviceOperation>& operation) override;
  /// The window has its new key at once. The caller calls `poll` until the operation has finished.
  Result<std::shared_ptr<DeviceOperation>> start_bind(const Zone& zone, const Binding& binding);
  void poll(const Zone& zone, const DeviceOperation& awaited);
  /// Fails the running operations. Must precede the destruction of the zone's protection domain.
  void forget(const Zone& zone);

 private:
  struct Running {
    std::shared_ptr<DeviceOperation> operation;
    MemoryRegion word{};  ///< Registered for an atomic that has no rkey.
  };
  /// Each member depends on earlier ones, which are destroyed after it.
  struct ZoneQueue {
    RegisteredBuffer results;  ///< A word for each running operation, used as a ring.
    std::deque<Running> running;
    uint32_t finished = 0;
    CompletionQueue cq;
    QueuePair qp;
  };

  Result<ZoneQueue*> find_or_create_queue(const Zone& zone);
  Result<void> start_atomic(const Zone& zone, const Atomic& atomic,
                            const std::shared_ptr<DeviceOperation>& operation);

  const VerbsResources& resources_;
  std::unordered_map<const Zone*, ZoneQueue> zone_queues_;
};

}  // namespace dapple::rc
