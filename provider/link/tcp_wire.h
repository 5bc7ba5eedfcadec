// The formats on Dapple's TCP connections. docs/wire.md describes them. Nothing here does I/O.
#pragma once

#include <array>
#include <expected>
#include <optional>
#include <utility>

#include "base/bytes.h"
#include "link/link.h"

namespace dapple {

/// The first bytes that each end of a TCP connection sends.
struct TcpHello {
  enum class Kind : uint8_t {
    stream_request = 1,
    stream_reply,
    tunnel,  ///< Both ends send this, so a TCP simultaneous open needs no special case.
  };
  static constexpr std::array<uint8_t, 4> expected_magic{'D', 'P', 'L', 'T'};

  bool operator==(const TcpHello&) const = default;

  Kind kind;
  std::array<uint8_t, 3> reserved{};
  std::array<uint8_t, 4> magic = expected_magic;
  StreamToken token{};  ///< Zero for a tunnel.
};
static_assert(sizeof(TcpHello) == 24);

/// Returns nothing unless `bytes` is exactly one valid hello.
inline std::optional<TcpHello> parse_tcp_hello(Bytes bytes) {
  using enum TcpHello::Kind;
  if (bytes.size() != sizeof(TcpHello)) return {};
  const auto hello = load<TcpHello>(bytes.data());
  if (hello.kind < stream_request || hello.kind > tunnel) return {};
  const TcpHello expected{.kind = hello.kind,
                          .token = hello.kind == tunnel ? StreamToken{} : hello.token};
  return hello == expected ? std::optional{hello} : std::nullopt;
}

/// Precedes each batch of datagrams in a tunnel. A frame of size 0 is a TunnelControl.
struct TunnelFrameHeader {
  Le16 size;
  Le16 segment_size;  ///< The size of each datagram but the last, which may be shorter.
};
inline constexpr size_t max_tunnel_frame_size = sizeof(TunnelFrameHeader) + UINT16_MAX;

/// The `segment_size` of a frame without datagrams.
enum class TunnelControl : uint8_t {
  udp_probe_ack,
  echo_request,
  echo_reply,
  overloaded_echo_reply,  ///< The sender's UDP socket may have dropped a probe, or still have it
                          ///< queued.
};

struct TunnelFrame {
  Bytes datagrams;
  size_t segment_size;
};
enum class FrameError { incomplete, invalid };

/// Removes the first frame from `bytes` and returns it. After an error, `bytes` is unchanged.
inline std::expected<TunnelFrame, FrameError> take_tunnel_frame(Bytes& bytes) {
  if (bytes.size() < sizeof(TunnelFrameHeader)) return std::unexpected{FrameError::incomplete};
  const auto header = load<TunnelFrameHeader>(bytes.data());
  const size_t size = header.size;
  const size_t segment_size = header.segment_size;
  if (size == 0 ? segment_size > std::to_underlying(TunnelControl::overloaded_echo_reply)
                : segment_size > size || size > Link::max_batch_count * segment_size) {
    return std::unexpected{FrameError::invalid};
  }
  if (bytes.size() < sizeof header + size) return std::unexpected{FrameError::incomplete};
  const TunnelFrame frame{bytes.subspan(sizeof header, size), segment_size};
  bytes = bytes.subspan(sizeof header + size);
  return frame;
}

}  // namespace dapple
