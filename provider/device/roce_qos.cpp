// configfs shows `default_roce_tos` only while a directory that root has created exists, and the
// value outlives that directory. So this resolves an rdma_cm route to the port's own address, and
// reads the path record (`cma_resolve_iboe_route`). It uses the kernel's interface directly, since
// librdmacm would keep a context of each device open until the process exits.
#include "device/roce_qos.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <format>
#include <optional>

#include "base/bytes.h"
#include "base/file.h"
#include "base/file_descriptor.h"
#include "base/strings.h"

namespace dapple {
namespace {

// A local address needs no ARP, so this only bounds the delay of the kernel's work queue.
constexpr int rdma_cm_timeout_ms = 1000;
// These are values of `enum rdma_cm_event_type`, which no header of the kernel exports.
constexpr uint32_t address_resolved_event = 0;
constexpr uint32_t route_resolved_event = 2;

template <class Command>
bool write_cm_command(const FileDescriptor& cm, uint32_t opcode, const Command& command,
                      uint16_t response_size = 0) {
  std::array<std::byte, sizeof(rdma_ucm_cmd_hdr) + sizeof command> message{};
  store(message.data(), rdma_ucm_cmd_hdr{opcode, sizeof command, response_size});
  store(message.data() + sizeof(rdma_ucm_cmd_hdr), command);
  return write(cm.get(), message.data(), message.size()) == std::ssize(message);
}

template <class Response>
std::optional<Response> call_cm(const FileDescriptor& cm, uint32_t opcode, auto command) {
  Response response{};
  command.response = reinterpret_cast<uintptr_t>(&response);
  if (!write_cm_command(cm, opcode, command, sizeof response)) return std::nullopt;
  return response;
}

bool wait_for_cm_event(const FileDescriptor& cm, uint32_t expected_event) {
  pollfd readable{cm.get(), POLLIN, 0};
  if (TEMP_FAILURE_RETRY(poll(&readable, 1, rdma_cm_timeout_ms)) != 1) return false;
  const auto response =
      call_cm<rdma_ucm_event_resp>(cm, RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{});
  return response && response->event == expected_event;
}

sockaddr_in6 make_cm_address(const Port& port) {
  sockaddr_in6 address{AF_INET6, 0, 0, load<in6_addr>(bytes_of(port.gid).data()),
                       port.gid.is_link_local() ? port.interface_index : 0};
  if (port.gid.is_v4()) {
    const sockaddr_in ipv4{AF_INET, 0, {address.sin6_addr.s6_addr32[3]}, {}};
    store(reinterpret_cast<std::byte*>(&address), ipv4);
  }
  return address;
}

std::optional<RoceQos> query_rdma_cm(const Port& port) {
  // Closing the file destroys the id.
  const FileDescriptor cm{open("/dev/infiniband/rdma_cm", O_RDWR | O_NONBLOCK | O_CLOEXEC)};
  if (!cm) return std::nullopt;
  // The kernel drops the events of an id whose `uid` is 0.
  const auto created = call_cm<rdma_ucm_create_id_resp>(
      cm, RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, 0, RDMA_PS_TCP, IBV_QPT_RC, {}});
  if (!created) return std::nullopt;
  const sockaddr_in6 address = make_cm_address(port);
  if (!write_cm_command(cm, RDMA_USER_CM_CMD_RESOLVE_IP,
                        rdma_ucm_resolve_ip{address, address, created->id, rdma_cm_timeout_ms}) ||
      !wait_for_cm_event(cm, address_resolved_event) ||
      !write_cm_command(cm, RDMA_USER_CM_CMD_RESOLVE_ROUTE,
                        rdma_ucm_resolve_route{created->id, rdma_cm_timeout_ms}) ||
      !wait_for_cm_event(cm, route_resolved_event)) {
    return std::nullopt;
  }
  const auto route = call_cm<rdma_ucm_query_route_resp>(cm, RDMA_USER_CM_CMD_QUERY_ROUTE,
                                                        rdma_ucm_query{0, created->id, 0});
  if (!route) return std::nullopt;
  return RoceQos{route->ib_route[0].traffic_class, route->ib_route[0].sl};
}

}  // namespace

RoceQos query_default_roce_qos(const Port& port) {
  if (const auto qos = query_rdma_cm(port)) return *qos;
  // Without rdma_ucm, or in a container that lacks its device file, configfs may still have it.
  const std::string text = read_file_text(std::format(
      "/sys/kernel/config/rdma_cm/{}/ports/{}/default_roce_tos", port.device, port.number));
  return {static_cast<uint8_t>(parse_integer(trim_whitespace(text)).value_or(0)), 0};
}

}  // namespace dapple
