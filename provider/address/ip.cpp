#include "address/ip.h"

#include <arpa/inet.h>

namespace dapple {

std::string Ip::to_string() const {
  std::array<char, INET6_ADDRSTRLEN> buffer{};
  inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes[is_v4() ? 12 : 0], buffer.data(), buffer.size());
  return buffer.data();
}

std::optional<Ip> Ip::parse(std::string_view text) {
  const std::string terminated{text};
  if (in_addr four{}; inet_pton(AF_INET, terminated.c_str(), &four) == 1) {
    return from_v4(ntohl(four.s_addr));
  }
  if (Ip six; inet_pton(AF_INET6, terminated.c_str(), six.bytes.data()) == 1) return six;
  return std::nullopt;
}

bool is_in_subnet(const Ip& ip, const Ip& network, unsigned prefix_length) {
  if (ip.is_v4() != network.is_v4()) return false;
  const unsigned bit_count = prefix_length + (ip.is_v4() ? 96 : 0);
  for (unsigned bit = 0; bit < bit_count; ++bit) {
    if (((ip.bytes.at(bit / 8) ^ network.bytes.at(bit / 8)) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

}  // namespace dapple
