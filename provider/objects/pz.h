#pragma once

#include "objects/ia.h"

namespace dapple {

/// A protection zone. An endpoint may use only the memory that is registered in its own zone.
class Pz final : public Object, public Zone {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_PZ;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_PZ;

  static Result<void> create(Ia& ia, DAT_PZ_HANDLE* out);
  Pz(Identity identity, ProtectionDomain owned)
      : Object{identity}, Zone{owned.get()}, domain_{std::move(owned)} {}
  ~Pz() override {
    if (domain_) ia().stack().verbs_stack()->release(*this, std::move(domain_));
  }

  Result<void> query(DAT_PZ_PARAM_MASK mask, DAT_PZ_PARAM* out);
  Result<void> free();

  uint32_t users = 0;  ///< Objects in the zone. It cannot be freed while there are any.

 private:
  ProtectionDomain domain_;
};

}  // namespace dapple
