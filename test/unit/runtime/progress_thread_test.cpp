#include "runtime/progress_thread.h"

#include <gtest/gtest.h>

#include <thread>

namespace dapple::unit {
namespace {

class ProgressThreadTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(poller.open());
    ASSERT_TRUE(thread.start());
    // The thread is active and asleep once it has flushed.
    const Time deadline = Clock::now() + 20s;
    while (!poller.scheduler().is_flushed() && Clock::now() < deadline)
      std::this_thread::sleep_for(1ms);
    ASSERT_TRUE(poller.scheduler().is_flushed());
  }
  void on_flush() { has_flushed = true; }

  Lock::Lease lock = Lock::lease();
  Poller poller{*lock};
  FlushTimer flush_timer{Callback::to<&ProgressThreadTest::on_flush>(this)};
  std::atomic<bool> has_flushed = false;
  ProgressThread thread{*lock, poller};
};

TEST_F(ProgressThreadTest, ExitWaitsForWorkThatWasDeferredWhileTheThreadSlept) {
  {
    const LockGuard guard{*lock};
    poller.scheduler().schedule_flush(flush_timer, Clock::now() + 10ms);
    poller.scheduler().run_pending_tasks();
  }
  thread.flush_at_exit();
  EXPECT_TRUE(has_flushed);
}

TEST_F(ProgressThreadTest, ExitDoesNotWakeTheThreadOfAnIdleIa) {
  const uint32_t poll_count = poller.scheduler().poll_count();
  thread.flush_at_exit();
  std::this_thread::sleep_for(5ms);
  EXPECT_EQ(poller.scheduler().poll_count(), poll_count);
}

}  // namespace
}  // namespace dapple::unit
