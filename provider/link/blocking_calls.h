#pragma once

#include <pthread.h>

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <set>
#include <vector>

#include "base/file_descriptor.h"
#include "runtime/progress.h"

namespace dapple {

/// Makes calls that may block on threads of their own, so that they never hold the IA's lock. On
/// RoCE, address resolution waits a second or more for ARP if the host is dead.
///
/// A thread starts only when all the others are busy, and none before the first call. Every member
/// but `stop` needs the IA's lock. A forked child never calls this class, since its handles are
/// invalid.
class BlockingCalls {
 public:
  /// A call for a peer that has just sent a packet precedes those that may be for dead hosts.
  enum class Priority { low, high };
  /// Calls are numbered in the order of their submission.
  using Number = uint64_t;

  explicit BlockingCalls(Progress& progress)
      : fd_handler_{progress, Callback::to<&BlockingCalls::finish_calls>(this)} {}
  BlockingCalls(const BlockingCalls&) = delete;
  BlockingCalls& operator=(const BlockingCalls&) = delete;
  ~BlockingCalls() { stop(); }

  /// Runs `call` on another thread, with no lock, and later `on_finished` under the IA's lock, with
  /// the errno that `call` has returned. Both are destroyed under the lock. `call` must not throw.
  Result<void> submit(Priority priority, std::function<int()> call,
                      std::function<void(int)> on_finished);

  /// The number that the next call will get.
  [[nodiscard]] Number next_number() const { return next_number_; }
  [[nodiscard]] bool all_finished_before(Number number) const {
    return unfinished_.empty() || *unfinished_.begin() >= number;
  }

  /// Waits for the calls that are running, and drops all others. No `on_finished` runs. It is for
  /// the close of the IA, when no other thread uses it.
  void stop();

 private:
  struct Job {
    Number number;
    std::function<int()> call;
    std::function<void(int)> on_finished;
    int error = 0;
  };

  Result<void> start_thread();
  void run_worker();
  void finish_calls();

  // These belong to the IA's lock.
  Number next_number_ = 0;
  std::set<Number> unfinished_;
  std::vector<pthread_t> threads_;
  FileDescriptor finished_event_;
  FdHandler fd_handler_;

  // These belong to the mutex. A job moves between the lists by splicing, which cannot fail.
  std::mutex mutex_;
  std::condition_variable work_or_stop_;
  std::list<Job> waiting_;
  std::list<Job> finished_;
  size_t running_ = 0;
  bool stopping_ = false;
};

}  // namespace dapple
