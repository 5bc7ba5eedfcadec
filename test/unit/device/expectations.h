#pragma once

#include <gtest/gtest.h>

#include <format>
#include <string_view>

#include "config/options.h"

namespace dapple {

template <class T>
testing::AssertionResult fails_with(const Result<T>& result, DAT_RETURN code,
                                    std::string_view text) {
  if (result) return testing::AssertionFailure() << "it succeeded";
  const Error& error = result.error();
  return testing::AssertionResult{error.code == code && error.message.contains(text)}
         << std::format("it failed with {:#x}: {}", error.code, error.message);
}

}  // namespace dapple
