#pragma once

#include <functional>
#include <memory>

#include "resource/work.h"
#include "runtime/scheduler.h"

namespace dapple {

/// A channel that has buffered a message for which the SRQ had no buffer.
class SrqWaiter : public ListHook {
 public:
  /// Takes a buffer at once, or fails. A waiter with further messages enqueues itself again.
  virtual void on_receive_posted() = 0;

 protected:
  ~SrqWaiter() = default;
};

/// The RDMA device's SRQ, once the buffers have moved to it.
class DeviceReceives {
 public:
  virtual ~DeviceReceives() = default;
  /// Posts as many queued buffers to the device as its SRQ accepts.
  virtual void refill() = 0;
  [[nodiscard]] virtual uint32_t get_posted_count() const = 0;
};

/// The buffers of an SRQ. They belong to software or to the RDMA device, whichever needs them
/// first.
struct SharedReceives {
  [[nodiscard]] uint32_t available() const {
    return waiting.size() + (device_srq ? device_srq->get_posted_count() : 0);
  }

  void on_posted() {
    if (device_srq) return device_srq->refill();
    while (!waiters.empty() && !waiting.empty()) {
      SrqWaiter& waiter = waiters.front();
      waiter.unlink();
      waiter.on_receive_posted();
    }
  }
  void check_low_mark() {
    if (available() >= low_mark) return;
    low_mark = 0;
    on_low_mark();
  }

  const Zone* zone = nullptr;
  WorkQueue waiting;
  /// In FIFO order. It is empty unless `waiting` is.
  List<SrqWaiter> waiters;
  std::unique_ptr<DeviceReceives> device_srq;
  bool used_by_software = false;
  uint32_t in_use_count = 0;  ///< Buffers that endpoints are filling.
  uint32_t low_mark = 0;      ///< 0 once it has fired.
  std::function<void()> on_low_mark;
};

}  // namespace dapple
