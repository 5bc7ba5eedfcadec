#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/counters.h"
#include "link/address_handle_cache.h"
#include "link/verbs.h"

namespace dapple {

/// The UD queue pair of a link, with its buffers and CQs. It keeps no state per peer: the caller
/// passes the address handle. Every member needs the IA's lock, and none blocks.
class DatagramQueuePair {
 public:
  /// How many work requests or completions one verbs call takes.
  static constexpr uint32_t batch_size = 16;

  /// A datagram that has arrived. Its bytes are valid until the receiver returns.
  struct ReceivedDatagram {
    const ibv_wc& completion;
    const std::byte* grh;
    Bytes payload;
  };

  DatagramQueuePair(const Port& port, const Options& options, Progress& progress,
                    Counters& counters)
      : port_{port}, options_{options}, counters_{counters}, channel_{progress} {}
  Result<void> open(ibv_pd& domain);

  [[nodiscard]] uint32_t number() const { return qp_ ? qp_->qp_num : 0; }
  [[nodiscard]] uint32_t receive_depth() const { return receive_depth_; }

  /// Splits `datagrams` every `size` bytes, and posts as many as the send queue has free slots for,
  /// each after `prefix`. Returns the rest. Those that the driver rejects count as lost.
  Bytes send(const std::shared_ptr<AddressHandleEntry>& ah_entry, uint32_t qpn, Bytes prefix,
             Bytes datagrams, size_t size);
  /// Passes each received datagram to `receiver`. False if there was none.
  bool receive(auto receiver);
  void arm() { receives_.arm(); }

  /// Whether the queue pair has stopped, and needs `restart`.
  bool has_failed() {
    if (!sends_.armed && sends_.errors_only) [[unlikely]] {
      poll_send_errors();
    }
    return failed_;
  }
  void mark_failed() { failed_ = true; }
  /// A running queue pair cannot follow its partition key to another index, so it then fails.
  void check_partition() { failed_ |= pkey_index_ != port_.pkey_index; }
  /// Drops the datagrams in flight. The QPN stays the same if the driver allows that. After a
  /// failure the QPN is 0, and nothing is sent or received again.
  Result<void> restart();

 private:
  // A datagram that overruns its buffer would stop the queue pair, so the size does not depend on
  // the local MTU. The 64 bytes contain the global route header, and keep each slot on a cache
  // line.
  static constexpr uint32_t slot_size = mtu_to_bytes(IBV_MTU_4096) + 64;

  struct SendSlot {
    /// Keeps the address handle until the send has completed.
    std::shared_ptr<AddressHandleEntry> ah_entry;
    bool completed = false;
  };

  Result<void> create_queue_pair();
  Result<void> start();
  [[nodiscard]] uint32_t get_free_slot_count() const {
    return send_depth_ - (sends_posted_ - sends_done_);
  }
  int reap_sends();
  void poll_send_errors();
  void discard_completions();
  void post_receives(std::span<const uint32_t> slots);

  const Port& port_;
  const Options& options_;
  Counters& counters_;
  ibv_pd* domain_ = nullptr;
  uint32_t send_depth_ = 0;
  uint32_t receive_depth_ = 0;
  uint32_t signal_interval_ = 1;  ///< One send in this many is signalled.
  uint32_t inline_size_ = 0;
  uint32_t sends_posted_ = 0;
  uint32_t sends_done_ = 0;
  uint16_t pkey_index_ = 0;
  bool failed_ = false;

  // Each member depends on earlier ones, which are destroyed after it.
  RegisteredBuffer buffers_;  ///< Receive slots, then send slots.
  std::vector<SendSlot> send_slots_;
  CompletionChannel channel_;
  CompletionChannel::Queue receives_;
  CompletionChannel::Queue sends_;
  QueuePair qp_;
};

bool DatagramQueuePair::receive(auto receiver) {
  std::array<ibv_wc, batch_size>
      completions;  // NOLINT(*-member-init): the poll fills what is read.
  const int count = ibv_poll_cq(receives_.cq.get(), batch_size, completions.data());
  if (count <= 0) return false;
  std::array<uint32_t, batch_size> slots{};
  size_t reusable = 0;
  for (const ibv_wc& completion : std::span{completions}.first(count)) {
    if (completion.status == IBV_WC_WR_FLUSH_ERR) {
      failed_ = true;
      continue;
    }
    slots[reusable++] = completion.wr_id;
    if (completion.status != IBV_WC_SUCCESS || completion.byte_len < grh_size) {
      ++counters_.dropped_malformed;
      continue;
    }
    ++counters_.packets_received;
    const std::byte* buffer = buffers_.data() + completion.wr_id * slot_size;
    receiver(
        ReceivedDatagram{completion, buffer, {buffer + grh_size, completion.byte_len - grh_size}});
  }
  if (reusable != 0) post_receives(std::span{slots}.first(reusable));
  return true;
}

}  // namespace dapple
