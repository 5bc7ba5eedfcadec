#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"

namespace dapple::soft {

/// Copies of records that cannot be executed yet, oldest first.
class RecordQueue {
 public:
  /// What the queue stores for each record beside its bytes.
  static constexpr size_t record_overhead = sizeof(uint32_t);

  [[nodiscard]] bool empty() const { return start_ == bytes_.size(); }
  [[nodiscard]] size_t get_byte_count() const { return bytes_.size() - start_; }
  /// Valid until the next `push`.
  [[nodiscard]] Bytes front() const {
    return Bytes{bytes_}.subspan(start_ + record_overhead, load<uint32_t>(&bytes_[start_]));
  }

  /// Throws std::bad_alloc, and then has the same contents as before.
  void push(Bytes record) {
    // Compacting only when half has been consumed moves each byte about once.
    if (start_ > bytes_.size() / 2) {
      bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<ptrdiff_t>(start_));
      start_ = 0;
    }
    const size_t end = bytes_.size();
    bytes_.resize(end + record_overhead + record.size());
    store(&bytes_[end], static_cast<uint32_t>(record.size()));
    copy_bytes(bytes_.data() + end + record_overhead, record.data(), record.size());
  }
  void pop() { start_ += record_overhead + front().size(); }

 private:
  std::vector<std::byte> bytes_;
  size_t start_ = 0;
};

}  // namespace dapple::soft
