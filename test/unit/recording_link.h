#pragma once

#include <deque>
#include <vector>

#include "link/link.h"

namespace dapple::unit {

using Datagram = std::vector<std::byte>;

/// A link that stores what is sent, for the test to deliver.
class RecordingLink final : public Link {
 public:
  explicit RecordingLink(uint32_t port) {
    local_address_ = {Ip::from_v4(INADDR_LOOPBACK), port};
    mtu_ = 1472;
  }
  void send(const TransportAddress& /*to*/, Bytes datagram, size_t /*size*/) override {
    sent.emplace_back(datagram.begin(), datagram.end());
  }
  [[nodiscard]] uint32_t capacity(size_t /*size*/) const override { return 64; }

  std::deque<Datagram> sent;
};

}  // namespace dapple::unit
