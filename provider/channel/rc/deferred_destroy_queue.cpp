#include "channel/rc/deferred_destroy_queue.h"

#include <thread>

namespace dapple::rc {
namespace {

// A device reports a queue pair's last receive within about this time.
constexpr Duration destroy_retry_interval = 1ms;

}  // namespace

void DeferredDestroyQueue::defer(std::function<bool()> try_finish) {
  waiting_.push_back({calls_.next_number(), std::move(try_finish)});
  scheduler_.schedule_if_earlier(retry_timer_, Clock::now() + destroy_retry_interval);
}

void DeferredDestroyQueue::advance() {
  const CancelDisableGuard no_cancel;
  if (waiting_.empty()) return;
  // This comes first, so that a lack of memory below only delays the rest.
  scheduler_.schedule_if_earlier(retry_timer_, Clock::now() + destroy_retry_interval);
  while (!waiting_.empty() && calls_.all_finished_before(waiting_.front().after) &&
         waiting_.front().try_finish()) {
    waiting_.pop_front();
  }
}

void DeferredDestroyQueue::finish_all() {
  for (advance(); !waiting_.empty(); advance()) std::this_thread::sleep_for(destroy_retry_interval);
}

}  // namespace dapple::rc
