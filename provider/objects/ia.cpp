#include "objects/ia.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "base/log.h"
#include "objects/access.h"
#include "objects/ep.h"

// Maps the provider's IA to the consumer's number. libdat2 exports it and declares it nowhere.
extern "C" DAT_RETURN dats_get_ia_handle(DAT_IA_HANDLE handle, DAT_IA_HANDLE* mapped);

namespace dapple {
namespace {

std::mutex open_ias_mutex;
Ia* open_ias = nullptr;
std::atomic<bool> has_exit_failed = false;

/// A library's destructor is not given the exit status, but runs after this.
void record_exit_status(int status, void* /*argument*/) { has_exit_failed = status != 0; }

Limits get_limits(const Port& port, const Options& options) {
  Limits limits{max_queue_depth, max_segment_count, max_segment_count,
                max_queue_depth, max_segment_count, 1U << 31};
  const auto lower = [](uint32_t& limit, int64_t to) {
    if (to > 0) limit = std::min<int64_t>(limit, to);
  };
  // EFA carries only the link, so all queues there are Dapple's own.
  if (port.fabric != Fabric::udp && port.fabric != Fabric::efa) {
    const int depth = port.capabilities.rc ? static_cast<int>(port.capabilities.send_depth)
                                           : port.limits.max_qp_wr;
    // Both queues of an endpoint complete on one CQ.
    lower(limits.queue_depth, std::min(depth, port.limits.max_cqe / 2) - int{reserved_send_slots});
    lower(limits.segments, port.limits.max_sge);
    lower(limits.read_segments, std::min(port.limits.max_sge, port.limits.max_sge_rd));
    lower(limits.srq_segments, port.limits.max_srq_sge);
    lower(limits.message_size, port.max_message);
  }
  lower(limits.queue_depth, options.wr_max);
  return limits;
}

}  // namespace

Ia::Ia(const RegistryEntry& entry, Handle& handle, Lock::Lease lock, Options options, Port port)
    : lock_{std::move(lock)},
      stack_{std::move(options), std::move(port), *lock_, *this},
      entry_{entry},
      handle_{handle},
      limits_{get_limits(stack_.port(), stack_.options())} {}

Result<DAT_IA_HANDLE> Ia::open(const RegistryEntry& entry, DAT_COUNT async_length,
                               DAT_EVD_HANDLE* async_evd) {
  if (async_length < 0 || static_cast<uint32_t>(async_length) > max_event_count)
    return make_argument_error(2);
  auto options = read_options(entry.instance_data);
  if (!options) return forward_error(options);
  log::configure(options->log_level, options->log_file);
  // Each iteration excludes one RDMA device that has failed to initialise.
  for (DeviceFailures failed;;) {
    const size_t before = failed.size();
    auto opened = open_once(entry, *options, failed, async_length, async_evd);
    if (failed.size() == before) return opened;
  }
}

Result<DAT_IA_HANDLE> Ia::open_once(const RegistryEntry& entry, const Options& options,
                                    DeviceFailures& failed, DAT_COUNT async_length,
                                    DAT_EVD_HANDLE* async_evd) {
  auto port = open_port(options, failed);
  if (!port) return forward_error(port);
  if (options.addr == AddressForm::inet && !port->ip.is_v4()) {
    return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED,
                "addr=inet needs an IPv4 address, and {} has none; name another interface",
                port->interface.empty() ? port->device : port->interface);
  }

  Lock::Lease lock = Lock::lease();
  Handle& handle = Handle::allocate(type, sizeof(Ia), &entry.table);
  Ia* ia = nullptr;
  Result<void> started;
  try {
    ia = new (handle.storage()) Ia{entry, handle, std::move(lock), options, std::move(*port)};
    started = ia->start(async_length, async_evd);
    if (!started && ia->stack_.has_device_open_failed()) {
      const std::string& device = ia->stack_.port().device;
      failed[device] = {started.error().code, device + ": " + started.error().message};
    }
  } catch (const std::bad_alloc&) {
    started = fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
  }
  if (started) return &handle;
  if (ia == nullptr) {
    Handle::release(type, handle);
  } else {
    ia->dispose();
  }
  return forward_error(started);
}

