#include "link/datagram_queue_pair.h"

#include <bit>
#include <cerrno>
#include <numeric>

#include "base/invariant.h"
#include "base/log.h"
#include "device/rdma_device.h"

namespace dapple {
namespace {

// 128 full datagrams keep a 100 Gb/s port busy for 40 us. Receives come from many peers at once.
constexpr uint32_t default_send_depth = 128;
constexpr uint32_t default_receive_depth = 512;

/// EFA also reports errors at a datagram's target, which leave the queue pair running.
bool is_remote_error(ibv_wc_status status) {
  return status == IBV_WC_REM_INV_RD_REQ_ERR || status == IBV_WC_REM_ABORT_ERR ||
         status == IBV_WC_RNR_RETRY_EXC_ERR || status == IBV_WC_REM_INV_REQ_ERR ||
         status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_RESP_TIMEOUT_ERR ||
         status == IBV_WC_BAD_RESP_ERR || status == IBV_WC_REM_OP_ERR;
}

}  // namespace

Result<void> DatagramQueuePair::open(ibv_pd& domain) {
  static_assert(uint64_t{default_send_depth + default_receive_depth} * slot_size ==
                min_locked_memory_bytes);
  domain_ = &domain;
  const auto max_depth =
      std::bit_floor<uint32_t>(std::min(port_.limits.max_qp_wr, port_.limits.max_cqe));
  send_depth_ = std::min(default_send_depth, max_depth);
  receive_depth_ = std::min(default_receive_depth, max_depth);
  send_slots_.resize(send_depth_);
  // EFA rejects an unsignalled send (`efa_post_send_validate`), and notification of errors alone.
  const bool efa = port_.fabric == Fabric::efa;
  signal_interval_ = efa ? 1 : std::max(send_depth_ / 4, 1U);
  sends_.errors_only = !efa;

  auto buffers = RegisteredBuffer::make(domain, size_t{send_depth_ + receive_depth_} * slot_size);
  if (!buffers) return forward_error(buffers);
  buffers_ = std::move(*buffers);
  return channel_.open(*port_.context)
      .and_then([this] { return channel_.create(receives_, static_cast<int>(receive_depth_)); })
      .and_then([this] { return channel_.create(sends_, static_cast<int>(send_depth_)); })
      .and_then([this] { return create_queue_pair(); })
      .and_then([this] { return start(); });
}

Result<void> DatagramQueuePair::create_queue_pair() {
  ibv_qp_init_attr attributes{};
  attributes.send_cq = sends_.cq.get();
  attributes.recv_cq = receives_.cq.get();
  attributes.cap = {send_depth_, receive_depth_, 1, 1, options_.max_inline};
  attributes.qp_type = IBV_QPT_UD;
  return make_queue_pair(*domain_, attributes).transform([&](QueuePair&& qp) {
    qp_ = std::move(qp);
    inline_size_ = attributes.cap.max_inline_data;
  });
}

Result<void> DatagramQueuePair::start() {
  if (auto started = start_datagram_qp(*qp_, port_); !started) return started;
  pkey_index_ = port_.pkey_index;
  std::array<uint32_t, batch_size> slots{};
  for (uint32_t next = 0; next < receive_depth_; next += batch_size) {
    std::iota(slots.begin(), slots.end(), next);
    post_receives(std::span{slots}.first(std::min(batch_size, receive_depth_ - next)));
  }
  return {};
}

Result<void> DatagramQueuePair::restart() {
  const CancelDisableGuard no_cancel;
  failed_ = false;
  if (!qp_) return {};
  if (set_state(*qp_, IBV_QPS_RESET) == 0) {
    discard_completions();
    if (start()) return {};
  }
  // irdma takes RESET for ERR, and lets no queue pair leave that (`irdma_modify_qp_roce`).
  qp_.reset();
  discard_completions();
  auto restarted = create_queue_pair().and_then([this] { return start(); });
  if (!restarted) qp_.reset();
  return restarted;
}

void DatagramQueuePair::discard_completions() {
  std::array<ibv_wc, batch_size> stale;  // NOLINT(*-member-init): nothing reads them.
  for (ibv_cq* cq : {sends_.cq.get(), receives_.cq.get()}) {
    while (ibv_poll_cq(cq, batch_size, stale.data()) > 0) continue;
  }
  std::ranges::fill(send_slots_, SendSlot{});
  sends_done_ = sends_posted_ = 0;
}

Bytes DatagramQueuePair::send(const std::shared_ptr<AddressHandleEntry>& ah_entry, uint32_t qpn,
                              Bytes prefix, Bytes datagrams, size_t size) {
  DAPPLE_INVARIANT(ah_entry->state == AddressHandleEntry::State::ready,
                   "a datagram is sent with a ready address handle");
  if (!qp_) {
    ++counters_.dropped_send_failed;
    return {};
  }
  std::array<ibv_send_wr, batch_size> requests;  // NOLINT(*-member-init): filled as far as posted.
  std::array<ibv_sge, batch_size> segments;      // NOLINT(*-member-init)
  while (!datagrams.empty()) {
    const uint32_t requested_count =
        std::min<size_t>((datagrams.size() + size - 1) / size, batch_size);
    if (get_free_slot_count() < requested_count) reap_sends();
    const uint32_t count = std::min(requested_count, get_free_slot_count());
    if (count == 0) break;
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t number = sends_posted_ + i;
      const Bytes datagram = datagrams.first(std::min(size, datagrams.size()));
      datagrams = datagrams.subspan(datagram.size());
      const size_t offset = size_t{receive_depth_ + number % send_depth_} * slot_size;
      std::ranges::copy(datagram, std::ranges::copy(prefix, buffers_.data() + offset).out);
      send_slots_[number % send_depth_] = {ah_entry, false};
      segments[i] = buffers_.segment(offset, prefix.size() + datagram.size());
      ibv_send_wr& request = requests[i];
      request.wr_id = number;
      request.next = i + 1 < count ? &requests[i + 1] : nullptr;
      request.sg_list = &segments[i];
      request.num_sge = 1;
      request.opcode = IBV_WR_SEND;
      request.send_flags = ((number + 1) % signal_interval_ == 0 ? IBV_SEND_SIGNALED : 0) |
                           (segments[i].length <= inline_size_ ? IBV_SEND_INLINE : 0);
      request.wr.ud = {ah_entry->handle.get(), qpn, ucm_qkey};
    }
    ibv_send_wr* bad_request = requests.data();
    const uint32_t posted =
        ibv_post_send(qp_.get(), requests.data(), &bad_request) == 0 || bad_request == nullptr
            ? count
            : bad_request - requests.data();
    sends_posted_ += posted;
    counters_.packets_sent += posted;
    counters_.dropped_send_failed += count - posted;
  }
  return datagrams;
}

