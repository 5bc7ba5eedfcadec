#include <format>

#include "base/log.h"
#include "objects/ep.h"

namespace dapple {
namespace {

const char* get_post_function_name(Op op) {
  // In the order of Op.
  constexpr std::array names{"dat_ep_post_send",
                             "dat_ep_post_send_with_invalidate",
                             "dat_ep_post_rdma_write",
                             "dat_ib_post_rdma_write_immed",
                             "dat_rmr_bind",
                             "dat_ib_post_send_ud",
                             "dat_ep_post_rdma_read",
                             "dat_ib_post_fetch_and_add",
                             "dat_ib_post_cmp_and_swap",
                             "dat_ep_post_recv"};
  static_assert(names.size() == std::to_underlying(Op::receive) + 1);
  return names.at(std::to_underlying(op));
}

uint64_t sum_segment_lengths(const Post& arguments) {
  uint64_t length = 0;
  for (DAT_COUNT i = 0; i < arguments.count; ++i) length += arguments.segments[i].segment_length;
  return length;
}

std::string describe_invalid_parameter(const Post& arguments, uint32_t max_segment_count) {
  if (static_cast<uint32_t>(arguments.count) > max_segment_count) {
    return std::format("num_segments is {}, and must be 0 to {}", arguments.count,
                       max_segment_count);
  }
  if (arguments.segments == nullptr && arguments.count != 0) {
    return std::format("local_iov is null, and num_segments is {}", arguments.count);
  }
  if (arguments.flags > known_completion_flags) {
    return std::format("completion_flags is {:#x}, which has an unknown bit", arguments.flags);
  }
  return "the RDMA device has rejected the work request";
}

}  // namespace

[[gnu::noinline]] DAT_RETURN Ep::prepare_to_post() {
  if (is_datagram()) return dat_error(DAT_INVALID_HANDLE, invalid);
  // Requests may have completed since the last poll.
  if (requests.full()) ia().progress().poll();
  if (state_ == DAT_EP_STATE_CONNECTED || state_ == DAT_EP_STATE_DISCONNECTED) return DAT_SUCCESS;
  return make_state_error().error().code;
}

/// Many programs print only that a post has failed, so an endpoint logs its first post error.
[[gnu::noinline, gnu::cold]] DAT_RETURN Ep::log_post_error(DAT_RETURN code, Op op,
                                                           const Post& arguments) {
  if (std::exchange(has_logged_post_error_, true)) return code;
  const bool is_receive = op == Op::receive;
  const WorkQueue& queue = is_receive ? receives : requests;
  const auto describe_error = [&]() -> std::string {
    switch (DAT_GET_TYPE(code)) {
      case DAT_INSUFFICIENT_RESOURCES:
        return std::format(
            "DAT_INSUFFICIENT_RESOURCES: {} are outstanding, and the queue depth is {}; raise {}",
            queue.size(), queue.depth(), is_receive ? "max_recv_dtos" : "max_request_dtos");
      case DAT_LENGTH_ERROR:
        return std::format(
            "DAT_LENGTH_ERROR: the segments total {} bytes, and the maximum message size is {}",
            sum_segment_lengths(arguments),
            is_receive      ? UINT32_MAX
            : is_datagram() ? ia().stack().get_max_datagram_size()
                            : max_message_size_);
      case DAT_INVALID_STATE:
        return is_receive ? "DAT_INVALID_STATE: the endpoint takes its receives from an SRQ"
                          : "DAT_INVALID_STATE: the endpoint is not connected";
      case DAT_INVALID_HANDLE:
        return "DAT_INVALID_HANDLE: a UD endpoint sends only datagrams";
      default:
        return "DAT_INVALID_PARAMETER: " +
               describe_invalid_parameter(arguments, queue.max_segment_count());
    }
  };
  log::warn("{} failed with {}; further post errors on this endpoint are not logged",
            get_post_function_name(op), describe_error());
  return code;
}

/// Removes the newest post from `queue`. It is valid, but the channel has rejected it.
[[gnu::noinline]] DAT_RETURN Ep::on_post_rejected(int error, WorkQueue& queue) {
  queue.unpush();
  const WorkRequest& work = queue.next();
  const DAT_RETURN code = to_post_error(error);
  if (DAT_GET_TYPE(code) != DAT_INVALID_ADDRESS)
    return log_post_error(code, work.op, {0, nullptr, {}, work.flags});
  return code;  // The address handle cache has logged the cause.
}

/// Lets the thread that has the lock's bias take the fast paths.
void Ep::enable_fast_posts() {
  handle()->post_bias.store(&ia().lock().get_bias_record(), std::memory_order_release);
}

/// Validates and posts any request on a connection. An invalid segment does not fail the post: the
/// request completes with an error, in order.
[[gnu::flatten]] DAT_RETURN Ep::post(Op op, const Post& arguments, DAT_EP_COUNTERS counter,
                                     auto complete_work) {
  DAT_RETURN code = DAT_SUCCESS;
  if (sender_ == nullptr || requests.full()) [[unlikely]] {
    code = prepare_to_post();
  }
  if (code == DAT_SUCCESS) code = fill_next(requests, op, arguments, max_message_size_);
  if (code != DAT_SUCCESS) [[unlikely]] {
    return log_post_error(code, op, arguments);
  }
  WorkRequest& work = requests.next();
  complete_work(work);
  const bool is_valid = validate_lkeys(work);
  count_post(counter, work.length);
  requests.push();
  if (sender_ != nullptr) [[likely]] {
    if (is_valid && work.count == 1 && !fills_segments(op)) {
      last_request_region_ = {regions, work.segments()->lkey, max_message_size_};
      enable_fast_posts();
    }
    return end_post(sender_->post_request(work), requests);
  }
  flush_requests();
  return DAT_SUCCESS;
}

DAT_RETURN Ep::post_remote(Op op, const Post& arguments, const DAT_RMR_TRIPLET* remote,
                           DAT_EP_COUNTERS counter, uint64_t operand, uint64_t swap) {
  if (remote == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
  return post(op, arguments, counter, [&](WorkRequest& work) {
    set_remote_address(work, *remote);
    work.operand = operand;
    work.swap = swap;
  });
}

DAT_RETURN Ep::post_send(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                         DAT_COMPLETION_FLAGS flags) {
  return post(Op::send, {count, segments, cookie, bits_of(flags)}, DCNT_EP_POST_SEND,
              [](WorkRequest&) {});
}

DAT_RETURN Ep::post_write(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                          const DAT_RMR_TRIPLET* remote, DAT_COMPLETION_FLAGS flags) {
  return post_remote(Op::write, {count, segments, cookie, bits_of(flags)}, remote,
                     DCNT_EP_POST_WRITE);
}

DAT_RETURN Ep::post_recv(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                         DAT_COMPLETION_FLAGS flags) {
  DAT_RETURN code = dat_error(DAT_INVALID_STATE, DAT_INVALID_STATE_EP_PROVIDERCONTROL);
  if (shared == nullptr) [[likely]] {
    code = fill_next(receives, Op::receive, {count, segments, cookie, bits_of(flags)}, UINT32_MAX);
  }
  if (code != DAT_SUCCESS) [[unlikely]] {
    return log_post_error(code, Op::receive, {count, segments, cookie, bits_of(flags)});
  }
  WorkRequest& work = receives.next();
  count_post(DCNT_EP_POST_RECV, work.length);
  receives.push();
  code = submit_receive(work);
  if (!needs_receive_check_) {
    fast_receive_limit_ = receives.capacity();
    enable_fast_posts();
  }
  if (!needs_receive_check_ || code != DAT_SUCCESS) return code;
  if (state_ == DAT_EP_STATE_DISCONNECTED) flush_receives();
  if (!check_watermarks() && connection_ != nullptr) connection_->abort_connection();
  return DAT_SUCCESS;
}

DAT_RETURN Ep::post_read(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                         const DAT_RMR_TRIPLET* remote, DAT_COMPLETION_FLAGS flags) {
  if (count > attributes_.max_rdma_read_iov)
    return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  return post_remote(Op::read, {count, segments, cookie, bits_of(flags)}, remote,
                     DCNT_EP_POST_READ);
}

DAT_RETURN Ep::post_read_to_rmr(const DAT_RMR_TRIPLET* local, DAT_DTO_COOKIE cookie,
                                const DAT_RMR_TRIPLET* remote, DAT_COMPLETION_FLAGS flags) {
  if (local == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  const Region* sink = check_remote_access(local->rmr_context, local->virtual_address,
                                           local->segment_length, access_flag::remote_write);
  // Key 0 is never valid, so a sink without access fails like any invalid segment.
  DAT_LMR_TRIPLET segment{local->virtual_address, local->segment_length,
                          sink != nullptr ? sink->local_key : 0};
  return post_read(1, &segment, cookie, remote, flags);
}

DAT_RETURN Ep::post_send_with_invalidate(DAT_COUNT count, DAT_LMR_TRIPLET* segments,
                                         DAT_DTO_COOKIE cookie, DAT_COMPLETION_FLAGS flags,
                                         DAT_BOOLEAN invalidate, DAT_RMR_CONTEXT key) {
  return post(bits_of(invalidate) != 0 ? Op::send_invalidate : Op::send,
              {count, segments, cookie, bits_of(flags)}, DCNT_EP_POST_SEND, [&](WorkRequest& work) {
                work.remote_key = key;
                work.remote_address = 0;
              });
}

DAT_RETURN Ep::post_write_immediate(const Post* arguments) {
  return post_remote(Op::write_immediate, *arguments, arguments->remote, DCNT_EP_POST_WRITE_IMM,
                     arguments->immediate);
}

DAT_RETURN Ep::post_atomic(Op op, const Post& arguments, const DAT_RMR_TRIPLET* remote,
                           uint64_t operand, uint64_t swap) {
  if (arguments.segments == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG4);
  if (arguments.segments->segment_length < sizeof operand) return dat_error(DAT_LENGTH_ERROR);
  if (get_verbs_channel() != nullptr && ia().stack().port().limits.atomic_cap == IBV_ATOMIC_NONE) {
    return dat_error(DAT_MODEL_NOT_SUPPORTED);
  }
  const DAT_LMR_TRIPLET result{arguments.segments->virtual_address, sizeof operand,
                               arguments.segments->lmr_context};
  return post_remote(op, {1, &result, arguments.cookie, arguments.flags}, remote,
                     op == Op::fetch_add ? DCNT_EP_POST_FETCH_ADD : DCNT_EP_POST_CMP_SWAP, operand,
                     swap);
}

DAT_RETURN Ep::post_datagram(const Post& arguments, const DAT_IB_ADDR_HANDLE* to) {
  if (!is_datagram()) return dat_error(DAT_INVALID_HANDLE, invalid);
  const auto handle_index = datagrams_->find_handle_index(to);
  if (!handle_index || to->qpn >> 24 != 0)
    return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
  if (requests.full()) ia().progress().poll();
  const DAT_RETURN code =
      fill_next(requests, Op::datagram, arguments, ia().stack().get_max_datagram_size());
  if (code != DAT_SUCCESS) return log_post_error(code, Op::datagram, arguments);
  WorkRequest& work = requests.next();
  work.remote_address = *handle_index;
  work.remote_key = to->qpn;
  // There is no connection to break, and an RDMA device would fail the whole queue.
  if (!validate_lkeys(work)) return dat_error(DAT_PROTECTION_VIOLATION, DAT_PROTECTION_READ);
  count_post(DCNT_EP_POST_SEND_UD, work.length);
  requests.push();
  return end_post(datagrams_->channel().post_request(work), requests);
}

Result<void> Ep::post_bind(DAT_RMR_HANDLE rmr, DAT_RMR_COOKIE cookie, DAT_COMPLETION_FLAGS flags,
                           const std::function<Result<void>()>& take_effect) {
  DAT_RETURN code = prepare_to_post();
  if (code == DAT_SUCCESS)
    code = fill_next(requests, Op::bind, {0, nullptr, cookie, bits_of(flags)}, 0);
  if (code != DAT_SUCCESS) return std::unexpected{Error{code, {}}};
  WorkRequest& work = requests.next();
  work.operand = reinterpret_cast<uintptr_t>(rmr);
  if (sender_ != nullptr) {
    if (auto done = take_effect(); !done) return done;
  }
  requests.push();
  // The tasks that this posts run later, once the RMR has recorded its new binding.
  if (sender_ == nullptr) {
    flush_requests();
  } else if (get_verbs_channel() == nullptr) {
    sender_->post_request(work);
  }
  return {};
}

bool Ep::has_bound_key(uint32_t key) const {
  const Region* region = regions.find(key);
  return region != nullptr && region->only_for == static_cast<const EndpointQueues*>(this);
}

}  // namespace dapple
