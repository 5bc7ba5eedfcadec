#include "tools/info/inspection.h"

#include <functional>

#include "base/strings.h"
#include "tools/live/status.h"

namespace dapple::info {
namespace {

using live::IaStatus;
using live::StatusLine;

/// A table with the given fields of the records that `get_records` picks from each IA.
Table make_status_table(const live::ProcessStatus& status, const char* key, const char* title,
                        std::string_view fields, auto get_records) {
  const std::vector<std::string_view> names = split_words(fields);
  Table table{key, title, {"ia"}};
  table.columns.insert(table.columns.end(), names.begin(), names.end());
  int64_t number = 0;
  for (const IaStatus& ia : status.ias) {
    ++number;
    for (const StatusLine& record : std::invoke(get_records, ia)) {
      std::vector<Cell>& row = table.rows.emplace_back(1, number);
      row.reserve(table.columns.size());
      for (const std::string_view name : names) {
        row.push_back(name == "peer_wants_receive" ? Cell{record.get_number(name) != 0}
                                                   : record.get_cell(name));
      }
    }
  }
  return table;
}

std::string get_process_state(const live::ProcessStatus& status) {
  if (status.process.stopped) return "stopped";
  return status.ias.empty() ? "silent" : "running";
}

}  // namespace

Findings inspect_process(pid_t pid, unsigned seconds) {
  const live::ProcessStatus status =
      std::move(live::query_status({live::find_process(pid)}, live::Depth::connections,
                                   std::chrono::seconds{seconds})
                    .front());
  const live::Process& process = status.process;
  Findings report{{make_record(
      "process", process.stopped ? "Process (stopped, so it cannot respond)" : "Process",
      {{"pid", int64_t{pid}},
       {"command", process.command},
       {"host", live::get_host_name()},
       {"user", process.user},
       {"job", process.job.empty() ? Cell{} : Cell{process.job}},
       {"rank", process.rank ? Cell{*process.rank} : Cell{}},
       {"state", get_process_state(status)}})}};
  if (!status.error.empty()) report.failure = std::format("process {} {}", pid, status.error);
  if (status.ias.empty()) return report;

  const auto add = [&](const char* key, const char* title, std::string_view fields, auto records) {
    report.tables.push_back(make_status_table(status, key, title, fields, records));
  };
  add("ias", "IAs",
      "entry address link interface rails device mtu connections completions_waiting unpolled_ms",
      [](const IaStatus& each) { return std::vector{each.ia}; });
  add("settings", "Settings", "option value source", &IaStatus::settings);
  add("counters", "Counters", "name value", &IaStatus::counters);
  add("peers", "Peers",
      "address host pid rank path connections round_trip_us window_bytes packet_size bytes_sent "
      "bytes_received packets_sent packets_lost resends silent_ms rails_up rails_down",
      &IaStatus::peers);
  add("connections", "Connections",
      "peer qualifier state path requests receives waits_for stalled_ms peer_wants_receive",
      &IaStatus::connections);
  return report;
}

}  // namespace dapple::info
