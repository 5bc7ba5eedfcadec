#pragma once

#include <cstdint>

namespace dapple {

enum class Fabric : uint8_t { udp = 1, infiniband, roce, efa };

}  // namespace dapple
