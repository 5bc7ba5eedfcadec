#include "base/json.h"

#include <array>
#include <bit>
#include <cstdint>

#include "base/format.h"

namespace dapple {
namespace {

/// The length of the UTF-8 character at the start of `text`, or 0 if it is invalid.
size_t get_utf8_length(std::string_view text) {
  const auto first_byte = static_cast<uint8_t>(text.front());
  const auto length = static_cast<size_t>(std::countl_one(first_byte));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  uint32_t code_point = first_byte & (0x7fU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code_point = (code_point << 6) | (byte & 0x3f);
  }
  static constexpr std::array<uint32_t, 5> min_code_points{0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
  const bool is_valid = code_point >= min_code_points.at(length) && code_point <= 0x10ffff &&
                        !is_surrogate && (code_point | 1) != 0xffff;
  return is_valid ? length : 0;
}

}  // namespace

std::string escape_invalid_utf8(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = get_utf8_length(text);
    if (length == 0) result += std::format("\\x{:02x}", static_cast<uint8_t>(text.front()));
    result += text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

std::string quote_json(std::string_view text) {
  std::string result = "\"";
  for (const char byte : escape_invalid_utf8(text)) {
    if (static_cast<uint8_t>(byte) < 0x20 || byte == 0x7f) {
      result += std::format("\\u{:04x}", static_cast<uint8_t>(byte));
      continue;
    }
    if (byte == '"' || byte == '\\') result += '\\';
    result += byte;
  }
  return result + '"';
}

}  // namespace dapple
