#include "runtime/scheduler.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

class SchedulerTest : public testing::Test {
 protected:
  /// Appends its letter to `run_log` when it runs.
  struct Job {
    void run() { run_log += letter; }
    std::string& run_log;
    char letter;
    Task task{Callback::to<&Job::run>(this)};
    Timer timer{Callback::to<&Job::run>(this)};
  };

  Time now{1h};
  Scheduler scheduler{&now};
  std::string run_log;
  Job a{run_log, 'a'};
  Job b{run_log, 'b'};
};

TEST_F(SchedulerTest, RunsEachTaskOnceAndInOrder) {
  for (Job* job : {&a, &a, &b}) scheduler.post_task(job->task);
  EXPECT_TRUE(scheduler.has_pending_tasks());
  scheduler.run_pending_tasks();
  EXPECT_EQ(run_log, "ab");
  EXPECT_FALSE(scheduler.has_pending_tasks());
}

TEST_F(SchedulerTest, DefersATaskToTheNextPollAndWakesASleeper) {
  scheduler.defer_to_next_poll(a.task);
  scheduler.run_pending_tasks();
  EXPECT_EQ(run_log, "");
  EXPECT_LE(scheduler.next_deadline(), now + 1us);
  scheduler.begin_poll();
  EXPECT_EQ(run_log, "a");
}

TEST_F(SchedulerTest, RunsTimersWhenTheyAreDue) {
  scheduler.schedule_timer(a.timer, now + 1ms);
  scheduler.schedule_timer(a.timer, now + 3ms);
  scheduler.schedule_if_earlier(b.timer, now + 2ms);
  scheduler.schedule_if_earlier(b.timer, now + 9ms);
  EXPECT_EQ(scheduler.next_deadline(), now + 2ms);
  for (const std::string_view expected : {"", "b", "ba"}) {
    now += 1ms;
    scheduler.run_timers();
    EXPECT_EQ(run_log, expected);
  }
  EXPECT_EQ(scheduler.next_deadline(), never);
}

TEST_F(SchedulerTest, CancelsDestroyedTasksAndTimers) {
  {
    Job temporary{run_log, 'x'};
    scheduler.post_task(temporary.task);
    scheduler.schedule_timer(temporary.timer, now);
  }
  EXPECT_FALSE(scheduler.has_pending_tasks());
  EXPECT_EQ(scheduler.next_deadline(), never);
}

TEST_F(SchedulerTest, PostsTheDeadlineTaskOnlyForTheEarliestTimer) {
  scheduler.set_deadline_task(b.task);
  scheduler.schedule_timer(a.timer, now + 1ms);
  scheduler.run_pending_tasks();
  scheduler.schedule_timer(b.timer, now + 2ms);
  scheduler.run_pending_tasks();
  EXPECT_EQ(run_log, "b");
}

TEST_F(SchedulerTest, ClearsAFlushTimerWhenItExpires) {
  FlushTimer timer{Callback::to<&Job::run>(&a)};
  scheduler.set_flushed(true);
  scheduler.schedule_flush(timer, now + 1ms);
  scheduler.schedule_flush(timer, now + 9ms);
  EXPECT_FALSE(scheduler.is_flushed());
  EXPECT_TRUE(scheduler.has_flush_timers());
  now += 1ms;
  scheduler.run_timers();
  EXPECT_EQ(run_log, "a");
  EXPECT_FALSE(timer.is_set() || scheduler.has_flush_timers());
}

}  // namespace
}  // namespace dapple::unit
