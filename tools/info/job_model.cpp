#include "tools/info/job_model.h"

#include <algorithm>

#include "base/format.h"
#include "tools/live/processes.h"
#include "tools/live/stragglers.h"

namespace dapple::info {
namespace {

class JobModelBuilder {
 public:
  JobModel build(const std::vector<IaStats>& files) {
    // Peers are resolved only after every process that has a file is known.
    std::vector<size_t> indices;
    indices.reserve(files.size());
    for (const IaStats& file : files) indices.push_back(add_file(file));
    for (size_t i = 0; i < files.size(); ++i) {
      for (const PeerStats& peer : files[i].peers) add_peer(indices[i], peer);
    }
    separate_tcp_bytes(files);
    find_missing_ranks();
    model_.id = files.front().job;
    const int64_t end_time_us =
        std::ranges::max_element(files, {}, &IaStats::write_time_us)->write_time_us;
    model_.duration_ms = std::max<int64_t>(end_time_us - files.front().open_time_us, 0) / 1000;
    return std::move(model_);
  }

 private:
  using NamedProcess = std::pair<int64_t, std::string>;

  size_t find_or_add_process(std::optional<int64_t> rank, int64_t pid, const std::string& host) {
    const size_t new_index = model_.processes.size();
    const size_t index = rank ? by_rank_.try_emplace(*rank, new_index).first->second
                              : by_host_.try_emplace({pid, host}, new_index).first->second;
    if (index == new_index) model_.processes.push_back({.rank = rank, .host = host, .pid = pid});
    return index;
  }

  size_t add_file(const IaStats& file) {
    const size_t index = find_or_add_process(file.rank, file.pid, file.host);
    by_address_[{file.pid, file.address}] = index;
    JobProcess& process = model_.processes[index];
    if (process.first_file == nullptr) process.first_file = &file;
    process.has_open_ia |= !file.is_final;
    // One thread polls all IAs of a process round-robin, so their wait times overlap.
    if (!file.peers.empty() && file.wait_ms >= process.wait_ms) {
      process.wait_ms = file.wait_ms;
      process.wait_ratio = live::get_wait_ratio(file.wait_ms, file.sampled_ms);
    }
    model_.rank_count = std::max(model_.rank_count, file.rank ? file.rank_count.value_or(0) : 0);
    for (size_t i = 0; i < file.message_sizes.size(); ++i) {
      model_.message_sizes.at(i) += file.message_sizes.at(i);
    }
    return index;
  }

  void add_peer(size_t local_index, const PeerStats& peer) {
    ByteTotals& path = model_.paths[peer.path];
    for (const int64_t rdma_bytes : {peer.write_bytes, peer.read_bytes}) {
      path.sent += rdma_bytes;
      path.received += rdma_bytes;
    }
    path.sent += peer.send_bytes;
    path.received += peer.receive_bytes;
    ByteTotals& local_bytes = model_.processes[local_index].bytes;
    (local_bytes.sent += peer.send_bytes) += peer.write_bytes;
    (local_bytes.received += peer.receive_bytes) += peer.read_bytes;
    if (peer.address.empty()) return;

    const auto known = peer.rank ? by_address_.end() : by_address_.find({peer.pid, peer.address});
    // OFA's provider sends no host name.
    const size_t remote_index =
        known != by_address_.end()
            ? known->second
            : find_or_add_process(peer.rank, peer.pid,
                                  peer.host.empty() ? peer.address : peer.host);
    JobProcess& remote = model_.processes[remote_index];
    remote.bytes.received += peer.write_bytes;
    remote.bytes.sent += peer.read_bytes;
    if (peer.break_time_us != 0 &&
        (remote.break_time_us == 0 || peer.break_time_us < remote.break_time_us)) {
      remote.break_time_us = peer.break_time_us;
    }

    JobLink& link = get_link(local_index, remote_index, peer.path);
    (link.bytes += peer.send_bytes) += peer.write_bytes;
    link.packets_sent += peer.packets_sent;
    link.packets_lost += peer.packets_lost;
    if (peer.read_bytes != 0)
      get_link(remote_index, local_index, peer.path).bytes += peer.read_bytes;
  }

  JobLink& get_link(size_t source, size_t destination, const std::string& path) {
    JobLink& link = model_.links[{source, destination}];
    if (link.bytes.value == 0) link.path = path;
    return link;
  }

  /// A connection over UDP sends its large payloads on a TCP connection.
  void separate_tcp_bytes(const std::vector<IaStats>& files) {
    const auto udp = model_.paths.find("udp");
    if (udp == model_.paths.end()) return;
    ByteTotals tcp;
    for (const IaStats& file : files) {
      tcp.sent += file.tcp_bytes_sent;
      tcp.received += file.tcp_bytes_received;
    }
    for (const auto direction : {&ByteTotals::sent, &ByteTotals::received}) {
      const int64_t bytes = std::min((tcp.*direction).value, (udp->second.*direction).value);
      if (bytes == 0) continue;
      (udp->second.*direction).value -= bytes;
      model_.paths["tcp"].*direction += bytes;
    }
  }

  void find_missing_ranks() {
    if (by_rank_.empty()) return;
    model_.rank_count = std::max(model_.rank_count, by_rank_.rbegin()->first + 1);
    for (int64_t rank = 0; rank < model_.rank_count; ++rank) {
      const auto found = by_rank_.find(rank);
      if (found == by_rank_.end() || !model_.processes[found->second].is_complete()) {
        model_.missing_ranks.push_back(rank);
      }
    }
  }

  JobModel model_;
  std::map<int64_t, size_t> by_rank_;
  std::map<NamedProcess, size_t> by_host_;     ///< Only processes without a rank.
  std::map<NamedProcess, size_t> by_address_;  ///< A peer's host name may be truncated.
};

}  // namespace

std::string JobProcess::to_string() const { return live::format_process_name(rank, pid, host); }

std::string JobProcess::get_short_name() const {
  return rank ? std::format("rank {}", *rank) : std::format("{}:{}", host, pid);
}

void keep_latest_run(std::vector<IaStats>& files, std::string_view job_id) {
  if (files.empty()) return;
  const std::string selected_id{job_id.empty() ? std::string_view{files.back().job} : job_id};
  std::erase_if(files, [&](const IaStats& file) { return file.job != selected_id; });

  auto run_start = files.begin();
  std::map<int64_t, const IaStats*> by_rank;
  for (auto file = files.begin(); file != files.end(); ++file) {
    const std::optional<int64_t> rank = file->rank;
    if (!rank) continue;
    const IaStats& first = *by_rank.try_emplace(*rank, &*file).first->second;
    if (first.pid == file->pid && first.host == file->host) continue;
    run_start = file;
    by_rank = {{*rank, &*file}};
  }
  files.erase(files.begin(), run_start);
}

JobModel build_job_model(const std::vector<IaStats>& files) {
  return JobModelBuilder{}.build(files);
}

}  // namespace dapple::info
