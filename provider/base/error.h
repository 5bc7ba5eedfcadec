// How the provider's functions report failure. dat_compat/entry_point.h logs an Error's message and
// returns its code, so the code in between only passes it on.
#pragma once

#include <expected>
#include <string>
#include <utility>

#include "base/dat.h"
#include "base/format.h"

namespace dapple {

constexpr DAT_RETURN dat_error(DAT_RETURN_TYPE type, DAT_RETURN_SUBTYPE subtype = DAT_NO_SUBTYPE) {
  return DAT_CLASS_ERROR | static_cast<DAT_RETURN>(type) | static_cast<DAT_RETURN>(subtype);
}

/// A DAT code, with a log message where the code alone does not name the cause and the remedy.
struct Error {
  DAT_RETURN code;
  std::string message;
};

template <class T>
using Result = std::expected<T, Error>;

inline std::unexpected<Error> fail(DAT_RETURN_TYPE type, DAT_RETURN_SUBTYPE subtype) {
  return std::unexpected{Error{dat_error(type, subtype), {}}};
}

template <class... Args>
std::unexpected<Error> fail(DAT_RETURN_TYPE type, DAT_RETURN_SUBTYPE subtype,
                            std::format_string<Args...> text, Args&&... args) {
  return std::unexpected{
      Error{dat_error(type, subtype), std::format(text, std::forward<Args>(args)...)}};
}

/// Propagates the error of `result` to a caller with another result type.
template <class T>
std::unexpected<Error> forward_error(const Result<T>& result) {
  return std::unexpected{result.error()};
}

/// The text of an errno value. Unlike strerror, it is safe from any thread.
std::string get_errno_text(int error);

}  // namespace dapple
