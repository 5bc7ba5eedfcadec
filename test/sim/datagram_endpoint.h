#pragma once

#include "test/sim/endpoint.h"

namespace dapple::sim {

/// A raw UD endpoint, which checks that each message it receives is one that could have been sent.
class DatagramEndpoint final : private EventSink {
 public:
  explicit DatagramEndpoint(Host& host) : host_{host} {
    queues_.zone = &host.zone;
    queues_.requests = {1, 1};
    queues_.receives = {1, 2};
    queues_.receive_events = this;
    post_receive();
  }
  virtual ~DatagramEndpoint() = default;

  /// `size` is at most ud::max_udp_message_size.
  void send(const DatagramEndpoint& target, uint32_t size) {
    WorkRequest& work = fill_work_request(queues_.requests, Op::datagram, 0,
                                          get_random_bytes(size, size), 0, local_key);
    work.remote_key = target.channel_.qpn();
    work.remote_address = address_handles_.acquire_handle(target.host_.local_address());
    queues_.requests.push();
    channel_.post_request(work);
  }

  uint32_t received_count = 0;

 private:
  void post_receive() { receive_pool_.post(); }

  void on_completion(const DAT_EVENT& event) override {
    const DAT_DTO_COMPLETION_EVENT_DATA& completion = event.event_data.dto_completion_event_data;
    const auto buffer = receive_pool_.take(completion.user_cookie.as_64);
    const size_t size = completion.transfered_length - grh_size;
    host_.simulator.require(
        completion.status == DAT_DTO_SUCCESS &&
            std::ranges::equal(Bytes{&buffer[grh_size], size}, get_random_bytes(size, size)),
        "a raw UD message arrives intact");
    ++received_count;
    host_.call_after(0us, [this] { post_receive(); });
  }

  Host& host_;
  EndpointQueues queues_{host_.regions};
  ReceivePool receive_pool_{queues_.receives, grh_size + ud::max_udp_message_size};
  ud::AddressHandleTable address_handles_{[](const TransportAddress&) {}};
  ud::UdpDatagrams channel_{host_.qpn_demultiplexer, queues_, address_handles_};
};

}  // namespace dapple::sim
