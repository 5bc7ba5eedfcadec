// Reads the files that the option stats_dir produces. docs/counters.md has their format.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dapple::info {

/// A file with a higher rank or rank count is rejected.
inline constexpr int64_t max_rank_count = 1 << 20;

/// One IA's traffic with one peer over one data path.
struct PeerStats {
  std::optional<int64_t> rank;
  std::string host;
  int64_t pid = 0;
  std::string address;  ///< Empty for traffic that is not counted by peer.
  std::string path;
  int64_t send_bytes = 0;
  int64_t write_bytes = 0;
  int64_t read_bytes = 0;
  int64_t receive_bytes = 0;
  int64_t packets_sent = 0;
  int64_t packets_lost = 0;
  int64_t break_time_us = 0;
};

/// The content of one file.
struct IaStats {
  std::string job;
  std::optional<int64_t> rank_count;
  std::optional<int64_t> rank;
  std::string host;
  int64_t pid = 0;
  int64_t uid = 0;
  int64_t network_namespace = 0;
  std::string command;
  std::string address;
  bool is_shm_enabled = false;
  std::string mode;
  std::vector<std::string> warnings;
  bool is_final = false;  ///< Written at close or exit, and not while the IA was in use.
  int64_t open_time_us = 0;
  int64_t write_time_us = 0;
  int64_t sampled_ms = 0;
  int64_t wait_ms = 0;
  int64_t udp_blocked_peers = 0;
  int64_t tcp_resets = 0;
  int64_t tcp_bytes_sent = 0;
  int64_t tcp_bytes_received = 0;
  std::array<int64_t, 33> message_sizes{};
  std::vector<PeerStats> peers;
};

struct SkippedFile {
  std::string name;
  std::string reason;
};

struct StatsDirectory {
  std::vector<IaStats> files;  ///< Sorted by `open_time_us`.
  std::vector<SkippedFile> skipped_files;
};

/// Throws if the directory itself cannot be read.
StatsDirectory read_stats_directory(const std::string& path);

}  // namespace dapple::info
