#pragma once

#include "objects/object.h"

namespace dapple {

/// Validates a handle and owns its IA's lock. Empty if the handle is null, freed, of another type,
/// or inherited through fork.
class Access {
 public:
  Access(DAT_HANDLE given, DAT_HANDLE_TYPE type) {
    Handle* handle = Handle::from(given);
    if (handle == nullptr) [[unlikely]] {
      return;
    }
    const uintptr_t tag = handle->tag.load(std::memory_order_acquire);
    if ((tag & Handle::type_mask) != type || tag == 0) [[unlikely]] {
      return;
    }
    guard_.lock(*reinterpret_cast<Lock*>(tag - type));  // NOLINT(performance-no-int-to-ptr)
    if (guard_ && handle->tag.load(std::memory_order_relaxed) == tag) [[likely]] {
      handle_ = handle;
    }
  }

  Access(WeakHandle weak, DAT_HANDLE_TYPE type) : Access{weak.address, type} {
    if (handle_ != nullptr && handle_->serial != weak.serial) handle_ = nullptr;
  }

  /// The type of a handle, unchecked.
  static DAT_HANDLE_TYPE get_type(DAT_HANDLE given) {
    const Handle* handle = Handle::from(given);
    return static_cast<DAT_HANDLE_TYPE>(handle != nullptr ? handle->tag & Handle::type_mask : 0);
  }

  explicit operator bool() const { return handle_ != nullptr; }
  Handle* operator->() const { return handle_; }
  LockGuard& guard() { return guard_; }

 private:
  LockGuard guard_;
  Handle* handle_ = nullptr;
};

}  // namespace dapple
