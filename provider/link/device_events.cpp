#include "link/device_events.h"

#include <cerrno>

namespace dapple {

Result<void> DeviceEvents::open(ibv_context& device) {
  device_ = &device;
  return register_verbs_fd(fd_handler_, device.async_fd);
}

bool DeviceEvents::read_event() {
  if (device_ == nullptr) return false;
  ibv_async_event raw{};
  Event event{IBV_EVENT_DEVICE_FATAL, 0};
  if (ibv_get_async_event(device_, &raw) == 0) {
    event = {raw.event_type, static_cast<uint32_t>(raw.element.port_num)};
    if (event.type == IBV_EVENT_QP_FATAL || event.type == IBV_EVENT_QP_REQ_ERR ||
        event.type == IBV_EVENT_QP_ACCESS_ERR || event.type == IBV_EVENT_QP_LAST_WQE_REACHED) {
      event.subject = raw.element.qp->qp_num;
    }
    ibv_ack_async_event(&raw);
  } else if (errno == EAGAIN) {
    return false;
  }
  if (event.type == IBV_EVENT_QP_LAST_WQE_REACHED) {
    srq_drained_qpns_.insert(event.subject);
    return true;
  }
  if (event.type == IBV_EVENT_DEVICE_FATAL) {
    fd_handler_.stop();
    device_ = nullptr;
  }
  pending_events_.push_back(event);
  progress_.scheduler().post_task(delivery_);
  return true;
}

void DeviceEvents::read_events() {
  // The bound keeps a storm of events from starving traffic. The descriptor stays ready.
  for (int count = 0; count < 64 && read_event();) ++count;
}

void DeviceEvents::deliver() {
  const CancelDisableGuard no_cancel;
  while (!pending_events_.empty()) {
    const Event event = pending_events_.front();
    pending_events_.pop_front();
    on_event_(event);
  }
}

bool DeviceEvents::is_srq_drained(uint32_t qpn) {
  const CancelDisableGuard no_cancel;
  if (!srq_drained_qpns_.contains(qpn)) read_events();
  return device_ == nullptr || srq_drained_qpns_.contains(qpn);
}

}  // namespace dapple
