#include <format>

#include "tools/support/failure.h"

namespace dapple::tool {

std::string format_return_code(DAT_RETURN code) {
  const char* major = nullptr;
  const char* minor = nullptr;
  if (dat_strerror(code, &major, &minor) != DAT_SUCCESS) return std::format("code {:#x}", code);
  return *minor != 0 ? std::format("{} {}", major, minor) : major;
}

void record_teardown_result(DAT_RETURN code, const char* object) noexcept {
  if (code != DAT_SUCCESS) record_teardown_failure({code, object, format_return_code});
}

}  // namespace dapple::tool
