// The device, its port, and the objects that have no queue.
#include "library.h"

#include <net/if.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <string>
#include <utility>

namespace device_model {
namespace {

using namespace std::chrono_literals;

Controls& controls = device_model_controls;

// `rdma_addr_find_l2_eth_by_grh` waits this long for ARP.
constexpr auto arp_timeout = 1s;

}  // namespace

void run_slow_call(std::chrono::microseconds min_duration, bool may_block) {
  ++controls.slow_calls_running;
  const auto until = std::chrono::steady_clock::now() + min_duration;
  while ((may_block && controls.block_slow_calls) || std::chrono::steady_clock::now() < until) {
    const timespec pause{0, 1'000'000};
    syscall(SYS_nanosleep, &pause, nullptr);
  }
  --controls.slow_calls_running;
}

Number make_key(ibv_pd* domain, command::MakeKey key) {
  Context& context = get_context(domain);
  const std::lock_guard guard{context.lock};
  ++static_cast<Domain*>(domain)->users;
  return context.commands.call(key);
}

void destroy_key(ibv_pd* domain, Number key) {
  Context& context = get_context(domain);
  const std::lock_guard guard{context.lock};
  --static_cast<Domain*>(domain)->users;
  require(context.commands.call(command::Destroy{command::Destroy::Kind::key, key}) != -EBUSY,
          "a region is deregistered while a window is bound to it");
}

namespace {

ibv_mw* allocate_window(ibv_pd* domain, ibv_mw_type type) {
  const Number key = make_key(domain, {domain, 0, 0, 0, type});
  return new ibv_mw{domain->context, domain, key, key, type};
}

int free_window(ibv_mw* window) {
  destroy_key(window->pd, window->handle);
  delete window;
  return 0;
}

void pause_port(uint32_t host, bool paused) { Socket{}.call(command::Pause{host, paused}); }

}  // namespace

void require(bool condition, const char* violation) {
  if (condition) return;
  std::fprintf(stderr, "device-model: %s\n", violation);
  std::abort();
}

std::nullptr_t fail_with_errno(int error) {
  errno = error;
  return nullptr;
}

bool should_fail(std::string_view function) {
  const char* failing = controls.failing_call;
  return failing != nullptr && function == failing && controls.calls_before_failure-- <= 0;
}

int resolve_address(const ibv_context* context, const ibv_ah_attr& ah_attr, bool for_queue_pair) {
  const Profile& profile = get_profile();
  const bool needs_grh = profile.virtual_function || profile.link_layer == LinkLayer::roce;
  if (ah_attr.port_num != 1 || (needs_grh && ah_attr.is_global == 0)) return EINVAL;
  Controls::Qos& qos = for_queue_pair ? controls.last_qp_qos : controls.last_ah_qos;
  qos.traffic_class = ah_attr.grh.traffic_class;
  qos.service_level = ah_attr.sl;
  const uint32_t host = find_host(ah_attr);
  if (host == 0) ++controls.dead_host_resolution_count;
  if (profile.link_layer != LinkLayer::roce || host == static_cast<const Context*>(context)->host) {
    return 0;
  }
  run_slow_call(host == 0 ? arp_timeout : 0s, for_queue_pair || !controls.block_only_modify_qp);
  return host == 0 ? ETIMEDOUT : 0;
}

Socket::Socket() : descriptor_{socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)} {
  const sockaddr_un address = get_hardware_address();
  if (descriptor_ >= 0 && syscall(SYS_connect, descriptor_, &address, sizeof address) != 0) {
    syscall(SYS_close, std::exchange(descriptor_, -1));
  }
}

Socket::~Socket() {
  if (descriptor_ >= 0) syscall(SYS_close, descriptor_);
}

int64_t Socket::call(const Command& command, std::span<const std::byte> payload) const {
  std::array<iovec, 2> parts{{{const_cast<Command*>(&command), sizeof command},
                              {const_cast<std::byte*>(payload.data()), payload.size()}}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const auto completes = [](auto... arguments) {
    long result = 0;
    while ((result = syscall(arguments...)) < 0 && errno == EINTR) continue;
    return result > 0;
  };
  int64_t response = 0;
  require(completes(SYS_sendmsg, descriptor_, &message, MSG_NOSIGNAL) &&
              completes(SYS_read, descriptor_, &response, sizeof response),
          "the hardware process has exited");
  return response;
}

bool Socket::read_event(Event& event) const {
  const long size = syscall(SYS_read, descriptor_, &event, sizeof event);
  if (size == 0) errno = EIO;
  return size > 0;
}

}  // namespace device_model

using namespace device_model;

Controls device_model_controls{.pause_port = pause_port};

ibv_device** ibv_get_device_list(int* num_devices) {
  static ibv_device device = [] {
    ibv_device made{};
    const bool efa = get_profile().link_layer == LinkLayer::efa;
    made.transport_type = efa ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
    std::string_view{get_profile().device}.copy(made.name, sizeof made.name - 1);
    return made;
  }();
  static std::array<ibv_device*, 2> list{&device, nullptr};
  if (num_devices != nullptr) *num_devices = 1;
  return list.data();
}

void ibv_free_device_list(ibv_device** /*list*/) {}

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

const char* ibv_port_state_str(ibv_port_state port_state) {
  return port_state == IBV_PORT_ACTIVE ? "active" : "down";
}

