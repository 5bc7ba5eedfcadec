#pragma once

#include <array>
#include <string>
#include <vector>

#include "objects/ia_observer.h"
#include "objects/object.h"
#include "resource/regions.h"
#include "stack/transport_stack.h"

namespace dapple {

class Evd;

/// DAT names no event for a watermark. dapple.h gives consumers this one.
inline constexpr int watermark_event = 0x08006;

/// A line of the registry, dat.conf. It is never freed, since handles lead libdat2 to its table.
struct RegistryEntry {
  DAT_PROVIDER table;
  std::string name;
  std::string instance_data;
  bool thread_safe;
  /// The DAT version in the line. The system's libdat2 closes an IA only if it reports the same.
  DAT_UINT32 version_major = DAT_VERSION_MAJOR;
  DAT_UINT32 version_minor = DAT_VERSION_MINOR;
  bool registered = false;
  IaObserver::Factory make_observer = nullptr;
};

/// The limits that dat_ia_query reports, and that the other calls enforce.
struct Limits {
  uint32_t queue_depth;    ///< The depth of an endpoint's queues.
  uint32_t segments;       ///< Segments in one post.
  uint32_t read_segments;  ///< Segments in an RDMA read.
  uint32_t srq_depth;      ///< The depth of an SRQ.
  uint32_t srq_segments;   ///< Segments in an SRQ's receive.
  uint32_t message_size;   ///< Bytes in one message.
};

/// An interface adapter: one port, one lock, and all objects that the consumer has created on it.
/// It owns those objects. Every member but `open` and `before_exit` needs its lock.
class Ia final : private TransportStack::Observer {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_IA;
  /// Of each type. A rank with four connections to each of 262,144 peers stays within it.
  static constexpr uint32_t max_object_count = 1 << 20;

  /// `async_evd` is null for an IA that is opened only to be queried, and moves no traffic.
  static Result<DAT_IA_HANDLE> open(const RegistryEntry& entry, DAT_COUNT async_length,
                                    DAT_EVD_HANDLE* async_evd);
  /// Unlocks `guard`. On success the IA is gone.
  Result<void> close(LockGuard& guard, DAT_CLOSE_FLAGS flags);

  Result<void> query(DAT_EVD_HANDLE* async_evd, DAT_IA_ATTR_MASK ia_mask,
                     DAT_IA_ATTR* ia_attributes, DAT_PROVIDER_ATTR_MASK provider_mask,
                     DAT_PROVIDER_ATTR* provider_attributes);
  Result<void> ha_related(DAT_NAME_PTR provider, DAT_BOOLEAN* related);

  /// Creates an object, which this IA then owns. Throws std::bad_alloc, also past
  /// `max_object_count`.
  template <class T, class... Args>
  T& make(Args&&... args) {
    if (counts_[T::type] == max_object_count) throw std::bad_alloc{};
    Handle& handle = Handle::allocate(T::type, sizeof(T), handle_.provider);
    try {
      T* object =
          new (handle.storage()) T{Object::Identity{*this, handle}, std::forward<Args>(args)...};
      adopt(*object, T::type);
      return *object;
    } catch (const std::bad_alloc&) {
      Handle::release(T::type, handle);
      throw;
    }
  }
  /// Frees an object whether or not it is in use. Its handle is invalid from then on.
  void destroy(Object& object);
  /// Points the cursor at the oldest object of a type.
  void start_walk(ObjectCursor& cursor, DAT_HANDLE_TYPE object_type);

  /// Null unless the handle is a live T of this IA.
  template <class T>
  T* find(DAT_HANDLE given) const {
    Handle* handle = Handle::from(given);
    const bool is_own = handle != nullptr && handle->tag == Handle::make_tag(*lock_, T::type);
    return is_own ? &handle->object<T>() : nullptr;
  }

  /// Adds an event to the async EVD. If that is another IA's, the progress thread does so later.
  void post_async(int number, DAT_HANDLE about, DAT_COUNT reason);
  [[nodiscard]] bool is_async_evd(const Evd& evd) const { return &evd == own_async_evd_; }

  Ia& ia() { return *this; }
  /// The number that the consumer knows this IA by.
  [[nodiscard]] DAT_IA_HANDLE public_handle() const;
  [[nodiscard]] DAT_IA_ADDRESS_PTR address() {
    return reinterpret_cast<DAT_IA_ADDRESS_PTR>(&address_);
  }
  [[nodiscard]] const Limits& limits() const { return limits_; }
  TransportStack& stack() { return stack_; }
  Progress& progress() { return stack_.progress(); }
  Lock& lock() { return *lock_; }
  Regions& regions() { return regions_; }
  /// Null for an IA that is opened only to be queried.
  IaObserver* observer() { return observer_.get(); }
  void count(DAT_IA_COUNTERS counter) { ++stack_.counters().ia[counter]; }
  /// Brings the counters up to date, which visits each endpoint.
  const Counters& update_counters();
  /// Checks a consumer's private data, whose size is argument `position`.
  [[nodiscard]] Result<Bytes> private_data(DAT_COUNT size, const void* data, int position) const;

  /// Has each IA that is still open send what it has deferred, and log its counters if the option
  /// `counters` is set.
  static void before_exit();

 private:
  Ia(const RegistryEntry& entry, Handle& handle, Lock::Lease lock, Options options, Port port);
  /// Adds to `failed` if the RDMA device that it has chosen fails to initialise.
  static Result<DAT_IA_HANDLE> open_once(const RegistryEntry& entry, const Options& options,
                                         DeviceFailures& failed, DAT_COUNT async_length,
                                         DAT_EVD_HANDLE* async_evd);
  Result<void> start(DAT_COUNT async_length, DAT_EVD_HANDLE* async_evd);
  void adopt(Object& object, DAT_HANDLE_TYPE object_type);
  [[nodiscard]] bool in_use() const;
  void destroy_children();
  void set_listed_as_open(bool open);
  void dispose();
  void fill_attributes(DAT_IA_ATTR& attributes);
  void fill_attributes(DAT_PROVIDER_ATTR& attributes);
  void build_named_attributes();
  void on_address_lost() override;
  void on_device_lost() override;

  Lock::Lease lock_;
  Regions regions_;
  TransportStack stack_;
  const RegistryEntry& entry_;
  Handle& handle_;
  Limits limits_{};
  sockaddr_in6 address_{};
  WeakHandle async_evd_;  ///< May be another IA's, which can free it at any time.
  Evd* own_async_evd_ = nullptr;
  bool started_ = false;
  std::array<List<Object>, DAT_HANDLE_TYPE_EXTENSION_BASE> children_;
  std::array<uint32_t, DAT_HANDLE_TYPE_EXTENSION_BASE> counts_{};
  std::vector<std::string> attribute_values_;
  std::vector<DAT_NAMED_ATTR> attributes_;
  List<ObjectCursor> cursors_;
  std::unique_ptr<IaObserver> observer_;
  Ia* next_open_ = nullptr;
};

}  // namespace dapple
