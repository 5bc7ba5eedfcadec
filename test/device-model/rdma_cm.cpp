#include "rdma_cm.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string_view>

namespace device_model {

RdmaCmControls rdma_cm_controls;

namespace {

/// The values are those of the events that lead to each state.
enum class IdState : uint32_t { address_resolved = 0, route_resolved = 2, idle = 100 };

constexpr uint32_t model_id = 7;
std::atomic<int> cm_descriptor{-1};
IdState id_state = IdState::idle;

template <class T>
T load_command(const void* message) {
  T command;
  std::memcpy(&command, static_cast<const char*>(message) + sizeof(rdma_ucm_cmd_hdr),
              sizeof command);
  return command;
}

template <class Command, class Response>
bool respond(const void* message, const Response& response) {
  if (static_cast<const rdma_ucm_cmd_hdr*>(message)->out < sizeof response) return false;
  // NOLINTNEXTLINE(*-int-to-ptr)
  *reinterpret_cast<Response*>(load_command<Command>(message).response) = response;
  return true;
}

bool execute_command(const void* message) {
  switch (static_cast<const rdma_ucm_cmd_hdr*>(message)->cmd) {
    case RDMA_USER_CM_CMD_CREATE_ID:
      id_state = IdState::idle;
      return respond<rdma_ucm_create_id>(message, rdma_ucm_create_id_resp{model_id});
    case RDMA_USER_CM_CMD_RESOLVE_IP: {
      const auto command = load_command<rdma_ucm_resolve_ip>(message);
      id_state = IdState::address_resolved;
      // An IPv4 address lies where `sin6_flowinfo` does. The hosts are in 10.77.0.0/24.
      return command.id == model_id && command.dst_addr.sin6_family == AF_INET &&
             ntohl(command.dst_addr.sin6_flowinfo) >> 8 == 0x0a4d00;
    }
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
      if (id_state != IdState::address_resolved) return false;
      id_state = IdState::route_resolved;
      return load_command<rdma_ucm_resolve_route>(message).id == model_id;
    case RDMA_USER_CM_CMD_GET_EVENT: {
      rdma_ucm_event_resp event{};
      event.event = static_cast<uint32_t>(id_state);
      return respond<rdma_ucm_get_event>(message, event);
    }
    case RDMA_USER_CM_CMD_QUERY_ROUTE: {
      cm_descriptor = -1;
      rdma_ucm_query_route_resp route{};
      route.ib_route[0].traffic_class = rdma_cm_controls.default_roce_tos;
      route.ib_route[0].sl = rdma_cm_controls.service_level;
      return id_state == IdState::route_resolved && respond<rdma_ucm_query>(message, route);
    }
    default:
      return false;
  }
}

}  // namespace

// The labels avoid a clash with the inline definitions of _FORTIFY_SOURCE.
[[gnu::visibility("default")]] int open_file(const char* path, int flags, mode_t mode) asm("open");
[[gnu::visibility("default")]] ssize_t write_file(int descriptor, const void* data,
                                                  size_t size) asm("write");

int open_file(const char* path, int flags, mode_t mode) {
  if (std::string_view{path} != "/dev/infiniband/rdma_cm")
    return openat(AT_FDCWD, path, flags, mode);
  errno = ENOENT;
  // The eventfd is always readable, as if each event were ready at once.
  return cm_descriptor = rdma_cm_controls.default_roce_tos == 0 ? -1 : eventfd(1, EFD_CLOEXEC);
}

ssize_t write_file(int descriptor, const void* data, size_t size) {
  static const auto next = reinterpret_cast<decltype(&write_file)>(dlsym(RTLD_NEXT, "write"));
  if (descriptor < 0 || descriptor != cm_descriptor) return next(descriptor, data, size);
  if (execute_command(data)) return static_cast<ssize_t>(size);
  cm_descriptor = -1;
  errno = EINVAL;
  return -1;
}

}  // namespace device_model
