#include "dat_compat/registry/adapters.h"

#include <unistd.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cstdlib>
#include <format>
#include <set>
#include <tuple>

#include "base/strings.h"

namespace dapple {
namespace {

using namespace std::string_view_literals;

/// Undoes what editors and web pages do to plain text. Dropping the NUL bytes reads UTF-16.
std::string normalize_text(std::string_view text) {
  constexpr std::pair<std::string_view, std::string_view> replacements[] = {
      {"\0"sv, ""},    {"\xff\xfe", ""}, {"\xfe\xff", ""}, {"\ufeff", ""},
      {"\u200b", ""},  {"\r\n", "\n"},   {"\r", "\n"},     {"\u00a0", " "},
      {"\u202f", " "}, {"\u201c", "\""}, {"\u201d", "\""}};
  std::string plain{text};
  for (const auto& [variant, standard] : replacements) boost::replace_all(plain, variant, standard);
  return plain;
}

/// Whether the word could name a device or interface, and could not be parsed as an option.
bool is_device_word(std::string_view word) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789_-.:";
  return !word.empty() && to_lower_case(word).find_first_not_of(allowed) == std::string::npos;
}

/// OFA's rdma_cm provider reports an IPv4 address, and programs written for it may rely on that.
std::string format_device_with_fallback(std::string_view device, std::string_view port,
                                        bool rdma_cm) {
  return std::format("{} {} fallback=auto{}", is_device_word(device) ? device : "auto",
                     parse_integer(port) ? port : "0", rdma_cm ? " addr=inet" : "");
}

std::string convert_foreign_entry(const RegistryLine& line) {
  auto words = split_words(line.instance_data);
  words.resize(2);
  return format_device_with_fallback(
      words[0], words[1],
      line.library.contains("libdaplofa") || line.library.contains("libdaplcma"));
}

/// OFA's names are PREFIX-[KIND-]...INTERFACE for rdma_cm, and PREFIX-[KIND-]...DEVICE-PORT with
/// an optional letter for the other providers, as in ofa-v2-cma-roe-eth2 and ofa-v2-mlx5_1-1u.
std::string convert_adapter_name(std::string_view name) {
  const auto strip_prefix = [&](std::string_view prefix) {
    const bool found = equals_ignoring_case(name.substr(0, prefix.size()), prefix);
    if (found) name.remove_prefix(prefix.size());
    return found;
  };
  if (!strip_prefix("ofa-v2-") && !strip_prefix("OpenIB-"))
    return format_device_with_fallback(name, "0", false);

  // These names from OFA's own dat.conf files do not spell out their interfaces.
  constexpr std::pair<std::string_view, std::string_view> aliases[] = {
      {"cma", "ib0"}, {"cma-1", "ib1"}, {"cma-2", "ib2"}, {"cma-3", "ib3"}, {"bond", "bond0"}};
  for (const auto& [alias, interface] : aliases) {
    if (equals_ignoring_case(name, alias)) return format_device_with_fallback(interface, "0", true);
  }
  const bool is_scm_or_ucm = strip_prefix("scm-") || strip_prefix("ucm-");
  strip_prefix("cma-");
  strip_prefix("roe-");
  const size_t dash = name.rfind('-');
  if (dash == std::string_view::npos) return format_device_with_fallback(name, "0", !is_scm_or_ucm);
  const std::string_view suffix = name.substr(dash + 1);
  return format_device_with_fallback(name.substr(0, dash),
                                     suffix.substr(0, suffix.find_first_of("usmUSM")), false);
}

/// Whether the text mentions the option, in any spelling that the option parser accepts.
bool mentions_option(std::string_view text, std::string_view key) {
  std::string lower = to_lower_case(text);
  std::ranges::replace(lower, '-', '_');
  return std::ranges::contains(split_words(lower, " \t=\"'"), key);
}

bool has_job_key(const RegistryLine& line) {
  return line.loads_dapple() && mentions_option(line.instance_data, "key_file");
}

const StandardEntry* find_standard_entry(std::string_view name) {
  for (const StandardEntry& entry : standard_entries) {
    if (equals_ignoring_case(entry.name, name)) return &entry;
  }
  return nullptr;
}

}  // namespace

std::string add_default_option(std::string_view instance_data, std::string_view key,
                               std::string_view value) {
  if (mentions_option(instance_data, key)) return std::string{instance_data};
  return std::format("{} {}={}", instance_data, key, value);
}

Adapters::Adapters(std::string_view text, std::string path) : path_{std::move(path)} {
  const std::string plain = normalize_text(text);
  int64_t number = 0;
  for (std::string_view rest = plain; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    add_line(++number, trim_whitespace(line));
  }
}

Adapters Adapters::read() {
  const std::string path = get_registry_path();
  const auto text = read_registry_text(path);
  Adapters adapters{text.value_or(""), path};
  const bool is_named = get_registry_override().has_value();
  if (!text && (is_named || access(path.c_str(), F_OK) == 0)) {
    adapters.read_error_ = text.error().message;
  } else if (is_named && adapters.lines_.empty()) {
    adapters.read_error_ =
        std::format("the registry \"{}\" is empty: no line has the form {}", path, line_syntax);
  }
  if (is_named && !adapters.read_error_.empty()) {
    adapters.read_error_ += "; correct DAT_OVERRIDE, or unset it";
  }
  return adapters;
}