/// Frees the slots of completed sends, and returns how many completions there were.
int DatagramQueuePair::reap_sends() {
  std::array<ibv_wc, batch_size>
      completions;  // NOLINT(*-member-init): the poll fills what is read.
  const int count = ibv_poll_cq(sends_.cq.get(), batch_size, completions.data());
  for (const ibv_wc& completion : std::span{completions}.first(std::max(count, 0))) {
    // A completion also stands for the unsignalled sends before it. Those of EFA, which has none,
    // may come in any order.
    const auto last = static_cast<uint32_t>(completion.wr_id);
    for (uint32_t number = signal_interval_ == 1 ? last : sends_done_; number != last + 1;
         ++number) {
      send_slots_[number % send_depth_] = {nullptr, true};
    }
    while (sends_done_ != sends_posted_ && send_slots_[sends_done_ % send_depth_].completed) {
      ++sends_done_;
    }
    if (completion.status == IBV_WC_SUCCESS) continue;
    ++counters_.dropped_send_failed;
    failed_ |= port_.fabric != Fabric::efa || !is_remote_error(completion.status);
  }
  return count;
}

/// Only a failed send disarms the send CQ.
void DatagramQueuePair::poll_send_errors() {
  sends_.arm();
  while (reap_sends() == batch_size) continue;
}

void DatagramQueuePair::post_receives(std::span<const uint32_t> slots) {
  std::array<ibv_recv_wr, batch_size> requests;  // NOLINT(*-member-init): filled as far as posted.
  std::array<ibv_sge, batch_size> segments;      // NOLINT(*-member-init)
  for (size_t i = 0; i < slots.size(); ++i) {
    segments[i] = buffers_.segment(size_t{slots[i]} * slot_size, slot_size);
    requests[i] = {slots[i], i + 1 < slots.size() ? &requests[i + 1] : nullptr, &segments[i], 1};
  }
  ibv_recv_wr* bad_request = nullptr;
  if (const int error = ibv_post_recv(qp_.get(), requests.data(), &bad_request)) {
    log::error("{}: cannot post datagram buffers: {}", port_.device, get_errno_text(error));
  }
}

}  // namespace dapple
