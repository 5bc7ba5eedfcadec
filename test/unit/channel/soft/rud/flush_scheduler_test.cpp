#include "channel/soft/rud/flush_scheduler.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

class FlushScheduler : public testing::Test {
 public:
  void transmit() {
    ++transmit_count;
    flusher.on_transmitted();
  }

 protected:
  FlushScheduler() {
    scheduler.set_has_sleeper(false);
    set_polling(true);
  }

  void set_polling(bool is_polling) {
    scheduler.set_caller(is_polling ? Scheduler::Caller::polls : Scheduler::Caller::absent);
  }
  void poll() {
    scheduler.begin_poll();
    scheduler.run_pending_tasks();
    scheduler.run_timers();
  }
  /// Returns how many of the posts are deferred.
  int post(int count) {
    int deferred_count = 0;
    for (int index = 0; index < count; ++index) {
      flusher.on_request_written();
      deferred_count += flusher.defer_post(completed_total, false) ? 1 : 0;
    }
    return deferred_count;
  }
  bool defer_ack(uint32_t count = 1) {
    return flusher.defer_message_ack({.completed_count = count});
  }

  Time now{1h};
  Scheduler scheduler{&now};
  rud::FlushScheduler flusher{scheduler, Callback::to<&FlushScheduler::transmit>(this)};
  uint32_t completed_total = 0;
  int transmit_count = 0;
};

TEST_F(FlushScheduler, SendsARequestOrAResponseAtOnce) {
  for (int exchange = 0; exchange < 10; ++exchange, ++completed_total) {
    EXPECT_EQ(post(1), 0);
    poll();
  }
}

TEST_F(FlushScheduler, DefersARunOfPostsToTheNextPollOnly) {
  EXPECT_EQ(post(32), 30);
  flusher.on_record_received();
  poll();
  EXPECT_EQ(transmit_count, 1);
  completed_total += 32;
  EXPECT_EQ(post(32), 32);
}

TEST_F(FlushScheduler, DefersAnAckUntilAPollReceivesNothing) {
  flusher.on_record_received();
  EXPECT_TRUE(defer_ack());
  poll();
  EXPECT_EQ(transmit_count, 0);
  poll();
  EXPECT_EQ(transmit_count, 1);
}

TEST_F(FlushScheduler, NeverDefersAnAckThatThePeerDependsOn) {
  EXPECT_FALSE(defer_ack(rud::FlushScheduler::urgent_ack_count));
  EXPECT_FALSE(flusher.defer_message_ack({.is_peer_blocked = true}));
}

TEST_F(FlushScheduler, DefersALongWriteOnlyForAConsumerThatPolls) {
  EXPECT_TRUE(flusher.defer_post(0, /*is_long_write=*/true));
  EXPECT_EQ(post(1), 0);
  set_polling(false);
  EXPECT_FALSE(flusher.defer_post(0, /*is_long_write=*/true));
}

TEST_F(FlushScheduler, DefersOnlyAnAckForAConsumerThatPostsWithoutPolling) {
  set_polling(false);
  EXPECT_FALSE(defer_ack());
  EXPECT_EQ(post(32), 0);
  EXPECT_FALSE(flusher.defer_transport_ack());
  EXPECT_TRUE(defer_ack());
  EXPECT_FALSE(defer_ack()) << "it has not posted since the last ACK";
  now += rud::FlushScheduler::max_post_wait;
  poll();
  EXPECT_EQ(transmit_count, 1);
}

TEST_F(FlushScheduler, RarelyDefersAnAckIfNoPostFollows) {
  set_polling(false);
  int miss_count = 0;
  for (int iteration = 0; iteration < 1000; ++iteration) {
    post(1);
    miss_count += defer_ack() ? 1 : 0;
    now += 1ms;
    poll();
  }
  EXPECT_GT(miss_count, 0);
  EXPECT_LE(miss_count, 1 + 1000 / rud::FlushScheduler::miss_cost);
}

TEST_F(FlushScheduler, RarelyDefersForAConsumerThatPostsAndThenComputes) {
  int miss_count = 0;
  for (int iteration = 0; iteration < 1000; ++iteration) {
    miss_count += post(4) != 0 ? 1 : 0;
    scheduler.set_caller(Scheduler::Caller::has_left);
    poll();
    set_polling(true);
  }
  EXPECT_LE(miss_count, 1 + 2000 / rud::FlushScheduler::miss_cost);
  EXPECT_GT(post(1000), 700) << "a stream of posts restores the balance";
}

}  // namespace
}  // namespace dapple::unit