ibv_context* ibv_open_device(ibv_device* device) {
  if (should_fail(__func__)) return fail_with_errno(ENOMEM);
  auto context = std::make_unique<Context>();
  if (context->commands.descriptor() < 0 || context->events.descriptor() < 0)
    return fail_with_errno(errno);
  if (const char* host = std::getenv("DEVICE_MODEL_HOST")) context->host = std::stoul(host);
  const char* pkeys = std::getenv("DEVICE_MODEL_PKEYS");
  std::istringstream table{pkeys != nullptr ? pkeys : "0xffff"};
  for (uint16_t pkey = 0; table >> std::hex >> pkey;) context->pkeys.push_back(pkey);
  mark_memory_pinned();
  context->device = device;
  context->async_fd = context->events.descriptor();
  const auto events = static_cast<Number>(context->events.call(command::Identify{}));
  context->commands.call(command::Open{context->host, events});
  add_data_path(context->ops);
  if (get_profile().allocates_windows) {
    context->ops.alloc_mw = allocate_window;
    context->ops.dealloc_mw = free_window;
  }
  return context.release();
}

int ibv_close_device(ibv_context* context) {
  const std::unique_ptr<Context> own{static_cast<Context*>(context)};
  require(own->users == 0, "a device is closed before its objects");
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  *device_attr = get_profile().limits;
  device_attr->node_guid = get_gid(static_cast<Context*>(context)->host).global.interface_id;
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t port_num, _compat_ibv_port_attr* port_attr) {
  if (port_num != 1) return EINVAL;
  const Profile& profile = get_profile();
  auto& port = *reinterpret_cast<ibv_port_attr*>(port_attr);
  port.state = IBV_PORT_ACTIVE;
  port.max_mtu = port.active_mtu = profile.mtu;
  port.gid_tbl_len = 2;  // The second entry is unused.
  port.pkey_tbl_len = static_cast<Context*>(context)->pkeys.size();
  port.max_msg_sz = profile.link_layer == LinkLayer::efa ? 8928 : 1U << 30;
  port.lid = get_lid(static_cast<Context*>(context)->host);
  port.active_width = 2;   // 4 lanes,
  port.active_speed = 32;  // of 25 Gb/s each.
  port.link_layer = profile.link_layer == LinkLayer::roce  ? IBV_LINK_LAYER_ETHERNET
                    : profile.link_layer == LinkLayer::efa ? IBV_LINK_LAYER_UNSPECIFIED
                                                           : IBV_LINK_LAYER_INFINIBAND;
  port.flags =
      profile.virtual_function || profile.link_layer == LinkLayer::roce ? IBV_QPF_GRH_REQUIRED : 0;
  return 0;
}

int ibv_query_gid(ibv_context* context, uint8_t /*port_num*/, int index, ibv_gid* gid) {
  *gid = index == 0 ? get_gid(static_cast<Context*>(context)->host) : ibv_gid{};
  return 0;
}

/// Host N's interface is nicN. On InfiniBand it replaces IPoIB, which needs a real HCA.
int _ibv_query_gid_ex(ibv_context* context, uint32_t port_num, uint32_t gid_index,  // NOLINT
                      ibv_gid_entry* entry, uint32_t /*flags*/, size_t /*entry_size*/) {
  if (gid_index != 0) return ENODATA;
  const uint32_t host = static_cast<Context*>(context)->host;
  const LinkLayer link_layer = get_profile().link_layer;
  *entry = {
      get_gid(host), gid_index, port_num,
      link_layer == LinkLayer::roce ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB,
      link_layer == LinkLayer::efa ? 0 : if_nametoindex(("nic" + std::to_string(host)).c_str())};
  return 0;
}

int ibv_query_pkey(ibv_context* context, uint8_t /*port_num*/, int index, __be16* pkey) {
  *pkey = htobe16(static_cast<Context*>(context)->pkeys.at(index));
  return 0;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  if (should_fail(__func__)) return fail_with_errno(ENOMEM);
  ++static_cast<Context*>(context)->users;
  return new Domain{{context, 0}, {}};
}

int ibv_dealloc_pd(ibv_pd* pd) {
  const std::unique_ptr<Domain> own{static_cast<Domain*>(pd)};
  require(own->users == 0, "a protection domain is freed before its objects");
  --get_context(pd).users;
  return 0;
}

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  auto& domain = *static_cast<Domain*>(pd);
  // The call itself uses the domain.
  ++domain.users;
  int error = resolve_address(pd->context, *attr, /*for_queue_pair=*/false);
  const int lowered = controls.max_address_handle_count;
  if (error == 0 &&
      controls.address_handles >= (lowered != 0 ? lowered : get_profile().limits.max_ah)) {
    error = ENOMEM;
  }
  if (error != 0) {
    --domain.users;
    return fail_with_errno(error);
  }
  ++controls.address_handles;
  return new AddressHandle{{pd->context, pd, 0}, {}, *attr};
}

int ibv_destroy_ah(ibv_ah* ah) {
  const std::unique_ptr<AddressHandle> own{static_cast<AddressHandle*>(ah)};
  require(own->users == 0, "an address handle is destroyed while a send uses it");
  --static_cast<Domain*>(ah->pd)->users;
  --controls.address_handles;
  return 0;
}
