#include "channel/ud/udp_datagrams.h"

#include <array>

namespace dapple::ud {
namespace {

struct RawHeader {
  PacketType type;
  boost::endian::little_uint24_t qpn;
};
static_assert(sizeof(RawHeader) == raw_header_size);

/// A global route header, which has the layout of an IPv6 header.
struct Grh {
  Be32 version_and_flow;
  Be16 length;
  uint8_t next_header;
  uint8_t hop_limit;
  Ip source;
  Ip target;
};
static_assert(sizeof(Grh) == grh_size);

}  // namespace

bool QpnDemultiplexer::deliver(const TransportAddress& from, Bytes datagram) {
  if (datagram.size() < sizeof(RawHeader)) return false;
  const Bytes payload = datagram.subspan(sizeof(RawHeader));
  if (payload.size() > max_udp_message_size) return false;
  const auto found = endpoints_.find(load<RawHeader>(datagram.data()).qpn);
  if (found == endpoints_.end()) {
    ++counters_.dropped_unknown_connection;
    return true;
  }

  EndpointQueues& queues = *found->second;
  if (queues.shared != nullptr) (void)queues.take_next_srq_buffer();
  if (queues.receives.empty()) {
    ++counters_.dropped_no_receive;
    return true;
  }
  WorkRequest& receive = queues.receives.front();
  const auto length = static_cast<uint32_t>(grh_size + payload.size());
  if (length > receive.length) {
    queues.fail_receive(DAT_DTO_ERR_LOCAL_LENGTH);
  } else if (!queues.validate_lkeys(receive)) {
    queues.fail_receive(DAT_DTO_ERR_LOCAL_PROTECTION);
  } else {
    constexpr uint8_t infiniband_transport = 0x1b;
    receive.scatter(0, bytes_of(Grh{6U << 28, static_cast<uint16_t>(payload.size()),
                                    infiniband_transport, 0, from.ip, link_.local_address().ip}));
    receive.scatter(grh_size, payload);
    queues.complete_receive({Op::datagram, length});
  }
  return true;
}

UdpDatagrams::UdpDatagrams(QpnDemultiplexer& demultiplexer, EndpointQueues& queues,
                           const AddressHandleTable& address_handles)
    : demultiplexer_{demultiplexer}, queues_{queues}, address_handles_{address_handles} {
  while (qpn_ == 0 || !demultiplexer.endpoints_.emplace(qpn_, &queues).second)
    qpn_ = demultiplexer.random_() >> 40;
}

int UdpDatagrams::post_request(WorkRequest& work) {
  std::array<std::byte, sizeof(RawHeader) + max_udp_message_size>
      datagram;  // NOLINT(*-member-init)
  store(datagram.data(), RawHeader{PacketType::raw, work.remote_key});
  work.gather(0, datagram.data() + sizeof(RawHeader), work.length);
  demultiplexer_.link_.send_single(*address_handles_.find(work.remote_address),
                                   Bytes{datagram}.first(sizeof(RawHeader) + work.length));
  queues_.complete_request(DAT_DTO_SUCCESS);
  return 0;
}

}  // namespace dapple::ud
