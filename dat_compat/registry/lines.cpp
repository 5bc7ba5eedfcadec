#include "dat_compat/registry/lines.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <format>
#include <fstream>

#include "base/error.h"
#include "base/strings.h"
#include "config/paths.h"

namespace dapple {
namespace {

bool is_all_digits(std::string_view text) {
  return text.find_first_not_of("0123456789") == std::string_view::npos;
}

/// Two runs of digits with a dot between.
bool is_version(std::string_view text) {
  const size_t dot = text.find('.');
  return dot != std::string_view::npos && is_all_digits(text.substr(0, dot)) &&
         is_all_digits(text.substr(dot + 1));
}

bool is_provider_version(std::string_view text) {
  const size_t dot = text.find('.');
  if (dot == 0 || dot == std::string_view::npos) return false;
  text.remove_prefix(dot + 1);
  return is_version(text) && text.front() != '.' && text.back() != '.';
}

/// What an editor may have done to a line that looks right. Empty if nothing.
std::string describe_invisible_error(std::string_view line) {
  const auto contains = [&](std::string_view part) { return line.contains(part); };
  if (contains({"\0", 1})) return "it contains NUL bytes, as UTF-16 does; save the file as UTF-8";
  if (contains("\xef\xbb\xbf")) return "it contains a byte-order mark; save the file without one";
  if (contains("\r")) return "it contains a carriage return; save the file with Unix line endings";
  if (contains("\xc2\xa0")) return "it contains a no-break space; type a plain space";
  if (contains("\xe2\x80\x9c") || contains("\xe2\x80\x9d"))
    return "it contains curly quotes; type plain ones";
  const auto hint = describe_non_ascii_character(line.substr(0, line.find('#')));
  return hint ? "it contains " + *hint : "";
}

/// Fills in the line, or returns its parse error. libdat2 compares only the start of the two
/// keywords.
std::string read_fields(const std::vector<std::string>& fields, RegistryLine& line) {
  if (fields.size() != field_count) {
    return std::format("it has {} field{} and not {}; write {}, or begin a comment with #",
                       fields.size(), fields.size() == 1 ? "" : "s", field_count, line_syntax);
  }
  const std::string& api = fields[1];
  if (!(api.starts_with('u') || api.starts_with('k')) || !is_version(api.substr(1))) {
    return std::format("\"{}\" is not an API version; write u2.0", api);
  }
  line.user_level = api.starts_with('u');
  line.major = static_cast<uint32_t>(std::strtol(&api[1], nullptr, 10));
  line.minor = static_cast<uint32_t>(std::strtol(&api[api.find('.') + 1], nullptr, 10));

  line.thread_safe = fields[2].starts_with("threadsafe");
  if (!line.thread_safe && !fields[2].starts_with("nonthreadsafe")) {
    return std::format("\"{}\" is not a thread-safety word; write nonthreadsafe", fields[2]);
  }
  line.is_default = fields[3].starts_with("default");
  if (!line.is_default && !fields[3].starts_with("nondefault")) {
    return std::format("\"{}\" is not default or nondefault; write default", fields[3]);
  }
  if (!is_provider_version(fields[5])) {
    return std::format(
        "\"{}\" is not a provider version; write a name and two numbers, as in "
        "dapple.1.0",
        fields[5]);
  }
  if (line.name.size() >= DAT_NAME_MAX_LENGTH) {
    return std::format("its name is longer than {} bytes; shorten it", DAT_NAME_MAX_LENGTH - 1);
  }
  line.library = fields[4];
  line.instance_data = fields[6];
  line.platform_data = fields[7];
  return {};
}

}  // namespace

std::optional<std::vector<std::string>> split_fields(std::string_view line) {
  const auto is_whitespace = [](char c) { return c == ' ' || c == '\t'; };
  std::vector<std::string> fields;
  for (size_t index = 0; index < line.size() && line[index] != '#';) {
    const char first = line[index++];
    if (is_whitespace(first)) continue;
    const bool quoted = first == '"';
    std::string& field = fields.emplace_back(quoted ? 0 : 1, first);
    bool closed = false;
    bool escaped = false;
    while (!closed && index < line.size() && (quoted || !is_whitespace(line[index]))) {
      const char c = line[index++];
      closed = c == '"' && !escaped;
      escaped = c == '\\' && !escaped;
      if (!quoted || !(closed || escaped)) field += c;
    }
    if (quoted && !closed) return std::nullopt;
  }
  return fields;
}

bool is_dapple_library(std::string_view path) {
  return path.substr(path.rfind('/') + 1).starts_with("libdapple.so");
}

std::vector<RegistryLine> parse_registry(std::string_view text) {
  std::vector<RegistryLine> lines;
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line_text = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line_text.size() + 1, text.size()));
    const auto fields = split_fields(line_text);
    if (fields && fields->empty()) {
      // With carriage returns alone for line ends, the whole file is part of the first comment.
      if (trim_whitespace(line_text).find('\r') == std::string_view::npos) continue;
      lines.emplace_back().number = number;
      lines.back().parse_error = describe_invisible_error(line_text);
      continue;
    }

    RegistryLine& line = lines.emplace_back();
    line.number = number;
    line.text = line_text;
    if (fields) line.name = fields->front();
    line.parse_error = fields ? read_fields(*fields, line) : "a quote is not closed; close it";
    if (line.parse_error.empty()) continue;
    if (std::string cause = describe_invisible_error(line_text); !cause.empty())
      line.parse_error = std::move(cause);
  }
  return lines;
}

Result<std::string> read_registry_text(const std::string& path) {
  // Debian's registry has 6 KiB. The limit stops a DAT_OVERRIDE that names some other file.
  constexpr std::streamsize max_file_size = 1 << 20;
  std::string text(max_file_size + 1, '\0');
  std::ifstream file{path, std::ios::binary};
  file.read(text.data(), max_file_size + 1);
  if (!file && !file.eof()) {
    return fail(DAT_PROVIDER_NOT_FOUND, DAT_NO_SUBTYPE, "cannot read the registry \"{}\": {}", path,
                get_errno_text(errno));
  }
  if (file.gcount() > max_file_size) {
    return fail(DAT_PROVIDER_NOT_FOUND, DAT_NO_SUBTYPE,
                "{} is over 1 MiB, which is too large for a dat.conf", path);
  }
  text.resize(static_cast<size_t>(file.gcount()));
  return text;
}

std::optional<std::string> get_registry_override() {
  const char* value = secure_getenv("DAT_OVERRIDE");
  if (value == nullptr || trim_whitespace(value).empty()) return std::nullopt;
  return expand_path(value);
}

std::string get_registry_path() {
  if (auto path = get_registry_override()) return std::move(*path);
  constexpr const char* red_hat_path = "/etc/rdma/dat.conf";
  return access(system_registry_path, F_OK) != 0 && access(red_hat_path, F_OK) == 0
             ? red_hat_path
             : system_registry_path;
}

}  // namespace dapple
