#include "tools/top/tables.h"

#include <cmath>
#include <print>

#include "base/strings.h"

namespace dapple::top {
namespace {

using info::Cell;
using info::format_bytes;
using info::Table;

Cell make_rank_cell(const live::Process& process) {
  return process.rank ? Cell{*process.rank} : Cell{};
}
Cell make_text_cell(const std::string& text) { return text.empty() ? Cell{} : Cell{text}; }

Cell make_loss_cell(const Rates& rates) {
  return rates.packets > 0 ? Cell{std::format("{:.1f}%", rates.get_loss_percent())} : Cell{};
}

Cell make_wait_cell(const ProcessView& view) {
  return view.wait_ratio ? Cell{int64_t{std::lround(100 * *view.wait_ratio)}} : Cell{};
}

Cell make_integer_cell(double value) { return static_cast<int64_t>(std::min(value, 1e18)); }

/// The rails to `peers` that are in use or have failed, such as "eth0" and "eth1(down)".
std::vector<std::string> list_rails(std::span<const PeerView> peers) {
  std::map<std::string, bool> is_down;
  for (const PeerView& peer : peers) {
    for (const std::string_view field : {"rails_up", "rails_down"}) {
      const std::string names = peer.record.get_text(field);
      for (const std::string_view name : split_words(names, ",")) {
        is_down[std::string{name}] |= field == "rails_down";
      }
    }
  }
  std::vector<std::string> rails;
  for (const auto& [name, has_failed] : is_down)
    rails.push_back(has_failed ? name + "(down)" : name);
  return rails;
}

/// Inserts a column before the last one, unless no row has rails. `get_peers` takes a row's index.
void add_rail_column(Table& table, auto get_peers) {
  std::vector<std::string> texts;
  for (size_t index = 0; index < table.rows.size(); ++index) {
    texts.push_back(join(list_rails(get_peers(index)), ","));
  }
  if (std::ranges::all_of(texts, &std::string::empty)) return;
  table.columns.insert(table.columns.end() - 1, "rails");
  for (size_t index = 0; index < texts.size(); ++index) {
    table.rows[index].insert(table.rows[index].end() - 1, make_text_cell(texts[index]));
  }
}

}  // namespace

std::vector<std::string> format_process_table(const Analysis& analysis) {
  Table table{{},
              {},
              {"pid", "rank", "state", "wait%", "waits for", "queued", "sent/s", "recv/s", "lost",
               "user", "job", "command"}};
  for (const ProcessView& view : analysis.processes) {
    const auto if_known = [&](const Cell& cell) {
      return view.state > ProcessState::silent ? cell : Cell{};
    };
    table.rows.push_back({int64_t{view.process.pid}, make_rank_cell(view.process),
                          std::string{get_name(view.state)}, make_wait_cell(view),
                          make_text_cell(view.waits_for), if_known(view.requests),
                          if_known(format_bytes(view.rates.bytes_sent)),
                          if_known(format_bytes(view.rates.bytes_received)),
                          make_loss_cell(view.rates), make_text_cell(view.process.user),
                          make_text_cell(view.process.job), view.process.command});
  }
  add_rail_column(table, [&](size_t index) { return std::span{analysis.processes[index].peers}; });
  return info::format_aligned_lines(table);
}

std::vector<std::string> format_peer_table(const ProcessView& process) {
  Table table{
      {},
      {},
      {"peer", "path", "queued", "waits for", "sent/s", "recv/s", "lost", "rtt us", "address"}};
  for (const PeerView& peer : process.peers) {
    const live::StatusLine& record = peer.record;
    table.rows.push_back({peer.name, record.get_cell("path"), record.get_cell("requests"),
                          record.get_cell("waits_for"), format_bytes(peer.rates.bytes_sent),
                          format_bytes(peer.rates.bytes_received), make_loss_cell(peer.rates),
                          record.get_cell("round_trip_us"), peer.get_address_text()});
  }
  add_rail_column(table, [&](size_t index) { return std::span{&process.peers[index], 1}; });
  return info::format_aligned_lines(table);
}

void print_plain(const Analysis& analysis) {
  const std::string host = live::get_host_name();
  if (analysis.processes.empty()) return std::println("{}: no process has a Dapple IA open", host);
  for (const Diagnosis& finding : analysis.findings) std::println("{}: ! {}.", host, finding.text);
  for (const std::string& line : format_process_table(analysis)) std::println("{}: {}", host, line);
}

void print_as_json(const Analysis& analysis) {
  Table findings{"findings", {}, {"kind", "subject", "text"}};
  for (const Diagnosis& each : analysis.findings) {
    findings.rows.push_back({std::string{get_name(each.kind)}, each.subject, each.text});
  }
  Table processes{"processes",
                  {},
                  {"pid", "rank", "command", "state", "peers", "connections", "requests",
                   "bytes_sent_per_second", "bytes_received_per_second", "packets_sent",
                   "packets_lost", "waits_for", "wait_percent", "user", "job", "rails"}};
  for (const ProcessView& view : analysis.processes) {
    processes.rows.push_back(
        {int64_t{view.process.pid}, make_rank_cell(view.process), view.process.command,
         std::string{get_name(view.state)}, std::ssize(view.peers), view.connections, view.requests,
         make_integer_cell(view.rates.bytes_sent), make_integer_cell(view.rates.bytes_received),
         make_integer_cell(view.rates.packets), make_integer_cell(view.rates.lost),
         make_text_cell(view.waits_for), make_wait_cell(view), make_text_cell(view.process.user),
         make_text_cell(view.process.job), list_rails(view.peers)});
  }
  info::print_json({info::make_record("host", {}, {{"name", live::get_host_name()}}),
                    std::move(findings), std::move(processes)});
}

}  // namespace dapple::top
