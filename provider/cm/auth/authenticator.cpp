#include "cm/auth/authenticator.h"

#include <algorithm>

namespace dapple::cm {

CmAuthenticator::CmAuthenticator(const Services& services)
    : services_{services}, cookie_offset_{services.key != nullptr ? services.random() : 0} {}

uint64_t CmAuthenticator::make_cookie(Time time) const {
  return cookie_offset_ + time.time_since_epoch() / 1us;
}

void CmAuthenticator::send(const TransportAddress& to, Message message, Bytes private_data,
                           uint64_t cookie) const {
  if (services_.key == nullptr) return transmit(to, message, private_data, 0);
  if (message.get_opcode() != CmOpcode::req) cookie = make_cookie(services_.scheduler.now());
  if (cookie != 0 || message.get_opcode() != CmOpcode::req) {
    message.signing = Signing::present;
    return transmit(to, message, private_data, cookie);
  }
  // The padding makes this message as long as the challenge, so that a forged one is not amplified.
  // Unlike a signed request, it can be parsed and rejected by OFA's provider.
  message.signing = Signing::withheld;
  transmit(to, message, std::array<std::byte, sizeof(Trailer)>{}, 0);
}

void CmAuthenticator::respond(const TransportAddress& to, const Message& request, CmOpcode opcode,
                              Reason reason) const {
  send(to, make_response(request, opcode, reason, services_.link.local_address()), {});
}

void CmAuthenticator::transmit(const TransportAddress& to, Message message, Bytes private_data,
                               uint64_t cookie) const {
  constexpr size_t max_message_size =
      sizeof(Message) + max_private_data_size(Fabric::udp) + sizeof(Trailer);
  static_assert(max_message_size <= JobKey::max_signed_size);
  std::array<std::byte, max_message_size>
      datagram;  // NOLINT(*-member-init): only `size` bytes are sent.
  size_t size = 0;
  const auto append = [&](Bytes bytes) {
    std::ranges::copy(bytes, datagram.begin() + size);
    size += bytes.size();
  };
  message.private_data_size = private_data.size();
  append(bytes_of(message));
  append(private_data);
  if (message.signing == Signing::present) {
    append(bytes_of(Be64{cookie}));
    append(
        bytes_of(services_.key->sign(Bytes{datagram}.first(size), services_.link.local_address())));
  }
  const OpcodeCounters& opcode_counters = get_opcode_counters(message.get_opcode());
  ++services_.counters.ia[opcode_counters.sent];
  if (message.retransmissions != 0 && opcode_counters.retransmitted)
    ++services_.counters.ia[*opcode_counters.retransmitted];
  services_.link.send_single(to, Bytes{datagram}.first(size));
}

std::optional<Mismatch> CmAuthenticator::check(const TransportAddress& from,
                                               const ParsedMessage& parsed) const {
  const auto mismatch = find_mismatch(from, parsed);
  const CmOpcode opcode = parsed.message.get_opcode();
  if (mismatch &&
      (opcode == CmOpcode::req || opcode == CmOpcode::rep || opcode == CmOpcode::challenge)) {
    // Every wire version knows the reason `no_common_path`.
    const Reason reason =
        *mismatch <= Mismatch::newer_peer ? Reason::no_common_path : Reason::wrong_key;
    Message rejection = make_response(parsed.message, CmOpcode::provider_rej, reason,
                                      services_.link.local_address());
    rejection.signing = services_.key != nullptr ? Signing::withheld : Signing::no_key;
    transmit(from, rejection, {}, 0);
  }
  return mismatch;
}

std::optional<Mismatch> CmAuthenticator::find_mismatch(const TransportAddress& from,
                                                       const ParsedMessage& parsed) const {
  const Message& message = parsed.message;
  if (message.is_from_dapple() && message.dapple_version != wire_version) {
    return find_version_mismatch(message.dapple_version);
  }
  const JobKey* key = services_.key;
  const bool peer_has_key = message.signing != Signing::no_key;
  if (key == nullptr && !peer_has_key) return {};
  if (key != nullptr && message.signing == Signing::present &&
      key->verify(parsed.signed_content, from, parsed.trailer.signature)) {
    return {};
  }
  const bool is_cookie_request = message.signing == Signing::withheld &&
                                 message.get_opcode() == CmOpcode::req &&
                                 parsed.private_data.size() == sizeof(Trailer);
  if (key != nullptr && is_cookie_request) return {};
  return classify_key_mismatch(key, peer_has_key);
}

bool CmAuthenticator::has_valid_cookie(const ParsedMessage& request, Time last_evicted_time) const {
  if (services_.key == nullptr) return true;
  if (request.message.signing != Signing::present) return false;
  const Time now = services_.scheduler.now();
  const uint64_t age = make_cookie(now) - request.trailer.cookie;
  return age < make_cookie(now) - make_cookie(std::max(last_evicted_time, now - cookie_lifetime));
}

}  // namespace dapple::cm
