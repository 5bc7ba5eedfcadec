// Payloads that reveal a wrong, stale or misplaced byte.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace dapple::tool {

using Bytes = std::span<std::uint8_t>;
using ConstBytes = std::span<const std::uint8_t>;

/// Patterns whose seeds differ by less than 256 differ in their first byte already.
void fill_pattern(Bytes bytes, std::uint64_t seed);
std::vector<std::uint8_t> make_pattern(std::size_t size, std::uint64_t seed);

/// Both fail with the offset of the first wrong byte.
void verify_pattern(ConstBytes actual, std::uint64_t seed, std::string_view description);
void verify_bytes(ConstBytes actual, ConstBytes expected, std::string_view description);

}  // namespace dapple::tool
