#include "diagnostics/traffic.h"

#include <array>

namespace dapple {
namespace {

constexpr std::array traffic_fields{&Traffic::request_count,  &Traffic::receive_count,
                                    &Traffic::send_bytes,     &Traffic::write_bytes,
                                    &Traffic::read_bytes,     &Traffic::receive_bytes,
                                    &Traffic::immediate_bytes};

void add_to_path_counters(const Traffic& traffic, uint64_t& requests, uint64_t& bytes_sent,
                          uint64_t& receives, uint64_t& bytes_received) {
  requests += traffic.request_count;
  bytes_sent += traffic.get_bytes_sent();
  receives += traffic.receive_count;
  bytes_received += traffic.get_bytes_received();
}

}  // namespace

Traffic get_traffic(const Ep& ep) {
  const auto& n = ep.counters;
  return {.request_count = n[DCNT_EP_POST_SEND] + n[DCNT_EP_POST_SEND_UD] + n[DCNT_EP_POST_WRITE] +
                           n[DCNT_EP_POST_WRITE_IMM] + n[DCNT_EP_POST_READ] +
                           n[DCNT_EP_POST_CMP_SWAP] + n[DCNT_EP_POST_FETCH_ADD],
          .receive_count = n[DCNT_EP_RECV] + n[DCNT_EP_RECV_UD] + n[DCNT_EP_RECV_RDMA_IMM],
          .send_bytes = n[DCNT_EP_POST_SEND_DATA] + n[DCNT_EP_POST_SEND_UD_DATA],
          .write_bytes = n[DCNT_EP_POST_WRITE_DATA] + n[DCNT_EP_POST_WRITE_IMM_DATA],
          .read_bytes = n[DCNT_EP_POST_READ_DATA],
          .receive_bytes = n[DCNT_EP_RECV_DATA] + n[DCNT_EP_RECV_UD_DATA],
          .immediate_bytes = n[DCNT_EP_RECV_RDMA_IMM_DATA]};
}

Traffic collect_traffic(Ep& ep) {
  if (ep.connection() == nullptr && !ep.is_datagram()) return {};
  const Traffic current = get_traffic(ep);
  const Traffic previous = std::exchange(ep.snapshot().counted_traffic, current);
  Traffic increase;
  for (const auto field : traffic_fields) {
    increase.*field = get_increase(previous.*field, current.*field);
  }

  Counters& n = ep.ia().stack().counters();
  n.bytes_sent += increase.get_bytes_sent();
  n.bytes_received += increase.get_bytes_received();
  const Path path = ep.is_datagram() ? Path::none : ep.connection()->path();
  if (path == Path::shm) {
    add_to_path_counters(increase, n.shm_requests, n.shm_bytes_sent, n.shm_receives,
                         n.shm_bytes_received);
  } else if (path == Path::rc) {
    add_to_path_counters(increase, n.rc_requests, n.rc_bytes_sent, n.rc_receives,
                         n.rc_bytes_received);
  } else if (path != Path::none && ep.ia().stack().uses_verbs()) {
    add_to_path_counters(increase, n.rud_requests, n.rud_bytes_sent, n.rud_receives,
                         n.rud_bytes_received);
  } else if (path != Path::none) {
    add_to_path_counters(increase, n.udp_requests, n.udp_bytes_sent, n.udp_receives,
                         n.udp_bytes_received);
  }
  return increase;
}

void add_traffic(Traffic& total, const Traffic& increment) {
  for (const auto field : traffic_fields) total.*field += increment.*field;
}

std::optional<rud::StreamStats> get_stream_stats(const cm::Connection& connection) {
  const cm::Peer* peer = connection.peer();
  if (connection.path() != Path::rud || peer == nullptr || !peer->session) return std::nullopt;
  return peer->session->stream().get_stats();
}

}  // namespace dapple
