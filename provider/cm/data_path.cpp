#include "cm/data_path.h"

#include <algorithm>

namespace dapple::cm {

DataPaths::DataPaths(std::vector<DataPath*> preferred_paths, DataPath& fallback_path)
    : paths_{std::move(preferred_paths)} {
  paths_.push_back(&fallback_path);
  for (const DataPath* path : paths_) path->fill_default_offer(default_offer_);
}

Paths DataPaths::all() const {
  Paths all{};
  for (const DataPath* path : paths_) all.add(path->traits.id);
  return all;
}

Result<void> DataPaths::prepare(const DataPath::LocalEnd& local) const {
  for (DataPath* path : paths_) {
    if (auto prepared = path->prepare(local); !prepared) return prepared;
  }
  return {};
}

void DataPaths::attach_peer(Peer& peer) const {
  for (DataPath* path : paths_) path->attach_peer(peer);
}

void DataPaths::make_offer(const DataPath::LocalEnd& local, Peer& peer) const {
  local.offer.paths = {};
  for (DataPath* path : paths_) {
    if (path->add_to_offer(local, peer)) local.offer.paths.add(path->traits.id);
  }
}

DataPath* DataPaths::choose(const EndpointQueues& queues, const Offer& request) const {
  DataPath* best = nullptr;
  auto best_suitability = DataPath::Suitability::impossible;
  for (DataPath* path : paths_) {
    if (!request.paths.has(path->traits.id)) continue;
    if (const DataPath::Suitability suitability = path->get_suitability(queues, request);
        suitability > best_suitability) {
      best = path;
      best_suitability = suitability;
    }
  }
  return best;
}

DataPath* DataPaths::find_chosen(Paths reply, Paths offered) const {
  const auto found = std::ranges::find_if(paths_, [&](const DataPath* path) {
    return reply == Paths::of(path->traits.id) && offered.has(path->traits.id);
  });
  return found != paths_.end() ? *found : nullptr;
}

DataPath* DataPaths::find_fastest(const TransportAddress& peer_address, Paths remote_paths) const {
  const auto found = std::ranges::find_if(paths_, [&](DataPath* path) {
    return remote_paths.has(path->traits.id) && path->can_reach(peer_address);
  });
  return found != paths_.end() ? *found : nullptr;
}

bool DataPaths::is_drained() const { return std::ranges::all_of(paths_, &DataPath::is_drained); }

}  // namespace dapple::cm
