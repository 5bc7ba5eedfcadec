// Parsing and formatting of text that users type. Nothing here depends on the host program's
// locale.
#pragma once

#include <cstdint>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/format.h"

namespace dapple {

inline constexpr std::string_view whitespace_characters = " \t\r\n\v\f";

std::string_view trim_whitespace(std::string_view text);

/// The non-empty runs between separators.
std::vector<std::string_view> split_words(std::string_view text,
                                          std::string_view separators = whitespace_characters);

/// Formats each item with `item_format`, with `separator` between them.
template <std::ranges::range Items>
std::string join(const Items& items, std::string_view separator,
                 std::format_string<const std::ranges::range_value_t<Items>&> item_format = "{}") {
  std::string text;
  for (std::string_view before; const auto& item : items) {
    text += std::exchange(before, separator);
    text += std::format(item_format, item);
  }
  return text;
}

std::string to_lower_case(std::string_view text);
std::string to_upper_case(std::string_view text);
bool equals_ignoring_case(std::string_view left, std::string_view right);

/// Reads decimal, or hexadecimal after "0x". A number beyond 64 bits saturates.
std::optional<int64_t> parse_integer(std::string_view text);

/// Describes the first non-ASCII character of `text` and the remedy, for an error message. Text
/// that is pasted from web pages and word processors often has such characters.
std::optional<std::string> describe_non_ascii_character(std::string_view text);

/// The candidate that `word` is most likely a misspelling of, if any is within two edits.
std::optional<std::string_view> find_closest_match(std::string_view word,
                                                   const std::vector<std::string_view>& candidates);

}  // namespace dapple
