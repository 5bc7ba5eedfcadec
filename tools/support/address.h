// IA addresses, and the text form in which the dtest family exchanges them.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "base/dat.h"

namespace dapple::tool {

/// An IA address of either family. Under AF_INET6 the port is a LID and the flowinfo a QPN.
class Address {
 public:
  Address() = default;
  explicit Address(const sockaddr* address);
  Address(std::uint32_t qpn, std::uint16_t lid);

  [[nodiscard]] std::string to_string() const;
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage_); }

 private:
  friend struct PeerInfo;
  [[nodiscard]] sockaddr_in ipv4() const;

  sockaddr_in6 storage_{};
};

/// The record that OFA's tools exchange over TCP. Its wire format has no field for the GID.
struct PeerInfo {
  using Wire = std::array<char, 128>;

  Address address;
  std::string provider;

  [[nodiscard]] Wire encode() const;
  static PeerInfo decode(Wire wire);
};

}  // namespace dapple::tool
