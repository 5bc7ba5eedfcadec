#pragma once

#include <memory>
#include <vector>

#include "link/byte_stream.h"
#include "link/tcp_wire.h"

namespace dapple {

/// Carries datagrams in frames over a ByteStream. Every call needs the IA's lock, and none blocks.
class DatagramTunnel {
 public:
  /// `send` fails while this much is queued, as for a peer that has stopped reading.
  static constexpr size_t max_queued_bytes = 256 << 10;
  struct ReceiveBuffer {
    /// Has space for an incomplete frame and at least one more.
    std::vector<std::byte> bytes = std::vector<std::byte>(2 * max_tunnel_frame_size);
    std::vector<TunnelFrame> frames;  ///< They point into `bytes`.
  };

  /// `handler` is called when `transfer` may make progress.
  explicit DatagramTunnel(ByteStream::Handler& handler) : handler_{handler} {}

  /// Frames that were sent before this are queued, and now follow.
  void open(std::unique_ptr<ByteStream> stream);
  [[nodiscard]] bool is_open() const { return stream_ != nullptr; }

  /// Sends or queues one frame. Returns false if the queue is full, or memory is short.
  bool send(Bytes datagrams, size_t segment_size);
  bool send(TunnelControl control) { return send({}, std::to_underlying(control)); }
  /// Sends queued bytes, and sets `buffer.frames` to the complete frames that have arrived. Returns
  /// false if the tunnel has failed.
  bool transfer(ReceiveBuffer& buffer);
  /// Whether the tunnel has failed because of an invalid frame.
  [[nodiscard]] bool has_invalid_frame() const { return has_invalid_frame_; }

 private:
  void update_interest();

  ByteStream::Handler& handler_;
  std::unique_ptr<ByteStream> stream_;
  std::vector<std::byte> unsent_;
  std::vector<std::byte> incomplete_frame_;
  bool has_truncated_frame_ = false;  ///< There was no memory for the rest of a partly sent frame.
  bool has_invalid_frame_ = false;
};

}  // namespace dapple
