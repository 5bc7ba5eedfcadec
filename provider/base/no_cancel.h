#pragma once

#include <pthread.h>

namespace dapple {

/// Keeps pthread_cancel from unwinding through code that holds a lock or is noexcept.
class CancelDisableGuard {
 public:
  CancelDisableGuard() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_state_); }
  CancelDisableGuard(const CancelDisableGuard&) = delete;
  CancelDisableGuard& operator=(const CancelDisableGuard&) = delete;
  ~CancelDisableGuard() { pthread_setcancelstate(previous_state_, nullptr); }

 private:
  int previous_state_{};
};

}  // namespace dapple
