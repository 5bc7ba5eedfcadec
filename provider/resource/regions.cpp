#include "resource/regions.h"

namespace dapple {

bool Regions::add(const Region& region) { return by_key_.emplace(region.key, region).second; }

void Regions::remove(uint32_t key) {
  if (by_key_.erase(key) == 0) return;
  cache_[get_cache_slot(key)] = nullptr;
  if (++generation_ == 0) generation_ = 1;
}

[[gnu::noinline]] const Region* Regions::find_uncached(uint32_t key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  return cache_[get_cache_slot(key)] = &found->second;
}

}  // namespace dapple
