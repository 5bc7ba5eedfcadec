#include "diagnostics/wait_sampler.h"

#include "objects/evd.h"

namespace dapple {

void WaitSampler::sample_until(Time end_time) {
  end_time_ = std::max(end_time_, end_time);
  if (timer_.is_linked()) return;
  last_sample_time_ = Clock::now();
  ia_.progress().scheduler().schedule_timer(timer_, last_sample_time_);
}

void WaitSampler::take_sample() {
  // A prime number of milliseconds does not alias with a program's own round periods.
  constexpr Duration sample_interval = 7ms;
  // Bounds the cost of a sample. MPI libraries create fewer than ten EVDs.
  constexpr int max_evd_count = 256;

  uint64_t poll_count = 0;
  bool is_blocked = false;
  ObjectCursor cursor;
  ia_.start_walk(cursor, Evd::type);
  for (int i = 0; i < max_evd_count; ++i) {
    const auto* evd = static_cast<const Evd*>(cursor.next());
    if (evd == nullptr) break;
    if (!evd->takes(DAT_EVD_DTO_FLAG)) continue;
    poll_count += evd->get_call_count();
    is_blocked |= evd->is_awaited();
  }
  const bool has_polled = std::exchange(poll_count_, poll_count) != poll_count;

  const Time now = Clock::now();
  const Duration elapsed = now - std::exchange(last_sample_time_, now);
  sampled_time_ += elapsed;
  // A sample this late means that the process was stopped, which is not waiting.
  constexpr Duration max_sample_weight = 100ms;
  if (is_blocked || (has_polled && !ia_.progress().on_own_thread())) {
    wait_time_ += std::min(elapsed, max_sample_weight);
  }
  if (now < end_time_) ia_.progress().scheduler().schedule_timer(timer_, now + sample_interval);
  if (on_sample) (*on_sample)();
}

}  // namespace dapple
