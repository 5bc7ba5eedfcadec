// The quality of service that a site has configured for RoCE.
#pragma once

#include <cstdint>

#include "device/port.h"

namespace dapple {

struct RoceQos {
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;  ///< The VLAN priority that the kernel maps `traffic_class` to.
};

/// What the kernel's rdma_cm gives a connection on the RoCE port `port`: the port's
/// `default_roce_tos`, or zeros if that cannot be read. Sends no packet.
RoceQos query_default_roce_qos(const Port& port);

}  // namespace dapple
