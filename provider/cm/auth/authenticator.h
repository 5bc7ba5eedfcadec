#pragma once

#include "cm/message.h"
#include "cm/services.h"

namespace dapple::cm {

/// Signs and sends every outgoing handshake message, and checks the wire version and the job key of
/// every incoming one.
///
/// A signature alone would allow a recorded request to be replayed. So a request must also carry a
/// cookie: a recent reading of the passive side's clock, plus a random offset for each IA.
class CmAuthenticator {
 public:
  /// Longer than any round trip, and much shorter than TimeWait::linger.
  static constexpr Duration cookie_lifetime = 10s;

  explicit CmAuthenticator(const Services& services);

  /// Sends a message, signed if the IA has a key. A signed request needs the peer's `cookie`. If
  /// that is 0, a cookie request is sent instead, without the private data.
  void send(const TransportAddress& to, Message message, Bytes private_data,
            uint64_t cookie = 0) const;
  /// Sends a stateless response to `request`.
  void respond(const TransportAddress& to, const Message& request, CmOpcode opcode,
               Reason reason) const;

  /// Returns nothing if the message is authentic or is a cookie request. Otherwise returns the
  /// mismatch, and sends a rejection if the sender expects a response.
  [[nodiscard]] std::optional<Mismatch> check(const TransportAddress& from,
                                              const ParsedMessage& parsed) const;
  /// Whether a request that has passed `check` may start a connection; if not, it needs a
  /// challenge. Duplicates of handshakes that ended by `last_evicted_time` are no longer detected,
  /// so the cookie must be newer than that.
  [[nodiscard]] bool has_valid_cookie(const ParsedMessage& request, Time last_evicted_time) const;

 private:
  [[nodiscard]] uint64_t make_cookie(Time time) const;
  [[nodiscard]] std::optional<Mismatch> find_mismatch(const TransportAddress& from,
                                                      const ParsedMessage& parsed) const;
  void transmit(const TransportAddress& to, Message message, Bytes private_data,
                uint64_t cookie) const;

  const Services& services_;
  uint64_t cookie_offset_;
};

}  // namespace dapple::cm
