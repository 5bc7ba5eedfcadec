#include "channel/soft/rud/ack_policy.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

TEST(AckRequestPolicy, RequestsFourAcksPerWindowOrWhenUrgent) {
  rud::AckRequestPolicy requests;
  int request_count = 0;
  for (int batch = 0; batch < 20; ++batch) {
    const bool request_ack = requests.should_request_ack(1000, 15'000, 20'000, false);
    requests.on_sent(1000, request_ack);
    request_count += request_ack ? 1 : 0;
    EXPECT_EQ(requests.get_peer_ack_delay() > rud::ack_delay, !request_ack);
  }
  EXPECT_EQ(request_count, 4);
  EXPECT_TRUE(requests.should_request_ack(1, 0, 20'000, true));
}

TEST(AckRequestPolicy, RequestsNoAckWhileUnderHalfOfTheWindowIsInFlight) {
  rud::AckRequestPolicy requests;
  for (int batch = 0; batch < 20; ++batch) {
    ASSERT_FALSE(requests.should_request_ack(6000, 3000, 20'000, false));
    requests.on_sent(6000, false);
  }
  EXPECT_TRUE(requests.should_request_ack(6000, 4000, 20'000, false));
}

TEST(DelayedAck, WaitsForItsFirstPacketsDeadlineUnlessOneIsUrgent) {
  rud::DelayedAck delayed_ack;
  EXPECT_FALSE(delayed_ack.needs_deadline());
  delayed_ack.on_packet(false);
  ASSERT_TRUE(delayed_ack.needs_deadline());
  delayed_ack.set_deadline(Time{1h});
  delayed_ack.on_packet(false);
  EXPECT_FALSE(delayed_ack.needs_deadline() || delayed_ack.is_urgent());
  EXPECT_EQ(delayed_ack.deadline(), Time{1h} + rud::ack_delay);
  delayed_ack.on_packet(true);
  EXPECT_TRUE(delayed_ack.is_urgent());
  delayed_ack.on_ack_sent();
  EXPECT_FALSE(delayed_ack.is_pending() || delayed_ack.is_urgent());
  EXPECT_EQ(delayed_ack.deadline(), never);
}

}  // namespace
}  // namespace dapple::unit
