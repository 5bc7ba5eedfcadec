#include "tools/register/entries.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>

#include "dat_compat/registry/adapters.h"

namespace dapple::registration {
namespace {

using Fields = std::vector<std::string>;
constexpr size_t library_field = 4;

/// libdat2 finds an entry only by the thread safety that a program requests, so each name has two.
/// Nearly all programs request the first.
constexpr std::array thread_safeties{false, true};

std::string format_entry(const StandardEntry& entry, bool thread_safe, const std::string& library) {
  std::ostringstream text;
  text << entry.name
       << (thread_safe ? " u2.0 threadsafe default " : " u2.0 nonthreadsafe default ");
  if (library.find_first_of(" \t\"#\\") == std::string::npos) {
    text << library;
  } else {
    text << std::quoted(library);
  }
  text << " dapple.1.0 " << std::quoted(entry.instance_data) << " \"\"\n";
  return text.str();
}

/// Each line with its terminator.
std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const size_t length = std::min(text.find('\n'), text.size() - 1) + 1;
    lines.push_back(text.substr(0, length));
    text.remove_prefix(length);
  }
  return lines;
}

/// Looser than libdat2, so that a standard line is recognized after an editor has changed its
/// terminator. A comment counts as more fields, so a line that someone has annotated is not
/// standard.
Fields split_fields_leniently(std::string_view line) {
  std::istringstream text{std::string{line}};
  Fields fields;
  for (std::string field; text >> std::quoted(field);) fields.push_back(field);
  return fields;
}

bool is_standard(const Fields& fields) {
  const auto matches = [&](const StandardEntry& entry) {
    return fields == split_fields_leniently(
                         format_entry(entry, fields[2] == "threadsafe", fields[library_field]));
  };
  return fields.size() > library_field && is_dapple_library(fields[library_field]) &&
         std::ranges::any_of(standard_entries, matches);
}

}  // namespace

std::string remove_standard_entries(std::string_view registry) {
  std::string kept;
  for (const std::string_view line : split_lines(registry)) {
    if (!is_standard(split_fields_leniently(line))) kept += line;
  }
  return kept;
}

std::string format_missing_entries(std::string_view registry, const std::string& library) {
  const auto lines = parse_registry(registry);
  std::string missing;
  for (const bool thread_safe : thread_safeties) {
    for (const StandardEntry& entry : standard_entries) {
      // A name that the user has defined gets no thread-safe line with other settings.
      const bool is_defined = std::ranges::any_of(lines, [&](const RegistryLine& line) {
        return line.name == entry.name && (thread_safe ? line.serves_dat2() : line.is_reachable());
      });
      if (!is_defined) missing += format_entry(entry, thread_safe, library);
    }
  }
  return missing;
}

std::vector<std::string> get_dapple_entry_names(std::string_view registry) {
  std::vector<std::string> names;
  for (const RegistryLine& line : parse_registry(registry)) {
    if (line.loads_dapple()) names.push_back(line.name);
  }
  return names;
}

}  // namespace dapple::registration
