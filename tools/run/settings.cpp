#include "tools/run/settings.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/hex.hpp>
#include <cstdlib>
#include <format>

#include "base/strings.h"
#include "config/key_secret.h"
#include "config/option_table.h"
#include "dat_compat/registry/lines.h"
#include "tools/run/installation.h"

namespace dapple::run {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view own_prefix = "DAPPLE_";
/// The variables that Dapple and its libdat2 read.
constexpr std::array provider_prefixes{own_prefix, "DAPL_"sv, "DAT_"sv};
constexpr std::array stack_prefixes{"MV2_"sv, "OMPI_"sv, "I_MPI_"sv, "MPI_"sv, "MPIRUN_"sv};

bool has_prefix(std::string_view name, const auto& prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

/// Whether a shell or a module file can set a variable of this name.
bool is_identifier(std::string_view name) {
  return to_lower_case(name).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") ==
         std::string::npos;
}

Options parse_options() {
  auto configuration = parse_configuration("", read_process_environment());
  if (!configuration) throw tool::UsageError{configuration.error().message};
  return std::move(configuration->options);
}

void set_variable(std::string_view name, std::string_view value) {
  if (setenv(std::string{name}.c_str(), std::string{value}.c_str(), 1) != 0) {
    throw tool::UsageError{std::format("cannot set \"{:.80}\": {}", name, get_errno_text(errno))};
  }
}

const OptionSpec& find_option(std::string_view typed) {
  std::string key = to_lower_case(typed);
  std::ranges::replace(key, '-', '_');
  if (to_upper_case(key).starts_with(own_prefix)) key.erase(0, own_prefix.size());
  const auto found = std::ranges::find(get_option_table(), key, &OptionSpec::key);
  if (found != get_option_table().end()) return *found;

  std::vector<std::string_view> keys;
  for (const OptionSpec& option : get_option_table()) keys.push_back(option.key);
  std::string remedy = "dapple-info --options lists them, and env sets any other variable";
  if (const auto closest = find_closest_match(key, keys))
    remedy = std::format("did you mean {}?", *closest);
  if (const auto hint = describe_non_ascii_character(typed)) remedy = "it contains " + *hint;
  throw tool::UsageError{std::format("\"{:.80}\" is not an option; {}", typed, remedy)};
}

}  // namespace

bool is_setting(std::string_view word) {
  const size_t equals = word.find('=');
  return equals != std::string_view::npos && word.find('/') > equals;
}

std::string apply_setting(std::string_view word) {
  const std::string_view key = word.substr(0, word.find('='));
  const std::string_view value = word.substr(key.size() + 1);
  if (is_identifier(key) && !key.starts_with(own_prefix) &&
      (has_prefix(key, provider_prefixes) || has_prefix(key, stack_prefixes))) {
    set_variable(key, value);
    return std::string{key};
  }
  const OptionSpec& option = find_option(key);
  if (Options unused; !option.syntax.store(trim_whitespace(value), unused)) {
    const auto hint = describe_non_ascii_character(value);
    throw tool::UsageError{std::format("\"{:.80}\" is not valid; {} takes: {}{}", word, option.key,
                                       option.syntax.range(),
                                       hint ? "; it contains " + *hint : "")};
  }
  set_variable(option.variable(), value);
  return option.variable();
}

void make_path_settings_absolute() {
  if (const auto registry = get_registry_override()) {
    set_variable("DAT_OVERRIDE", make_absolute_path(*registry).string());
  }
  if (const std::string key_file = parse_options().key_file; !key_file.empty()) {
    set_variable("DAPPLE_KEY_FILE", make_absolute_path(key_file).string());
  }
}

void check_settings() { parse_options(); }

void check_key_file() {
  const std::string path = parse_options().key_file;
  if (path.empty()) return;
  SecretBuffer buffer;
  const auto secret = read_key_secret(path, buffer);
  if (!secret) tool::fail("{}", secret.error().message);
}

bool is_provider_variable(std::string_view name) { return has_prefix(name, provider_prefixes); }

std::map<std::string, std::string> get_provider_variables() {
  std::map<std::string, std::string> variables;
  for (const std::string_view assignment : read_process_environment()) {
    const std::string_view name = assignment.substr(0, assignment.find('='));
    if (name == assignment || !is_identifier(name) || name == run_marker_variable) continue;
    // Other programs have variables that start with DAT_, and a module file must not record them.
    const bool is_foreign = name.starts_with("DAT_") && name != "DAT_OVERRIDE";
    if (is_provider_variable(name) && !is_foreign) {
      variables.emplace(name, assignment.substr(name.size() + 1));
    }
  }
  return variables;
}

std::string pack_settings() {
  std::string settings;
  for (const auto& [name, value] : get_provider_variables()) {
    settings.append(name).append("=").append(value).push_back('\0');
  }
  return boost::algorithm::hex(settings);
}

void apply_packed_settings(std::string_view packed) try {
  const std::string settings = boost::algorithm::unhex(std::string{packed});
  for (const std::string_view variable : split_words(settings, "\0"sv)) {
    const size_t equals = variable.find('=');
    if (equals == std::string_view::npos || !has_prefix(variable, provider_prefixes)) {
      throw tool::UsageError{"--settings takes only what dapple-run itself has packed"};
    }
    set_variable(variable.substr(0, equals), variable.substr(equals + 1));
  }
} catch (const boost::algorithm::hex_decode_error&) {
  throw tool::UsageError{"--settings takes hexadecimal digits"};
}

}  // namespace dapple::run
