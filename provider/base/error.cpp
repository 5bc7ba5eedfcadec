#include "base/error.h"

#include <system_error>

namespace dapple {

std::string get_errno_text(int error) { return std::generic_category().message(error); }

}  // namespace dapple
