#include "base/strings.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <format>
#include <limits>
#include <numeric>
#include <utility>

namespace dapple {
namespace {

constexpr char to_lower_ascii(char c) {
  return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
}
constexpr char to_upper_ascii(char c) {
  return c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
}

size_t compute_edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced =
          diagonal + (to_lower_ascii(letter) == to_lower_ascii(to[i - 1]) ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string_view trim_whitespace(std::string_view text) {
  const size_t first = text.find_first_not_of(whitespace_characters);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(whitespace_characters) - first + 1);
}

std::vector<std::string_view> split_words(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  for (size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, start);
    words.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return words;
}

std::string to_lower_case(std::string_view text) {
  std::string result{text};
  std::ranges::transform(result, result.begin(), to_lower_ascii);
  return result;
}

std::string to_upper_case(std::string_view text) {
  std::string result{text};
  std::ranges::transform(result, result.begin(), to_upper_ascii);
  return result;
}

bool equals_ignoring_case(std::string_view left, std::string_view right) {
  return std::ranges::equal(left, right, {}, to_lower_ascii, to_lower_ascii);
}

std::optional<int64_t> parse_integer(std::string_view text) {
  const bool negative = text.starts_with('-');
  if (negative || text.starts_with('+')) text.remove_prefix(1);
  const bool hexadecimal = text.starts_with("0x") || text.starts_with("0X");
  if (hexadecimal) text.remove_prefix(2);

  constexpr uint64_t max_magnitude = std::numeric_limits<int64_t>::max();
  uint64_t magnitude = max_magnitude;  // from_chars leaves it so on overflow.
  const char* last = text.end();
  const auto [end, error] = std::from_chars(text.begin(), last, magnitude, hexadecimal ? 16 : 10);
  if (error == std::errc::invalid_argument || end != last) return std::nullopt;
  const auto value = static_cast<int64_t>(std::min(magnitude, max_magnitude));
  return negative ? -value : value;
}

std::optional<std::string> describe_non_ascii_character(std::string_view text) {
  const auto* first = std::ranges::find_if(text, [](uint8_t byte) { return byte >= 0x80; });
  if (first == text.end()) return std::nullopt;
  const auto lead = static_cast<uint8_t>(*first);
  const size_t length = std::countl_one(lead);
  const std::string_view tail = text.substr(first - text.begin() + 1, length - 1);
  if (length < 2 || length > 4 || tail.size() != length - 1 ||
      !std::ranges::all_of(tail, [](uint8_t byte) { return byte >> 6 == 2; })) {
    return std::format("the byte {:#x}, which is not ASCII; retype the text", lead);
  }
  uint32_t code = lead & (0x7FU >> length);
  for (const uint8_t byte : tail) code = code << 6 | (byte & 0x3FU);

  struct Lookalike {
    uint32_t first, last;
    const char* name;
  };
  constexpr Lookalike lookalikes[] = {
      {0x00A0, 0x00A0, "a no-break space"},      {0x00AD, 0x00AD, "a soft hyphen"},
      {0x2000, 0x200A, "a typographic space"},   {0x200B, 0x200F, "an invisible character"},
      {0x2010, 0x2015, "a typographic dash"},    {0x2018, 0x201F, "a curly quote"},
      {0x202F, 0x202F, "a no-break space"},      {0x2212, 0x2212, "a minus sign"},
      {0x3000, 0x3000, "a full-width space"},    {0xFEFF, 0xFEFF, "a byte-order mark"},
      {0xFF01, 0xFF5E, "a full-width character"}};
  const auto* known = std::ranges::find_if(
      lookalikes, [&](const Lookalike& each) { return code >= each.first && code <= each.last; });
  return std::format("{} (U+{:04X}); retype the text",
                     known != std::end(lookalikes) ? known->name : "a character outside ASCII",
                     code);
}

std::optional<std::string_view> find_closest_match(
    std::string_view word, const std::vector<std::string_view>& candidates) {
  std::optional<std::string_view> best;
  size_t min_edit_count = std::min<size_t>(3, word.size());
  for (const std::string_view candidate : candidates) {
    if (const size_t edits = compute_edit_distance(word, candidate); edits < min_edit_count) {
      min_edit_count = edits;
      best = candidate;
    }
  }
  return best;
}

}  // namespace dapple
