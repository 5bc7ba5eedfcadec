#pragma once

#include <atomic>
#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <cstdint>
#include <new>
#include <utility>

#include "base/clock.h"
#include "base/scope_exit.h"

namespace dapple {

[[gnu::cold]] void log_out_of_memory();

/// A member function and its object, in two words.
class Callback {
 public:
  template <auto Method, class T>
  static Callback to(T* object) {
    return {[](void* self) { (static_cast<T*>(self)->*Method)(); }, object};
  }
  /// There is no caller to report an allocation failure to. A callback may throw std::bad_alloc
  /// only where it will be called again, or loses no more than a packet.
  void operator()() const {
    try {
      function_(object_);
    } catch (const std::bad_alloc&) {
      log_out_of_memory();
    }
  }

 private:
  Callback(void (*function)(void*), void* object) : function_{function}, object_{object} {}

  void (*function_)(void*);
  void* object_;
};

using AutoUnlink = boost::intrusive::link_mode<boost::intrusive::auto_unlink>;
using ListHook = boost::intrusive::list_base_hook<AutoUnlink>;

/// An intrusive list, whose elements unlink themselves when they are destroyed.
template <class T>
using List = boost::intrusive::list<T, boost::intrusive::constant_time_size<false>>;

struct Task : ListHook {
  explicit Task(Callback action) : run{action} {}
  Callback run;
};

struct Timer : boost::intrusive::set_base_hook<AutoUnlink> {
  explicit Timer(Callback action) : run{action} {}
  void cancel() { unlink(); }
  bool operator<(const Timer& other) const { return due < other.due; }

  Callback run;
  Time due{};
};

/// A timer that sends deferred work. A process waits for these before it exits.
class FlushTimer : public ListHook {
 public:
  explicit FlushTimer(Callback action) : action_{action} {}
  FlushTimer(const FlushTimer&) = delete;
  FlushTimer& operator=(const FlushTimer&) = delete;

  [[nodiscard]] bool is_set() const { return is_linked(); }
  void clear() {
    timer_.cancel();
    unlink();
  }

 private:
  friend class Scheduler;
  void expire() {
    unlink();
    action_();
  }

  Callback action_;
  Timer timer_{Callback::to<&FlushTimer::expire>(this)};
};

/// The clock, tasks and timers of an IA. It does no I/O, so that a simulation can drive it.
/// Every call needs the IA's lock. Tasks and timers belong to their users, and are cancelled when
/// they are destroyed.
class Scheduler {
 public:
  /// Reads the time from `simulated_time` if given, else from the system's clock.
  explicit Scheduler(const Time* simulated_time = nullptr) : fixed_time_{simulated_time} {}

  [[nodiscard]] Time now() const { return fixed_time_ != nullptr ? *fixed_time_ : Clock::now(); }
  /// Runs `body` on one reading of the clock, which costs as much as receiving a packet. `body`
  /// must not wait for time to pass.
  void run_with_cached_time(auto body) {
    const Time cached_time = now();
    const ScopeExit resume{
        [this, clock = std::exchange(fixed_time_, &cached_time)] { fixed_time_ = clock; }};
    body();
  }

  /// Runs a task before the current DAT call returns, once the stack has unwound.
  void post_task(Task& task) {
    task.unlink();
    pending_tasks_.push_back(task);
  }
  /// Runs a task at the start of the next poll, unless it is due sooner. If the caller makes none,
  /// the progress thread does once its sleep in standby ends.
  void defer_to_next_poll(Task& task) {
    if (task.is_linked()) return;
    deferred_tasks_.push_back(task);
    if (has_sleeper_) [[unlikely]] {
      set_flushed(false);
      schedule_if_earlier(wake_sleeper_, now() + 1ns);
    }
  }
  void schedule_timer(Timer& timer, Time due);
  /// Like `schedule_timer`, but keeps an earlier deadline.
  void schedule_if_earlier(Timer& timer, Time due) {
    if (!timer.is_linked() || due < timer.due) schedule_timer(timer, due);
  }
  /// Keeps the deadline of a timer that is already set.
  void schedule_flush(FlushTimer& timer, Time due) {
    if (timer.is_set()) return;
    set_flushed(false);
    flush_timers_.push_back(timer);
    schedule_timer(timer.timer_, due);
  }

  /// Counts polls, so that code can tell whether the caller polled between two moments. Any
  /// thread may read it.
  [[nodiscard]] uint32_t poll_count() const { return poll_count_.load(std::memory_order_relaxed); }
  /// Whether the caller has been polling, so that its next poll is likely to come at once.
  [[nodiscard]] bool is_caller_polling() const { return caller_ == Caller::polls; }
  /// Whether the core is oversubscribed, so that the next poll may follow a yield.
  [[nodiscard]] bool is_core_shared() const { return is_core_shared_; }
  /// True during the one poll that runs the tasks deferred for a caller that has stopped polling.
  [[nodiscard]] bool has_caller_stopped_polling() const { return caller_ == Caller::has_left; }

  // The rest is for the event loop that drives the scheduler.
  enum class Caller : uint8_t { polls, has_left, absent };
  void set_caller(Caller caller) { caller_ = caller; }
  void set_core_shared(bool is_shared) { is_core_shared_ = is_shared; }
  /// Whether no deferred work is known to exist. Deferring any clears it. Any thread may read it.
  [[nodiscard]] bool is_flushed() const { return is_flushed_; }
  void set_flushed(bool is_flushed) { is_flushed_.store(is_flushed, std::memory_order_release); }
  /// A sleeper runs timers, but makes no poll until something wakes it.
  void set_has_sleeper(bool has_sleeper) { has_sleeper_ = has_sleeper; }
  void begin_poll() {
    poll_count_.store(poll_count() + 1, std::memory_order_relaxed);
    if (deferred_tasks_.begin() != deferred_tasks_.end()) [[unlikely]] {
      run_deferred_tasks();
    }
  }
  void run_pending_tasks() {
    if (pending_tasks_.begin() != pending_tasks_.end()) [[unlikely]] {
      run_task_list();
    }
  }
  [[nodiscard]] bool has_pending_tasks() const {
    return !deferred_tasks_.empty() || !pending_tasks_.empty();
  }
  [[nodiscard]] bool has_flush_timers() const { return !flush_timers_.empty(); }
  [[nodiscard]] Time next_deadline() const {
    return timers_.empty() ? never : timers_.begin()->due;
  }
  void run_timers();
  /// Sets the task that is posted when a timer becomes the earliest while there is a sleeper.
  void set_deadline_task(Task& task) { deadline_task_ = &task; }

 private:
  void run_task_list();
  void run_deferred_tasks();

  List<Task> pending_tasks_;
  List<Task> deferred_tasks_;
  List<FlushTimer> flush_timers_;
  std::atomic<uint32_t> poll_count_ = 0;
  bool is_core_shared_ = false;
  std::atomic<bool> is_flushed_ = false;
  Caller caller_ = Caller::absent;
  bool has_sleeper_ = true;
  const Time* fixed_time_;
  Task* deadline_task_ = nullptr;
  Timer wake_sleeper_{Callback::to<&Scheduler::run_deferred_tasks>(this)};
  boost::intrusive::multiset<Timer, boost::intrusive::constant_time_size<false>> timers_;
};

}  // namespace dapple
