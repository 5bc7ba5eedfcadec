#include "channel/soft/buffered_completion.h"

#include "test/unit/channel/soft/session_pair.h"

namespace dapple::unit {
namespace {

class BufferedCompletion : public SessionPair {
 protected:
  using Statuses = std::vector<Status>;

  BufferedCompletion() : SessionPair{/*is_completion_buffered=*/true} {}

  std::vector<std::byte> source = std::vector<std::byte>(200'000, std::byte{7});
  std::vector<std::byte> target = std::vector<std::byte>(source.size());
  const Buffer short_source = Buffer{source}.first(24);
};

TEST_F(BufferedCompletion, CompletesAWriteInsideThePostAndDeliversItsEarlierContents) {
  client.post(Op::write, {short_source}, target.data());
  EXPECT_EQ(client.take_statuses(), Statuses{DAT_DTO_SUCCESS});
  std::ranges::fill(source, std::byte{});
  client.sent_packets.clear();
  run_for(100ms);
  EXPECT_EQ(std::ranges::count(target, std::byte{7}), std::ssize(short_source));
}

TEST_F(BufferedCompletion, SendsNoMessageAckInASimultaneousExchange) {
  constexpr size_t round_count = 100;
  size_t packet_count = 0;
  for (size_t round = 0; round < round_count; ++round) {
    client.post(Op::write, {short_source}, target.data());
    server.post(Op::write, {short_source}, target.data());
    for (int poll = 0; poll < 3; ++poll) packet_count += client.poll(server) + server.poll(client);
    ASSERT_EQ(client.take_statuses().size() + server.take_statuses().size(), 2U);
  }
  EXPECT_LE(packet_count, 2 * round_count + 4);
}

TEST_F(BufferedCompletion, LeavesASendWithoutCreditPendingUntilItHasAReceive) {
  client.post(Op::write, {short_source}, target.data());
  client.post(Op::send, {short_source});
  client.post(Op::write, {short_source}, target.data());
  run_for(10ms);
  EXPECT_EQ(client.take_statuses().size(), 1U);
  server.post(Op::receive, {target});
  run_for(10ms);
  EXPECT_EQ(client.take_statuses().size(), 2U);
}

TEST_F(BufferedCompletion, WaitsForTheAckOfAPayloadOnTcp) {
  client.post(Op::write, {source}, target.data());
  run_for(10ms);
  ASSERT_EQ(client.take_statuses().size(), 1U);
  ASSERT_EQ(client.counters.tcp_connections, 1U);
  client.post(Op::write, {source}, target.data());
  client.post(Op::write, {short_source}, target.data());
  EXPECT_EQ(client.take_statuses(), Statuses{});
  run_for(10ms);
  EXPECT_EQ(client.take_statuses(), (Statuses{DAT_DTO_SUCCESS, DAT_DTO_SUCCESS}));
  EXPECT_GT(client.counters.tcp_bytes_sent, source.size() / 2);
}

TEST_F(BufferedCompletion, BreaksTheConnectionIfThePeerRejectsACompletedWrite) {
  server.regions.remove(SessionEnd::second_key);
  client.post(Op::write, {short_source}, target.data(), SessionEnd::second_key);
  run_for(10ms);
  EXPECT_TRUE(client.is_broken);
}

}  // namespace
}  // namespace dapple::unit
