#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <new>
#include <unordered_set>

#include "base/clock.h"

namespace dapple::cm {

/// Records the hashes of ended handshakes, so that late duplicates start no new connection.
class TimeWait {
 public:
  /// About 4 MB, and more handshakes than end within any round trip.
  static constexpr size_t max_entry_count = 1 << 16;
  /// The same as in OFA's provider.
  static constexpr Duration linger = 60s;

  /// Drops `key` if memory is short.
  void add(uint64_t key, Time now) noexcept try {
    expire(now);
    if (entries_.size() == max_entry_count) evict_oldest();
    entries_.push_back({key, now + linger});
    keys_.insert(key);
  } catch (const std::bad_alloc&) {
    last_evicted_time_ = now;
  }
  [[nodiscard]] bool contains(uint64_t key) const { return keys_.contains(key); }
  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] Time next_expiry() const {
    return entries_.empty() ? never : entries_.front().expiry_time;
  }
  /// Every key that was added after this time is still present.
  [[nodiscard]] Time get_last_evicted_time() const { return last_evicted_time_; }

  void expire(Time now) {
    while (next_expiry() <= now) evict_oldest();
  }

 private:
  struct Entry {
    uint64_t key;
    Time expiry_time;
  };

  void evict_oldest() {
    last_evicted_time_ = std::max(last_evicted_time_, entries_.front().expiry_time - linger);
    keys_.erase(entries_.front().key);
    entries_.pop_front();
  }

  std::deque<Entry> entries_;
  std::unordered_set<uint64_t> keys_;
  Time last_evicted_time_{};
};

}  // namespace dapple::cm
