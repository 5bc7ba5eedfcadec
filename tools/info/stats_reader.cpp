#include "tools/info/stats_reader.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "tools/support/failure.h"

namespace dapple::info {
namespace {

using Json = nlohmann::json;

// A file with the maximum number of peers that an IA records has about 70 MiB.
constexpr uintmax_t max_stats_file_size = 128 << 20;

int64_t to_count(const Json& value, std::string_view key, int64_t max = INT64_MAX) {
  if (!value.is_number_unsigned() || std::cmp_greater(value.get<uint64_t>(), max)) {
    tool::fail("\"{}\" is not an integer from 0 to {}", key, max);
  }
  return value.get<int64_t>();
}

const Json& get_member(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  if (member == object.end()) tool::fail("\"{}\" is missing", key);
  return *member;
}

int64_t get_count(const Json& object, std::string_view key) {
  return to_count(get_member(object, key), key);
}

std::optional<int64_t> get_optional_rank(const Json& object, std::string_view key) {
  const Json& value = get_member(object, key);
  if (value.is_null()) return std::nullopt;
  return to_count(value, key, max_rank_count);
}

std::string to_text(const Json& value, std::string_view key) {
  if (!value.is_string()) tool::fail("\"{}\" is not a string", key);
  return value.get<std::string>();
}

std::string get_text(const Json& object, std::string_view key) {
  return to_text(get_member(object, key), key);
}

const Json& get_array(const Json& object, std::string_view key) {
  const Json& value = get_member(object, key);
  if (!value.is_array()) tool::fail("\"{}\" is not an array", key);
  return value;
}

PeerStats parse_peer_stats(const Json& peer) {
  return {.rank = get_optional_rank(peer, "rank"),
          .host = get_text(peer, "host"),
          .pid = get_count(peer, "pid"),
          .address = get_text(peer, "address"),
          .path = get_text(peer, "path"),
          .send_bytes = get_count(peer, "send_bytes"),
          .write_bytes = get_count(peer, "write_bytes"),
          .read_bytes = get_count(peer, "read_bytes"),
          .receive_bytes = get_count(peer, "receive_bytes"),
          .packets_sent = get_count(peer, "packets_sent"),
          .packets_lost = get_count(peer, "packets_lost"),
          .break_time_us = get_count(peer, "break_time_us")};
}

IaStats parse_ia_stats(const std::string& text) {
  const Json root = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (root.is_discarded()) tool::fail("it is truncated, or not JSON");
  if (!root.contains("dapple_stats")) tool::fail("it is not a Dapple statistics file");
  if (const int64_t version = get_count(root, "dapple_stats"); version != 1) {
    tool::fail("its format version is {}, and this tool reads version 1", version);
  }
  const Json& counters = get_member(root, "counters");
  IaStats stats{.job = get_text(root, "job"),
                .rank_count = get_optional_rank(root, "rank_count"),
                .rank = get_optional_rank(root, "rank"),
                .host = get_text(root, "host"),
                .pid = get_count(root, "pid"),
                .uid = get_count(root, "uid"),
                .network_namespace = get_count(root, "network_namespace"),
                .command = get_text(root, "command"),
                .address = get_text(root, "address"),
                .is_shm_enabled = get_member(root, "shm") == true,
                .mode = get_text(root, "mode"),
                .warnings = {},
                .is_final = get_text(root, "state") != "open",
                .open_time_us = get_count(root, "open_time_us"),
                .write_time_us = get_count(root, "write_time_us"),
                .sampled_ms = get_count(root, "sampled_ms"),
                .wait_ms = get_count(root, "wait_ms"),
                .udp_blocked_peers = get_count(counters, "udp_blocked_peers"),
                .tcp_resets = get_count(counters, "tcp_resets"),
                .tcp_bytes_sent = get_count(counters, "tcp_bytes_sent"),
                .tcp_bytes_received = get_count(counters, "tcp_bytes_received"),
                .message_sizes = {},
                .peers = {}};
  for (const Json& warning : get_array(root, "warnings")) {
    stats.warnings.push_back(to_text(warning, "warnings"));
  }
  const Json& sizes = get_array(root, "message_sizes");
  if (sizes.size() != stats.message_sizes.size()) {
    tool::fail("\"message_sizes\" has {} elements, not {}", sizes.size(),
               stats.message_sizes.size());
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    stats.message_sizes.at(i) = to_count(sizes[i], "message_sizes");
  }
  const Json& peers = get_array(root, "peers");
  stats.peers.reserve(peers.size());
  for (const Json& peer : peers) stats.peers.push_back(parse_peer_stats(peer));
  return stats;
}

IaStats read_stats_file(const std::filesystem::directory_entry& entry) {
  std::error_code error;
  if (!entry.is_regular_file(error)) tool::fail("it is not a regular file");
  if (access(entry.path().c_str(), R_OK) != 0) tool::fail("{}", tool::get_errno_text());
  if (entry.file_size(error) > max_stats_file_size) {
    tool::fail("it is larger than {} MiB", max_stats_file_size >> 20);
  }
  return parse_ia_stats(read_file_text(entry.path()));
}

}  // namespace

StatsDirectory read_stats_directory(const std::string& path) {
  StatsDirectory directory;
  std::error_code error;
  for (std::filesystem::directory_iterator entry{path, error};
       !error && entry != std::default_sentinel; entry.increment(error)) {
    const std::string name = entry->path().filename();
    // A process is replacing its file, or was killed while it did.
    if (name.starts_with(".dapple-") && name.ends_with(".tmp")) continue;
    try {
      directory.files.push_back(read_stats_file(*entry));
    } catch (const std::runtime_error& failure) {
      directory.skipped_files.push_back({name, failure.what()});
    }
  }
  if (error == std::errc::no_such_file_or_directory) {
    tool::fail("{} does not exist; no process opened Dapple with this stats_dir", path);
  }
  if (error) tool::fail("cannot read the directory {}: {}", path, error.message());
  std::ranges::sort(directory.files, {}, &IaStats::open_time_us);
  std::ranges::sort(directory.skipped_files, {}, &SkippedFile::name);
  return directory;
}

}  // namespace dapple::info
