#include "channel/soft/rud/session.h"

#include "test/unit/channel/soft/session_pair.h"

namespace dapple::unit {
namespace {

TEST_F(SessionPair, TakesOnePacketForEachMessageOfAnExchange) {
  constexpr size_t message_count = 200;
  client.post(Op::receive, {});
  server.post(Op::receive, {});
  size_t packet_count = 0;
  SessionEnd* sender = &client;
  SessionEnd* receiver = &server;
  for (size_t index = 0; index < message_count; ++index, std::swap(sender, receiver)) {
    // Programs replace a receive while their response is in flight.
    sender->post(Op::send, {});
    if (index != 0) sender->post(Op::receive, {});
    packet_count += sender->poll(*receiver) + sender->poll(*receiver) + receiver->poll(*sender);
    ASSERT_TRUE(receiver->queues.receives.empty()) << index;
  }
  EXPECT_LE(packet_count, message_count + 2);
}

}  // namespace
}  // namespace dapple::unit
