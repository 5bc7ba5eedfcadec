// Payload that travels outside the records of a pipe, from registered memory to registered memory.
// An extent never contains the first or last bytes of a request, or the last of a reply. Records
// carry those, so they alone begin and complete work.
#pragma once

#include <sys/uio.h>

#include <boost/container/static_vector.hpp>
#include <cstdint>

#include "channel/soft/record.h"
#include "resource/queues.h"

namespace dapple::soft {

enum class PayloadKind : uint8_t { request, reply };

/// One sendmsg of this size keeps the caller for about 200 us.
inline constexpr uint32_t max_extent_size = 1 << 20;

/// The next bytes of a channel's request or reply in progress.
struct Extent {
  ChannelIds channel_ids;
  PayloadKind kind;
  /// For a reply, `lkey` is the remote key of the read.
  boost::container::static_vector<Segment, max_segment_count> segments;
  uint64_t target_address = 0;  ///< In the peer's memory, or 0 if it is not known.
};

/// A scatter list, with space for one buffer of the pipe's own.
using IoVectors = boost::container::static_vector<iovec, max_segment_count + 1>;

/// Why the memory of an extent cannot be read.
enum class SourceError : uint8_t { none, channel_closed, key_revoked };

/// A channel, as seen by a pipe that carries its extents.
class BulkChannel {
 public:
  /// The sender calls this before each access to `segment`.
  [[nodiscard]] virtual SourceError check_source(PayloadKind kind, const Segment& segment) = 0;

  /// Appends to `buffers` where the next `size` bytes of payload belong. They stay valid until the
  /// lock is released. If this returns false, the bytes are to be discarded.
  [[nodiscard]] virtual bool map_target(PayloadKind kind, uint32_t size, IoVectors& buffers) = 0;
  /// Says that the first `size` bytes of those buffers have been filled.
  virtual void on_payload_placed(PayloadKind kind, uint32_t size) = 0;
  /// Says that the sender could not read the rest of an extent.
  virtual void on_payload_cancelled(PayloadKind kind, SourceError error) = 0;

 protected:
  ~BulkChannel() = default;
};

/// Whether the key of `segment`, a part of an extent, still allows the endpoint to read it.
inline bool is_source_readable(EndpointQueues& queues, PayloadKind kind, const Segment& segment) {
  const uint8_t access =
      kind == PayloadKind::reply ? access_flag::remote_read : access_flag::local_read;
  return queues.check_remote_access(segment.lkey, segment.addr, segment.length, access) != nullptr;
}

/// Appends to `buffers` the memory of `size` bytes of `work`, from `offset` on.
inline void map_segments(const WorkRequest& work, uint32_t offset, uint32_t size,
                         IoVectors& buffers) {
  work.for_each_range(offset, size, [&](std::byte* memory, size_t /*done*/, size_t length) {
    buffers.push_back({memory, length});
  });
}

}  // namespace dapple::soft
