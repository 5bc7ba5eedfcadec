// Opens RDMA devices, and queries their ports and the locked-memory limit.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "device/host_inventory.h"

namespace dapple {

/// What the link of one IA pins: 640 datagram buffers of 4,160 bytes.
inline constexpr uint64_t min_locked_memory_bytes = uint64_t{640} * 4160;

/// Opens `device` and sets its `ports`, or sets its `open_error` and returns null.
DeviceContext open_rdma_device(RdmaDevice& device);

Result<DevicePort> query_device_port(ibv_context& context, uint8_t number);

std::vector<uint16_t> query_pkeys(ibv_context& context, uint8_t number);

/// How many bytes this process may lock; empty when nothing limits it.
std::optional<uint64_t> get_locked_memory_limit();

/// States a limit of `bytes`, and how to raise it.
std::string format_locked_memory_advice(uint64_t bytes);

}  // namespace dapple
