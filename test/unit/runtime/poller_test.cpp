#include "runtime/poller.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

struct FakeSource final : PollSource {
  explicit FakeSource(uint32_t cost) : PollSource{cost} {}
  bool poll() override {
    ++poll_count;
    return has_traffic;
  }
  bool has_traffic = false;
  int poll_count = 0;
};

class PollerTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(poller.open());
    poller.add(ring);
  }
  void TearDown() override {
    while (oversubscription_detector.is_oversubscribed())
      oversubscription_detector.on_no_context_switch();
  }

  Lock::Lease lock = Lock::lease();
  Poller poller{*lock};
  FakeSource ring{1};
  FakeSource socket{20};
};

TEST_F(PollerTest, RequestsAYieldAfterEachEmptyPollOnAnOversubscribedCore) {
  for (int i = 0; i < 100; ++i) {
    oversubscription_detector.on_context_switch(5us, false);
    ring.has_traffic = i % 3 == 0;
    DeferredYield yield;
    poller.poll(&yield);
    EXPECT_EQ(yield.is_requested(), !ring.has_traffic);
    EXPECT_TRUE(poller.scheduler().is_core_shared());
  }
}

TEST_F(PollerTest, PollsAnIdleCostlySourceAtOnceWhenTrafficIsExpected) {
  poller.add(socket);
  poller.poll();
  const int initial_count = socket.poll_count;
  socket.expect_traffic();
  poller.poll();
  EXPECT_EQ(socket.poll_count, initial_count + 1);
}

TEST_F(PollerTest, EndsTheLeadersSleepWhenASourceIsAdded) {
  LockGuard guard{*lock};
  poller.set_leader(Poller::Leader::waiter);
  ASSERT_TRUE(poller.prepare_to_sleep());
  poller.add(socket);
  const Time deadline = Clock::now() + 20s;
  poller.sleep(guard, deadline);
  EXPECT_LT(Clock::now(), deadline);
}

}  // namespace
}  // namespace dapple::unit
