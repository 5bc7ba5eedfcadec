#pragma once

#include <cstdint>
#include <optional>

namespace dapple::soft {

/// Both ends of the rule for completion=buffered. A request that the pipe has copied completes
/// without an ACK, which saves a round trip and a datagram. Two kinds still need their ACK: one
/// with extents, whose memory may be read again after a TCP reset, and one without credit, which
/// may wait at the peer. So a completed request is executed before any later record of the pipe.
class BufferedCompletion {
 public:
  // ---- As the requester.

  void on_extent_written(uint32_t request) { last_extent_request_ = request; }
  /// Whether a request with extents has yet to be acknowledged, so that all later ones wait.
  [[nodiscard]] bool awaits_extent_ack(uint32_t executed) {
    if (last_extent_request_ && static_cast<int32_t>(executed - *last_extent_request_) > 0) {
      last_extent_request_.reset();
    }
    return last_extent_request_.has_value();
  }

  // ---- As the responder.

  void on_peer_uses_buffering() { does_peer_buffer_ = true; }
  void on_extent_received() { has_received_extent_ = true; }
  /// Whether the peer waits for the ACK of the requests that have just been executed. `is_partial`
  /// means that the next request has begun to arrive.
  [[nodiscard]] bool is_ack_awaited(bool has_uncredited_message, bool is_partial) {
    const bool had_extent = has_received_extent_;
    has_received_extent_ &= is_partial;
    return !does_peer_buffer_ || has_uncredited_message || had_extent;
  }

 private:
  std::optional<uint32_t> last_extent_request_;
  bool does_peer_buffer_ = false;
  bool has_received_extent_ = false;
};

}  // namespace dapple::soft
