// sodium_init is never called. It seeds libsodium's random numbers, which are not used here, and
// aborts the process if it cannot. SHA-256, SipHash and the comparison need no set-up.
#include "cm/auth/job_key.h"

#include <sodium.h>

#include <algorithm>

#include "base/invariant.h"

namespace dapple::cm {

static_assert(sizeof(Signature) == crypto_shorthash_siphashx24_BYTES);

JobKey::JobKey(Bytes secret) {
  static_assert(sizeof key_ == crypto_shorthash_siphashx24_KEYBYTES);
  std::array<uint8_t, crypto_hash_sha256_BYTES> digest{};
  crypto_hash_sha256(digest.data(), reinterpret_cast<const uint8_t*>(secret.data()), secret.size());
  std::copy_n(digest.begin(), key_.size(), key_.begin());
}

Signature JobKey::sign(Bytes content, const TransportAddress& sender) const {
  DAPPLE_INVARIANT(content.size() <= max_signed_size, "only short datagrams are signed");
  struct {
    Ip ip;
    Be32 qpn;
    Be16 lid;
    std::array<std::byte, max_signed_size> content;
  } input;  // NOLINT(*-member-init): only what is filled in is read.
  // A receiver does not always learn the GID of a sender that has a LID.
  input.ip = sender.lid != 0 ? Ip{} : sender.ip;
  input.qpn = sender.qpn;
  input.lid = sender.lid;
  std::ranges::copy(content, input.content.begin());
  Signature signature{};
  crypto_shorthash_siphashx24(signature.data(), reinterpret_cast<const uint8_t*>(&input),
                              sizeof input - max_signed_size + content.size(), key_.data());
  return signature;
}

bool JobKey::verify(Bytes content, const TransportAddress& sender,
                    const Signature& signature) const {
  return crypto_verify_16(sign(content, sender).data(), signature.data()) == 0;
}

const char* describe_mismatch(Mismatch mismatch) {
  switch (mismatch) {
    case Mismatch::older_peer:
      return "the peer runs an older Dapple, with another wire version; upgrade it";
    case Mismatch::newer_peer:
      return "the peer runs a newer Dapple, with another wire version; upgrade this one";
    case Mismatch::peer_has_no_key:
      return "this IA has a job key and the peer has none; give both the same `key_file`";
    case Mismatch::local_has_no_key:
      return "the peer has a job key and this IA has none; give both the same `key_file`";
    default:
      return "the peer has another job key, or its address is translated on the way; give both the "
             "same `key_file`, byte for byte (a copy with other line endings or no final newline "
             "is another key)";
  }
}

Mismatch classify_key_mismatch(const JobKey* local_key, bool peer_has_key) {
  if (local_key == nullptr) return Mismatch::local_has_no_key;
  return peer_has_key ? Mismatch::different_keys : Mismatch::peer_has_no_key;
}

}  // namespace dapple::cm
