// The verbs objects that links and channels share.
#pragma once

#include <memory>

#include "device/port.h"
#include "runtime/progress.h"

namespace dapple {

/// Every UD receive starts with space for a global route header.
inline constexpr size_t grh_size = 40;
/// The Q_Key of OFA's UCM provider, used for the link's queue pair and for UD endpoints.
inline constexpr uint32_t ucm_qkey = 0x78654321;

/// Creates a QP with the largest inline size, up to `attributes.cap.max_inline_data`, that the
/// device accepts.
Result<QueuePair> make_queue_pair(ibv_pd& domain, ibv_qp_init_attr& attributes);

/// Moves a new UD QP to RTS.
Result<void> start_datagram_qp(ibv_qp& qp, const Port& port);

/// Moves a QP to RESET or ERR, which needs no other attribute. Returns an errno.
int set_state(ibv_qp& qp, ibv_qp_state state);

/// Registered memory of Dapple's own, which the device may write to.
///
/// It has whole pages that a forked child does not get. Before Linux 5.12 a fork would else make
/// them copy-on-write, and the parent's next store would move it off the pages that the device
/// uses.
class RegisteredBuffer {
 public:
  static Result<RegisteredBuffer> make(ibv_pd& domain, size_t size);
  RegisteredBuffer() = default;

  [[nodiscard]] std::byte* data() const { return pages_.get(); }
  [[nodiscard]] ibv_sge segment(size_t offset, uint32_t length) const {
    return {reinterpret_cast<uintptr_t>(data() + offset), length, region_->lkey};
  }

 private:
  struct Unmap {
    void operator()(std::byte* pages) const;
    size_t size;
  };
  std::unique_ptr<std::byte, Unmap> pages_{nullptr, Unmap{0}};
  MemoryRegion region_;
};

/// A completion channel that wakes the IA's sleeper. Its CQs must be destroyed first.
class CompletionChannel {
 public:
  /// One CQ, with the state of its notification.
  struct Queue {
    void arm() {
      if (!armed) armed = ibv_req_notify_cq(cq.get(), errors_only ? 1 : 0) == 0;
    }

    CompletionQueue cq;
    bool armed = false;
    /// For a queue of sends, of which only a failure counts as solicited.
    bool errors_only = false;
  };

  explicit CompletionChannel(Progress& progress)
      : fd_handler_{progress, Callback::to<&CompletionChannel::take_event>(this)} {}

  Result<void> open(ibv_context& device);
  /// `queue` must not move afterwards.
  Result<void> create(Queue& queue, int depth);

 private:
  void take_event();

  VerbsPtr<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  FdHandler fd_handler_;
};

/// Makes a file descriptor of libibverbs non-blocking, and registers `handler` for it.
Result<void> register_verbs_fd(FdHandler& handler, int fd);

}  // namespace dapple