Result<void> Ia::start(DAT_COUNT async_length, DAT_EVD_HANDLE* async_evd) {
  const Port& port = stack_.port();
  if (async_evd == nullptr) {
    address_ = stack_.make_ia_address(make_transport_address(port, 0));
    build_named_attributes();
    handle_.tag = Handle::make_tag(*lock_, type);
    return {};
  }
  if (*async_evd != DAT_HANDLE_NULL && *async_evd != DAT_EVD_ASYNC_EXISTS) {
    const Access shared{*async_evd, Evd::type};
    if (!shared || !shared->object<Evd>().takes(DAT_EVD_ASYNC_FLAG)) {
      return fail(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_ASYNC);
    }
    async_evd_ = WeakHandle{*shared->object<Evd>().handle()};
  }

  const LockGuard guard{*lock_};
  if (auto opened = stack_.open(); !opened) return opened;
  address_ = stack_.make_ia_address(stack_.local_address());
  build_named_attributes();
  if (*async_evd == DAT_HANDLE_NULL) {
    own_async_evd_ = &make<Evd>(std::max(async_length, 1), DAT_EVD_ASYNC_FLAG, nullptr);
    async_evd_ = WeakHandle{*own_async_evd_->handle()};
  }
  // The options were read from the same text a moment ago, but without their sources.
  auto configuration = parse_configuration(entry_.instance_data, read_process_environment());
  if (!configuration) return forward_error(configuration);
  observer_ = entry_.make_observer(*this, entry_.name, std::move(configuration->settings));
  log::info("{}: open on {} at {} ({})", entry_.name, get_fabric_name(port.fabric),
            stack_.local_address().describe(port.fabric), port.reason);
  if (auto running = progress().start(); !running) return running;
  started_ = true;
  set_listed_as_open(true);
  *async_evd = async_evd_.address != nullptr ? async_evd_.address : DAT_EVD_OUT_OF_SCOPE;
  handle_.tag = Handle::make_tag(*lock_, type);
  return {};
}

Result<void> Ia::close(LockGuard& guard, DAT_CLOSE_FLAGS flags) {
  if (bits_of(flags) > DAT_CLOSE_GRACEFUL_FLAG) return make_argument_error(2);
  if (progress().on_own_thread()) {
    return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_IA_IN_USE,
                "a CNO's agent cannot close its own IA; close it from another thread");
  }
  if (flags == DAT_CLOSE_GRACEFUL_FLAG && in_use()) {
    // Open MPI ignores this error in MPI_Finalize, and exits with its connections established.
    if (started_) stack_.protocols().peers.send_finish_notices();
    return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_IA_IN_USE);
  }

  handle_.tag = 0;
  if (started_) {
    progress().evict_waiters(guard);
    stack_.wait_for_unlocked_calls(guard);
    destroy_children();
    stack_.linger(guard);
    observer_->on_close();
    set_listed_as_open(false);
  }
  guard.unlock();
  dispose();
  return {};
}

/// Whether an object that the consumer has created remains. Dapple itself creates the async EVD,
/// connection requests, and the endpoints that come with them.
bool Ia::in_use() const {
  const auto tentative = std::ranges::count_if(children_[Ep::type], [](const Object& child) {
    return static_cast<const Ep&>(child).state() == DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING;
  });
  const auto provider_object_count =
      tentative + counts_[DAT_HANDLE_TYPE_CR] + (own_async_evd_ != nullptr ? 1 : 0);
  return std::reduce(counts_.begin(), counts_.end()) != provider_object_count;
}

void Ia::dispose() {
  progress().stop();
  destroy_children();
  Handle& handle = handle_;
  this->~Ia();
  Handle::release(type, handle);
}

void Ia::destroy_children() {
  async_evd_ = {};
  own_async_evd_ = nullptr;
  // Each type goes before the types that it uses.
  for (const DAT_HANDLE_TYPE child_type :
       {DAT_HANDLE_TYPE_CR, DAT_HANDLE_TYPE_RSP, DAT_HANDLE_TYPE_PSP, DAT_HANDLE_TYPE_CSP,
        DAT_HANDLE_TYPE_EP, DAT_HANDLE_TYPE_RMR, DAT_HANDLE_TYPE_SRQ, DAT_HANDLE_TYPE_LMR,
        DAT_HANDLE_TYPE_PZ, DAT_HANDLE_TYPE_EVD, DAT_HANDLE_TYPE_CNO}) {
    while (!children_[child_type].empty()) destroy(children_[child_type].front());
  }
  progress().scheduler().run_pending_tasks();
}

