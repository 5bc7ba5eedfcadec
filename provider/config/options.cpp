#include "config/options.h"

#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <format>

#include "base/strings.h"
#include "config/option_table.h"

namespace dapple {
namespace {

// An entry that sets every option needs about an eighth of this.
constexpr size_t max_instance_data_size = 4096;
constexpr std::string_view from_registry = "dat.conf";
constexpr std::string_view instance_syntax = "the form is \"NETWORK [PORT] [KEY=VALUE ...]\"";

struct Assignment {
  std::string_view name;
  std::string_view value;
};

std::optional<Assignment> parse_assignment(std::string_view text) {
  const size_t equals = text.find('=');
  if (equals == std::string_view::npos) return std::nullopt;
  return Assignment{text.substr(0, equals), trim_whitespace(text.substr(equals + 1))};
}

/// Splits at whitespace, but keeps "key = value" together.
std::vector<std::string> split_instance_data(std::string_view instance_data) {
  std::vector<std::string> words;
  for (const std::string_view word : split_words(instance_data)) {
    const bool continues = !words.empty() && (word.starts_with('=') ||
                                              (words.back().ends_with('=') && !word.contains('=')));
    if (!continues) words.emplace_back();
    words.back() += word;
  }
  return words;
}

const OptionSpec* find_closest_option(std::string_view key) {
  std::vector<std::string_view> keys;
  for (const OptionSpec& option : get_option_table()) keys.push_back(option.key);
  const auto closest = find_closest_match(key, keys);
  return closest ? &*std::ranges::find(get_option_table(), *closest, &OptionSpec::key) : nullptr;
}

/// Starts from the defaults, and applies each source of settings on top.
class ConfigurationReader {
 public:
  ConfigurationReader() {
    result_.options.selector = "auto";
    for (const OptionSpec& option : get_option_table()) {
      result_.settings.push_back({&option, {}, {}});
      assign(result_.settings.back(), option.default_value, "default");
    }
  }

  Result<void> read_instance_data(std::string_view text) {
    if (text.size() > max_instance_data_size) {
      return make_config_error("the instance data in dat.conf has {} bytes; the limit is {}",
                               text.size(), max_instance_data_size);
    }
    size_t position = 0;
    for (const std::string& word : split_instance_data(text)) {
      const auto assignment = parse_assignment(word);
      auto read = assignment ? read_key(*assignment) : read_positional(word, position++);
      if (!read) return append_non_ascii_hint(read.error(), word);
      if (assignment) position = 2;
    }
    return {};
  }

  Result<void> read_environment(const std::vector<std::string_view>& environment) {
    std::vector<Assignment> variables;
    for (const std::string_view entry : environment) {
      const auto variable = parse_assignment(entry);
      if (variable && !variable->value.empty()) variables.push_back(*variable);
    }
    for (Setting& setting : result_.settings) {
      const auto dapple_variable =
          std::ranges::find(variables, setting.option->variable(), &Assignment::name);
      const auto ofa_variable =
          std::ranges::find(variables, setting.option->ofa_variable, &Assignment::name);
      if (dapple_variable != variables.end()) {
        if (!assign(setting, dapple_variable->value, dapple_variable->name))
          return reject_variable(setting, *dapple_variable);
        variables.erase(dapple_variable);
      } else if (ofa_variable != variables.end() && !ofa_variable->name.empty()) {
        if (!assign_or_clamp(setting, *ofa_variable))
          return reject_variable(setting, *ofa_variable);
      }
    }
    for (const Assignment& variable : variables) warn_if_misspelt(variable.name);
    return {};
  }

  Configuration finish() { return std::move(result_); }

 private:
  /// Returns whether the option takes the value. If not, nothing changes.
  bool assign(Setting& setting, std::string_view value, std::string_view source) {
    if (!setting.option->syntax.store(value, result_.options)) return false;
    setting.value = value;
    setting.source = source;
    return true;
  }

  /// As `assign`, but brings a number into range, with a warning. OFA DAPL checks no range, and a
  /// job script that ran on it should still run.
  bool assign_or_clamp(Setting& setting, Assignment variable) {
    if (assign(setting, variable.value, variable.name)) return true;
    const OptionSyntax& syntax = setting.option->syntax;
    const auto number = parse_integer(variable.value);
    if (!number || syntax.clamp == nullptr) return false;
    const std::string nearest = std::to_string(syntax.clamp(*number));
    result_.warnings.push_back(std::format("{}={:.80} is out of range ({}); using {}",
                                           variable.name, variable.value, syntax.range(), nearest));
    return assign(setting, nearest, variable.name);
  }

