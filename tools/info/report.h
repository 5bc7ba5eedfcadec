// The output of dapple-info and dapple-top, as tables that print as text or as JSON.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "tools/support/failure.h"

namespace dapple::info {

/// Prints with a unit in text, and as an exact number in JSON.
struct ByteCount {
  bool operator==(const ByteCount&) const = default;

  int64_t value;
};

/// The empty state prints as "-", or null. A list of numbers prints as ranges in text.
using Cell = std::variant<std::monostate, bool, int64_t, ByteCount, std::string,
                          std::vector<std::string>, std::vector<int64_t>>;

/// As in "1.5 MB": at most three digits, and a decimal unit.
std::string format_bytes(double bytes);
/// As in "2, 5-9", for ascending `numbers`. After 8 ranges, it gives only the count of the rest.
std::string format_ranges(const std::vector<int64_t>& numbers);

struct Table {
  enum class Shape {
    rows,    ///< Aligned columns, or an array of objects.
    record,  ///< One row, as a line per column, or an object.
  };
  std::string key;
  std::string title;
  std::vector<std::string> columns;
  std::vector<std::vector<Cell>> rows{};
  Shape shape = Shape::rows;
};

Table make_record(std::string key, std::string title,
                  const std::vector<std::pair<std::string, Cell>>& fields);

struct Findings {
  std::vector<Table> tables;
  std::string failure{};  ///< When set, goes to stderr and makes the exit status 1.
};

/// The table as text, without its title.
std::vector<std::string> format_aligned_lines(const Table& table);
void print_text(const std::vector<Table>& tables);
void print_json(const std::vector<Table>& tables);

}  // namespace dapple::info
