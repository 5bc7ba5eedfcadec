#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"
#include "link/link.h"

namespace dapple {

/// Estimates the total receive window that a UDP socket's buffer can store, as a truesize. It does
/// no I/O.
///
/// The kernel charges a GRO batch less than its datagrams' truesizes, which raises the estimate.
/// Some drivers charge 4 KiB for each datagram, which shows only as drops, and lowers it.
class ReceiveCapacity {
 public:
  /// The sk_buff and its shared info, on x86-64.
  static constexpr Truesize truesize{.per_datagram = 832, .per_byte = 1};
  /// The interval at which to call `recover` while `is_reduced`.
  static constexpr Duration recovery_interval = 1s;

  /// `buffer_size` is the value of SO_RCVBUF.
  explicit ReceiveCapacity(uint32_t buffer_size)
      // The kernel releases the memory of read datagrams a quarter of the buffer at a time.
      : max_size_{buffer_size / 4 * 3}, size_{max_size_} {}

  /// Without the GRO saving.
  [[nodiscard]] uint32_t get_base_size() const { return size_; }
  [[nodiscard]] uint32_t get_size() const {
    return uint64_t{size_} * nominal_truesize_ / charged_truesize_;
  }
  [[nodiscard]] bool is_reduced() const { return size_ < max_size_; }

  /// One read has returned `datagram_count` datagrams with a total of `size` bytes.
  void on_read(size_t size, uint32_t datagram_count) {
    if (charged_truesize_ > average_bytes) {
      charged_truesize_ /= 2;
      nominal_truesize_ /= 2;
    }
    charged_truesize_ += truesize(size);
    nominal_truesize_ += size + datagram_count * truesize.per_datagram;
  }

  /// The kernel has dropped datagrams because the buffer was full.
  void on_overflow(Time now) {
    if (now - reduction_time_ < min_reduction_interval) return;
    reduction_time_ = now;
    size_ = std::max(size_ / 4 * 3, max_size_ / 4);
  }
  void recover(Time now) {
    if (now - reduction_time_ < recovery_interval) return;
    size_ = std::min(size_ + max_size_ / 16, max_size_);
  }

 private:
  // The GRO saving is averaged over about this many bytes.
  static constexpr uint32_t average_bytes = 1 << 20;
  // Senders take up to one period of the ReceiveBudget to learn of a smaller window.
  static constexpr Duration min_reduction_interval = 20ms;

  uint32_t max_size_;
  uint32_t size_;
  uint32_t nominal_truesize_ = 1;
  uint32_t charged_truesize_ = 1;
  Time reduction_time_{};
};

}  // namespace dapple