void Adapters::add_line(int64_t number, std::string_view text) {
  if (text.empty() || text.starts_with('#')) return;
  RegistryLine line;
  line.number = number;
  line.text = text;
  const auto fields = split_fields(text);
  // Only the last field, which no provider ever sees, may be omitted.
  if (fields && (fields->size() == field_count || fields->size() == field_count - 1)) {
    const std::vector<std::string>& field = *fields;
    line.name = trim_whitespace(field[0]);
    line.major = field[1].find('2') == 1 ? 2 : 1;
    line.thread_safe = equals_ignoring_case(field[2], "threadsafe");
    line.is_default = !equals_ignoring_case(field[3], "nondefault");
    line.library = to_lower_case(trim_whitespace(field[4]));
    line.instance_data = field[6];
  }
  // Only Dapple has key_file, so a line that mentions it is Dapple's, whatever its library.
  const std::string content = fields ? join(*fields, " ") : std::string{text};
  const bool loses_key = mentions_option(content, "key_file") && !has_job_key(line);
  if (loses_key || (!line.loads_dapple() && to_lower_case(content).contains("libdapple"))) {
    line.name = split_words(text, " \t\"").at(0);
    line.library = "libdapple.so.2";
    line.parse_error = std::format(
        "{} line {} is not an entry: {}", path_, number,
        !fields ? "a quote is not closed; close it" : std::format("write {}", line_syntax));
    if (fields && loses_key) {
      line.parse_error += ", with libdapple.so.2 as LIBRARY and key_file in INSTANCE DATA";
    }
    if (const auto hint = describe_non_ascii_character(text)) {
      line.parse_error += "; it contains " + *hint;
    }
    warnings_.push_back(line.parse_error);
  }
  if (!line.library.empty()) lines_.push_back(std::move(line));
}

std::string Adapters::normalize_name(std::string_view name) const {
  const std::string plain = normalize_text(name);
  name = trim_whitespace(plain);
  if (name.size() > 2 && name.front() == name.back() && (name[0] == '"' || name[0] == '\'')) {
    name = trim_whitespace(name.substr(1, name.size() - 2));
  }
  const bool is_alias = name == default_adapter_alias && find_line(name, false) == nullptr;
  return is_alias ? get_first_name() : std::string{name};
}

const RegistryLine* Adapters::find_line(std::string_view name, bool thread_safe) const {
  const auto get_priority = [&](const RegistryLine& line) {
    return std::tuple{equals_ignoring_case(line.name, name), line.loads_dapple(), line.name == name,
                      // A malformed line with a key must not fall back to a line without one.
                      line.parse_error.empty()                 ? 1
                      : mentions_option(line.text, "key_file") ? 2
                                                               : 0,
                      line.is_default, line.major == DAT_VERSION_MAJOR,
                      line.thread_safe == thread_safe};
  };
  const auto best = std::ranges::max_element(lines_, {}, get_priority);
  return best != lines_.end() && equals_ignoring_case(best->name, name) ? &*best : nullptr;
}

Result<void> Adapters::reject_misspelt_name(std::string_view name) const {
  std::vector<std::string_view> keyed_names;
  for (const RegistryLine& line : lines_) {
    if (has_job_key(line)) keyed_names.push_back(line.name);
  }
  auto intended = find_closest_match(name, keyed_names);
  // MVAPICH2 truncates a name to 31 characters.
  for (const std::string_view keyed_name : keyed_names) {
    if (keyed_name.starts_with(name)) intended = keyed_name;
  }
  if (!intended) return {};
  return fail(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED,
              "cannot open \"{}\": {} has no entry of that name; did you mean {}, which has a "
              "key_file?",
              name, path_, *intended);
}

Result<std::string> Adapters::find_instance_data(std::string_view typed_name,
                                                 bool thread_safe) const {
  const std::string name = normalize_name(typed_name);
  if (!read_error_.empty()) {
    return fail(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED, "cannot open {}: {}", name,
                read_error_);
  }
  const RegistryLine* line = find_line(name, thread_safe);
  if (line != nullptr && line->loads_dapple()) {
    if (line->parse_error.empty()) return line->instance_data;
    return fail(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED,
                "cannot open {}: correct {} line {}", name, path_, line->number);
  }
  if (const StandardEntry* entry = find_standard_entry(name)) {
    return std::string{entry->instance_data};
  }
  if (line != nullptr) return convert_foreign_entry(*line);
  return reject_misspelt_name(name).transform([&] { return convert_adapter_name(name); });
}

bool Adapters::is_dapple_name(std::string_view typed_name) const {
  const std::string name = normalize_name(typed_name);
  const RegistryLine* line = find_line(name, false);
  return (line != nullptr && line->loads_dapple()) || find_standard_entry(name) != nullptr;
}

std::string Adapters::find_keyed_entry_name() const {
  const auto line = std::ranges::find_if(lines_, has_job_key);
  return line != lines_.end() ? line->name : "";
}

std::string Adapters::get_first_name() const {
  const std::vector<std::string> names = get_entry_names();
  return names.empty() ? std::string{standard_entries[0].name} : names[0];
}

std::vector<std::string> Adapters::get_entry_names() const {
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const RegistryLine& line : lines_) {
    if (line.loads_dapple() && seen.insert(line.name).second) names.push_back(line.name);
  }
  return names;
}

std::vector<std::string> Adapters::get_foreign_entry_names() const {
  std::vector<std::string> names;
  for (const RegistryLine& line : lines_) {
    if (!line.loads_dapple()) names.push_back(line.name);
  }
  return names;
}

}  // namespace dapple
