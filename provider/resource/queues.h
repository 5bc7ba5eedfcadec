#pragma once

#include <array>

#include "resource/event_queue.h"
#include "resource/mr_check_cache.h"
#include "resource/regions.h"
#include "resource/shared_receives.h"
#include "resource/work.h"

namespace dapple {

class Channel;

using Status = DAT_DTO_COMPLETION_STATUS;

/// The message that completes a receive.
struct Arrival {
  Op op = Op::send;
  uint32_t length = 0;
  uint32_t immediate_or_key = 0;  ///< The immediate data, or the key that was invalidated.
};

/// The part of an endpoint that a channel works on: its posted work and where that completes.
class EndpointQueues {
 public:
  explicit EndpointQueues(Regions& table) : regions{table} {}
  EndpointQueues(const EndpointQueues&) = delete;
  EndpointQueues& operator=(const EndpointQueues&) = delete;
  virtual ~EndpointQueues() = default;

  /// Whether all segments of `work` are currently registered with the access that it needs.
  bool validate_lkeys(WorkRequest& work) {
    return work.checked == regions.generation() || revalidate_lkeys(work);
  }
  /// How the oldest receive would complete with a message of `length` bytes.
  Status check_receive(size_t length);
  /// Whether `receive` is one valid segment in the region of the last one that was checked.
  [[nodiscard]] bool is_in_last_region(const WorkRequest& receive) const {
    return receive.count == 1 && last_receive_region.covers(*receive.segments(), regions);
  }
  /// Whether the next message would find a receive, in software.
  [[nodiscard]] bool has_receive() const {
    return !receives.empty() || (shared != nullptr && !shared->waiting.empty());
  }

  /// Returns the region that grants the peer `required_access` to this range, or null.
  const Region* check_remote_access(uint32_t key, uint64_t address, uint64_t length,
                                    uint8_t required_access) {
    const Region* region = regions.find(key);
    const bool granted = region != nullptr && region->zone == zone &&
                         (region->access_flags & required_access) != 0 &&
                         region->contains_range(address, length) &&
                         (region->only_for == nullptr || region->only_for == this);
    return granted ? region : nullptr;
  }

  /// Each completes the oldest entry of its work queue.
  void complete_request(Status status) { complete_request(requests.front(), status); }
  void complete_request(const WorkRequest& oldest, Status status) {
    requests.pop();
    if (status == DAT_DTO_SUCCESS && (oldest.flags & DAT_COMPLETION_SUPPRESS_FLAG) != 0) return;
    if (oldest.op != Op::send && oldest.op != Op::write) [[unlikely]] {
      return push_request_completion(oldest, status);
    }
    push_completion(request_events, oldest, status, oldest.length,
                    oldest.op == Op::send ? DAT_DTO_SEND : DAT_DTO_RDMA_WRITE);
  }
  void complete_receive(Arrival arrival) {
    if (arrival.op != Op::send || shared != nullptr) [[unlikely]] {
      return finish_receive(DAT_DTO_SUCCESS, arrival);
    }
    complete_own_receive(receives.front(), arrival.length);
  }
  /// For a plain send in a buffer that is not an SRQ's.
  void complete_own_receive(const WorkRequest& oldest, uint32_t length) {
    ++counters[DCNT_EP_RECV];
    counters[DCNT_EP_RECV_DATA] += length;
    receives.pop();
    push_completion(receive_events, oldest, DAT_DTO_SUCCESS, length, DAT_DTO_RECEIVE);
  }
  void fail_receive(Status status) { finish_receive(status, {}); }

  /// Makes an SRQ's buffer this endpoint's next receive. False past the hard watermark.
  [[nodiscard]] bool take_srq_buffer(const WorkRequest& buffer);
  /// The same for the oldest buffer in the SRQ's software queue, if there is one.
  [[nodiscard]] bool take_next_srq_buffer();
  void flush_requests();
  void flush_receives();
  /// Unbinds the RMRs that are bound for this endpoint alone.
  virtual void revoke_own_keys() {}

  Regions& regions;
  const Zone* zone = nullptr;
  DAT_EP_HANDLE handle = nullptr;
  WorkQueue requests;
  WorkQueue receives;
  MrCheckCache last_receive_region;  ///< It must be reset when `zone` changes.
  EventQueue* request_events = nullptr;
  EventQueue* receive_events = nullptr;
  SharedReceives* shared = nullptr;
  /// The channel, while it must be notified of posted receives.
  Channel* receive_observer = nullptr;
  /// It is not notified of a receive that leaves at most this many posted.
  uint32_t credit_update_threshold = 0;
  std::array<uint64_t, DCNT_EP_ALL_COUNTERS> counters{};

 protected:
  /// Called when `receives` has grown. Returns false past the hard watermark.
  virtual bool check_watermarks() { return true; }

 private:
  bool revalidate_lkeys(WorkRequest& work);
  void fill_completion(DAT_EVENT& event, const WorkRequest& work, Status status, uint32_t length,
                       int operation) const {
    event.event_data.dto_completion_event_data = {handle, {.as_64 = work.cookie},           status,
                                                  length, static_cast<DAT_DTOS>(operation), 0};
  }
  void push_completion(EventQueue* events, const WorkRequest& work, Status status, uint32_t length,
                       int operation) {
    if (events == nullptr) return;
    events->push(DAT_DTO_COMPLETION_EVENT, [&](DAT_EVENT& event) {
      fill_completion(event, work, status, length, operation);
    });
  }
  void push_extended_completion(EventQueue* events, const WorkRequest& work, Status status,
                                const Arrival& arrival, DAT_IB_DTOS operation,
                                DAT_IB_EXT_TYPE type);
  void push_request_completion(const WorkRequest& work, Status status);
  void finish_receive(Status status, Arrival arrival);
};

}  // namespace dapple
