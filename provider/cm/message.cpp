#include "cm/message.h"

#include <algorithm>

namespace dapple::cm {

const OpcodeCounters& get_opcode_counters(CmOpcode opcode) {
  static constexpr auto by_opcode = std::to_array<OpcodeCounters>({
      {DCNT_IA_CM_REQ_TX, DCNT_IA_CM_REQ_RX, DCNT_IA_CM_ERR_REQ_RETRY},
      {DCNT_IA_CM_REP_TX, DCNT_IA_CM_REP_RX, DCNT_IA_CM_ERR_REP_RETRY},
      {DCNT_IA_CM_USER_REJ_TX, DCNT_IA_CM_USER_REJ_RX},
      {DCNT_IA_CM_ERR_REJ_TX, DCNT_IA_CM_ERR_REJ_RX},
      {DCNT_IA_CM_RTU_TX, DCNT_IA_CM_RTU_RX},
      {DCNT_IA_CM_DREQ_TX, DCNT_IA_CM_DREQ_RX, DCNT_IA_CM_ERR_DREQ_RETRY},
      {DCNT_IA_CM_DREP_TX, DCNT_IA_CM_DREP_RX},
      {DCNT_IA_CM_MRA_TX, DCNT_IA_CM_MRA_RX},
  });
  return opcode >= CmOpcode::mra ? by_opcode.back() : by_opcode[static_cast<size_t>(opcode) - 1];
}

std::optional<ParsedMessage> parse(Bytes datagram, Fabric fabric) {
  // The oldest version that OFA's provider accepts.
  constexpr uint16_t min_ucm_version = 6;
  if (datagram.size() < sizeof(Message)) return {};
  ParsedMessage parsed{load<Message>(datagram.data()), {}};
  Message& message = parsed.message;
  const Bytes payload = datagram.subspan(sizeof message);
  const CmOpcode opcode = message.get_opcode();
  const bool is_ofa_opcode = opcode >= CmOpcode::req && opcode <= CmOpcode::drep;
  if (message.version < min_ucm_version || message.version > ucm_version) return {};
  if (!is_ofa_opcode && opcode != CmOpcode::mra && opcode != CmOpcode::challenge) return {};

  if (!message.is_from_dapple()) {
    // Only InfiniBand has OFA peers. They leave a stale size in messages without private data.
    if (fabric != Fabric::infiniband || !is_ofa_opcode ||
        payload.size() > max_private_data_size(fabric)) {
      return {};
    }
    message.dapple = {};
    message.signing = Signing::no_key;
    message.rank_plus_one = 0;
    parsed.private_data =
        payload.first(std::min<size_t>(message.private_data_size, payload.size()));
    return parsed;
  }
  if (message.dapple_version != wire_version) return parsed;

  if (message.signing > Signing::present) return {};
  const size_t trailer_size = message.signing == Signing::present ? sizeof(Trailer) : 0;
  if (message.private_data_size > max_private_data_size(fabric)) return {};
  if (payload.size() != message.private_data_size + trailer_size) return {};
  if (opcode == CmOpcode::req && (message.dapple.source_session == 0 || message.source_id == 0)) {
    return {};
  }
  parsed.private_data = payload.first(message.private_data_size);
  if (trailer_size != 0) {
    parsed.trailer = load<Trailer>(payload.last(trailer_size).data());
    parsed.signed_content = datagram.first(datagram.size() - sizeof(Signature));
  }
  return parsed;
}

Message make_message(CmOpcode opcode, Reason reason) {
  Message message{};
  message.version = ucm_version;
  message.opcode = static_cast<uint16_t>(opcode);
  message.dapple_version = wire_version;
  message.dapple.magic = Extension::expected_magic;
  message.dapple.reason = reason;
  return message;
}

Message make_response(const Message& request, CmOpcode opcode, Reason reason,
                      const TransportAddress& local_address) {
  Message response = make_message(opcode, reason);
  response.source_port = request.target_port;
  response.source_port_high = request.target_port_high;
  response.target_port = request.source_port;
  response.target_port_high = request.source_port_high;
  response.source_qpn = local_address.qpn;
  response.target_qpn = request.source_qpn;
  response.source_id = request.target_id;
  response.target_id = request.source_id;
  response.source = {0, local_address.lid,     request.target.qpn, local_address.ip, 0, 0,
                     0, request.source.qp_type};
  response.target = request.source;
  return response;
}

Offer parse_offer(const Message& message) {
  return {message.dapple.path_data, message.source.qpn,
          message.is_from_dapple() ? message.dapple.paths : Paths::of(Path::rc), message.mtu,
          message.reads_in};
}

ProcessIdentity parse_identity(const Message& message) {
  ProcessIdentity identity{message.dapple.host, message.dapple.pid};
  if (message.rank_plus_one != 0) identity.rank = message.rank_plus_one - 1;
  return identity;
}

void store_identity(const ProcessIdentity& identity, Message& message) {
  constexpr uint32_t rank_limit = (1 << 24) - 1;
  message.dapple.host = identity.host;
  message.dapple.pid = identity.pid;
  message.rank_plus_one = identity.rank.value_or(rank_limit) < rank_limit ? *identity.rank + 1 : 0;
}

}  // namespace dapple::cm
