// What the software engine requires of a transport. Every call needs the IA's lock, and none blocks
// or throws.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include "base/bytes.h"
#include "channel/soft/bulk_payload.h"
#include "channel/soft/record.h"

namespace dapple::soft {

/// The inputs from which an Acknowledger decides whether a message ACK may be deferred.
struct AckPriority {
  uint32_t completed_count = 0;  ///< The requests that the peer can complete by it.
  bool is_peer_blocked = false;
};

/// What an Acknowledger has decided about a message ACK.
enum class AckRoute {
  delivered,        ///< The peer can see it already.
  record_now,       ///< A record must carry it before the present DAT call returns.
  record_deferred,  ///< The same, but the pipe's owner says when.
};

/// A channel, as seen by a pipe that delivers ACKs without records.
class AckListener {
 public:
  /// Returns whether the channel awaits a further ACK.
  virtual bool on_out_of_band_ack(MessageAck ack) = 0;

 protected:
  ~AckListener() = default;
};

/// Decides how and when the message ACKs of one channel travel when no record carries them.
template <class A, class P>
concept Acknowledger = std::constructible_from<A, P&, ChannelIds, AckListener&> &&
                       requires(A acknowledger, MessageAck ack, AckPriority priority) {
                         { acknowledger.send(ack, priority) } -> std::same_as<AckRoute>;
                         /// Says that the channel has written a request.
                         acknowledger.on_request_written();
                         /// Says that a request of the peer has carried a new ACK, and whether the
                         /// channel awaits a further one.
                         acknowledger.on_ack_in_request(true);
                         /// The peer's latest ACK, if it is available without waiting for a record.
                         /// The peer must have opened its channel.
                         { acknowledger.fetch() } -> std::same_as<std::optional<MessageAck>>;
                       };

/// A consumer's post, whose records have just been written.
struct PostInfo {
  Op op;
  size_t size;                 ///< Of its payload, or an upper bound for a short post.
  uint32_t outstanding_count;  ///< The requests in its endpoint's queue, itself included.
  uint32_t completed_total;    ///< The requests that all channels of the pipe have completed.
};

/// Carries records to one peer, in order and without loss. Its owner passes the records that come
/// from the peer to the Engine.
template <class P>
concept Pipe = Acknowledger<typename P::Acknowledger, P> &&
               requires(P pipe, size_t size, uintptr_t alignment_hint, size_t (*fill)(Buffer),
                        std::byte* to, const std::byte* from, PostInfo post) {
                 /// Calls `fill` once if there is free space, and sends as many bytes as it
                 /// returns; zero sends nothing. The buffer has `size` bytes, or fewer but at least
                 /// `min_fragment_size`. A copy is quickest if the buffer is aligned like
                 /// `alignment_hint`. Returns whether a record was sent.
                 { pipe.write(size, alignment_hint, fill) } -> std::same_as<bool>;
                 /// Like memcpy, for filling that buffer.
                 pipe.copy(to, from, size);
                 /// Lets the peer see all that has been written.
                 pipe.flush();
                 /// Flushes, now or by the next poll.
                 pipe.flush_post(post);
               };

/// A pipe that can also send payload straight from registered memory, in order with its records.
template <class P>
concept BulkPipe =
    Pipe<P> && requires(P pipe, size_t size, bool is_streaming, const Extent& extent) {
      /// Whether `size` bytes of payload should be written as extents at present.
      { pipe.prefers_extent(size, is_streaming) } -> std::same_as<bool>;
      /// Returns how many of its first bytes the pipe has taken, which is 0 if it is full. The
      /// memory is read later, through a BulkChannel's check.
      { pipe.write_extent(extent) } -> std::same_as<uint32_t>;
      /// Tries to read the memory of all extents now, and returns whether none is left.
      { pipe.flush_extents() } -> std::same_as<bool>;
      /// Whether a request completes once the pipe has a copy of it; see BufferedCompletion.
      { pipe.is_completion_buffered() } -> std::same_as<bool>;
    };

}  // namespace dapple::soft
