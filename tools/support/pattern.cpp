#include "tools/support/pattern.h"

#include <endian.h>

#include <algorithm>
#include <cstring>

#include "tools/support/failure.h"

namespace dapple::tool {

void fill_pattern(Bytes bytes, std::uint64_t seed) {
  // Odd constants with well-mixed bits, so that no two words of a pattern are equal.
  constexpr std::uint64_t seed_multiplier = 0xD1B54A32D192ED03;
  constexpr std::uint64_t word_increment = 0x9E3779B97F4A7C15;
  std::uint64_t value = (seed + 1) * seed_multiplier;
  for (; bytes.size() >= sizeof value;
       bytes = bytes.subspan(sizeof value), value += word_increment) {
    const std::uint64_t word = htole64(value);
    std::memcpy(bytes.data(), &word, sizeof word);
  }
  for (std::uint8_t& byte : bytes)
    byte = static_cast<std::uint8_t>(std::exchange(value, value >> 8));
}

std::vector<std::uint8_t> make_pattern(std::size_t size, std::uint64_t seed) {
  std::vector<std::uint8_t> bytes(size);
  fill_pattern(bytes, seed);
  return bytes;
}

void verify_pattern(ConstBytes actual, std::uint64_t seed, std::string_view description) {
  verify_bytes(actual, make_pattern(actual.size(), seed), description);
}

void verify_bytes(ConstBytes actual, ConstBytes expected, std::string_view description) {
  if (actual.size() != expected.size()) {
    fail("wrong data in {}: {} bytes instead of {}", description, actual.size(), expected.size());
  }
  if (std::equal(actual.data(), actual.data() + actual.size(), expected.data())) return;
  const auto [actual_byte, expected_byte] = std::ranges::mismatch(actual, expected);
  if (actual_byte == actual.end()) fail("wrong data in {}: it was still changing", description);
  fail("wrong data in {}: byte {} of {} is {:#04x} instead of {:#04x}", description,
       actual_byte - actual.begin(), actual.size(), *actual_byte, *expected_byte);
}

}  // namespace dapple::tool
