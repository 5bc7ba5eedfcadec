#include "tools/info/summary.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <set>
#include <span>

#include "base/strings.h"
#include "tools/info/job_findings.h"
#include "tools/info/traffic_plot.h"

namespace dapple::info {
namespace {

/// The limits that keep the text form on one screen.
constexpr size_t max_rows_per_finding_kind = 3;
constexpr size_t max_rank_row_count = 4;
constexpr size_t max_link_row_count = 3;
constexpr size_t max_host_name_count = 4;
constexpr size_t max_skipped_file_lines = 20;
/// JSON lists this many links. 10,000 ranks can have 100 million.
constexpr size_t max_json_link_count = 1024;

Cell make_optional_cell(std::optional<int64_t> value) { return value ? Cell{*value} : Cell{}; }

Cell make_percent_cell(std::optional<double> ratio) {
  return ratio ? Cell{int64_t{std::lround(100 * *ratio)}} : Cell{};
}

Table make_job_record(const JobModel& job, bool is_full) {
  ByteTotals bytes;
  for (const auto& [name, path] : job.paths) {
    bytes.sent += path.sent.value;
    bytes.received += path.received.value;
  }
  std::set<std::string> host_set;
  int64_t process_count = 0;
  Total wait_ms;
  for (const JobProcess& process : job.processes) {
    if (process.first_file == nullptr) continue;
    host_set.insert(process.host);
    wait_ms += process.wait_ms;
    ++process_count;
  }
  std::vector<std::string> hosts{host_set.begin(), host_set.end()};
  if (!is_full && hosts.size() > max_host_name_count) {
    hosts.resize(max_host_name_count);
    hosts.push_back(std::format("and {} more", host_set.size() - max_host_name_count));
  }
  return make_record("job", "Job",
                     {{"id", job.id.empty() ? Cell{} : Cell{job.id}},
                      {"command", job.processes.front().first_file->command},
                      {"hosts", hosts},
                      {"ranks", job.rank_count != 0 ? job.rank_count : process_count},
                      {"missing_ranks", job.missing_ranks},
                      {"duration_ms", job.duration_ms},
                      {"mean_wait_ms", wait_ms.value / process_count},
                      {"bytes_sent", ByteCount{bytes.sent.value}},
                      {"bytes_received", ByteCount{bytes.received.value}}});
}

Table make_finding_table(const std::vector<JobFinding>& findings, bool is_full) {
  Table table{"findings", "Findings", {"kind", "text"}};
  if (is_full) table.columns.emplace_back("subject");
  for (auto first = findings.begin(); first != findings.end();) {
    const auto last = std::find_if(first, findings.end(), [&](const JobFinding& finding) {
      return finding.kind != first->kind;
    });
    const size_t count = last - first;
    const size_t row_count = is_full ? count : std::min(count, max_rows_per_finding_kind);
    for (const JobFinding& finding : std::span{first, row_count}) {
      table.rows.push_back({finding.kind, finding.text});
      if (is_full) table.rows.back().emplace_back(finding.subject);
    }
    if (row_count < count) {
      table.rows.push_back(
          {first->kind, std::format("and {} more; --json lists all", count - row_count)});
    }
    first = last;
  }
  return table;
}

Table make_path_table(const JobModel& job) {
  Table table{"paths", "Data paths", {"path", "bytes_sent", "bytes_received"}};
  for (const auto& [name, path] : job.paths) {
    table.rows.push_back({name, ByteCount{path.sent.value}, ByteCount{path.received.value}});
  }
  return table;
}

/// Each row spans a factor of 2 in the full form. In the short form it spans a factor of 8, and the
/// first is 0 to 63.
Table make_histogram_table(const JobModel& job, bool is_full) {
  Table table{"message_sizes", "Message sizes", {"min_bytes", "max_bytes", "messages"}};
  std::vector<int64_t> counts;
  for (size_t first = 0, end = 0; first < job.message_sizes.size(); first = end) {
    const size_t short_form_end = std::max<size_t>(first + 3, 7);
    end = std::min(is_full ? first + 1 : short_form_end, job.message_sizes.size());
    Total count;
    for (size_t i = first; i < end; ++i) count += job.message_sizes.at(i).value;
    if (count.value == 0) continue;
    table.rows.push_back({(int64_t{1} << first) / 2, ((int64_t{1} << end) / 2) - 1, count.value});
    counts.push_back(count.value);
  }
  if (is_full || counts.empty()) return table;
  constexpr double max_bar_length = 30;
  const auto max_count = static_cast<double>(std::ranges::max(counts));
  table.columns.emplace_back("share");
  for (size_t i = 0; i < counts.size(); ++i) {
    const double length = std::ceil(max_bar_length * static_cast<double>(counts[i]) / max_count);
    table.rows[i].emplace_back(std::string(static_cast<size_t>(length), '#'));
  }
  return table;
}

Table make_rank_table(const JobModel& job, bool is_full) {
  std::vector<const JobProcess*> processes;
  for (const JobProcess& process : job.processes) {
    if (process.first_file != nullptr) processes.push_back(&process);
  }
  Table table{"ranks",
              "Ranks",
              {"rank", "host", "pid", "finished", "wait_ms", "wait_percent", "bytes_sent",
               "bytes_received"}};
  if (!is_full && processes.size() > max_rank_row_count) {
    table.title = "Ranks that waited least";
    std::ranges::stable_sort(processes, {}, [](const JobProcess* process) {
      return process->wait_ratio.value_or(INFINITY);
    });
    processes.resize(max_rank_row_count);
  } else {
    std::ranges::stable_sort(processes, {}, &JobProcess::rank);
  }
  for (const JobProcess* process : processes) {
    table.rows.push_back(
        {make_optional_cell(process->rank), process->host, process->pid, process->is_complete(),
         process->wait_ms, make_percent_cell(process->wait_ratio),
         ByteCount{process->bytes.sent.value}, ByteCount{process->bytes.received.value}});
  }
  return table;
}

Table make_link_table(const JobModel& job, bool is_full) {
  std::vector<const decltype(job.links)::value_type*> links;
  links.reserve(job.links.size());
  for (const auto& link : job.links) links.push_back(&link);
  std::ranges::stable_sort(links, std::greater{},
                           [](const auto* link) { return link->second.bytes.value; });
  links.resize(std::min(links.size(), is_full ? max_json_link_count : max_link_row_count));
  Table table{
      "links", "Busiest links", {"from", "to", "path", "bytes", "packets_sent", "packets_lost"}};
  for (const auto* entry : links) {
    const auto& [ends, link] = *entry;
    table.rows.push_back(
        {job.processes[ends.first].get_short_name(), job.processes[ends.second].get_short_name(),
         link.path, ByteCount{link.bytes.value}, link.packets_sent.value, link.packets_lost.value});
  }
  return table;
}

Table make_skipped_file_table(const std::vector<SkippedFile>& files) {
  Table table{"skipped_files", {}, {"name", "reason"}};
  for (const SkippedFile& file : files) table.rows.push_back({file.name, file.reason});
  return table;
}

void print_skipped_files(const std::vector<SkippedFile>& files) {
  for (size_t i = 0; i < std::min(files.size(), max_skipped_file_lines); ++i) {
    tool::print_error(std::format("skipped {}: {}", files[i].name, files[i].reason));
  }
  if (files.size() <= max_skipped_file_lines) return;
  tool::print_error(std::format("skipped {} more files; --json lists all",
                                files.size() - max_skipped_file_lines));
}

void write_plot_file(const std::string& path, std::string_view content) {
  std::FILE* file = std::fopen(path.c_str(), "we");
  const bool is_written =
      file != nullptr && std::fwrite(content.data(), 1, content.size(), file) == content.size();
  if (file == nullptr || std::fclose(file) != 0 || !is_written) {
    tool::fail("cannot write the plot to {}: {}", path, tool::get_errno_text());
  }
}

/// The ids of the latest jobs, for a message.
std::string format_job_ids(const std::vector<IaStats>& files) {
  constexpr size_t max_id_count = 8;
  std::vector<std::string> ids;
  for (auto file = files.rbegin(); file != files.rend() && ids.size() < max_id_count; ++file) {
    if (!std::ranges::contains(ids, file->job)) ids.push_back(file->job);
  }
  return join(ids, ", ", "\"{}\"");
}

}  // namespace

Findings summarize_job(const SummaryRequest& request) {
  auto [files, skipped_files] = read_stats_directory(request.directory);
  print_skipped_files(skipped_files);
  if (files.empty()) {
    tool::fail(
        "{} has no statistics file: no process opened Dapple with this stats_dir, or none could "
        "write there",
        request.directory);
  }
  const std::string job_ids = format_job_ids(files);
  const size_t file_count = files.size();
  keep_latest_run(files, request.job_id);
  if (files.empty()) {
    tool::fail("{} has no file of job \"{}\"; its latest jobs are {}", request.directory,
               request.job_id, job_ids);
  }

  const JobModel job = build_job_model(files);
  std::vector<JobFinding> findings = analyze_job(job, files);
  if (files.size() < file_count) {
    findings.push_back({"other_runs", request.directory,
                        std::format("{} files of other runs are not counted; --job selects from {}",
                                    file_count - files.size(), job_ids)});
  }
  if (!request.plot_path.empty()) write_plot_file(request.plot_path, draw_traffic_matrix(job));

  const bool is_full = request.is_full;
  Findings report{{make_job_record(job, is_full), make_finding_table(findings, is_full),
                   make_path_table(job), make_histogram_table(job, is_full),
                   make_rank_table(job, is_full), make_link_table(job, is_full)}};
  if (is_full) report.tables.push_back(make_skipped_file_table(skipped_files));
  return report;
}

}  // namespace dapple::info
