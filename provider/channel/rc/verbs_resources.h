#pragma once

#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "channel/rc/deferred_destroy_queue.h"
#include "link/address_handle_cache.h"
#include "link/device_events.h"
#include "resource/shared_receives.h"

namespace dapple::rc {

class VerbsChannel;

/// What the verbs channels of one IA share: CQs, address handles and deferred destruction. Every
/// member needs the IA's lock.
class VerbsResources final : public PollSource {
 public:
  /// A CQ, and how much of it the queue pairs on it could fill.
  struct Queue : CompletionChannel::Queue {
    uint32_t depth = 0;
    uint32_t reserved = 0;
  };

  /// Reserves CQ entries for its lifetime. With an entry for every posted request, no CQ can
  /// overrun.
  class Reservation {
   public:
    Reservation(Queue& queue, uint32_t entries) : queue_{queue}, entries_{entries} {
      queue_.reserved += entries_;
    }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() { queue_.reserved -= entries_; }

   private:
    Queue& queue_;
    uint32_t entries_;
  };

  /// `calls` must be stopped before this is destroyed.
  VerbsResources(const Port& port, const Options& options, Progress& progress, DeviceEvents& events,
                 BlockingCalls& calls);
  Result<void> open() { return channel_.open(*port_.context); }

  [[nodiscard]] const Port& port() const { return port_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] Scheduler& scheduler() const { return progress_.scheduler(); }
  [[nodiscard]] DeviceEvents& events() const { return events_; }
  [[nodiscard]] BlockingCalls& blocking_calls() const { return calls_; }
  [[nodiscard]] DeferredDestroyQueue& destroy_queue() { return destroy_queue_; }
  [[nodiscard]] uint8_t mtu() const { return port_.mtu; }
  /// The smaller of the local and the remote MTU. OFA means 2048 by 0.
  [[nodiscard]] uint8_t path_mtu(uint8_t remote_mtu) const {
    return std::min<uint8_t>(mtu(), remote_mtu == 0 ? uint8_t{IBV_MTU_2048} : remote_mtu);
  }
  [[nodiscard]] uint8_t reads_in() const { return std::min(port_.limits.max_qp_rd_atom, 255); }

  /// Fails unless the device supports an RC send queue of `depth` requests with `segments` each.
  /// Some support the maximum depth or the maximum segment count, but not both.
  Result<void> check_send_queue(uint32_t depth, uint32_t segments);

  /// Finds or creates a CQ with at least `entries` unreserved entries.
  Result<Queue*> find_or_create_cq(uint32_t entries);
  /// Completes all that is in a CQ.
  void drain(Queue& queue);

  void add(uint32_t qpn, VerbsChannel& channel) { by_qpn_[qpn] = &channel; }
  void remove(uint32_t qpn) { by_qpn_.erase(qpn); }
  [[nodiscard]] VerbsChannel* find_channel(uint32_t qpn) const;

  /// The address handles of raw UD endpoints, which must be in the endpoint's own protection
  /// domain.
  AddressHandleCache& get_ah_cache(const Zone& zone);
  void release_address_handles(const TransportAddress& peer);
  void erase_ah_cache(const Zone& zone) { ah_caches_.erase(&zone); }
  void clear_ah_caches();

  bool poll() override;
  void arm() override;

 private:
  struct QueueShape {
    uint32_t depth;
    uint32_t segments;
  };

  int poll(Queue& queue);
  bool poll_several();
  void dispatch_batch(std::span<const ibv_wc> completions);

  const Port& port_;
  const Options& options_;
  Progress& progress_;
  DeviceEvents& events_;
  BlockingCalls& calls_;
  std::vector<QueueShape> verified_shapes_;
  // Each member depends on earlier ones, which are destroyed after it.
  CompletionChannel channel_;
  std::list<Queue> queues_;
  std::unordered_map<uint32_t, VerbsChannel*> by_qpn_;
  DeferredDestroyQueue destroy_queue_;
  std::unordered_map<const Zone*, AddressHandleCache> ah_caches_;
};

}  // namespace dapple::rc
