#include "cm/ping/ping_service.h"

#include "base/log.h"

namespace dapple::cm {

struct PingService::PingHeader {
  [[nodiscard]] Bytes signed_content() const {
    return bytes_of(*this).first(offsetof(PingHeader, signature));
  }

  PacketType type;
  Paths paths;
  Le16 size;
  Le32 token;
  // Release 1.0 sends only the fields above, or zeros for the rest, which reads as wire version 0.
  uint8_t version = wire_version;
  Signing signing = Signing::no_key;
  std::array<uint8_t, 2> reserved{};
  Signature signature{};
};

void PingService::sign(PingHeader& header) const {
  static_assert(sizeof(PingHeader) == min_ping_size);
  if (services_.key == nullptr) return;
  header.signing = Signing::present;
  header.signature = services_.key->sign(header.signed_content(), services_.link.local_address());
}

std::optional<Mismatch> PingService::find_mismatch(const PingHeader& header,
                                                   const TransportAddress& from) const {
  if (header.version != wire_version) return find_version_mismatch(header.version);
  const JobKey* key = services_.key;
  const bool peer_has_key = header.signing != Signing::no_key;
  if (key != nullptr ? key->verify(header.signed_content(), from, header.signature)
                     : !peer_has_key) {
    return {};
  }
  return classify_key_mismatch(key, peer_has_key);
}

void PingService::send_ping(const TransportAddress& to, Buffer packet, uint32_t token) const {
  PingHeader header{PacketType::ping, {}, static_cast<uint16_t>(packet.size()), token};
  sign(header);
  store(packet.data(), header);
  services_.link.send_single(to, packet);
}

bool PingService::on_datagram(const TransportAddress& from, Bytes datagram) const {
  if (datagram.size() < offsetof(PingHeader, version)) return false;
  std::array<std::byte, sizeof(PingHeader)> padded_header{};
  std::ranges::copy(datagram.first(std::min(datagram.size(), padded_header.size())),
                    padded_header.begin());
  const auto header = load<PingHeader>(padded_header.data());
  const auto mismatch = find_mismatch(header, from);
  if (header.type == PacketType::pong) {
    if (on_pong) on_pong({header.token, header.size, header.paths, mismatch});
    return true;
  }
  if (header.size != datagram.size()) return false;
  if (mismatch)
    log::warn("rejecting a ping from {}: {}", from.describe(services_.link.fabric()),
              describe_mismatch(*mismatch));
  // A pong must not be longer than its ping, which would amplify forged traffic.
  if (datagram.size() < sizeof header) return mismatch.has_value();

  PingHeader pong{PacketType::pong, mismatch ? Paths{} : local_paths_, header.size, header.token};
  if (!mismatch) {
    sign(pong);
  } else if (services_.key != nullptr) {
    pong.signing = Signing::withheld;
  }
  services_.link.send_single(from, bytes_of(pong));
  return true;
}

}  // namespace dapple::cm
