#include <sodium.h>

#include "base/scope_exit.h"
#include "cm/auth/job_key.h"
#include "config/key_secret.h"

namespace dapple::cm {

Result<JobKey> read_key_file(const std::string& path) {
  SecretBuffer buffer{};
  const ScopeExit erase_buffer{[&] { sodium_memzero(buffer.data(), buffer.size()); }};
  return read_key_secret(path, buffer).transform([](Bytes secret) { return JobKey{secret}; });
}

}  // namespace dapple::cm
