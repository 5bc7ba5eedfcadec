#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/clock.h"

namespace dapple {

/// A reliable, ordered stream of bytes to and from one peer. Destroying it resets the connection
/// and discards what is still buffered. Every call needs the IA's lock, and none blocks.
class ByteStream {
 public:
  class Handler {
   public:
    /// Retries the transfers that had to wait, and returns whether any byte was transferred. The
    /// call may be spurious, and may destroy the stream.
    virtual bool on_stream_ready() = 0;

   protected:
    ~Handler() = default;
  };

  /// The transfers that wait for the stream.
  struct Interest {
    bool operator==(const Interest&) const = default;

    bool receive = false;
    bool send = false;
  };

  /// The sender's view of the network path.
  struct Stats {
    uint64_t retransmitted_bytes = 0;
    Duration round_trip{};
    Duration min_round_trip = Duration::max();  ///< Unknown before Linux 4.6.
    /// The time since the last acknowledgement, or zero if none is outstanding.
    Duration ack_wait_time{};
  };

  /// The bytes that `send` has taken, and the peer's host has not acknowledged.
  struct Backlog {
    uint64_t unacknowledged_size = 0;
    uint64_t unsent_size = 0;  ///< Of those.
  };

  virtual ~ByteStream() = default;

  /// Each returns the number of bytes transferred, which is 0 if the call would block, or nothing
  /// if the connection has ended. `send` copies, so `buffers` may change once it has returned.
  virtual std::optional<size_t> send(std::span<const iovec> buffers) = 0;
  virtual std::optional<size_t> receive(std::span<const iovec> buffers) = 0;

  /// Calls `handler` for as long as a transfer in `interest` can proceed, until the next call.
  virtual void set_interest(Interest interest, Handler& handler) = 0;

  [[nodiscard]] virtual Stats get_stats() const = 0;
  [[nodiscard]] virtual Backlog get_backlog() const = 0;
};

}  // namespace dapple
