#include "tools/top/prometheus.h"

#include <algorithm>
#include <functional>
#include <print>
#include <set>

#include "base/format.h"
#include "base/json.h"
#include "base/log.h"

namespace dapple::top {
namespace {

std::string format_label(std::string_view name, std::string_view value) {
  // Without control characters, JSON and Prometheus quote a string alike.
  return std::format("{}={}", name, quote_json(log::escape_control_characters(value)));
}

/// Prometheus sets the label `job` itself, so the batch job is in `job_id`.
std::string format_process_labels(const live::Process& process) {
  return std::format("{},{},{},{},{}", format_label("pid", std::to_string(process.pid)),
                     format_label("rank", process.rank ? std::to_string(*process.rank) : ""),
                     format_label("user", process.user), format_label("job_id", process.job),
                     format_label("command", process.command));
}

void print_metric_header(std::string_view name, std::string_view help) {
  std::println("# HELP {0} {1}\n# TYPE {0} {2}", name, help,
               name.ends_with("_total") ? "counter" : "gauge");
}

/// Prints a sample for each process for which `get_value` returns one.
void print_process_metric(
    const Analysis& analysis, std::string_view name, std::string_view help,
    const std::function<std::optional<double>(const ProcessView&)>& get_value) {
  print_metric_header(name, help);
  for (const ProcessView& view : analysis.processes) {
    const std::optional<double> value = get_value(view);
    if (value) std::println("{}{{{}}} {}", name, format_process_labels(view.process), *value);
  }
}

void print_counters(const Analysis& analysis) {
  std::set<std::string> names;
  for (const ProcessView& view : analysis.processes) {
    for (const auto& [name, value] : view.counters) names.insert(name);
  }
  for (const std::string& name : names) {
    // The name comes from another process, and one invalid name would void the whole file.
    if (name.empty() ||
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
      continue;
    }
    print_process_metric(analysis, std::format("dapple_{}_total", name),
                         std::format("The counter {} of counters.md, over all open IAs.", name),
                         [&](const ProcessView& view) -> std::optional<double> {
                           const auto counter = view.counters.find(name);
                           if (counter == view.counters.end()) return std::nullopt;
                           return static_cast<double>(counter->second);
                         });
  }
}

}  // namespace

void print_prometheus(const Analysis& analysis) {
  print_metric_header("dapple_processes", "Processes that have a Dapple IA open.");
  std::println("dapple_processes {}", analysis.processes.size());

  print_metric_header("dapple_findings", "Likely causes of a hang or of slowness, by kind.");
  for (int i = 0; i <= std::to_underlying(Diagnosis::Type::straggler); ++i) {
    const auto kind = static_cast<Diagnosis::Type>(i);
    std::println("dapple_findings{{{}}} {}", format_label("kind", get_name(kind)),
                 std::ranges::count(analysis.findings, kind, &Diagnosis::kind));
  }

  print_metric_header("dapple_process_state", "1 for the state that dapple-top shows.");
  for (const ProcessView& view : analysis.processes) {
    std::println("dapple_process_state{{{},{}}} 1", format_process_labels(view.process),
                 format_label("state", get_name(view.state)));
  }
  print_process_metric(analysis, "dapple_wait_ratio",
                       "The share of the interval that was spent waiting for completions.",
                       &ProcessView::wait_ratio);
  print_process_metric(analysis, "dapple_stall_seconds",
                       "The maximum time for which a request or handshake has made no progress.",
                       [](const ProcessView& view) -> std::optional<double> {
                         if (view.peers.empty()) return std::nullopt;
                         const int64_t stall_ms = view.peers[0].record.get_number("stalled_ms");
                         return static_cast<double>(stall_ms) / 1000;
                       });
  print_counters(analysis);
}

}  // namespace dapple::top
