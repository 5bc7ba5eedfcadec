// The one definition of every option. The parser, dapple-info and the test of the manual read it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "config/options.h"

namespace dapple {

/// The values that an option takes, and where they go.
struct OptionSyntax {
  /// Returns false, and changes nothing, for a value that the option does not take.
  bool (*store)(std::string_view value, Options& options);
  std::string (*range)();
  /// The nearest number that the option takes; null where that has no meaning.
  int64_t (*clamp)(int64_t value) = nullptr;
};

struct OptionSpec {
  std::string_view key;
  std::string_view default_value;
  OptionSyntax syntax;
  std::string_view help;
  std::string_view ofa_variable{};  ///< OFA DAPL's name for the same setting, if it has one.

  /// DAPPLE_<KEY>.
  [[nodiscard]] std::string variable() const;
};

std::span<const OptionSpec> get_option_table();

/// dapple-run sets this variable, which is not an option, so that `dapple-info --check` can tell
/// when the loader's variables have been removed.
inline constexpr std::string_view run_marker_variable = "DAPPLE_RUN";

/// An option's effective value, and where it came from.
struct Setting {
  const OptionSpec* option;
  std::string value;
  std::string source;  ///< "default", "dat.conf" or a variable's name.
};

struct Configuration {
  Options options;
  std::vector<Setting> settings;  ///< In the order of the table.
  std::vector<std::string> warnings;
};

/// The pure core of `read_options`. The environment is a list of "NAME=value". Later sources win:
/// default, instance data, DAPL_*, DAPPLE_*.
Result<Configuration> parse_configuration(std::string_view instance_data,
                                          const std::vector<std::string_view>& environment);

/// This process's environment; empty in a set-user-ID program, whose caller is not trusted.
std::vector<std::string_view> read_process_environment();

}  // namespace dapple
