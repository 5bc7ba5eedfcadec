#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dapple {

/// A GID or an IP address. IPv4 is kept in its IPv4-mapped form, as RoCE does.
struct Ip {
  std::array<uint8_t, 16> bytes{};

  /// Bytes 8 to 11 of an IPv4-mapped address.
  static constexpr auto v4_prefix =
      std::bit_cast<uint32_t>(std::array<uint8_t, 4>{0, 0, 0xff, 0xff});

  static constexpr Ip from_v4(uint32_t host_order) {
    const uint32_t network_order =
        std::endian::native == std::endian::big ? host_order : std::byteswap(host_order);
    return std::bit_cast<Ip>(std::array<uint32_t, 4>{0, 0, v4_prefix, network_order});
  }
  /// The last four bytes, in host order.
  [[nodiscard]] constexpr uint32_t v4() const {
    return uint32_t{bytes[12]} << 24 | uint32_t{bytes[13]} << 16 | uint32_t{bytes[14]} << 8 |
           bytes[15];
  }
  [[nodiscard]] constexpr bool is_v4() const {
    const auto words = std::bit_cast<std::array<uint32_t, 4>>(bytes);
    return (words[0] | words[1]) == 0 && words[2] == v4_prefix;
  }
  [[nodiscard]] constexpr bool empty() const { return *this == Ip{}; }
  [[nodiscard]] constexpr bool is_loopback() const {
    return is_v4() ? bytes[12] == 127
                   : *this == Ip{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
  }
  [[nodiscard]] constexpr bool is_link_local() const {
    return is_v4() ? v4() >> 16 == 0xa9fe : bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
  }
  [[nodiscard]] std::string to_string() const;
  /// Reads a numeric IPv4 or IPv6 address; never a name.
  static std::optional<Ip> parse(std::string_view text);

  constexpr bool operator==(const Ip&) const = default;
};

/// Whether the addresses are of one family, and agree in their first `prefix_length` bits. That is
/// at most 32 for IPv4, and 128 for IPv6.
bool is_in_subnet(const Ip& ip, const Ip& network, unsigned prefix_length);

}  // namespace dapple
