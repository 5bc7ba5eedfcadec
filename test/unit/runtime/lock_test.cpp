#include "runtime/lock.h"

#include <gtest/gtest.h>
#include <seccomp.h>

#include <latch>
#include <thread>

#include "base/linux.h"

namespace dapple::unit {
namespace {

bool is_membarrier_allowed() {
  return syscall(SYS_membarrier, membarrier_register_private_expedited, 0, 0) == 0;
}

void acquire_until_biased(Lock& lock) {
  for (uint32_t i = 0; i <= tuning::bias_threshold_count; ++i) const LockGuard guard{lock};
}

bool provides_mutual_exclusion(Lock& lock) {
  constexpr int thread_count = 3;
  constexpr int burst_count = 40;
  constexpr int burst_length = 2000;
  int count = 0;
  const auto increment = [&] {
    for (int burst = 0; burst < burst_count; ++burst) {
      for (int i = 1; i <= burst_length; ++i) {
        const LockGuard guard{lock};
        const int previous_count = count;
        // The other threads then find an owner that has had time to get the bias.
        if (i == burst_length / 2) std::this_thread::sleep_for(50us);
        count = previous_count + 1;
      }
      std::this_thread::sleep_for(50us);
    }
  };
  std::vector<std::jthread> threads(thread_count);
  for (std::jthread& thread : threads) thread = std::jthread{increment};
  threads.clear();
  return count == thread_count * burst_count * burst_length;
}

TEST(Lock, ExcludesWhileItsBiasIsGrantedAndRevoked) {
  EXPECT_TRUE(provides_mutual_exclusion(*Lock::lease()));
}

TEST(Lock, BeginsQuantaAfterRepeatedCollisionsAndStillExcludes) {
  if (!is_membarrier_allowed()) GTEST_SKIP() << "without membarrier, there are no quanta";
  const Lock::Lease lock = Lock::lease();
  constexpr int increment_count = 50'000;
  std::atomic<uint32_t> acquisition_count = 0;
  std::atomic<bool> is_colliding = true;
  bool has_had_quantum = false;
  int count = 0;
  const auto run = [&] {
    // Each owner waits until the other thread blocks, so every acquisition but one collides.
    while (is_colliding) {
      LockGuard guard{*lock};
      const uint32_t own_number = ++acquisition_count;
      has_had_quantum |= lock->has_quantum();
      if (has_had_quantum || own_number > 2 * tuning::min_collision_count) is_colliding = false;
      while (is_colliding && !lock->has_waiter()) std::this_thread::sleep_for(10us);
      guard.unlock();
      while (is_colliding && acquisition_count == own_number) std::this_thread::sleep_for(10us);
    }
    for (int i = 0; i < increment_count; ++i) {
      const LockGuard guard{*lock};
      ++count;
    }
  };
  std::jthread other_thread{run};
  run();
  other_thread.join();
  EXPECT_TRUE(has_had_quantum);
  EXPECT_EQ(count, 2 * increment_count);
}

TEST(Lock, GrantsItsBiasToEachThreadUpToItsLimit) {
  if (!is_membarrier_allowed()) GTEST_SKIP() << "without membarrier, no thread gets the bias";
  // A recycled lock may have records of exited threads. So this runs in a new process.
  const auto count_biased_threads = [] {
    const Lock::Lease lock = Lock::lease();
    // All threads stay alive, so that none inherits the stack of another.
    std::latch may_exit{1};
    std::vector<std::jthread> threads;
    int biased_count = 0;
    for (size_t i = 0; i < Lock::max_biased_thread_count + 2; ++i) {
      std::latch is_done{1};
      threads.emplace_back([&] {
        acquire_until_biased(*lock);
        if (Lock::BiasRecord& record = lock->get_bias_record(); record.try_lock()) {
          ++biased_count;
          record.unlock();
        }
        is_done.count_down();
        may_exit.wait();
      });
      is_done.wait();
    }
    may_exit.count_down();
    return biased_count;
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(_exit(count_biased_threads()), testing::ExitedWithCode(Lock::max_biased_thread_count),
              "");
}

bool excludes_after_membarrier_is_denied() {
  const Lock::Lease lock = Lock::lease();
  acquire_until_biased(*lock);
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
  seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(membarrier), 0);
  if (seccomp_load(filter) != 0) return false;
  const Time start_time = Clock::now();
  std::thread{[&] { const LockGuard revokes_bias{*lock}; }}.join();
  return Clock::now() - start_time >= tuning::store_drain_time && provides_mutual_exclusion(*lock);
}

TEST(LockDeathTest, RevokesItsBiasSafelyOnceMembarrierIsDenied) {
  if (!is_membarrier_allowed()) GTEST_SKIP() << "membarrier is denied already";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(_exit(excludes_after_membarrier_is_denied() ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace dapple::unit
