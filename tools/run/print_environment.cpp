#include "tools/run/print_environment.h"

#include <boost/algorithm/string/replace.hpp>
#include <format>

#include "tools/run/installation.h"

namespace dapple::run {
namespace {

std::string quote_for_tcl(std::string text) {
  for (const std::string special : {"\\", "\"", "$", "[", "{", "}"}) {
    boost::replace_all(text, special, '\\' + special);
  }
  return '"' + text + '"';
}

/// Unloading a module runs it again, with setenv inverted. The marker variable then shows that the
/// value is the module's and not the user's.
std::string format_default(const Variable& variable) {
  const std::string marker = "_DAPPLE_SET_" + variable.name;
  std::string condition = std::format("![info exists ::env({})]", variable.name);
  for (const std::string& conflict : variable.conflicts) {
    condition += std::format(" && ![info exists ::env({})]", conflict);
  }
  return std::format(
      "if {{[info exists ::env({0})] || {1}}} {{\n  setenv {2} {3}\n  setenv {0} 1\n}}\n", marker,
      condition, variable.name, quote_for_tcl(variable.value));
}

}  // namespace

std::string format_shell_commands(const std::vector<Variable>& variables) {
  std::string commands;
  for (const Variable& variable : variables) {
    commands += std::format("export {}='{}'\n", variable.name,
                            boost::replace_all_copy(variable.value, "'", R"('\'')"));
  }
  return commands;
}

std::string format_module_commands(const std::vector<Variable>& variables) {
  const std::filesystem::path program = get_program_path();
  // An empty item of MANPATH stands for the system's directories.
  std::string commands =
      std::format("prepend-path PATH {}\nprepend-path MANPATH {}\nappend-path MANPATH \"\"\n",
                  quote_for_tcl(program.parent_path()),
                  quote_for_tcl(relocate_directory(program, DAPPLE_MANDIR)));
  for (const Variable& variable : variables) {
    if (!variable.added_items.empty()) {
      commands +=
          std::format("{}-path {} {}\n", variable.name == "LD_PRELOAD" ? "append" : "prepend",
                      variable.name, quote_for_tcl(variable.added_items));
    } else if (variable.overrides_user) {
      commands += std::format("setenv {} {}\n", variable.name, quote_for_tcl(variable.value));
    } else {
      commands += format_default(variable);
    }
  }
  return commands;
}

}  // namespace dapple::run
