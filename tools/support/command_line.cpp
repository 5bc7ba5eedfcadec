#include "tools/support/command_line.h"

#include <algorithm>
#include <boost/program_options.hpp>
#include <cerrno>
#include <cstdio>
#include <format>
#include <iostream>
#include <print>
#include <vector>

#include "base/strings.h"
#include "tools/support/failure.h"

namespace dapple::tool {

namespace po = boost::program_options;

std::uint64_t parse_number(std::string_view text, std::string_view flag, std::uint64_t min,
                           std::uint64_t max) {
  // parse_integer returns INT64_MAX on overflow.
  max = std::min<std::uint64_t>(max, INT64_MAX - 1);
  std::string_view digits = text;
  int shift = 0;
  if (const auto unit = std::string_view{"KMGkmg"}.find(text.empty() ? ' ' : text.back());
      unit != std::string_view::npos) {
    shift = 10 * static_cast<int>(unit % 3 + 1);
    digits.remove_suffix(1);
  }
  // A negative or malformed number converts to a value above `max`.
  const auto number = static_cast<std::uint64_t>(parse_integer(digits).value_or(-1));
  if (number > (max >> shift) || (number << shift) < min) {
    fail<UsageError>("{} takes a number from {} to {}, not '{}'", flag, min, max, text);
  }
  return number << shift;
}

void flush_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail("cannot write the output");
}

struct CommandLine::Parser {
  std::string usage;
  const char* help_names = nullptr;
  std::vector<po::options_description> sections;
  po::positional_options_description positional;
  po::variables_map given;

  po::options_description_easy_init add_options() {
    if (sections.empty()) add_section("Options");
    return sections.back().add_options();
  }

  void add_section(const char* title) { sections.emplace_back(title, 100, 60); }

  void parse(int argc, char** argv) {
    add_options()(help_names, "print this text")("version", "print the version");
    po::options_description options;
    for (const auto& section : sections) options.add(section);
    po::command_line_parser parser{argc, argv};
    parser.options(options);
    if (positional.max_total_count() != 0) parser.positional(positional);
    const auto parsed = parser.run();
    for (const auto& option : parsed.options) {
      if (option.string_key.empty()) fail<UsageError>("unexpected argument '{}'", option.value[0]);
    }
    po::store(parsed, given);
  }
};

CommandLine::CommandLine(std::string usage, const char* help_names)
    : parser_{std::make_unique<Parser>()} {
  parser_->usage = std::move(usage);
  parser_->help_names = help_names;
}

CommandLine::~CommandLine() = default;

std::string CommandLine::get_long_name(std::string_view names) {
  return std::format("--{}", names.substr(0, names.find(',')));
}

void CommandLine::add_section(const char* title) { parser_->add_section(title); }

void CommandLine::add_usage_flag(char letter) {
  parser_->add_options()(std::format("usage,{}", letter).c_str(), "the same as --help");
}

void CommandLine::add_flag(const char* names, bool& target, const char* help) {
  parser_->add_options()(names, po::bool_switch(&target), help);
}

void CommandLine::add_text(const char* names, const char* placeholder, std::string& target,
                           const char* help) {
  const auto set = [names, &target](const std::string& text) {
    if (text.empty()) fail<UsageError>("{} cannot be empty", get_long_name(names));
    target = text;
  };
  add_value(names, placeholder, set, help);
}

void CommandLine::add_value(const char* names, const char* placeholder, Setter set,
                            const char* help, bool is_optional) {
  auto* value = po::value<std::string>()->value_name(placeholder)->notifier(std::move(set));
  if (is_optional) value->implicit_value("", "");
  parser_->add_options()(names, value, help);
}

void CommandLine::add_words(const char* names, const char* placeholder, std::string& target,
                            const char* help) {
  using Words = std::vector<std::string>;
  const auto set = [&target](const Words& words) { target = join(words, " "); };
  parser_->add_options()(
      names, po::value<Words>()->value_name(placeholder)->multitoken()->notifier(set), help);
}

void CommandLine::add_positional(const char* name) { parser_->positional.add(name, 1); }

bool CommandLine::is_given(const char* name) const {
  return parser_->given.contains(name) && !parser_->given[name].defaulted();
}

int CommandLine::run(int argc, char** argv, const std::function<void()>& body) {
  constexpr int usage_status = 2;
  const auto print_usage_error = [](const std::exception& error) {
    print_error(std::format("{} (see --help)", error.what()));
    return usage_status;
  };
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    parser_->parse(argc, argv);
    if (is_given("help") || is_given("usage")) {
      std::cout << "Usage: " << program_invocation_short_name << ' ' << parser_->usage << '\n';
      for (const auto& section : parser_->sections) std::cout << '\n' << section;
    } else if (is_given("version")) {
      std::println("{} (Dapple) {}", program_invocation_short_name, PACKAGE_VERSION);
    } else {
      po::notify(parser_->given);
      body();
      check_teardown();
    }
    flush_output();
    return EXIT_SUCCESS;
  } catch (const po::error& error) {
    return print_usage_error(error);
  } catch (const UsageError& error) {
    return print_usage_error(error);
  } catch (const std::exception& error) {
    print_error(error.what());
    return EXIT_FAILURE;
  }
}

}  // namespace dapple::tool
