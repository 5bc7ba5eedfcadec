// Prints the rows of the table of stacks in docs/mpi.md.
#include <cstdio>
#include <string>

#include "dat_compat/registry/stacks.h"

namespace {

using dapple::StackSetting;

std::string format_settings(const dapple::Stack& stack, StackSetting::Scope scope) {
  std::string cell;
  for (const StackSetting& setting : stack.settings) {
    if (setting.scope != scope) continue;
    cell.append(cell.empty() ? "`" : ", `").append(setting.variable).append("=");
    cell.append(setting.value).append("`");
    if (setting.increment_per_rank != 0) {
      cell += " plus " + std::to_string(setting.increment_per_rank) + " for each rank";
    }
  }
  return cell.empty() ? "nothing" : cell;
}

}  // namespace

int main() {
  using enum StackSetting::Scope;
  for (const dapple::Stack* stack : dapple::all_stacks) {
    std::string row = "| ";
    for (const std::string_view cell : {stack->name, stack->dat_versions, stack->test_coverage}) {
      row.append(cell).append(" | ");
    }
    for (const auto scope : {always, without_rdma, large_job, two_sided_only})
      row += format_settings(*stack, scope) + " | ";
    std::puts((row + format_settings(*stack, required) + " |").c_str());
  }
}
