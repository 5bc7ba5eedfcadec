// Wraps a member function as a C entry point: validates the handle, acquires the IA's lock, and
// converts the result to a DAT_RETURN.
#pragma once

#include <functional>
#include <type_traits>

#include "base/log.h"
#include "base/scope_exit.h"
#include "objects/access.h"
#include "objects/ep.h"

namespace dapple::abi {

template <class T>
constexpr DAT_RETURN get_invalid_handle_code() {
  if constexpr (std::is_same_v<T, Ia>) {
    return dat_error(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
  } else {
    return dat_error(DAT_INVALID_HANDLE, T::invalid);
  }
}

inline DAT_RETURN to_return_code(DAT_RETURN code) { return code; }
inline DAT_RETURN to_return_code(const Result<void>& result) {
  if (result) return DAT_SUCCESS;
  if (!result.error().message.empty()) log::error("{}", result.error().message);
  return result.error().code;
}

[[gnu::cold, gnu::noinline]] inline DAT_RETURN to_return_code(
    const std::exception& error) noexcept {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
    return dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
  log::error("internal error: {}", error.what());
  return dat_error(DAT_INTERNAL_ERROR);
}

/// Converts exceptions to return codes. The forced unwinding of a cancelled thread passes through.
DAT_RETURN catch_exceptions(auto body) {
  try {
    return to_return_code(body());
  } catch (const std::exception& error) {
    return to_return_code(error);
  }
}

/// Runs `body(object, guard)` under the lock, and then the tasks that it has posted.
template <class T>
[[gnu::always_inline]] inline DAT_RETURN call_locked(DAT_HANDLE handle, auto body) {
  Access access{handle, T::type};
  if (!access) [[unlikely]] {
    return get_invalid_handle_code<T>();
  }
  T& object = access->template object<T>();
  Scheduler& scheduler = object.ia().progress().scheduler();
  return catch_exceptions([&] {
    auto result = body(object, access.guard());
    scheduler.run_pending_tasks();
    return result;
  });
}

/// For calls that may make system calls which are cancellation points. A function that releases the
/// lock temporarily takes the guard as its first argument.
template <class T, auto Function, class... Args>
DAT_RETURN control(DAT_HANDLE handle, Args... args) {
  const CancelDisableGuard no_cancel;
  return call_locked<T>(handle, [&](T& object, [[maybe_unused]] LockGuard& guard) {
    if constexpr (std::is_invocable_v<decltype(Function), T&, LockGuard&, Args...>) {
      return std::invoke(Function, object, guard, args...);
    } else {
      return std::invoke(Function, object, args...);
    }
  });
}

/// For posts, which reach no cancellation point.
template <class T, auto Function, class... Args>
[[gnu::noinline]] DAT_RETURN post(DAT_HANDLE handle, Args... args) {
  DeferredYield yield;
  return call_locked<T>(handle, [&](T& object, LockGuard&) {
    object.ia().progress().yield_policy().on_post(yield);
    return (object.*Function)(args...);
  });
}

template <class T, auto Function, class... Args>
[[gnu::noinline]] DAT_RETURN wait_deferred(DAT_HANDLE handle, Args... args) {
  return call_locked<T>(handle, [&](T& object, LockGuard& guard) {
    return std::invoke(Function, object, guard, args...);
  });
}

/// For waits. MVAPICH2 cancels a waiting thread asynchronously, which is safe only in the sleep.
template <class T, auto Function, class... Args>
DAT_RETURN wait(DAT_HANDLE handle, Args... args) {
  int cancel_type = 0;
  pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &cancel_type);
  const DAT_RETURN code = wait_deferred<T, Function>(handle, args...);
  if (cancel_type != PTHREAD_CANCEL_DEFERRED) pthread_setcanceltype(cancel_type, nullptr);
  return code;
}

DAT_PROVIDER make_table(bool thread_safe);
DAT_RETURN close_ia(DAT_IA_HANDLE handle, DAT_CLOSE_FLAGS flags);
Result<DAT_IA_HANDLE> open_ia(const char* name, bool thread_safe, DAT_COUNT async_length,
                              DAT_EVD_HANDLE* async_evd);
DAT_RETURN extension(DAT_HANDLE handle, DAT_EXTENDED_OP op, va_list args);

}  // namespace dapple::abi
