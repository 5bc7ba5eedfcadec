#pragma once

#include <span>
#include <vector>

#include "link/rail_matching.h"

namespace dapple {

/// Decides from rounds of probes which paths to one peer work, and which of them to use. A probe
/// counts as missed only if another of its round had a reply, so a stopped peer changes nothing.
/// This does no I/O, and reads no clock.
class PathTable {
 public:
  static constexpr Duration round_interval = 50ms;

  struct Path : RailPath {
    enum class State : uint8_t { unknown, up, down };

    State state = State::unknown;
    uint8_t miss_count = 0;  ///< Consecutive rounds, up to `max_miss_count`.
    bool has_reply = false;  ///< In the current round.
    bool is_routed = false;  ///< For the caller: packets on it are known to leave by its NIC.
    Duration min_round_trip = Duration::max();
  };

  /// The first of `paths` joins the IA addresses, and is presumed to work. Throws std::bad_alloc.
  explicit PathTable(std::span<const RailPath> paths);

  [[nodiscard]] std::span<Path> get_paths() { return paths_; }
  [[nodiscard]] std::span<const Path> get_paths() const { return paths_; }
  [[nodiscard]] size_t get_rail_count() const;

  /// Returns the round's number, for its probes.
  uint16_t begin_round(Time now);
  void on_reply(Path& path, uint16_t round_number, Time now);
  /// Returns whether another round must follow at once.
  bool end_round();
  /// Whether a round could find a better path than those in use, and none has begun recently.
  [[nodiscard]] bool is_reprobe_due(Time now) const;
  [[nodiscard]] bool has_recent_round(Time now) const {
    return now < round_start_time_ + reprobe_interval;
  }

  [[nodiscard]] const Path& get_datagram_path() const { return paths_[datagram_path_index_]; }
  [[nodiscard]] bool uses_primary_path() const { return datagram_path_index_ == 0; }
  /// Returns the path for a stream on that rail, or null.
  [[nodiscard]] const Path* find_stream_path(uint8_t rail_index) const;
  /// Whether the rail has stopped working. One that has never worked counts only if the primary
  /// path is down, since two NICs need not be connected.
  [[nodiscard]] bool has_failed(uint8_t rail_index) const;

 private:
  // Datagrams move early, since that costs nothing, and their retransmissions back off meanwhile.
  static constexpr uint8_t datagram_miss_count = 2;
  // 400 ms exceeds the delay of a full queue, and random loss does not take 8 probes in a row.
  static constexpr uint8_t max_miss_count = 8;
  // The first round trips include address resolution.
  static constexpr uint32_t min_round_count = 3;
  // Datagrams leave the primary path if another is faster by more than scheduling noise.
  static constexpr Duration max_extra_round_trip = 1ms;
  static constexpr Duration reprobe_interval = 250ms;

  void select_datagram_path();

  std::vector<Path> paths_;
  Time round_start_time_{};
  uint32_t round_count_ = 0;
  uint8_t datagram_path_index_ = 0;
};

}  // namespace dapple
