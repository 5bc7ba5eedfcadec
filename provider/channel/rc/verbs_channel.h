#pragma once

#include <optional>

#include "channel/channel.h"
#include "channel/rc/verbs_resources.h"

namespace dapple::rc {

class VerbsSrq;

/// A work request's id is a pointer, with its queue in the low bits.
enum class Origin : uint8_t { request, receive, shared, by_number };
inline uint64_t make_wr_id(const void* owner, Origin origin) {
  return reinterpret_cast<uintptr_t>(owner) | static_cast<uint64_t>(origin);
}
/// These ids contain no pointer, and the channel is found by the queue pair's number. They serve
/// Dapple's own requests, datagrams, and the requests of a queue pair that may outlive its channel.
inline constexpr auto own_request_id = static_cast<uint64_t>(Origin::by_number);
inline constexpr uint64_t numbered_request_id = own_request_id + 4;

/// A queue pair with its CQ reservations.
struct ReservedQueuePair {
  VerbsResources::Queue* cq = nullptr;
  std::optional<VerbsResources::Reservation> reservation;
  std::shared_ptr<VerbsResources::Reservation> srq_reservation;
  QueuePair qp;
};

/// The common part of RC and UD endpoints on an RDMA device: a queue pair, its receives, and its
/// completions. Every request is signalled, so a slot is free as soon as it completes.
class VerbsChannel : public Channel {
 public:
  VerbsChannel(VerbsResources& resources, EndpointQueues& queues, Observer& observer)
      : resources_{resources}, queues_{queues}, observer_{observer} {}
  VerbsChannel(const VerbsChannel&) = delete;
  VerbsChannel& operator=(const VerbsChannel&) = delete;
  ~VerbsChannel() override { stop(); }

  [[nodiscard]] uint32_t qpn() const { return qpn_; }
  int post_receive(WorkRequest& work) final {
    receive_.sg_list = work.segments();
    receive_.num_sge = work.count;
    return ibv_post_recv(qp_, &receive_, &bad_receive_);
  }
  static void dispatch(VerbsResources& resources, const ibv_wc& completion);
  /// An asynchronous event has reported that the queue pair has failed.
  void on_fatal_event();

 protected:
  Result<void> create(ibv_qp_type type);
  /// Posts the receives that were queued before the queue pair could accept them.
  Result<void> start_receiving();
  /// Delivers the pending completions, and releases the queue pair. Other requests stay queued.
  void stop();

  /// Called when the oldest request of a UD queue pair completes.
  virtual void on_datagram_sent() {}

  /// Sets the fields that all opcodes share.
  void fill_common_fields(WorkRequest& work, ibv_send_wr& request) {
    request.wr_id = request_id_;
    request.next = nullptr;
    request.sg_list = work.segments();
    request.num_sge = work.count;
    request.send_flags = IBV_SEND_SIGNALED;
    // The device checks no key of inline data, so only a request with validated keys is inline.
    if (work.length <= inline_size_ && !fills_segments(work.op) && work.checked != 0) {
      request.send_flags |= IBV_SEND_INLINE;
    }
    if (work.flags == 0) [[likely]] {
      return;
    }
    if ((work.flags & DAT_COMPLETION_BARRIER_FENCE_FLAG) != 0 && !datagram_) {
      request.send_flags |= IBV_SEND_FENCE;
    }
    if ((work.flags & DAT_COMPLETION_SOLICITED_WAIT_FLAG) != 0 && needs_receive(work.op)) {
      request.send_flags |= IBV_SEND_SOLICITED;
    }
  }
  int post(ibv_send_wr& request) { return ibv_post_send(qp_, &request, &bad_request_); }

  VerbsResources& resources_;
  EndpointQueues& queues_;
  Observer& observer_;
  std::shared_ptr<ReservedQueuePair> owned_;  ///< Shared with blocking calls and the destroy queue.
  ibv_qp* qp_ = nullptr;                      ///< That of `owned_`.
  uint64_t request_id_ = make_wr_id(this, Origin::request);
  bool in_blocking_call_ = false;  ///< Another thread may be changing the queue pair.
  bool draining_ = false;
  bool failed_ = false;
  uint32_t messages_received_ = 0;
  uint32_t messages_completed_ = 0;
  uint32_t own_outstanding_ = 0;
  uint32_t inline_size_ = 0;

 private:
  [[gnu::noinline]] static void dispatch_slow_path(VerbsResources& resources,
                                                   const ibv_wc& completion);
  static void on_shared_receive(VerbsResources& resources, const ibv_wc& completion);
  void defer_queue_pair_destruction();
  void on_request_done();
  void on_receive_done(const ibv_wc& completion);
  void on_request_failed(const ibv_wc& completion);
  void on_receive_failed(const ibv_wc& completion);
  void on_failure();
  [[nodiscard]] Status get_error_status(const ibv_wc& failed, WorkRequest& work);

  // These are members, so that a post needs no stack frame.
  ibv_recv_wr receive_{make_wr_id(this, Origin::receive), nullptr, nullptr, 0};
  ibv_recv_wr* bad_receive_ = nullptr;
  ibv_send_wr* bad_request_ = nullptr;
  VerbsSrq* srq_ = nullptr;
  uint32_t qpn_ = 0;

  bool datagram_ = false;
  bool has_received_ = false;  ///< A message has arrived.
  bool stopping_ = false;
};

}  // namespace dapple::rc
