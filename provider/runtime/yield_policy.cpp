#include "runtime/yield_policy.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <utility>

namespace dapple {
namespace {

constinit std::atomic<const YieldPolicy*> yielding_policy = nullptr;
constinit std::atomic<uint32_t> idle_yield_count = 0;
constinit std::atomic<long> context_switch_count = 0;
constinit std::atomic<Time> post_yield_resume_time{};

/// A rank that is bound to one core is assumed to belong to a job that is spread over all cores.
size_t get_usable_core_count() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  return CPU_COUNT(&allowed) > 1 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
}

/// Whether the calling thread has been switched out since the last call.
bool has_switched_context() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return context_switch_count.exchange(usage.ru_nivcsw) != usage.ru_nivcsw;
}

Duration time_sched_yield() {
  const Time start_time = Clock::now();
  sched_yield();
  return Clock::now() - start_time;
}

void yield_to_progress_thread() {
  if (Clock::now() < post_yield_resume_time.load()) return;
  if (time_sched_yield() > tuning::max_poller_run_time)
    post_yield_resume_time = Clock::now() + tuning::post_yield_backoff;
}

}  // namespace

[[gnu::noinline]] void DeferredYield::yield_core() const {
  if (reason_ == Reason::progress_thread) return yield_to_progress_thread();
  yielding_policy.store(policy_, std::memory_order_relaxed);
  const bool is_sampled = ++idle_yield_count % tuning::yield_sample_count == 0;
  const Duration duration = time_sched_yield();
  yielding_policy.store(nullptr, std::memory_order_relaxed);

  OversubscriptionDetector& detector = oversubscription_detector;
  const bool is_long = duration > tuning::max_poller_run_time;
  if (duration <= tuning::min_context_switch_time) return detector.on_no_context_switch();
  // An interrupt or a slow system call lasts as long as a context switch, so the kernel's count
  // decides. On an oversubscribed core, reading it after each yield would delay the other ranks.
  if (detector.is_oversubscribed() && !is_long && !is_sampled) return;
  if (!has_switched_context()) return detector.on_no_context_switch();
  detector.on_context_switch(duration, is_long && local_peer_count_ >= get_usable_core_count());
}

bool YieldPolicy::is_caller_yielding() const { return yielding_policy == this; }

uint32_t YieldPolicy::get_yield_count() { return idle_yield_count; }

void YieldPolicy::on_idle(Duration idle_time, DeferredYield& yield) {
  if (!is_oversubscribed() && !has_spin_expired(idle_time)) return;
  yield.reason_ = DeferredYield::Reason::idle;
  yield.policy_ = this;
  yield.local_peer_count_ = local_peer_count_;
}

bool YieldPolicy::has_spin_expired(Duration idle_time) {
  const bool is_long_spin = detector_.is_beside_compute_bound() && remaining_short_spin_count_ == 0;
  if (idle_time < (is_long_spin ? tuning::long_spin_time : tuning::short_spin_time)) return false;
  // The first interval after a yield only receives what arrived during the yield.
  const bool has_received = std::exchange(busy_interval_count_, 0) > 1;
  // Pollers that all spin for long_spin_time classify each other as compute-bound. So after a long
  // spin that has received nothing, the next yields use short_spin_time.
  if (is_long_spin && !has_received) remaining_short_spin_count_ = tuning::yield_sample_count;
  if (!is_long_spin && remaining_short_spin_count_ != 0) --remaining_short_spin_count_;
  return true;
}

}  // namespace dapple