  static std::unexpected<Error> reject_value(const Setting& setting, Assignment given,
                                             std::string_view source) {
    return make_config_error("\"{}={:.80}\" in {} is not valid; {} takes: {}", given.name,
                             given.value, source, setting.option->key,
                             setting.option->syntax.range());
  }

  static std::unexpected<Error> reject_variable(const Setting& setting, Assignment given) {
    return append_non_ascii_hint(reject_value(setting, given, "the environment").error(),
                                 given.value);
  }

  Result<void> read_positional(std::string_view word, size_t position) {
    if (position == 0) {
      result_.options.selector = equals_ignoring_case(word, "auto") ? "auto" : word;
      return {};
    }
    if (position > 1) {
      return make_config_error("\"{:.80}\" in dat.conf is unexpected at this position; {}", word,
                               instance_syntax);
    }
    const auto port = parse_integer(word);
    if (!port || *port < 0 || *port > UINT8_MAX) {
      return make_config_error("\"{:.80}\" in dat.conf is not a port number from 0 to 255; {}",
                               word, instance_syntax);
    }
    result_.options.port = static_cast<uint32_t>(*port);
    return {};
  }

  Result<void> read_key(Assignment given) {
    std::string key = to_lower_case(given.name);
    std::ranges::replace(key, '-', '_');
    const auto setting = std::ranges::find(result_.settings, key,
                                           [](const Setting& each) { return each.option->key; });
    if (setting == result_.settings.end()) {
      const OptionSpec* closest = find_closest_option(key);
      return make_config_error("\"{:.80}\" in dat.conf is not an option; {}", given.name,
                               closest != nullptr ? std::format("did you mean {}?", closest->key)
                                                  : "dapple-info --options lists them");
    }
    if (setting->source == from_registry && setting->value != given.value) {
      return make_config_error(
          "{} is given twice in dat.conf, as \"{:.80}\" and \"{:.80}\"; keep one", key,
          setting->value, given.value);
    }
    if (!assign(*setting, given.value, from_registry)) {
      return reject_value(*setting, given, from_registry);
    }
    return {};
  }

  void warn_if_misspelt(std::string_view name) {
    constexpr std::string_view prefix = "DAPPLE_";
    if (!equals_ignoring_case(name.substr(0, prefix.size()), prefix)) return;
    if (name == run_marker_variable) return;
    if (name.starts_with("DAPPLE_TEST_")) return;  // Reserved for the test suite.
    const OptionSpec* closest = find_closest_option(name.substr(prefix.size()));
    result_.warnings.push_back(
        std::format("{:.80} is not an option and is ignored; {}", name,
                    closest != nullptr ? std::format("did you mean {}?", closest->variable())
                                       : "dapple-info --options lists them"));
  }

  Configuration result_;
};

}  // namespace

std::unexpected<Error> append_non_ascii_hint(Error error, std::string_view rejected_text) {
  if (const auto hint = describe_non_ascii_character(rejected_text))
    error.message += "; it contains " + *hint;
  return std::unexpected{std::move(error)};
}

Result<Configuration> parse_configuration(std::string_view instance_data,
                                          const std::vector<std::string_view>& environment) {
  ConfigurationReader reader;
  return reader.read_instance_data(instance_data)
      .and_then([&] { return reader.read_environment(environment); })
      .transform([&] { return reader.finish(); });
}

std::vector<std::string_view> read_process_environment() {
  std::vector<std::string_view> entries;
  if (getauxval(AT_SECURE) != 0 || environ == nullptr) return entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return entries;
}

Result<Options> read_options(std::string_view instance_data) {
  auto configuration = parse_configuration(instance_data, read_process_environment());
  if (!configuration) return forward_error(configuration);
  if (configuration->options.log_level >= log::Level::warn) {
    for (const std::string& warning : configuration->warnings) log::warn_once(warning);
  }
  return std::move(configuration->options);
}

}  // namespace dapple
