#include "link/path_table.h"

#include <ranges>

namespace dapple {

using PathState = PathTable::Path::State;

PathTable::PathTable(std::span<const RailPath> paths) {
  paths_.reserve(paths.size());
  for (const RailPath& path : paths) paths_.push_back({path});
  paths_.front().state = PathState::up;
  paths_.front().is_routed = true;
}

size_t PathTable::get_rail_count() const {
  size_t count = 0;
  for (const Path& path : paths_) {
    if (path.rail_index != Path::no_rail) count = std::max<size_t>(count, path.rail_index + 1);
  }
  return count;
}

uint16_t PathTable::begin_round(Time now) {
  for (Path& path : paths_) path.has_reply = false;
  round_start_time_ = now;
  return ++round_count_;
}

void PathTable::on_reply(Path& path, uint16_t round_number, Time now) {
  const auto age = static_cast<uint16_t>(round_count_ - round_number);
  // A reply from before a failure does not show that the path works now.
  if (age >= max_miss_count) return;
  path.min_round_trip =
      std::min(path.min_round_trip, now - round_start_time_ + age * round_interval);
  path.has_reply = true;
  path.miss_count = 0;
  path.state = PathState::up;
  select_datagram_path();
}

bool PathTable::end_round() {
  if (std::ranges::none_of(paths_, &Path::has_reply)) return false;
  bool is_undecided = round_count_ < min_round_count;
  for (Path& path : paths_) {
    if (path.has_reply) continue;
    if (path.miss_count < max_miss_count) ++path.miss_count;
    if (path.miss_count < max_miss_count) {
      is_undecided = true;
    } else if (path.state == PathState::up || paths_.front().state == PathState::down) {
      path.state = PathState::down;
    }
  }
  select_datagram_path();
  return is_undecided;
}

bool PathTable::is_reprobe_due(Time now) const {
  const auto is_up = [](const Path& path) { return path.state == PathState::up; };
  return !has_recent_round(now) && !(uses_primary_path() && std::ranges::all_of(paths_, is_up));
}

void PathTable::select_datagram_path() {
  const auto is_usable = [](const Path& path) {
    return path.state == PathState::up && path.miss_count < datagram_miss_count;
  };
  Duration min_round_trip = Duration::max();
  for (const Path& path : paths_ | std::views::filter(is_usable)) {
    min_round_trip = std::min(min_round_trip, path.min_round_trip);
  }
  const auto selected = std::ranges::find_if(paths_, [&](const Path& path) {
    return is_usable(path) && (round_count_ < min_round_count ||
                               path.min_round_trip - min_round_trip <= max_extra_round_trip);
  });
  if (selected != paths_.end()) datagram_path_index_ = selected - paths_.begin();
}

const PathTable::Path* PathTable::find_stream_path(uint8_t rail_index) const {
  bool is_any_rail_up = false;
  // A link-local path comes first, since its packets cannot arrive on another NIC.
  for (const Path& path : paths_ | std::views::reverse) {
    if (path.state != PathState::up) continue;
    if (path.rail_index == rail_index) return &path;
    is_any_rail_up |= path.rail_index != Path::no_rail;
  }
  const bool uses_primary =
      rail_index == 0 && !is_any_rail_up && paths_.front().state == PathState::up;
  return uses_primary ? &paths_.front() : nullptr;
}

bool PathTable::has_failed(uint8_t rail_index) const {
  const auto has_path = [&](PathState state) {
    return std::ranges::any_of(paths_, [&](const Path& path) {
      return path.rail_index == rail_index && path.state == state;
    });
  };
  return has_path(PathState::down) && !has_path(PathState::up);
}

}  // namespace dapple
