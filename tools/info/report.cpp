#include "tools/info/report.h"

#include <algorithm>
#include <array>
#include <print>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"

namespace dapple::info {
namespace {

using Line = std::vector<std::string>;

struct CellText {
  std::string operator()(std::monostate) const { return "-"; }
  std::string operator()(bool value) const { return value ? "yes" : "no"; }
  std::string operator()(int64_t value) const { return std::to_string(value); }
  std::string operator()(const std::string& text) const {
    return log::escape_control_characters(text);
  }
  std::string operator()(ByteCount bytes) const {
    return format_bytes(static_cast<double>(bytes.value));
  }
  std::string operator()(const std::vector<int64_t>& numbers) const {
    return numbers.empty() ? "none" : format_ranges(numbers);
  }
  std::string operator()(const Line& items) const {
    return items.empty() ? "-" : log::escape_control_characters(join(items, " "));
  }
};

/// Writes `items` between the two `brackets`, one per line, for a value at nesting level `depth`.
std::string format_json_block(const Line& items, std::string_view brackets, size_t depth) {
  if (items.empty()) return std::string{brackets};
  const std::string line_start = '\n' + std::string(2 * depth, ' ');
  return std::format("{0}{1}  {2}{1}{3}", brackets.front(), line_start,
                     join(items, ',' + line_start + "  "), brackets.back());
}

struct CellJson {
  std::string operator()(std::monostate) const { return "null"; }
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(int64_t value) const { return std::to_string(value); }
  std::string operator()(ByteCount bytes) const { return std::to_string(bytes.value); }
  std::string operator()(const std::string& text) const { return quote_json(text); }
  template <class Item>
  std::string operator()(const std::vector<Item>& items) const {
    Line texts;
    for (const Item& item : items) texts.push_back((*this)(item));
    return std::format("[{}]", join(texts, ", "));
  }
};

std::string format_json_row(const Table& table, const std::vector<Cell>& row, size_t depth) {
  Line members;
  for (size_t i = 0; i < row.size(); ++i) {
    members.push_back(quote_json(table.columns.at(i)) + ": " + std::visit(CellJson{}, row[i]));
  }
  return format_json_block(members, "{}", depth);
}

std::string format_json_table(const Table& table) {
  if (table.shape == Table::Shape::record) return format_json_row(table, table.rows.at(0), 1);
  Line rows;
  for (const auto& row : table.rows) rows.push_back(format_json_row(table, row, 2));
  return format_json_block(rows, "[]", 1);
}

std::vector<Line> format_cells(const Table& table) {
  std::vector<Line> lines;
  if (table.shape == Table::Shape::record) {
    for (size_t i = 0; i < table.columns.size(); ++i) {
      lines.push_back({table.columns[i], std::visit(CellText{}, table.rows.at(0).at(i))});
    }
    return lines;
  }
  if (table.rows.empty()) return {{"none"}};
  lines.emplace_back();
  for (const std::string& column : table.columns) lines.back().push_back(to_upper_case(column));
  for (const auto& row : table.rows) {
    lines.emplace_back();
    for (const Cell& cell : row) lines.back().push_back(std::visit(CellText{}, cell));
  }
  return lines;
}

}  // namespace

std::string format_bytes(double bytes) {
  static constexpr std::array units{"B", "kB", "MB", "GB", "TB", "PB", "EB"};
  size_t unit = 0;
  while (bytes >= 999.5 && unit + 1 < units.size()) {
    bytes /= 1000;
    ++unit;
  }
  return std::format("{:.{}f} {}", bytes, unit > 0 && bytes < 9.95 ? 1 : 0, units.at(unit));
}

std::string format_ranges(const std::vector<int64_t>& numbers) {
  constexpr size_t max_range_count = 8;
  Line ranges;
  size_t next = 0;
  while (next < numbers.size() && ranges.size() < max_range_count) {
    const int64_t first = numbers[next++];
    int64_t last = first;
    while (next < numbers.size() && numbers[next] == last + 1) last = numbers[next++];
    ranges.push_back(first == last ? std::to_string(first) : std::format("{}-{}", first, last));
  }
  const std::string text = join(ranges, ", ");
  return next == numbers.size() ? text : std::format("{} and {} more", text, numbers.size() - next);
}

Table make_record(std::string key, std::string title,
                  const std::vector<std::pair<std::string, Cell>>& fields) {
  Table table{std::move(key), std::move(title), {}, {{}}, Table::Shape::record};
  for (const auto& [name, cell] : fields) {
    table.columns.push_back(name);
    table.rows[0].push_back(cell);
  }
  return table;
}

std::vector<std::string> format_aligned_lines(const Table& table) {
  constexpr size_t max_column_width = 40;  // One long cell must not widen its whole column.
  const std::vector<Line> lines = format_cells(table);
  std::vector<size_t> widths(lines.front().size());
  for (const Line& line : lines) {
    for (size_t i = 0; i + 1 < line.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(line[i].size(), max_column_width));
    }
  }
  std::vector<std::string> texts;
  for (const Line& line : lines) {
    std::string& text = texts.emplace_back();
    for (size_t i = 0; i < line.size(); ++i) {
      text.append("  ").append(line[i]).append(widths[i] - std::min(widths[i], line[i].size()),
                                               ' ');
    }
  }
  return texts;
}

void print_text(const std::vector<Table>& tables) {
  for (const Table& table : tables) {
    std::println("{}{}", &table == tables.data() ? "" : "\n",
                 log::escape_control_characters(table.title));
    for (const std::string& line : format_aligned_lines(table)) std::println("{}", line);
  }
}

void print_json(const std::vector<Table>& tables) {
  Line members;
  for (const Table& table : tables) {
    members.push_back(quote_json(table.key) + ": " + format_json_table(table));
  }
  std::println("{}", format_json_block(members, "{}", 0));
}

}  // namespace dapple::info
