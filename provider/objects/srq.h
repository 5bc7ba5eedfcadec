#pragma once

#include "objects/pz.h"
#include "resource/shared_receives.h"

namespace dapple {

/// A shared receive queue: buffers that any of its endpoints may take for an arriving message.
class Srq final : public Object, public SharedReceives {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_SRQ;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_SRQ;

  static Result<void> create(Ia& ia, DAT_PZ_HANDLE pz, DAT_SRQ_ATTR* attributes,
                             DAT_SRQ_HANDLE* out);
  Srq(Identity identity, Pz& pz, const DAT_SRQ_ATTR& attributes);
  ~Srq() override { device_srq.reset(); }

  DAT_RETURN post_recv(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie);
  Result<void> query(DAT_SRQ_PARAM_MASK mask, DAT_SRQ_PARAM* out);
  Result<void> resize(DAT_COUNT depth);
  Result<void> set_low_watermark(DAT_COUNT mark);
  Result<void> free();

  uint32_t users = 0;  ///< Endpoints that take from it. It cannot be freed while there are any.

 private:
  /// Counts the buffers that are posted and not completed.
  [[nodiscard]] uint32_t outstanding() const { return available() + in_use_count; }

  UseCountRef<Pz> pz_;
  DAT_COUNT
  requested_watermark_;  ///< The low watermark that a query reports, also once it has fired.
};

}  // namespace dapple
