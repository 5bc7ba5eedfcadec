#pragma once

#include <cstdint>
#include <random>

namespace dapple {

/// Makes ids and keys that stray or stale packets will not match. Its numbers can be predicted, so
/// they must not serve as secrets. Each IA has one, which is used under the IA's lock.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_{seed} {}

  uint64_t operator()() { return engine_(); }

  /// Draws an id. An id is also the sequence number of its owner's first packet or request.
  uint32_t id() { return next_id_ != 0 ? next_id_-- : static_cast<uint32_t>(engine_()); }
  /// Lets a simulation start its sequence numbers just below their wrap-around.
  void count_ids_down_from(uint32_t first) { next_id_ = first; }

  /// Draws a nonzero id that `table` does not contain.
  uint32_t draw_unused_id(const auto& table) {
    for (;;) {
      const uint32_t drawn = id();
      if (drawn != 0 && !table.contains(drawn)) return drawn;
    }
  }

 private:
  std::mt19937_64 engine_;
  uint32_t next_id_ = 0;
};

/// Hashes `value` with `seed`. Wire formats depend on it.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed ^ value) * 0x9e3779b97f4a7c15 + 1;
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return bits ^ bits >> 32;
}

}  // namespace dapple
