#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "link/datagram_queue_pair.h"
#include "link/link.h"

namespace dapple {

/// Datagrams over one UD queue pair, for the handshake and for reliable-UD data alike.
///
/// A send never blocks. A datagram whose address handle is still resolving, or for which the send
/// queue has no free slot, is copied and sent later.
class VerbsLink final : public Link, public PollSource {
 public:
  /// Receives the failures that the link cannot recover from. Each call comes from a poll.
  class Observer {
   public:
    /// The queue pair had to be replaced, so `local_address` has changed from `before`.
    virtual void on_link_address_changed(const TransportAddress& before) = 0;
    /// The link will carry nothing more.
    virtual void on_link_failed() = 0;

   protected:
    ~Observer() = default;
  };

  /// `calls` must be stopped before the link is destroyed.
  VerbsLink(const Port& port, const Options& options, Progress& progress, Counters& counters,
            BlockingCalls& calls, Observer& observer);
  Result<void> open();

  void send(const TransportAddress& to, Bytes datagrams, size_t size) override;
  void forget_peer(const TransportAddress& peer) override { ah_cache_->forget(peer); }
  /// A quarter of the buffers is left for handshakes and acknowledgements.
  [[nodiscard]] uint32_t capacity(size_t /*size*/) const override {
    return queue_pair_.receive_depth() * 3 / 4;
  }
  bool poll() override;
  void arm() override { queue_pair_.arm(); }

  /// An asynchronous event has reported that the queue pair has failed.
  void on_fatal_event() { queue_pair_.mark_failed(); }
  /// Adopts the port's current address and MTU, and drops the address handles that used the old
  /// ones.
  void on_port_changed();
  [[nodiscard]] const AddressHandleCache& get_ah_cache() const { return *ah_cache_; }

 private:
  /// Queued datagrams for one peer.
  struct DeferredSend {
    std::shared_ptr<AddressHandleEntry> ah_entry;
    uint32_t qpn;
    size_t size;  ///< Of each datagram.
    std::vector<std::byte> bytes;
    size_t sent = 0;
  };
  struct UnresolvedSends {
    std::vector<DeferredSend> sends;
    size_t bytes = 0;
  };

  /// The bytes that precede each datagram.
  [[nodiscard]] Bytes prefix() const;
  Bytes post_with_spin(const std::shared_ptr<AddressHandleEntry>& ah_entry, uint32_t qpn,
                       Bytes datagrams, size_t size);
  void defer(const std::shared_ptr<AddressHandleEntry>& ah_entry, uint32_t qpn, Bytes datagrams,
             size_t size);
  void on_resolved(const std::shared_ptr<AddressHandleEntry>& ah_entry);
  void send_backlog();
  void deliver(const DatagramQueuePair::ReceivedDatagram& received);
  [[nodiscard]] TransportAddress get_source_address(
      const DatagramQueuePair::ReceivedDatagram& received) const;
  void restart();

  const Port& port_;
  const Options& options_;
  Progress& progress_;
  Counters& counters_;
  BlockingCalls& calls_;
  Observer& observer_;

  // Each member depends on earlier ones, which are destroyed after it.
  ProtectionDomain domain_;
  std::optional<AddressHandleCache> ah_cache_;
  std::unordered_map<const AddressHandleEntry*, UnresolvedSends>
      unresolved_;                    ///< Waits for an address handle.
  std::deque<DeferredSend> backlog_;  ///< Waits for a free send slot.
  size_t backlog_bytes_ = 0;
  DatagramQueuePair queue_pair_;
  Timer retry_backlog_{Callback::to<&VerbsLink::send_backlog>(this)};
};

}  // namespace dapple
