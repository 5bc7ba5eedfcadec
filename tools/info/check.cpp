#include "tools/info/check.h"

#include <algorithm>
#include <array>
#include <format>

namespace dapple::info {

Findings check_all(const std::string& registry_path, const std::string& entry, unsigned seconds) {
  constexpr std::array severity_names{"ok", "note", "warning", "error"};
  std::vector<Finding> findings = check_registry(registry_path, entry, seconds);
  if (auto finding = check_environment()) findings.insert(findings.begin(), std::move(*finding));
  std::ranges::move(check_host(), std::back_inserter(findings));

  Table table{"findings",
              "Checks of " + registry_path + " and this host",
              {"status", "line", "subject", "message"}};
  for (const auto& [severity, line, subject, message] : findings) {
    table.rows.push_back(
        {std::string{severity_names.at(static_cast<size_t>(severity))}, line, subject, message});
  }
  const auto error_count = std::ranges::count(findings, Severity::error, &Finding::severity);
  return {
      {table},
      error_count == 0 ? "" : std::format("{} error{}", error_count, error_count == 1 ? "" : "s")};
}

}  // namespace dapple::info
