#pragma once

#include <pthread.h>

#include "base/error.h"

namespace dapple {

/// Starts `entry(argument)` on a joinable thread with all signals blocked, so that the program's
/// handlers never run on it. The thread has `stack_size` bytes of stack for its own frames,
/// whatever RLIMIT_STACK is: a batch job's limit can be more than the system will map.
Result<pthread_t> start_thread(void* (*entry)(void*), void* argument, size_t stack_size);

/// The same for a member function.
template <auto Method, class T>
Result<pthread_t> start_thread(T* object, size_t stack_size) {
  const auto entry = [](void* self) -> void* {
    (static_cast<T*>(self)->*Method)();
    return nullptr;
  };
  return start_thread(entry, object, stack_size);
}

}  // namespace dapple
