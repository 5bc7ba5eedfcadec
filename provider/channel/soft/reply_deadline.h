#pragma once

#include "channel/soft/responder.h"
#include "runtime/scheduler.h"

namespace dapple::soft {

/// Bounds how long a graceful close waits for the replies that were pending when it began. Later
/// reads do not delay it.
class ReplyDeadline {
 public:
  ReplyDeadline(const Responder& responder, Scheduler& scheduler, Callback on_timeout)
      : end_request_{responder.get_ack().executed}, timer_{on_timeout} {
    scheduler.schedule_timer(timer_, scheduler.now() + timeout);
  }

  [[nodiscard]] bool is_waiting(const Responder& responder) const {
    return timer_.is_linked() && responder.has_pending_reply() &&
           static_cast<int32_t>(responder.get_reply_request() - end_request_) < 0;
  }

 private:
  // Half the time for which a close waits for an unresponsive peer.
  static constexpr Duration timeout = 1s;

  uint32_t end_request_;
  Timer timer_;
};

}  // namespace dapple::soft
