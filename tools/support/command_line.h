// Flags, --help, --version and the exit status, alike in every tool.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace dapple::tool {

/// Parses a decimal or 0x number with an optional K, M or G (powers of 1024). Throws a UsageError
/// that names `flag` unless it is within [min, max].
std::uint64_t parse_number(std::string_view text, std::string_view flag, std::uint64_t min,
                           std::uint64_t max);

/// Flushes stdout, and throws if any write to it has failed.
void flush_output();

/// Keeps Boost.Program_options, which is slow to compile, in one translation unit.
/// `names` has its syntax: "size,b" declares --size and -b.
class CommandLine {
 public:
  using Setter = std::function<void(const std::string&)>;

  /// `usage` follows the program's name at the top of --help. Pass "help,h" as `help_names` unless
  /// the tool uses -h for something else.
  explicit CommandLine(std::string usage, const char* help_names = "help");
  ~CommandLine();

  /// Lists the flags that are added from now on under `title` in --help.
  void add_section(const char* title);
  /// Adds --usage, with this short name, as an alias of --help.
  void add_usage_flag(char letter);
  void add_flag(const char* names, bool& target, const char* help);
  /// Rejects an empty value.
  void add_text(const char* names, const char* placeholder, std::string& target, const char* help);
  /// With `is_optional`, the flag may have no value, and `set` then receives an empty string.
  void add_value(const char* names, const char* placeholder, Setter set, const char* help,
                 bool is_optional = false);
  /// Adds a flag that takes one or more arguments, which `target` receives joined with spaces.
  void add_words(const char* names, const char* placeholder, std::string& target, const char* help);

  template <typename Number>
  void add_number(const char* names, Number& target, std::uint64_t min, std::uint64_t max,
                  const char* help, const char* placeholder = "N") {
    const auto set = [=, &target](const std::string& text) {
      target = static_cast<Number>(parse_number(text, get_long_name(names), min, max));
    };
    add_value(names, placeholder, set, help);
  }

  /// Accepts one positional argument as the value of the flag `name`.
  void add_positional(const char* name);

  /// Whether the flag with the long name `name` was given. Valid within the body of run().
  [[nodiscard]] bool is_given(const char* name) const;

  /// Parses the arguments, runs `body`, and returns the exit status: 2 for a usage error, 1 for
  /// any other exception, else 0.
  int run(int argc, char** argv, const std::function<void()>& body);

 private:
  static std::string get_long_name(std::string_view names);

  struct Parser;
  std::unique_ptr<Parser> parser_;
};

}  // namespace dapple::tool
