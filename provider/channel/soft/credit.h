// Flow control. A message is a request that consumes a receive, and the peer gives one credit for
// each receive that it has posted. Credit can be in flight, and an SRQ gives none in advance, so a
// bounded number of bytes may be sent without it. The peer buffers those until it has a receive.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/invariant.h"
#include "channel/soft/record.h"
#include "resource/work.h"

namespace dapple::soft {

/// The bytes that one connection may send without credit. It covers the eager messages of MPI
/// stacks.
inline constexpr uint32_t max_uncredited_bytes_per_channel = 16 << 10;
/// The same towards an SRQ, where it bounds a stream. It fills 40 Gbit/s at a round trip of 50 us.
inline constexpr uint32_t max_uncredited_bytes_per_srq_channel = 256 << 10;
/// The same for all connections to one peer. Past it, each still sends one short record, which is
/// how it requests credit.
inline constexpr uint32_t max_uncredited_bytes_per_pipe = 4 * max_uncredited_bytes_per_srq_channel;
/// The bytes that are charged for a request in addition to its payload. Its headers are shorter.
inline constexpr uint32_t request_overhead_bytes = 64;

/// The maximum number of bytes that a correct peer can make a pipe buffer. Doubling allows for the
/// fragments' headers.
constexpr size_t get_max_unexpected_bytes(size_t channel_count) {
  return 2 * (max_uncredited_bytes_per_pipe + max_uncredited_bytes_per_channel +
              channel_count * min_fragment_size);
}

/// The credit of one connection's sender. The caller keeps `pipe_uncredited_bytes`, the sum over
/// all connections of the pipe.
class Credit {
 public:
  explicit Credit(uint32_t first_message) : next_message_{first_message}, limit_{first_message} {}

  /// Whether all messages that have begun have credit.
  [[nodiscard]] bool covers_begun_messages() const { return covers_record(false); }
  [[nodiscard]] bool covers_record(bool begins_message) const {
    return static_cast<int32_t>(limit_ - next_message_) >= (begins_message ? 1 : 0);
  }
  /// Zero means that the next record waits for credit.
  [[nodiscard]] size_t get_max_record_size(bool begins_message,
                                           size_t pipe_uncredited_bytes) const {
    if (covers_record(begins_message)) [[likely]] {
      return SIZE_MAX;
    }
    if (uncredited_bytes_ < max_uncredited_bytes_ &&
        pipe_uncredited_bytes < max_uncredited_bytes_per_pipe) {
      return max_uncredited_bytes_per_channel;
    }
    return uncredited_bytes_ == 0 ? min_fragment_size : 0;
  }

  /// The position of the first request that has been written without credit, if there is one.
  [[nodiscard]] std::optional<uint32_t> find_first_uncredited() const {
    return uncredited_bytes_ != 0 ? std::optional{first_uncredited_position_} : std::nullopt;
  }

  /// Counts a message that `covers_record` has allowed.
  void consume() { ++next_message_; }
  /// Counts a record of the request at `position`.
  void on_record(uint32_t position, Op op, bool is_first, uint32_t payload_size,
                 size_t& pipe_uncredited_bytes) {
    next_message_ += is_first && needs_receive(op) ? 1 : 0;
    if (covers_begun_messages()) [[likely]] {
      return;
    }
    if (uncredited_bytes_ == 0) first_uncredited_position_ = position;
    const uint32_t cost = payload_size + (is_first ? request_overhead_bytes : 0);
    uncredited_bytes_ += cost;
    pipe_uncredited_bytes += cost;
  }

  /// By how much the credit of an ACK exceeds what is known. ACKs can overtake each other.
  [[nodiscard]] int32_t get_gain(uint32_t credit) const {
    // Only 24 bits are sent.
    return static_cast<int32_t>((credit - limit_) << 8) >> 8;
  }
  /// Takes the credit of an ACK, before the requests that the ACK completes leave `requests`.
  void on_ack(uint32_t credit, WorkQueue& requests, size_t& pipe_uncredited_bytes) {
    const int32_t gain = get_gain(credit);
    if (gain <= 0) return;
    limit_ += gain;
    if (uncredited_bytes_ != 0) [[unlikely]] {
      release(covers_begun_messages() ? uncredited_bytes_ : skip_messages(gain, requests),
              pipe_uncredited_bytes);
    }
  }
  void on_peer_uses_srq() { max_uncredited_bytes_ = max_uncredited_bytes_per_srq_channel; }
  /// The channel sends no more, and the peer drops what it has buffered.
  void on_close(size_t& pipe_uncredited_bytes) {
    release(uncredited_bytes_, pipe_uncredited_bytes);
  }

 private:
  /// Advances past the oldest uncredited messages, each with the other requests behind it, and
  /// returns their cost.
  uint32_t skip_messages(int32_t message_count, WorkQueue& requests) {
    uint32_t cost = 0;
    for (; first_uncredited_position_ != requests.tail(); ++first_uncredited_position_) {
      const WorkRequest& work = requests.at(first_uncredited_position_);
      if (needs_receive(work.op) && --message_count < 0) break;
      cost += request_overhead_bytes + (fills_segments(work.op) ? 0 : work.length);
    }
    // The sum is wrong if the peer has claimed to execute a message without giving credit for it.
    return std::min(cost, uncredited_bytes_ - 1);
  }
  void release(uint32_t cost, size_t& pipe_uncredited_bytes) {
    DAPPLE_INVARIANT(cost <= uncredited_bytes_ && uncredited_bytes_ <= pipe_uncredited_bytes,
                     "a pipe counts all uncredited bytes");
    uncredited_bytes_ -= cost;
    pipe_uncredited_bytes -= cost;
  }

  uint32_t next_message_;
  uint32_t limit_;  ///< The number of the first message without credit.
  uint32_t uncredited_bytes_ = 0;
  uint32_t first_uncredited_position_ = 0;  ///< Valid while `uncredited_bytes_` is not 0.
  uint32_t max_uncredited_bytes_ = max_uncredited_bytes_per_channel;
};

}  // namespace dapple::soft
