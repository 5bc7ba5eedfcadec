// The job key: a secret that the processes of one job share. docs/security.md says what it stops.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "address/address.h"

namespace dapple::cm {

/// Proves that a datagram was made by a holder of the key.
using Signature = std::array<uint8_t, 16>;

/// Signs and checks datagrams. It does no I/O, and cannot fail.
class JobKey {
 public:
  /// The maximum size of a signed datagram: that of a handshake message, rounded up.
  static constexpr size_t max_signed_size = 384;

  explicit JobKey(Bytes secret);

  /// The signature also covers `sender`, so a copy from another address is of no use.
  [[nodiscard]] Signature sign(Bytes content, const TransportAddress& sender) const;
  [[nodiscard]] bool verify(Bytes content, const TransportAddress& sender,
                            const Signature& signature) const;

 private:
  std::array<uint8_t, 16> key_{};
};

/// Fails, with a remedy, unless the file contains a secret that only its owner can read.
Result<JobKey> read_key_file(const std::string& path);

/// Why two IAs reject each other's packets.
enum class Mismatch { older_peer, newer_peer, peer_has_no_key, local_has_no_key, different_keys };

/// The cause and the remedy, for the log.
const char* describe_mismatch(Mismatch mismatch);

/// The mismatch with a peer that has rejected our signature, or has sent none that is valid.
Mismatch classify_key_mismatch(const JobKey* local_key, bool peer_has_key);

}  // namespace dapple::cm
