// Merges the statistics files of one job into its processes, links and data paths.
#pragma once

#include <map>

#include "tools/info/stats_reader.h"

namespace dapple::info {

/// A sum of non-negative values that saturates, since a file may contain any value.
struct Total {
  Total& operator+=(int64_t addend) {
    if (__builtin_add_overflow(value, addend, &value)) value = INT64_MAX;
    return *this;
  }
  int64_t value = 0;
};

/// Payload bytes. An RDMA write or read counts at both ends, although only one end posts it.
struct ByteTotals {
  Total sent;
  Total received;
};

/// A process that has written a file, or that a file names as a peer.
struct JobProcess {
  /// As in "rank 2 (pid 4711 on node1)".
  [[nodiscard]] std::string to_string() const;
  /// As in "rank 2", or "node1:4711" without a rank.
  [[nodiscard]] std::string get_short_name() const;
  [[nodiscard]] bool is_complete() const { return first_file != nullptr && !has_open_ia; }

  std::optional<int64_t> rank;
  std::string host;
  int64_t pid = 0;
  const IaStats* first_file = nullptr;  ///< Null if the process is known only as a peer.
  bool has_open_ia = false;
  std::optional<double> wait_ratio{};
  int64_t wait_ms = 0;
  ByteTotals bytes{};
  int64_t break_time_us = 0;  ///< When a peer's connection to it first broke, or 0.
};

/// The traffic in one direction between two processes.
struct JobLink {
  std::string path;  ///< The data path of the first record that has traffic.
  Total bytes;
  Total packets_sent;
  Total packets_lost;
};

/// It points into the files from which it was built.
struct JobModel {
  std::string id;
  int64_t rank_count = 0;  ///< 0 if no process has a rank.
  int64_t duration_ms = 0;
  std::vector<JobProcess> processes;
  /// By the indices of source and destination in `processes`.
  std::map<std::pair<size_t, size_t>, JobLink> links;
  std::map<std::string, ByteTotals> paths;
  std::array<Total, 33> message_sizes{};
  std::vector<int64_t> missing_ranks;  ///< Those without a final file.
};

/// Removes all but the latest run of the job `job_id` from `files`, which are sorted by open time.
/// With an empty `job_id`, takes the job that opened an IA last. A run ends where a rank appears
/// again in another process.
void keep_latest_run(std::vector<IaStats>& files, std::string_view job_id);

JobModel build_job_model(const std::vector<IaStats>& files);

}  // namespace dapple::info
