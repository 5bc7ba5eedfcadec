#pragma once

#include <algorithm>
#include <boost/container/static_vector.hpp>
#include <functional>

#include "base/clock.h"
#include "runtime/scheduler.h"

namespace dapple::shm {

/// The rings of one IA, in one direction, that may use their full size. When the set is full, a new
/// ring evicts the least recently used one, if that has been idle for `min_idle_time`.
class LargeRingSet {
 public:
  /// The number of peers of a rank in a three-dimensional halo exchange.
  static constexpr size_t capacity = 6;
  /// Faulting in a ring's pages takes about 0.3 ms, which is a few percent of this time.
  static constexpr Duration min_idle_time = 10ms;

  struct Entry {
    Callback on_evicted;
    /// Whether the ring has unread records, whose pages an eviction could not free.
    std::function<bool()> has_unread_records;
    /// The ring's owner sets this for each long message.
    bool is_used = false;
    Time last_use_time{};
  };

  [[nodiscard]] bool contains(const Entry& entry) const {
    return std::ranges::contains(entries_, &entry);
  }

  /// `entry` must not be in the set. Returns false if the set is full and no entry is idle.
  bool try_insert(Entry& entry, Time now) {
    if (entries_.size() == capacity) {
      // The data path does not read the clock, so each use gets its timestamp here.
      for (Entry* member : entries_) {
        if (std::exchange(member->is_used, false) || member->has_unread_records())
          member->last_use_time = now;
      }
      Entry& oldest = **std::ranges::min_element(entries_, {}, &Entry::last_use_time);
      if (now - oldest.last_use_time < min_idle_time) return false;
      remove(oldest);
      oldest.on_evicted();
    }
    entry.last_use_time = now;
    entries_.push_back(&entry);
    return true;
  }
  void remove(const Entry& entry) {
    entries_.erase(std::remove(entries_.begin(), entries_.end(), &entry), entries_.end());
  }

 private:
  boost::container::static_vector<Entry*, capacity> entries_;
};

}  // namespace dapple::shm