void Ia::adopt(Object& object, DAT_HANDLE_TYPE object_type) {
  children_[object_type].push_back(object);
  ++counts_[object_type];
  object.handle()->tag = Handle::make_tag(*lock_, object_type);
}

void Ia::destroy(Object& object) {
  Handle& handle = *object.handle();
  const auto object_type = static_cast<DAT_HANDLE_TYPE>(handle.tag.exchange(0) & Handle::type_mask);
  handle.disable_fast_paths();
  --counts_[object_type];
  for (ObjectCursor& cursor : cursors_) {
    if (cursor.next_ == List<Object>::s_iterator_to(object)) ++cursor.next_;
  }
  object.~Object();
  Handle::release(object_type, handle);
}

void Ia::start_walk(ObjectCursor& cursor, DAT_HANDLE_TYPE object_type) {
  if (!cursor.is_linked()) cursors_.push_back(cursor);
  cursor.next_ = children_[object_type].begin();
  cursor.end_ = children_[object_type].end();
}

void Ia::set_listed_as_open(bool open) {
  [[maybe_unused]] static const int once =
      pthread_atfork([] { open_ias_mutex.lock(); }, [] { open_ias_mutex.unlock(); },
                     [] {
                       open_ias = nullptr;
                       open_ias_mutex.unlock();
                     });
  [[maybe_unused]] static const int exit_handler_result = on_exit(record_exit_status, nullptr);
  const std::lock_guard guard{open_ias_mutex};
  if (open) {
    next_open_ = std::exchange(open_ias, this);
    return;
  }
  Ia** link = &open_ias;
  while (*link != this) link = &(*link)->next_open_;
  *link = next_open_;
}

void Ia::before_exit() {
  const std::unique_lock guard{open_ias_mutex, std::try_to_lock};
  for (Ia* ia = guard ? open_ias : nullptr; ia != nullptr; ia = ia->next_open_) {
    if (!has_exit_failed && ia->lock_->wait_until_free_at_exit()) {
      const LockGuard ia_guard{*ia->lock_};
      ia->stack_.protocols().peers.send_finish_notices();
    }
    ia->progress().flush_at_exit();
    ia->observer_->on_process_exit();
  }
}

DAT_IA_HANDLE Ia::public_handle() const {
  DAT_IA_HANDLE number = &handle_;
  return dats_get_ia_handle(&handle_, &number) == DAT_SUCCESS ? number : &handle_;
}

void Ia::post_async(int number, DAT_HANDLE about, DAT_COUNT reason) {
  count(DCNT_IA_ASYNC_ERROR);
  const auto post = [=](Evd& evd) {
    evd.push(number,
             [&](DAT_EVENT& event) { event.event_data.asynch_error_event_data = {about, reason}; });
  };
  if (own_async_evd_ != nullptr) return post(*own_async_evd_);
  if (async_evd_.address == nullptr) return;
  // Another IA's lock is never acquired under this IA's.
  progress().run_unlocked([post, handle = async_evd_] {
    const Access shared{handle, Evd::type};
    if (shared) post(shared->object<Evd>());
  });
}

Result<Bytes> Ia::private_data(DAT_COUNT size, const void* data, int position) const {
  const size_t max_size = cm::max_private_data_size(stack_.port().fabric);
  if (size < 0) return make_argument_error(position);
  if (static_cast<size_t>(size) > max_size) {
    return fail(DAT_INVALID_PARAMETER,
                static_cast<DAT_RETURN_SUBTYPE>(DAT_INVALID_ARG1 + position - 1),
                "private_data_size is {}, and max_private_data_size is {}", size, max_size);
  }
  if (size > 0 && data == nullptr) return make_argument_error(position + 1);
  return Bytes{static_cast<const std::byte*>(data), static_cast<size_t>(size)};
}

const Counters& Ia::update_counters() {
  for (Object& ep : children_[Ep::type]) static_cast<Ep&>(ep).count_traffic();
  return stack_.counters();
}

void Ia::on_address_lost() {
  address_ = stack_.make_ia_address(stack_.local_address());
  post_async(DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, public_handle(), DAT_IA_OTHER_ERROR);
}

void Ia::on_device_lost() {
  post_async(DAT_ASYNC_ERROR_IA_CATASTROPHIC, public_handle(), DAT_IA_CATASTROPHIC_ERROR);
}

}  // namespace dapple
