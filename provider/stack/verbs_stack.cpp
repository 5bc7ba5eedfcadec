#include "stack/verbs_stack.h"

#include "base/log.h"

namespace dapple {
namespace {

// A port comes up before the kernel has filled its GID table, which takes up to a second.
constexpr Duration gid_table_delay = 2s;

}  // namespace

VerbsStack::VerbsStack(Port& port, const Options& options, Progress& progress, Counters& counters,
                       Observer& observer)
    : port_{port},
      options_{options},
      progress_{progress},
      counters_{counters},
      observer_{observer},
      calls_{progress},
      events_{progress, std::bind_front(&VerbsStack::on_device_event, this)},
      link_{port, options, progress, counters, calls_, *this},
      resources_{port, options, progress, events_, calls_},
      loopback_{resources_},
      rc_path_{resources_} {}

Result<void> VerbsStack::open() {
  if (options_.mode == DataMode::rc && !port_.capabilities.rc) {
    log::info("{} has no RC queue pairs, so its connections use reliable UD", port_.device);
  }
  return link_.open().and_then([this] { return resources_.open(); }).and_then([this] {
    return events_.open(*port_.context);
  });
}

AtomicUnit* VerbsStack::atomics() {
  // With IBV_ATOMIC_GLOB, the processor's atomics already agree with the device's.
  return port_.capabilities.rc && port_.limits.atomic_cap == IBV_ATOMIC_HCA ? &loopback_ : nullptr;
}

void VerbsStack::release(const Zone& zone, ProtectionDomain domain) noexcept {
  resources_.erase_ah_cache(zone);
  loopback_.forget(zone);
  resources_.destroy_queue().release(std::move(domain));
}

void VerbsStack::on_device_event(const DeviceEvents::Event& event) {
  switch (event.type) {
    case IBV_EVENT_CQ_ERR:
      ++counters_.ia[DCNT_IA_ASYNC_CQ_ERROR];
      [[fallthrough]];
    case IBV_EVENT_DEVICE_FATAL:
      return on_link_failed();
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
      if (event.subject == port_.number) on_port_changed();
      return;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      ++counters_.ia[DCNT_IA_ASYNC_QP_ERROR];
      if (event.subject == link_.local_address().qpn) link_.on_fatal_event();
      if (rc::VerbsChannel* channel = resources_.find_channel(event.subject))
        channel->on_fatal_event();
      return;
    default:
      return;
  }
}

/// A port that is down may come back, so connections are left to their own retries. They break
/// only when the address that their peers know is gone.
void VerbsStack::on_port_changed() {
  if (device_lost_) return;
  const TransportAddress before = link_.local_address();
  const auto refreshed = refresh_port(port_, options_);
  ibv_port_attr state{};
  if (ibv_query_port(port_.context.get(), port_.number, &state) != 0) return on_link_failed();
  if (refreshed) {
    address_lost_ = false;
    port_was_up_ = true;
    link_.on_port_changed();
    resources_.clear_ah_caches();
    if (link_.local_address() != before) on_link_address_changed(before);
    return;
  }
  const bool active = state.state == IBV_PORT_ACTIVE;
  const bool was_up = std::exchange(port_was_up_, active);
  if (!active) return log::warn("{}", refreshed.error().message);
  if (!was_up || recheck_port_.is_linked()) {
    return progress_.scheduler().schedule_if_earlier(recheck_port_, Clock::now() + gid_table_delay);
  }
  if (!std::exchange(address_lost_, true)) on_link_address_changed(before);
}

void VerbsStack::on_link_address_changed(const TransportAddress& before) {
  const CancelDisableGuard no_cancel;
  log::error("{}: the IA's address, {}, is gone, so its connections are broken", port_.device,
             before.to_string());
  observer_.on_address_lost();
}

void VerbsStack::on_link_failed() {
  if (std::exchange(device_lost_, true)) return;
  const CancelDisableGuard no_cancel;
  log::error("{} has failed or was removed; close the IA", port_.device);
  observer_.on_device_lost();
}

}  // namespace dapple
