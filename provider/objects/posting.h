// The checks that every post starts with.
#pragma once

#include <atomic>

#include "base/error.h"
#include "objects/object.h"
#include "resource/work.h"

namespace dapple {

static_assert(sizeof(Segment) == sizeof(DAT_LMR_TRIPLET) &&
              offsetof(Segment, lkey) == offsetof(DAT_LMR_TRIPLET, lmr_context));

inline constexpr uint32_t known_completion_flags = 2 * DAT_COMPLETION_LMR_INVALIDATE_FENCE_FLAG - 1;

/// The arguments common to all posts, and those of an RDMA write for its fast path.
struct Post {
  /// Whether it has one segment, and only valid flags that no channel needs to see.
  [[nodiscard]] bool is_fast_path() const {
    return count == 1 && segments != nullptr &&
           (flags & (~known_completion_flags | generic_path_flags)) == 0;
  }
  [[nodiscard]] Segment get_first_segment() const {
    return {segments->virtual_address, segments->segment_length, segments->lmr_context};
  }
  /// Copies field by field. The consumer has often just stored them, and one load that spans two
  /// stores waits until all earlier stores, such as those to a ring, have left the core.
  void copy_first_segment(Segment& to) const {
    to.addr = segments->virtual_address;
    to.length = segments->segment_length;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    to.lkey = segments->lmr_context;
  }

  DAT_COUNT count;
  const DAT_LMR_TRIPLET* segments;
  DAT_DTO_COOKIE cookie;
  uint32_t flags;
  const DAT_RMR_TRIPLET* remote = nullptr;
  uint32_t immediate = 0;
};

// These take the arguments of dat_ep_post_send or _recv, of _rdma_write, and of an extension.
inline Post make_post(DAT_COUNT count, const DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                      const DAT_COMPLETION_FLAGS& flags) {
  return {count, segments, cookie, bits_of(flags)};
}
inline Post make_post(DAT_COUNT count, const DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                      const DAT_RMR_TRIPLET* remote, const DAT_COMPLETION_FLAGS& flags) {
  return {count, segments, cookie, bits_of(flags), remote};
}
inline Post make_post(const Post* arguments) { return *arguments; }

inline void fill_work_request(WorkRequest& work, Op op, const Post& post, uint32_t length,
                              uint16_t count) {
  work.cookie = post.cookie.as_64;
  work.length = length;
  work.checked = 0;
  work.op = op;
  work.flags = post.flags;
  work.count = count;
}

inline void set_remote_address(WorkRequest& work, const DAT_RMR_TRIPLET& remote) {
  work.remote_address = remote.virtual_address;
  work.remote_key = remote.rmr_context;
}

/// The send or write of a post for which `is_fast_path` is true, without its segment.
inline WorkRequest make_fast_request(Op op, const Post& post) {
  WorkRequest request{};
  fill_work_request(request, op, post, post.segments->segment_length, 0);
  if (op != Op::send) set_remote_address(request, *post.remote);
  request.operand = post.immediate;
  return request;
}

/// Checks a post, and fills the queue's next slot without pushing it. Throws std::bad_alloc.
inline DAT_RETURN fill_next(WorkQueue& queue, Op op, const Post& post, uint32_t max_message_size) {
  if (static_cast<uint32_t>(post.count) > queue.max_segment_count()) [[unlikely]] {
    return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  }
  if ((post.segments == nullptr && post.count != 0) || post.flags > known_completion_flags)
      [[unlikely]] {
    return dat_error(DAT_INVALID_PARAMETER,
                     post.segments == nullptr ? DAT_INVALID_ARG3 : DAT_INVALID_ARG5);
  }
  if (queue.full() && !queue.grow()) [[unlikely]] {
    return dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEP);
  }
  WorkRequest& work = queue.next();
  uint64_t length = 0;
  uint16_t count = 0;
  const auto add = [&](const DAT_LMR_TRIPLET& given) {
    // Some RDMA devices read a length of 0 as 2 GiB.
    if (given.segment_length == 0) return;
    work.segments()[count++] = {given.virtual_address, given.segment_length, given.lmr_context};
    length += given.segment_length;
  };
  if (post.count == 1) [[likely]] {
    add(*post.segments);
  } else {
    std::for_each_n(post.segments, post.count, add);
  }
  if (length > max_message_size) [[unlikely]] {
    return dat_error(DAT_LENGTH_ERROR);
  }
  fill_work_request(work, op, post, length, count);
  return DAT_SUCCESS;
}

}  // namespace dapple
