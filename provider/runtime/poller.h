#pragma once

#include <sys/epoll.h>

#include <atomic>
#include <boost/container/static_vector.hpp>
#include <unordered_map>

#include "base/file_descriptor.h"
#include "runtime/lock.h"
#include "runtime/poll_backoff.h"
#include "runtime/poll_budget.h"
#include "runtime/scheduler.h"
#include "runtime/yield_policy.h"

namespace dapple {

class Poller;

/// Something that is polled for traffic: a link, the shared-memory rings, an RDMA device's CQs.
class PollSource {
 public:
  /// Does the pending work, and returns whether there was any. Never undoes `arm`.
  virtual bool poll() = 0;
  /// Makes the next traffic wake the poll leader. A poll follows, to close the race.
  virtual void arm() {}

  /// Ends the source's backoff, so that every poll includes it again.
  inline void expect_traffic();

 protected:
  /// `cost` is that of an empty poll, in empty polls of a ring. Above 1, an idle source backs off.
  explicit PollSource(uint32_t cost) : has_backoff_{cost > 1} {}
  ~PollSource() = default;

 private:
  friend class Poller;
  bool has_backoff_;
  bool has_traffic_ = false;  ///< Since the last slow path.
  PollBackoff backoff_;
  Poller* inactive_in_ = nullptr;  ///< Set while only the slow path polls this source.
};

/// Calls back while a descriptor is ready or hung up. It must be stopped before the descriptor is
/// closed.
class FdHandler {
 public:
  FdHandler(Poller& poller, Callback on_ready) : poller_{poller}, on_ready_{on_ready} {}
  FdHandler(const FdHandler&) = delete;
  FdHandler& operator=(const FdHandler&) = delete;
  ~FdHandler() { stop(); }

  /// `events` is a set of EPOLLIN and EPOLLOUT.
  Result<void> start(int fd, uint32_t events = EPOLLIN);
  void stop();

 private:
  friend class Poller;
  Poller& poller_;
  Callback on_ready_;
  int fd_ = -1;
};

/// An IA's event loop: its sources, descriptors and timers. Any thread that owns the IA's lock may
/// poll. At most one, the poll leader, sleeps on the descriptors.
class Poller {
 public:
  enum class Leader { none, waiter, progress_thread };
  struct SleepResult {
    bool has_ready_fds;
    bool is_interrupted;
    bool was_lock_held;  ///< By another thread, when the sleep ended.
  };

  explicit Poller(Lock& lock);
  Result<void> open();

  Scheduler& scheduler() { return scheduler_; }
  YieldPolicy& yield_policy() { return yield_policy_; }
  void add(PollSource& source);
  /// Sets the descriptor of the one source that is kept out of epoll, which slows each packet.
  void sleep_on(int fd, PollSource& source) {
    direct_fd_ = fd;
    direct_source_ = &source;
  }

  /// Polls the active sources once, and returns whether there was any work. A caller that polls in
  /// a loop passes `yield`, which is requested when that caller should yield its core.
  bool poll(DeferredYield* yield = nullptr) {
    return try_begin_fast_poll() ? poll_fast_path() : poll_slow_path(yield);
  }
  /// The two halves of `poll`, for a caller that is itself a fast path. If the first returns false,
  /// the slow path is due, and `poll` must be called instead of the second.
  bool try_begin_fast_poll() { return !budget_.consume(); }
  bool poll_fast_path() {
    scheduler_.begin_poll();
    const bool has_worked = try_poll(*polled_source_);
    if (has_worked) {
      // If the poll has activated a second source, this marks the group, which loses one sample.
      polled_source_->has_traffic_ = true;
      budget_.on_busy_poll();
    }
    scheduler_.run_pending_tasks();
    return has_worked;
  }

  // The rest is for Waiters and ProgressThread.

  /// Needs no lock.
  [[nodiscard]] Time get_last_poll_time() const {
    return last_slow_path_time_.load(std::memory_order_relaxed);
  }
  [[nodiscard]] Leader get_leader() const { return leader_; }
  void set_leader(Leader leader);
  /// Ends the leader's current or next sleep. Needs no lock.
  void wake_leader() const { raise_event(wake_event_); }

  /// Polls every source but `excluded`, whatever its backoff.
  bool poll_all_sources(const PollSource* excluded = nullptr);
  /// Runs the handlers of the ready descriptors, and returns whether there were any.
  bool dispatch_fds();
  /// The same, but only if their polling interval has passed.
  bool dispatch_fds_if_due(Time now, bool is_caller_idle) {
    return fd_backoff_.try_begin_poll(now, is_caller_idle) && dispatch_fds();
  }
  /// Makes the next poll run the slow path and dispatch the descriptors.
  void request_dispatch() {
    fd_backoff_ = {};
    budget_.expire();
  }

  /// For the leader: sends deferred work and arms the sources. Returns false if it found work, so
  /// that there may be more.
  [[nodiscard]] bool prepare_to_sleep();
  /// For the leader: releases `guard` until traffic, a timer, `wake_leader`, a signal or
  /// `deadline`.
  SleepResult sleep(LockGuard& guard, Time deadline);

  /// Stops deferring work, since the process is about to exit. Neither needs the lock.
  void begin_exit() { is_exiting_ = true; }
  [[nodiscard]] bool is_exiting() const { return is_exiting_; }

 private:
  friend class PollSource;
  friend class FdHandler;
  static constexpr size_t max_source_count = 4;

  /// Any number of sources, polled as one.
  struct SourceGroup final : PollSource {
    SourceGroup() : PollSource{1} {}
    bool poll() override;

    boost::container::static_vector<PollSource*, max_source_count> members;
  };

  static bool poll_source(PollSource& source) {
    if (!try_poll(source)) return false;
    source.has_traffic_ = true;
    return true;
  }
  static bool try_poll(PollSource& source) try {
    return source.poll();
  } catch (const std::bad_alloc&) {
    log_out_of_memory();
    return false;
  }

  void activate_source(PollSource& source);
  bool poll_slow_path(DeferredYield* yield);
  void update_active_sources(Time now);
  void arm_timer_fd();
  void on_timer_fd();

  Scheduler scheduler_;
  SourceGroup active_sources_;
  PollSource* polled_source_ = &active_sources_;  ///< That group, or its only member.
  PollBudget budget_;
  boost::container::static_vector<PollSource*, max_source_count> sources_;
  YieldPolicy yield_policy_;
  Time last_work_time_{};
  std::atomic<Time> last_slow_path_time_{};
  Lock& lock_;
  Leader leader_ = Leader::none;
  std::atomic<bool> is_exiting_ = false;

  int direct_fd_ = -1;
  PollSource* direct_source_ = nullptr;
  bool is_direct_fd_ready_ = false;
  FileDescriptor epoll_fd_;
  FileDescriptor timer_fd_;
  FileDescriptor wake_event_;
  PollBackoff fd_backoff_;  ///< Always at its maximum: descriptors carry only control traffic.
  std::unordered_map<int, FdHandler*> fd_handlers_;
  FdHandler timer_fd_handler_{*this, Callback::to<&Poller::on_timer_fd>(this)};
  Task arm_timer_fd_task_{Callback::to<&Poller::arm_timer_fd>(this)};
  Time timer_fd_deadline_ = never;
};

void PollSource::expect_traffic() {
  has_traffic_ = true;
  if (inactive_in_ != nullptr) inactive_in_->activate_source(*this);
}

}  // namespace dapple
