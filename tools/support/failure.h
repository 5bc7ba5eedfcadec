// How the tools fail: an exception whose text is the one line that the user sees.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "base/dat.h"
#include "base/format.h"

namespace dapple::tool {

/// An invalid flag, argument or setting, as opposed to a failed run. The exit status is 2.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename Error = std::runtime_error, typename... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::format_string<Args...> text, Args&&... args) {
  throw Error{std::format(text, std::forward<Args>(args)...)};
}

std::string format_return_code(DAT_RETURN code);
std::string get_event_name(int event_number);
std::string get_status_text(DAT_DTO_COMPLETION_STATUS status);
inline std::string get_errno_text() { return std::generic_category().message(errno); }

inline void check(DAT_RETURN code, const char* call) {
  if (code != DAT_SUCCESS) [[unlikely]] {
    fail("{} failed: {}", call, format_return_code(code));
  }
}

/// Prints one line on stderr, prefixed with the program's name. Escapes control characters.
void print_error(std::string_view text);

/// A destructor cannot throw, so it leaves its failure here for check_teardown().
void record_teardown_result(DAT_RETURN code, const char* object) noexcept;
void check_teardown();

/// The first recorded failure. Its message is formatted later, because formatting may throw.
struct TeardownFailure {
  DAT_RETURN code;
  const char* object;
  std::string (*describe)(DAT_RETURN);
};
void record_teardown_failure(const TeardownFailure& failure) noexcept;

}  // namespace dapple::tool
