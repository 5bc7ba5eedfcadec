#pragma once

#include <deque>
#include <functional>
#include <unordered_set>

#include "link/verbs.h"

namespace dapple {

/// A device's asynchronous events. Each is acknowledged as it is read, since the destruction of
/// its object would wait for that. Every member needs the IA's lock, and none blocks.
class DeviceEvents {
 public:
  struct Event {
    ibv_event_type type;
    uint32_t subject;  ///< The number of the queue pair or port.
  };

  /// `on_event` runs from the scheduler, so never inside a call to this class.
  DeviceEvents(Progress& progress, std::function<void(const Event&)> on_event)
      : progress_{progress}, on_event_{std::move(on_event)} {}

  Result<void> open(ibv_context& device);
  /// Whether a failed queue pair has returned every buffer that it took from its SRQ.
  bool is_srq_drained(uint32_t qpn);
  /// Must follow the end of a queue pair with an SRQ, whose number will be used again.
  void forget(uint32_t qpn) { srq_drained_qpns_.erase(qpn); }

 private:
  /// False if there was no event.
  bool read_event();
  void read_events();
  void deliver();

  Progress& progress_;
  std::function<void(const Event&)> on_event_;
  ibv_context* device_ = nullptr;  ///< Null once the device has failed.
  std::deque<Event> pending_events_;
  std::unordered_set<uint32_t> srq_drained_qpns_;
  FdHandler fd_handler_{progress_, Callback::to<&DeviceEvents::read_events>(this)};
  Task delivery_{Callback::to<&DeviceEvents::deliver>(this)};
};

}  // namespace dapple
