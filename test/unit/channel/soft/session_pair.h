// Two datagram sessions with one connection between them, in virtual time.
#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "channel/soft/rud/session.h"
#include "test/sim/stream_network.h"

namespace dapple::unit {

/// One end: a link that queues its packets, a session, and an endpoint whose consumer polls.
class SessionEnd final : public Link, private Channel::Observer {
 public:
  /// It grants access to all memory, as does `second_key`.
  static constexpr uint32_t key = 1;
  static constexpr uint32_t second_key = 2;

  SessionEnd(uint32_t id, uint32_t peer_id, const Time& now, sim::StreamNetwork& network,
             bool is_completion_buffered = false)
      : scheduler{&now},
        network_{network},
        context{*this, scheduler, counters, is_completion_buffered},
        session{context, {{}, id, peer_id, mtu_ = 1472}, nullptr} {
    scheduler.set_caller(Scheduler::Caller::polls);
    scheduler.set_has_sleeper(false);
    for (const uint32_t each : {key, second_key}) {
      EXPECT_TRUE(regions.add({0, UINT64_MAX, nullptr, each, each, UINT8_MAX}));
    }
    queues.requests = {64, max_segment_count};
    queues.receives = {64, max_segment_count};
    queues.request_events = queues.receive_events = &events_;
    channel = session.open_channel(queues, *this, {id, peer_id});
  }

  /// Posts `op` on the concatenation of `buffers`.
  void post(Op op, std::initializer_list<Buffer> buffers, const void* remote = nullptr,
            uint32_t used_key = key) {
    WorkQueue& queue = op == Op::receive ? queues.receives : queues.requests;
    WorkRequest& work = queue.next() = {};
    work.op = op;
    work.remote_key = used_key;
    work.remote_address = reinterpret_cast<uintptr_t>(remote);
    for (const Buffer buffer : buffers) {
      work.segments()[work.count++] = {reinterpret_cast<uintptr_t>(buffer.data()),
                                       static_cast<uint32_t>(buffer.size()), used_key};
      work.length += buffer.size();
    }
    queue.push();
    op == Op::receive ? channel->post_receive(work) : channel->post_request(work);
    scheduler.run_pending_tasks();
  }

  /// Returns how many packets have come from `peer`.
  size_t poll(SessionEnd& peer) {
    scheduler.begin_poll();
    const auto packets = std::exchange(peer.sent_packets, {});
    for (const auto& packet : packets) EXPECT_TRUE(session.receive(packet));
    scheduler.run_pending_tasks();
    scheduler.run_timers();
    return packets.size();
  }

  std::vector<Status> take_statuses() {
    std::vector<Status> statuses;
    for (DAT_EVENT event{}; !events_.empty();) {
      events_.pop(event, nullptr);
      statuses.push_back(event.event_data.dto_completion_event_data.status);
    }
    return statuses;
  }

  void send(const TransportAddress& /*to*/, Bytes packets, size_t size) override {
    for (size_t offset = 0; offset < packets.size(); offset += size) {
      const Bytes packet = packets.subspan(offset, std::min(size, packets.size() - offset));
      sent_packets.emplace_back(packet.begin(), packet.end());
    }
  }
  [[nodiscard]] uint32_t capacity(size_t /*size*/) const override { return 256; }
  std::unique_ptr<PendingStream> accept_stream(const StreamToken& token,
                                               OnStream on_stream) override {
    return network_.accept({scheduler, [] {}}, token, std::move(on_stream));
  }
  std::unique_ptr<PendingStream> connect_stream(const TransportAddress& /*peer*/,
                                                uint8_t /*rail_index*/, const StreamToken& token,
                                                OnStream on_stream) override {
    return network_.connect({scheduler, [] {}}, token, std::move(on_stream));
  }

  std::deque<std::vector<std::byte>> sent_packets;
  Scheduler scheduler;
  Counters counters;
  bool is_broken = false;
  bool is_peer_closed = false;

 private:
  struct Events final : EventQueue {
    Events() : EventQueue{64} {}
    virtual ~Events() = default;
    void on_event() override {}
    void on_overflow() override { ADD_FAILURE() << "the event queue has overflowed"; }
  };

  void on_peer_ready() override {}
  void on_drained() override {}
  void on_peer_closed() override { is_peer_closed = true; }
  void on_broken() override { is_broken = true; }

  sim::StreamNetwork& network_;
  Events events_;

 public:
  Regions regions;
  EndpointQueues queues{regions};
  rud::StreamContext context;
  rud::Session session;
  std::unique_ptr<Channel> channel;
};

class SessionPair : public testing::Test {
 protected:
  explicit SessionPair(bool is_completion_buffered = false)
      : client{1, 2, now, network, is_completion_buffered},
        server{2, 1, now, network, is_completion_buffered} {
    client.channel->announce_ready();
    server.channel->announce_ready();
    run_for(1ms);
  }

  void run_for(Duration span) {
    const Duration step = std::max<Duration>(span / 200, 10us);
    for (const Time end = now + span; now < end; now += step) {
      client.poll(server);
      server.poll(client);
    }
  }

  Time now{1h};
  sim::StreamNetwork network;
  SessionEnd client;
  SessionEnd server;
};

}  // namespace dapple::unit
