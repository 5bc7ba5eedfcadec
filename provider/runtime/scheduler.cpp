#include "runtime/scheduler.h"

#include "base/log.h"

namespace dapple {

void log_out_of_memory() { log::error("out of memory; traffic is dropped until some is free"); }

void Scheduler::schedule_timer(Timer& timer, Time due) {
  timer.cancel();
  timer.due = due;
  timers_.insert(timer);
  if (&*timers_.begin() == &timer && has_sleeper_ && deadline_task_ != nullptr)
    post_task(*deadline_task_);
}

void Scheduler::run_timers() {
  if (timers_.empty()) return;
  const Time current_time = now();
  while (next_deadline() <= current_time) {
    Timer& timer = *timers_.begin();
    timer.cancel();
    timer.run();
    run_pending_tasks();
  }
}

[[gnu::noinline]] void Scheduler::run_task_list() {
  while (!pending_tasks_.empty()) {
    Task& task = pending_tasks_.front();
    task.unlink();
    task.run();
  }
}

[[gnu::noinline]] void Scheduler::run_deferred_tasks() {
  pending_tasks_.splice(pending_tasks_.end(), deferred_tasks_);
  run_task_list();
}

}  // namespace dapple
