#pragma once

#include <atomic>
#include <new>

#include "base/error.h"
#include "runtime/lock.h"
#include "runtime/scheduler.h"

namespace dapple {

class Ia;

/// A bias record that belongs to no thread and to no lock.
inline constinit Lock::BiasRecord no_bias_record{};

/// What a DAT handle points to. The object follows it in memory. Its memory is only ever reused
/// for a handle of the same type, so a freed one can be read and found invalid.
struct alignas(16) Handle {
  /// A live handle's tag is the address of its IA's lock plus its type. A freed one's is 0.
  static uintptr_t make_tag(const Lock& lock, DAT_HANDLE_TYPE type) {
    return reinterpret_cast<uintptr_t>(&lock) + type;
  }
  static constexpr uintptr_t type_mask = 15;

  /// Returns null for what cannot be a handle, such as libdat2's small number for an IA.
  static Handle* from(DAT_HANDLE handle) {
    return reinterpret_cast<uintptr_t>(handle) < 0x10000 ? nullptr : static_cast<Handle*>(handle);
  }
  /// Returns a handle followed by `size` bytes for the object. Throws std::bad_alloc.
  static Handle& allocate(DAT_HANDLE_TYPE type, size_t size, const DAT_PROVIDER* provider);
  static void release(DAT_HANDLE_TYPE type, Handle& handle);

  void disable_fast_paths() { post_bias = dequeue_bias = &no_bias_record; }

  void* storage() { return this + 1; }
  template <class T>
  T& object() {
    return *static_cast<T*>(storage());
  }

  const DAT_PROVIDER* provider;  ///< This comes first, where libdat2 looks for it.
  std::atomic<uintptr_t> tag;
  /// The fast paths lock through these records, which a checked call on an Ep or an Evd sets. A
  /// thread that can lock one has therefore also validated the handle.
  std::atomic<Lock::BiasRecord*> post_bias = &no_bias_record;
  std::atomic<Lock::BiasRecord*> dequeue_bias = &no_bias_record;
  DAT_CONTEXT context;
  union {
    uint64_t serial;    ///< While in use: distinguishes the object from later ones at this address.
    Handle* next_free;  ///< Once freed.
  };
};

/// A handle that is kept while its object may be freed. An Access rejects it from then on, even
/// once another object reuses the address. It is made under the object's lock.
struct WeakHandle {
  WeakHandle() = default;
  explicit WeakHandle(Handle& live) : address{&live}, serial{live.serial} {}

  Handle* address = nullptr;
  uint64_t serial = 0;
};

/// The base of all that an IA owns. Objects are created by `Ia::make`, destroyed by `Ia::destroy`,
/// and are used only under the IA's lock.
class Object : public ListHook {
 public:
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  [[nodiscard]] Ia& ia() const { return ia_; }
  [[nodiscard]] Handle* handle() const { return &handle_; }

 protected:
  /// The IA that owns an object, and its handle. `Ia::make` gives it to the constructor.
  struct Identity {
    Ia& ia;
    Handle& handle;
  };
  friend class Ia;

  explicit Object(Identity identity) : ia_{identity.ia}, handle_{identity.handle} {}

 private:
  Ia& ia_;
  Handle& handle_;
};

/// A position in an IA's list of the objects of one type. It stays valid while objects are created
/// and destroyed, so an iteration may release the IA's lock between its steps. `Ia::start_walk`
/// sets it up.
class ObjectCursor : public ListHook {
 public:
  /// Moves past an object and returns it. Null at the end.
  Object* next() { return next_ != end_ ? &*next_++ : nullptr; }

 private:
  friend class Ia;
  List<Object>::iterator next_;
  List<Object>::iterator end_;
};

/// Counts as a user of an object, which cannot be freed meanwhile.
template <class T>
class UseCountRef {
 public:
  UseCountRef() = default;
  explicit UseCountRef(T* object) : object_{object} {
    if (object_ != nullptr) ++object_->users;
  }
  UseCountRef(UseCountRef&& other) noexcept : object_{std::exchange(other.object_, nullptr)} {}
  UseCountRef& operator=(UseCountRef other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~UseCountRef() {
    if (object_ != nullptr) --object_->users;
  }

  [[nodiscard]] T* get() const { return object_; }
  T* operator->() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }
  [[nodiscard]] DAT_HANDLE handle() const {
    return object_ != nullptr ? object_->handle() : nullptr;
  }

 private:
  T* object_ = nullptr;
};

/// The error for a DAT call's argument. Positions count from 1.
inline std::unexpected<Error> make_argument_error(int position) {
  return fail(DAT_INVALID_PARAMETER,
              static_cast<DAT_RETURN_SUBTYPE>(DAT_INVALID_ARG1 + position - 1));
}

/// The check that every query starts with. All fields are filled, whatever the mask.
inline Result<void> check_query(uint64_t mask, uint64_t known, const void* out) {
  if ((mask & ~known) != 0) return make_argument_error(2);
  if (out == nullptr) return make_argument_error(3);
  return {};
}

/// Reads an enum from a C caller. It may have any value, which C++ may not read as that enum.
template <class Enum>
uint32_t bits_of(const Enum& value) {
  static_assert(sizeof value == sizeof(uint32_t));
  uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

}  // namespace dapple
