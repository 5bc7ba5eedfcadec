// Reads a job's secret from its key file, for the provider and for dapple-run's check.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>

#include "base/error.h"

namespace dapple {

/// 32 hexadecimal digits carry 128 bits, the size of the key that is derived from them.
inline constexpr size_t min_secret_size = 32;
/// A longer file is more likely to be a mistake, such as a program or a log, than a secret.
inline constexpr size_t max_secret_size = 4096;

using SecretBuffer = std::array<std::byte, max_secret_size + 1>;

/// Returns the part of `buffer` that contains the secret. Fails, with the remedy, if the file is
/// not a private regular file of a valid size. The caller erases `buffer`, also after a failure.
Result<std::span<const std::byte>> read_key_secret(const std::string& path, SecretBuffer& buffer);

}  // namespace dapple
