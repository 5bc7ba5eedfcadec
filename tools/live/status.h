// Queries the status of running IAs. base/status_protocol.h describes the exchange.
#pragma once

#include <chrono>
#include <string_view>

#include "tools/info/report.h"
#include "tools/live/processes.h"

namespace dapple::live {

/// One line of an IA's response. Its text has no control characters.
class StatusLine {
 public:
  StatusLine() = default;
  /// Takes the fields of a line, each preceded by a tab.
  explicit StatusLine(std::string_view fields);

  [[nodiscard]] info::Cell get_cell(std::string_view name) const;
  /// Empty, or 0, if the field is missing or of the other type.
  [[nodiscard]] std::string get_text(std::string_view name) const;
  [[nodiscard]] int64_t get_number(std::string_view name) const;
  [[nodiscard]] bool has_field(std::string_view name) const { return get_cell(name).index() != 0; }

 private:
  std::string fields_;
};

struct IaStatus {
  StatusLine ia;
  std::vector<StatusLine> settings;
  std::vector<StatusLine> counters;
  std::vector<StatusLine> peers;
  std::vector<StatusLine> connections;
};

struct ProcessStatus {
  Process process;
  std::vector<IaStatus> ias{};  ///< Those that have sent a complete response.
  std::string error{};          ///< Why an IA has not. A stopped process is not queried.
};

enum class Depth { peers, connections };

/// Queries all `processes` concurrently. `timeout` applies to each message of a response.
std::vector<ProcessStatus> query_status(std::vector<Process> processes, Depth depth,
                                        std::chrono::milliseconds timeout);

}  // namespace dapple::live
