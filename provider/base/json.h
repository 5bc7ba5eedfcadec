// JSON output for the provider and the tools. A JSON library would add several seconds to the
// compilation of each of them.
#pragma once

#include <string>
#include <string_view>

namespace dapple {

/// Spells each byte of `text` that is not part of a valid UTF-8 character as \xNN. U+FFFE and
/// U+FFFF count as invalid, since XML forbids them.
std::string escape_invalid_utf8(std::string_view text);

/// Returns `text`, which may contain any bytes, as a JSON string with its quotes.
std::string quote_json(std::string_view text);

}  // namespace dapple
