#pragma once

#include <vector>

#include "channel/rc/verbs_resources.h"

namespace dapple::rc {

/// A verbs SRQ. Buffers beyond its depth are queued in software, so resizing needs no verbs call.
class VerbsSrq final : public DeviceReceives {
 public:
  /// A posted buffer. Its address, tagged, is the work request's id.
  struct Slot {
    VerbsSrq* srq;  ///< Null once the SRQ has been freed; a flushed buffer may complete later.
    WorkRequest work;
  };

  /// Returns the verbs SRQ of `shared`. The first call creates it and posts the queued buffers.
  static Result<VerbsSrq*> get_or_create(SharedReceives& shared, VerbsResources& resources);

  VerbsSrq(SharedReceives& shared, VerbsResources& resources, uint32_t depth);
  VerbsSrq(const VerbsSrq&) = delete;
  VerbsSrq& operator=(const VerbsSrq&) = delete;
  ~VerbsSrq() override;

  void refill() override;
  [[nodiscard]] uint32_t get_posted_count() const override { return depth_ - free_.size(); }
  [[nodiscard]] ibv_srq* get() const { return srq_.get(); }
  [[nodiscard]] uint32_t depth() const { return depth_; }

  /// Frees the slot of a completed buffer that an endpoint has taken over.
  void release(Slot& slot);
  /// Posts a flushed buffer again.
  void repost(Slot& slot);

  /// Reserves an entry in `queue` for each buffer. The queue pairs on that CQ share the
  /// reservation.
  std::shared_ptr<VerbsResources::Reservation> reserve_cq_entries(VerbsResources::Queue& queue);

 private:
  /// False if the driver rejected the buffer.
  bool post(Slot& slot);
  [[nodiscard]] Slot& slot(uint32_t index) const {
    return *reinterpret_cast<Slot*>(&slots_[index * stride_]);
  }

  SharedReceives& shared_;
  VerbsResources& resources_;
  uint32_t depth_;
  size_t stride_;
  std::unique_ptr<std::byte[]> slots_;
  std::vector<Slot*> free_;
  std::unordered_map<VerbsResources::Queue*, std::weak_ptr<VerbsResources::Reservation>>
      reservations_;
  VerbsPtr<ibv_srq, ibv_destroy_srq> srq_;
};

}  // namespace dapple::rc
