#include "objects/pz.h"

namespace dapple {

Result<void> Pz::create(Ia& ia, DAT_PZ_HANDLE* out) {
  if (out == nullptr) return make_argument_error(2);
  auto domain =
      ia.stack().registers_memory() ? make_domain(*ia.stack().port().context) : ProtectionDomain{};
  if (!domain) return forward_error(domain);
  *out = ia.make<Pz>(std::move(*domain)).handle();
  ia.count(DCNT_IA_PZ_CREATE);
  return {};
}

Result<void> Pz::query(DAT_PZ_PARAM_MASK mask, DAT_PZ_PARAM* out) {
  return check_query(bits_of(mask), DAT_PZ_FIELD_ALL, out).transform([&] {
    *out = {ia().public_handle()};
  });
}

Result<void> Pz::free() {
  if (users != 0) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_PZ_IN_USE);
  ia().count(DCNT_IA_PZ_FREE);
  ia().destroy(*this);
  return {};
}

}  // namespace dapple
