#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <format>

#include "address/address.h"
#include "base/file_descriptor.h"
#include "base/linux.h"
#include "device/choice.h"
#include "device/rdma_device.h"
#include "tools/info/check.h"
#include "tools/info/child.h"

namespace dapple::info {
namespace {

void check_rdma_devices(std::vector<Finding>& findings) {
  auto host = scan_host();
  if (!host) return findings.push_back({Severity::error, {}, "network", host.error().message});
  for (RdmaDevice& device : host->rdma_devices) {
    open_rdma_device(device);
    if (device.open_error)
      findings.push_back({Severity::warning, {}, device.name, device.open_error->message});
    for (const DevicePort& port : device.ports) {
      const auto active = check_active(device.name, port);
      findings.push_back(
          {active ? Severity::ok : Severity::warning,
           {},
           device.name,
           active ? std::format("port {} is active", port.number) : active.error().message});
    }
  }
  const auto limit = get_locked_memory_limit();
  if (host->rdma_devices.empty()) {
    findings.push_back(
        {Severity::ok, {}, "locked memory", "none is needed without an RDMA device"});
  } else if (limit) {
    findings.push_back(
        {Severity::warning,
         {},
         "locked memory",
         "an RDMA device pins all registered memory, and " + format_locked_memory_advice(*limit)});
  } else {
    findings.push_back({Severity::ok, {}, "locked memory", "unlimited"});
  }
}

Finding check_socket_buffers() {
  constexpr int requested_bytes = 4 << 20;
  const int probe = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (probe < 0) {
    return {Severity::error,
            {},
            "socket buffers",
            "cannot open a UDP socket: " + get_errno_text(errno)};
  }
  int min_granted_bytes = requested_bytes;
  for (const int option : {SO_RCVBUF, SO_SNDBUF}) {
    int granted = 0;
    socklen_t size = sizeof granted;
    setsockopt(probe, SOL_SOCKET, option, &requested_bytes, sizeof requested_bytes);
    getsockopt(probe, SOL_SOCKET, option, &granted, &size);
    min_granted_bytes =
        std::min(min_granted_bytes, granted / 2);  // The kernel doubles what it grants.
  }
  close(probe);
  if (min_granted_bytes == requested_bytes)
    return {Severity::ok, {}, "socket buffers", "4096 KiB are granted"};
  return {Severity::warning,
          {},
          "socket buffers",
          std::format("only {} KiB are granted, which limits UDP bandwidth; run `sysctl -w "
                      "net.core.rmem_max={} net.core.wmem_max={}`",
                      min_granted_bytes >> 10, requested_bytes, requested_bytes)};
}

/// Dapple makes no cross-process copy, so a ban on that is harmless. It needs these calls instead.
Finding check_shared_memory() {
  const ChildResult outcome = run_in_child(10, [] {
    // On a kernel without memfd_create, the provider makes its files in /dev/shm.
    const bool has_file = syscall(SYS_memfd_create, "dapple", MFD_ALLOW_SEALING) >= 0 ||
                          (errno == ENOSYS && access("/dev/shm", W_OK) == 0);
    return has_file && socket(AF_UNIX, SOCK_STREAM, 0) >= 0 ? 0 : errno;
  });
  if (outcome.status == 0) {
    return {Severity::ok, {}, "shared memory", "allowed; it needs no cross-process copy"};
  }
  return {
      Severity::warning,
      {},
      "shared memory",
      std::format("denied ({}), so peers on this host use the link; admit memfd_create and Unix "
                  "sockets in the seccomp profile (before Linux 3.17, make /dev/shm writable), or "
                  "set shm=off",
                  outcome.termination_cause.empty() ? get_errno_text(outcome.status)
                                                    : outcome.termination_cause)};
}

}  // namespace

bool drops_own_udp(const Port& port, const Options& options) {
  // Delivery within a host is immediate, unless the kernel is very busy.
  constexpr int timeout_ms = 1000;
  const FileDescriptor probe{
      socket(port.ip.is_v4() ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  const PortRange range = options.ports.value_or(PortRange{0, 0});
  // Jobs take their ports from the top of the range.
  for (int number = range.low; number <= range.high; ++number) {
    sockaddr_in6 own_address = to_socket_address(port.ip, number, port.interface_index);
    auto* address = reinterpret_cast<sockaddr*>(&own_address);
    socklen_t size = sizeof own_address;
    if (bind(probe.get(), address, size) != 0 || getsockname(probe.get(), address, &size) != 0) {
      continue;
    }
    pollfd arrival{probe.get(), POLLIN, 0};
    return sendto(probe.get(), "?", 1, 0, address, size) < 0 || poll(&arrival, 1, timeout_ms) == 0;
  }
  return false;
}

std::vector<Finding> check_host() {
  std::vector<Finding> findings{check_socket_buffers(), check_shared_memory()};
  check_rdma_devices(findings);
  findings.push_back({Severity::note,
                      {},
                      "other hosts",
                      "not tested; run `dapple-info --listen 4000` here and `dapple-info --ping "
                      "HOST:4000` there"});
  return findings;
}

}  // namespace dapple::info
