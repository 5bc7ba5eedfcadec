#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

namespace dapple::unit {

/// Runs a property with a fixed seed.
void holds_for_all(const auto& property, int case_count = 100) {
  ::rc::detail::TestListenerAdapter listener;
  ::rc::detail::TestParams parameters;
  parameters.seed = 1;
  parameters.maxSuccess = case_count;
  const auto result =
      ::rc::detail::checkTestable(property, ::rc::detail::TestMetadata{}, parameters, listener);
  if (result.template is<::rc::detail::SuccessResult>()) return;
  std::ostringstream text;
  ::rc::detail::printResultMessage(result, text);
  ADD_FAILURE() << text.str();
}

}  // namespace dapple::unit
