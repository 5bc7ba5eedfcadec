#pragma once

#include <functional>

#include "cm/message.h"
#include "cm/services.h"

namespace dapple::cm {

/// Sends pings and responds to them, so that a peer can be tested without a connection.
class PingService {
 public:
  /// The minimum size of a ping, and the size of every pong.
  static constexpr size_t min_ping_size = 28;

  struct Pong {
    uint32_t token;
    uint32_t size;  ///< The size of the ping.
    Paths paths;    ///< The peer's data paths.
    std::optional<Mismatch> mismatch;
  };

  PingService(const Services& services, Paths local_paths)
      : services_{services}, local_paths_{local_paths} {}

  /// Sends `packet`, whose first `min_ping_size` bytes it overwrites.
  void send_ping(const TransportAddress& to, Buffer packet, uint32_t token) const;
  /// Processes a ping or a pong. Returns false if `datagram` is malformed.
  bool on_datagram(const TransportAddress& from, Bytes datagram) const;

  /// Set by the one caller that waits for pongs, while it waits.
  std::function<void(const Pong&)> on_pong;

 private:
  struct PingHeader;

  void sign(PingHeader& header) const;
  [[nodiscard]] std::optional<Mismatch> find_mismatch(const PingHeader& header,
                                                      const TransportAddress& from) const;

  const Services& services_;
  Paths local_paths_;
};

}  // namespace dapple::cm
