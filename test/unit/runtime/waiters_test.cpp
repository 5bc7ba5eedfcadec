#include "runtime/waiters.h"

#include <gtest/gtest.h>

#include <thread>

namespace dapple::unit {
namespace {

/// Counts the times that a thread is about to sleep as the poll leader.
struct ArmCounter final : PollSource {
  ArmCounter() : PollSource{1} {}
  bool poll() override {
    // This lets the other waiter run, so that each sees the polls of the other.
    sched_yield();
    return false;
  }
  void arm() override { ++arm_count; }
  int arm_count = 0;
};

TEST(Waiters, OneOfSeveralAlwaysBecomesThePollLeader) {
  const Lock::Lease lock = Lock::lease();
  for (int round = 0; round < 20; ++round) {
    Poller poller{*lock};
    ProgressThread unstarted_thread{*lock, poller};
    Waiters waiters{poller, unstarted_thread, 2ms};
    ArmCounter source;
    ASSERT_TRUE(poller.open());
    poller.add(source);
    const auto wait = [&] {
      Waiter waiter;
      LockGuard guard{*lock, LockGuard::Bias::never};
      EXPECT_EQ(waiters.wait(guard, waiter, never), Waiters::Wake::closing);
    };
    const std::array threads{std::jthread{wait}, std::jthread{wait}};
    LockGuard guard{*lock};
    for (int i = 0; i < 10'000 && source.arm_count == 0; ++i) {
      guard.unlock();
      std::this_thread::sleep_for(1ms);
      guard.lock();
    }
    const int arm_count = source.arm_count;
    waiters.evict_all(guard);
    ASSERT_NE(arm_count, 0);
  }
}

TEST(Waiters, KeepsAWakeUpThatPrecedesTheWaitForOneWait) {
  const Lock::Lease lock = Lock::lease();
  Poller poller{*lock};
  ProgressThread unstarted_thread{*lock, poller};
  Waiters waiters{poller, unstarted_thread, 50us};
  ASSERT_TRUE(poller.open());
  Waiter waiter;
  LockGuard guard{*lock};
  waiters.wake(waiter);
  EXPECT_EQ(waiters.wait(guard, waiter, Clock::now() + 20s), Waiters::Wake::woken);
  EXPECT_EQ(waiters.wait(guard, waiter, Clock::now() + 1ms), Waiters::Wake::timeout);
}

}  // namespace
}  // namespace dapple::unit
