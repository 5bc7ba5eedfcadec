#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <unordered_map>

#include "base/dat.h"

namespace dapple {

/// A protection zone, as the data paths see it.
struct Zone {
  ibv_pd* domain = nullptr;  ///< On a verbs IA.
};

/// One entry of a scatter list. It has the layout of DAT_LMR_TRIPLET too.
using Segment = ibv_sge;

namespace access_flag {
inline constexpr uint8_t local_read = DAT_MEM_PRIV_LOCAL_READ_FLAG;
inline constexpr uint8_t local_write = DAT_MEM_PRIV_LOCAL_WRITE_FLAG;
inline constexpr uint8_t remote_read = DAT_MEM_PRIV_REMOTE_READ_FLAG;
inline constexpr uint8_t remote_write = DAT_MEM_PRIV_REMOTE_WRITE_FLAG;
inline constexpr uint8_t atomic = DAT_IB_MEM_PRIV_REMOTE_ATOMIC;
inline constexpr uint8_t remote = remote_read | remote_write | atomic;
}  // namespace access_flag

/// An RMR, as the data paths see it.
class Window {
 public:
  /// The peer has revoked the key, with a send that invalidates.
  virtual void on_invalidated() = 0;

 protected:
  ~Window() = default;
};

/// The memory that a key grants access to: an LMR, or the part of one that an RMR is bound to.
struct Region {
  uint64_t address = 0;
  uint64_t length = 0;
  const Zone* zone = nullptr;
  uint32_t key = 0;
  uint32_t local_key = 0;  ///< The LMR's key.
  uint8_t access_flags = 0;
  const void* only_for = nullptr;  ///< The one endpoint that may use the key, if any.
  Window* window = nullptr;

  [[nodiscard]] bool contains_range(uint64_t start, uint64_t size) const {
    return start - address <= length && size <= length - (start - address);
  }
};

/// All the keys of one IA.
class Regions {
 public:
  [[nodiscard]] bool contains(uint32_t key) const { return by_key_.contains(key); }
  /// Returns false if the key is in use.
  [[nodiscard]] bool add(const Region& region);
  void remove(uint32_t key);

  const Region* find(uint32_t key) {
    const Region* cached = cache_[get_cache_slot(key)];
    return cached != nullptr && cached->key == key ? cached : find_uncached(key);
  }

  /// Changes whenever a key is revoked, and is never 0. A validation stays valid until it changes.
  [[nodiscard]] uint32_t generation() const { return generation_; }

 private:
  static size_t get_cache_slot(uint32_t key) { return static_cast<uint8_t>(key ^ key >> 8); }
  const Region* find_uncached(uint32_t key);

  uint32_t generation_ = 1;
  std::array<const Region*, 256> cache_{};
  std::unordered_map<uint32_t, Region> by_key_;
};

}  // namespace dapple
