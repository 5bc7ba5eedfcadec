// The environment in which a DAT program runs on Dapple.
#pragma once

#include <string>
#include <vector>

namespace dapple::run {

struct Variable {
  std::string name;
  std::string value;          ///< The complete value, with what the user had set.
  std::string added_items{};  ///< For a list of paths, Dapple's part of it. Otherwise empty.
  /// The variables whose presence makes a module file omit this one, besides this one itself.
  std::vector<std::string> conflicts{};
  bool overrides_user = false;
};

/// The variables to set, given this process's environment. They keep what the user has set, and
/// setting them twice changes nothing. Throws if the installation is incomplete, or if the loader
/// cannot take its path. `is_dapple_required` is the flag --require.
std::vector<Variable> get_job_environment(bool is_dapple_required);

/// The variable's value in this process; empty if it is unset.
std::string get_variable(const std::string& name);

}  // namespace dapple::run
