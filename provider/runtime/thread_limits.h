#pragma once

#include <cstddef>
#include <string>

namespace dapple {

/// Names the limit that has made pthread_create fail, which reports all of them as EAGAIN.
std::string describe_thread_limit(size_t stack_size);

}  // namespace dapple
