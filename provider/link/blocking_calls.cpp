#include "link/blocking_calls.h"

#include <sys/eventfd.h>

#include "runtime/thread.h"

namespace dapple {
namespace {

// A connection attempt to a dead host occupies one thread for a second. Only past this many per
// second does the resolution of a live host have to wait.
constexpr size_t max_thread_count = 64;
// A verbs call needs a few pages. The rest is a margin for drivers.
constexpr size_t thread_stack_size = 512 << 10;

}  // namespace

Result<void> BlockingCalls::submit(Priority priority, std::function<int()> call,
                                   std::function<void(int)> on_finished) {
  const CancelDisableGuard no_cancel;
  if (!finished_event_) {
    FileDescriptor event{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (!event) return make_system_error("an eventfd");
    if (auto result = fd_handler_.start(event.get()); !result) return result;
    finished_event_ = std::move(event);
  }
  std::list<Job> job{{next_number_, std::move(call), std::move(on_finished)}};

  const std::lock_guard guard{mutex_};
  if (running_ + waiting_.size() >= threads_.size() && threads_.size() < max_thread_count) {
    if (auto started = start_thread(); !started && threads_.empty()) return started;
  }
  unfinished_.insert(next_number_++);
  waiting_.splice(priority == Priority::high ? waiting_.begin() : waiting_.end(), job);
  work_or_stop_.notify_one();
  return {};
}

Result<void> BlockingCalls::start_thread() {
  threads_.reserve(max_thread_count);
  return dapple::start_thread<&BlockingCalls::run_worker>(this, thread_stack_size)
      .transform([this](pthread_t thread) { threads_.push_back(thread); });
}

void BlockingCalls::run_worker() {
  std::unique_lock guard{mutex_};
  for (;;) {
    work_or_stop_.wait(guard, [this] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    std::list<Job> current_job;
    current_job.splice(current_job.end(), waiting_, waiting_.begin());
    ++running_;
    guard.unlock();
    current_job.front().error = current_job.front().call();
    guard.lock();
    --running_;
    finished_.splice(finished_.end(), current_job);
    raise_event(finished_event_);
  }
}

void BlockingCalls::finish_calls() {
  const CancelDisableGuard no_cancel;
  // One at a time, and the event stays raised until none is left, since `on_finished` may throw.
  for (;;) {
    std::list<Job> current_job;
    {
      const std::lock_guard guard{mutex_};
      if (finished_.empty()) return clear_event(finished_event_);
      current_job.splice(current_job.end(), finished_, finished_.begin());
    }
    unfinished_.erase(current_job.front().number);
    current_job.front().on_finished(current_job.front().error);
  }
}

void BlockingCalls::stop() {
  const CancelDisableGuard no_cancel;
  {
    const std::lock_guard guard{mutex_};
    stopping_ = true;
  }
  work_or_stop_.notify_all();
  for (const pthread_t thread : threads_) pthread_join(thread, nullptr);
  threads_.clear();
  waiting_.clear();
  finished_.clear();
  unfinished_.clear();
}

}  // namespace dapple
