#include "channel/soft/tcp/bulk_transport.h"

#include "base/random.h"
#include "test/unit/channel/soft/session_pair.h"

namespace dapple::unit {
namespace {

class BulkTransport : public SessionPair {
 protected:
  using Fault = sim::StreamNetwork::Fault;
  using Statuses = std::vector<Status>;
  static constexpr size_t size = 1'200'000;

  BulkTransport() {
    for (size_t offset = 0; offset < size; offset += sizeof(uint64_t)) {
      store(&source[offset], mix(1, offset));
    }
  }

  /// The first large payload opens the connection.
  void open_connection(SessionEnd& sender) {
    sender.post(Op::write, {Buffer{source}.first(100'000)}, target.data());
    run_for(2ms);
    ASSERT_EQ(sender.take_statuses(), Statuses{DAT_DTO_SUCCESS});
    std::ranges::fill(target, std::byte{});
  }
  void expect_write_arrives(Duration time) {
    std::ranges::fill(target, std::byte{});
    client.post(Op::write, {source}, target.data());
    run_for(time);
    EXPECT_EQ(client.take_statuses(), Statuses{DAT_DTO_SUCCESS});
    EXPECT_TRUE(target == source);
  }
  /// The send with this index, counted from now, gets `fault`.
  void inject(Fault fault, int send_index) {
    network.draw_fault = [=]() mutable { return send_index-- == 0 ? fault : Fault::none; };
  }

  std::vector<std::byte> source = std::vector<std::byte>(size);
  std::vector<std::byte> target = std::vector<std::byte>(size);
};

TEST_F(BulkTransport, CarriesSendsWritesAndReadsOfScatterListsWhicheverSideOpensIt) {
  open_connection(server);
  ASSERT_EQ(client.counters.tcp_connections, 1U);
  const auto split = [](Buffer buffer, size_t offset) {
    return std::pair{buffer.first(offset), buffer.subspan(offset)};
  };
  const auto [source_head, source_rest] = split(source, 70'001);
  const auto [target_head, target_rest] = split(target, 3);
  for (const Op op : {Op::send, Op::write, Op::read}) {
    std::ranges::fill(target, std::byte{});
    const uint64_t packet_bytes = client.session.stream().get_stats().bytes_sent +
                                  server.session.stream().get_stats().bytes_sent;
    if (op == Op::send) server.post(Op::receive, {target_head, target_rest});
    run_for(1ms);
    if (op == Op::read) {
      client.post(op, {target_head, target_rest}, source.data());
    } else {
      client.post(op, {source_head, source_rest}, target.data());
    }
    run_for(2ms);
    EXPECT_EQ(client.take_statuses(), Statuses{DAT_DTO_SUCCESS});
    EXPECT_TRUE(target == source);
    EXPECT_LT(client.session.stream().get_stats().bytes_sent +
                  server.session.stream().get_stats().bytes_sent,
              packet_bytes + 2000);
  }
  EXPECT_EQ(client.counters.tcp_bytes_sent, server.counters.tcp_bytes_received);
}

TEST_F(BulkTransport, PlacesNeitherTheLastWordNorALaterWriteBeforeThePayload) {
  open_connection(client);
  std::array<std::byte, 8> flag{};
  client.post(Op::write, {source}, target.data());
  client.post(Op::write, {Buffer{source}.first(8)}, flag.data());
  int poll_count = 0;
  for (; flag == decltype(flag){} && load<uint64_t>(&target[size - 8]) == 0; ++poll_count) {
    ASSERT_LT(poll_count, 1000);
    run_for(10us);
  }
  EXPECT_GT(poll_count, 2);
  EXPECT_TRUE(target == source);
}

TEST_F(BulkTransport, LosesNothingInAResetAndOpensAgainAfterADelay) {
  for (int send_index = 0; send_index < 4; ++send_index) {
    run_for(70s);
    open_connection(client);
    inject(Fault::reset, send_index);
    expect_write_arrives(5ms);
    expect_write_arrives(5ms);
    EXPECT_EQ(client.counters.tcp_connections, send_index + 1U);
    EXPECT_EQ(client.counters.tcp_resets, send_index + 1U);
  }
}

TEST_F(BulkTransport, FallsBackToDatagramsWhenTheConnectionStalls) {
  open_connection(client);
  inject(Fault::black_hole, 1);
  expect_write_arrives(150ms);
  EXPECT_EQ(client.counters.tcp_resets, 1U);
}

TEST_F(BulkTransport, DelaysNothingWhereNoConnectionCanBeMade) {
  network.draw_fault = [] { return Fault::black_hole; };
  for (int attempt = 0; attempt < 3; ++attempt) {
    expect_write_arrives(2ms);
    run_for(10s);
  }
  EXPECT_EQ(client.counters.tcp_connections, 0U);
}

TEST_F(BulkTransport, ClosesAnIdleConnectionAndOpensTheNextAtOnce) {
  open_connection(client);
  run_for(11s);
  EXPECT_EQ(client.scheduler.next_deadline(), never);
  open_connection(client);
  EXPECT_EQ(client.counters.tcp_connections, 2U);
  EXPECT_EQ(client.counters.tcp_resets, 0U);
}

TEST_F(BulkTransport, NeverReadsTheBufferOfADestroyedChannel) {
  open_connection(client);
  server.post(Op::receive, {target});
  run_for(1ms);
  client.post(Op::send, {source});
  client.channel->close(false);
  client.channel.reset();
  const std::vector<std::byte> original = source;
  std::ranges::fill(source, std::byte{0xee});
  run_for(5ms);
  EXPECT_TRUE(server.is_peer_closed);
  EXPECT_EQ(server.take_statuses(), Statuses{});
  const auto rest = std::ranges::mismatch(target, original).in1;
  EXPECT_TRUE(std::all_of(rest, target.end(), [](std::byte byte) { return byte == std::byte{}; }));
}

TEST_F(BulkTransport, FailsARequestInOrderWhenItsKeyIsRevokedDuringTheTransfer) {
  open_connection(client);
  client.post(Op::write, {Buffer{source}.first(100'000)}, target.data());
  client.post(Op::write, {Buffer{source}.first(1'000'000)}, target.data(), SessionEnd::second_key);
  client.regions.remove(SessionEnd::second_key);
  run_for(5ms);
  EXPECT_EQ(client.take_statuses(), (Statuses{DAT_DTO_SUCCESS, DAT_DTO_ERR_LOCAL_PROTECTION}));
  EXPECT_TRUE(client.is_broken);
}

TEST_F(BulkTransport, StopsWritingToATargetWhoseKeyIsRevoked) {
  open_connection(client);
  client.post(Op::write, {source}, target.data(), SessionEnd::second_key);
  run_for(20us);
  server.regions.remove(SessionEnd::second_key);
  const std::vector<std::byte> at_revocation = target;
  run_for(5ms);
  EXPECT_NE(at_revocation[1000], std::byte{});
  EXPECT_TRUE(target == at_revocation);
  EXPECT_EQ(client.take_statuses(), Statuses{DAT_DTO_ERR_REMOTE_ACCESS});
}

TEST_F(BulkTransport, FailsAReadWhoseSourceKeyIsRevokedDuringTheTransfer) {
  open_connection(client);
  client.post(Op::read, {Buffer{target}.first(1'000'000)}, source.data(), SessionEnd::second_key);
  run_for(20us);
  server.regions.remove(SessionEnd::second_key);
  run_for(5ms);
  EXPECT_NE(target[1000], std::byte{});
  EXPECT_EQ(client.take_statuses(), Statuses{DAT_DTO_ERR_REMOTE_ACCESS});
}

TEST_F(BulkTransport, BreaksItsChannelsOnAMalformedRecord) {
  open_connection(client);
  rud::Stream& stream = client.session.stream();
  store(stream.reserve(64).data(), tcp::PayloadRecord{.offset = UINT64_MAX - 8});
  stream.commit(64);
  stream.flush();
  run_for(1ms);
  EXPECT_EQ(server.counters.dropped_malformed, 1U);
  EXPECT_TRUE(server.is_broken && client.is_broken);
}

}  // namespace
}  // namespace dapple::unit
