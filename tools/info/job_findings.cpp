#include "tools/info/job_findings.h"

#include <algorithm>
#include <set>

#include "tools/info/report.h"
#include "tools/live/stragglers.h"

namespace dapple::info {
namespace {

using JobFindings = std::vector<JobFinding>;

std::string format_rank_list(const std::vector<int64_t>& ranks) {
  return std::format("rank{} {}", ranks.size() == 1 ? "" : "s", format_ranges(ranks));
}

/// A launcher kills the whole job once one rank has ended, so only the order of the broken
/// connections identifies that rank.
const JobProcess* find_first_to_end(const JobModel& job) {
  // Some MPI libraries always exit without disconnecting.
  if (std::ranges::all_of(job.processes, &JobProcess::is_complete)) return nullptr;
  const JobProcess* first = nullptr;
  for (const JobProcess& process : job.processes) {
    if (process.break_time_us == 0) continue;
    if (first == nullptr || process.break_time_us < first->break_time_us) first = &process;
  }
  return first;
}

void add_missing_processes(const JobModel& job, JobFindings& findings) {
  const JobProcess* first = find_first_to_end(job);
  if (first != nullptr) {
    const std::string name = first->to_string();
    findings.push_back(
        {first->is_complete() ? "exited" : "killed", name,
         std::format("{} {}; connections to it were the first to break", name,
                     first->is_complete() ? "exited while it was connected"
                                          : "was killed, crashed or became unreachable")});
  }
  const auto add_unfinished = [&](const std::string& name) {
    findings.push_back(
        {"unfinished", name, name + ": killed or still running, so the totals are incomplete"});
  };
  std::set<int64_t> ranks_with_file;
  for (const JobProcess& process : job.processes) {
    if (process.rank && process.first_file != nullptr) ranks_with_file.insert(*process.rank);
    if (!process.rank && process.has_open_ia && &process != first) {
      add_unfinished(process.to_string());
    }
  }
  std::vector<int64_t> unfinished_ranks;
  std::vector<int64_t> absent_ranks;
  for (const int64_t rank : job.missing_ranks) {
    if (first != nullptr && first->rank == rank) continue;
    (ranks_with_file.contains(rank) ? unfinished_ranks : absent_ranks).push_back(rank);
  }
  if (!unfinished_ranks.empty()) add_unfinished(format_rank_list(unfinished_ranks));
  if (first == nullptr && unfinished_ranks.size() > 1) {
    findings.back().text +=
        "; if the launcher killed them at once, find the first to fail by running each rank as "
        "sh -c 'PROGRAM || { sleep 6; exit 1; }'";
  }
  if (absent_ranks.empty()) return;
  const std::string name = format_rank_list(absent_ranks);
  findings.push_back({"no_file", name,
                      name + ": no file; did not open Dapple, or cannot write to this directory"});
}

void add_stragglers(const JobModel& job, JobFindings& findings) {
  std::vector<double> wait_ratios;
  std::multimap<double, const JobProcess*> by_wait_ratio;
  for (const JobProcess& process : job.processes) {
    if (!process.wait_ratio) continue;
    wait_ratios.push_back(*process.wait_ratio);
    by_wait_ratio.emplace(*process.wait_ratio, &process);
  }
  const live::StragglerTest test{std::move(wait_ratios)};
  for (const auto& [wait_ratio, process] : by_wait_ratio) {
    if (!test.is_straggler(wait_ratio)) break;
    const std::string name = process->to_string();
    findings.push_back({"straggler", name, name + test.format_evidence(wait_ratio)});
  }
}

void add_lossy_links(const JobModel& job, JobFindings& findings) {
  // Averaged over a job, congestion control alone loses less than this.
  constexpr double min_loss_percent = 0.2;
  constexpr int64_t min_lost_packet_count = 5;
  std::multimap<double, JobFinding, std::greater<>> by_loss;
  for (const auto& [ends, link] : job.links) {
    const int64_t lost_count = link.packets_lost.value;
    if (lost_count < min_lost_packet_count) continue;
    const double percent = 100 * static_cast<double>(lost_count) /
                           static_cast<double>(std::max(link.packets_sent.value, lost_count));
    if (percent < min_loss_percent) continue;
    const std::string name =
        std::format("the link from {} to {}", job.processes[ends.first].to_string(),
                    job.processes[ends.second].to_string());
    by_loss.emplace(percent, JobFinding{"loss", name,
                                        std::format("{} lost {:.1f}% of {} packets", name, percent,
                                                    link.packets_sent.value)});
  }
  for (auto& [percent, finding] : by_loss) findings.push_back(std::move(finding));
}

std::string_view explain_missing_shm(const IaStats& local, const IaStats& remote) {
  if (!local.is_shm_enabled || !remote.is_shm_enabled) return "shm=off is set";
  if (local.uid != remote.uid) return "they run as different users";
  if (local.network_namespace != remote.network_namespace) {
    return "they are in different network namespaces";
  }
  return "shared memory is unavailable there; run dapple-info --check";
}

void add_fallbacks(const JobModel& job, const std::vector<IaStats>& files, JobFindings& findings) {
  // By data path and cause, the processes that are affected.
  std::map<std::pair<std::string, std::string>, std::set<std::pair<std::string, int64_t>>> causes;
  const auto add = [&](const IaStats& file, const std::string& path, std::string cause) {
    causes[{path, std::move(cause)}].emplace(file.host, file.pid);
  };
  for (const IaStats& file : files) {
    for (const std::string& warning : file.warnings) add(file, "udp", warning);
    if (file.udp_blocked_peers != 0) {
      add(file, "tcp", "datagrams went through TCP: a firewall blocks UDP to some peers");
    }
    if (file.tcp_resets != 0) {
      add(file, "udp",
          "bulk data went in datagrams: a TCP connection failed, stalled or lost packets");
    }
    if (file.mode == "rc" && std::ranges::contains(file.peers, "rud", &PeerStats::path)) {
      add(file, "rud",
          "rud in place of rc: a peer has mode=rud, or a device has no RC queue pairs");
    }
  }
  for (const auto& [ends, link] : job.links) {
    const IaStats* local = job.processes[ends.first].first_file;
    const IaStats* remote = job.processes[ends.second].first_file;
    // An endpoint on an SRQ prefers rc to shared memory.
    if (local == nullptr || remote == nullptr || local->host != remote->host ||
        link.path == "shm" || link.path == "rc") {
      continue;
    }
    add(*local, link.path,
        std::format("{} in place of shm between processes on one host: {}", link.path,
                    explain_missing_shm(*local, *remote)));
  }
  for (const auto& [key, processes] : causes) {
    const size_t count = processes.size();
    findings.push_back(
        {"fallback", key.first,
         std::format("{} ({} process{}, {}on {})", key.second, count, count == 1 ? "" : "es",
                     count == 1 ? "" : "for example ", processes.begin()->first)});
  }
}

}  // namespace

JobFindings analyze_job(const JobModel& job, const std::vector<IaStats>& files) {
  JobFindings findings;
  add_missing_processes(job, findings);
  add_stragglers(job, findings);
  add_lossy_links(job, findings);
  add_fallbacks(job, files, findings);
  return findings;
}

}  // namespace dapple::info
