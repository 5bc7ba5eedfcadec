#include "objects/srq.h"

#include "objects/posting.h"

namespace dapple {

Result<void> Srq::create(Ia& ia, DAT_PZ_HANDLE pz, DAT_SRQ_ATTR* attributes, DAT_SRQ_HANDLE* out) {
  Pz* zone = ia.find<Pz>(pz);
  if (zone == nullptr) return fail(DAT_INVALID_HANDLE, Pz::invalid);
  if (attributes == nullptr || attributes->max_recv_dtos <= 0 || attributes->max_recv_iov < 0 ||
      attributes->low_watermark < 0 || attributes->low_watermark > attributes->max_recv_dtos) {
    return make_argument_error(3);
  }
  if (out == nullptr) return make_argument_error(4);
  const Limits& limits = ia.limits();
  if (std::cmp_greater(attributes->max_recv_dtos, limits.srq_depth) ||
      std::cmp_greater(attributes->max_recv_iov, limits.srq_segments)) {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_SRQ,
                "dat_srq_create: max_recv_dtos is {} and max_recv_iov is {}, and the maximums are "
                "{} and {}",
                attributes->max_recv_dtos, attributes->max_recv_iov, limits.srq_depth,
                limits.srq_segments);
  }
  if (ia.stack().supports_rc() && ia.stack().port().limits.max_srq == 0) {
    return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE,
                "{} has no SRQs; mode=rud provides them on any device", ia.stack().port().device);
  }
  *out = ia.make<Srq>(*zone, *attributes).handle();
  ia.count(DCNT_IA_SRQ_CREATE);
  return {};
}

Srq::Srq(Identity identity, Pz& pz, const DAT_SRQ_ATTR& attributes)
    : Object{identity}, pz_{&pz}, requested_watermark_{attributes.low_watermark} {
  zone = &pz;
  waiting = WorkQueue(attributes.max_recv_dtos, std::max(attributes.max_recv_iov, 1));
  // A new SRQ is empty, so this watermark is first checked when a buffer is taken.
  low_mark = attributes.low_watermark;
  on_low_mark = [this] { ia().post_async(watermark_event, handle(), DAT_SRQ_LOW_WATERMARK_EVENT); };
}

DAT_RETURN Srq::post_recv(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie) {
  if (outstanding() >= waiting.depth())
    return dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_SRQ);
  const DAT_RETURN code = fill_next(waiting, Op::receive, {count, segments, cookie, 0}, UINT32_MAX);
  if (code != DAT_SUCCESS) return code;
  waiting.push();
  on_posted();
  return DAT_SUCCESS;
}

Result<void> Srq::query(DAT_SRQ_PARAM_MASK mask, DAT_SRQ_PARAM* out) {
  return check_query(bits_of(mask), DAT_SRQ_FIELD_ALL, out).transform([&] {
    *out = {ia().public_handle(),
            DAT_SRQ_STATE_OPERATIONAL,
            pz_.handle(),
            static_cast<DAT_COUNT>(waiting.depth()),
            static_cast<DAT_COUNT>(waiting.max_segment_count()),
            requested_watermark_,
            static_cast<DAT_COUNT>(available()),
            static_cast<DAT_COUNT>(outstanding())};
  });
}

Result<void> Srq::resize(DAT_COUNT depth) {
  if (depth <= 0) return make_argument_error(2);
  if (std::cmp_greater(depth, ia().limits().srq_depth)) {
    return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_SRQ);
  }
  if (depth <= requested_watermark_ || std::cmp_less(depth, outstanding()) ||
      !waiting.reshape(depth, waiting.max_segment_count())) {
    return fail(DAT_INVALID_STATE, DAT_NO_SUBTYPE);
  }
  return {};
}

Result<void> Srq::set_low_watermark(DAT_COUNT mark) {
  if (mark < 0 || std::cmp_greater(mark, waiting.depth())) return make_argument_error(2);
  low_mark = requested_watermark_ = mark;
  check_low_mark();
  return {};
}

Result<void> Srq::free() {
  if (users != 0) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_SRQ_IN_USE);
  ia().count(DCNT_IA_SRQ_FREE);
  ia().destroy(*this);
  return {};
}

}  // namespace dapple
