// How a stream processes ACKs, recovers from loss, and runs its timers.
#include <algorithm>

#include "base/log.h"
#include "channel/soft/rud/stream.h"

namespace dapple::rud {
namespace {

// An unresponsive peer is probed at least this often, as by the keep-alive.
constexpr Duration max_timeout = 1s;
// For this long after a loss, further losses are expected.
constexpr Duration recent_loss_interval = 1s;
// A peer that is unresponsive for longer than this is no longer just waiting for a core.
constexpr Duration max_ping_time = 200ms;
// A stream that has sent nothing for this long frees its buffers.
constexpr Duration idle_release_time = 500ms;

}  // namespace

[[gnu::noinline]] bool Stream::on_ack_packet(const PacketHeader& header, Bytes body) {
  if ((header.flags & flag_size_probe) != 0) {
    if (header.size <= mtu_limit_) send_size_message(flag_size_reply, header.size);
    return true;
  }
  if ((header.flags & flag_size_reply) != 0) {
    path_mtu_.on_probe_acked(header.sequence);
    on_new_packet_size();
    return true;
  }
  if (!on_ack(header, body)) return false;
  if ((header.flags & flag_ack_now) != 0) {
    reorder_buffer_.on_ping(header.transmission);
    delayed_ack_.on_packet(/*urgent=*/true);
  }
  return true;
}

[[gnu::noinline, gnu::flatten]] bool Stream::on_ack(const PacketHeader& header, Bytes bitmap) {
  const auto advance = static_cast<int32_t>(header.ack - retransmit_queue_.first_sequence());
  if (advance < 0) return true;  // A stale ACK.
  if (static_cast<size_t>(advance) > retransmit_queue_.sent_count() ||
      bitmap.size() > max_window_packets / 8) {
    return false;
  }
  peer_receive_window_ = header.window;
  is_peer_unresponsive_ = false;
  const uint64_t behind = static_cast<uint16_t>(next_transmission_ - 1 - header.largest_received);
  const uint64_t largest_received =
      behind < next_transmission_ ? next_transmission_ - 1 - behind : 0;
  // A data packet has no bitmap, so if there are gaps it does not show what is missing.
  const bool complete = header.type == PacketType::ack || (header.flags & flag_gaps) == 0;
  if (complete) largest_acked_ = std::max(largest_acked_, largest_received);

  const Time now = context_.scheduler.now();
  const uint32_t truesize_before = retransmit_queue_.truesize();
  const RetransmitQueue::AckResult acked = retransmit_queue_.on_ack(
      advance, bitmap, {largest_received, (header.flags & flag_largest_was_duplicate) != 0});
  if (acked.rtt_sample_start) rtt_.add(now - *acked.rtt_sample_start, now);
  context_.counters.packets_lost += acked.needed_retransmissions;
  context_.counters.spurious_resends += acked.spurious_retransmissions;
  if (acked.probe_repaired_loss) {
    ++stats_.packets_lost;
    last_loss_ = now;
  }
  const bool late_original = (header.flags & flag_late_original) != 0 && has_recent_loss(now);
  on_spurious_losses(acked.spurious_losses + (late_original ? 1 : 0));
  if (acked.truesize != 0) delivery_.on_acknowledged(acked.truesize, now, rtt_);
  update_peer_limit();
  if (acked.truesize != 0) on_packets_acked(acked, truesize_before, now);

  context_.link_wait_queue.resume_waiters();
  loss_time_ = never;
  if (!retransmit_queue_.empty() || acked.batch_count != 0) find_losses(acked.batch_count, now);
  if (retransmit_queue_.empty()) {
    block_.reset();
  } else if (retransmit_queue_.truesize() != 0) {
    context_.scheduler.schedule_if_earlier(timer_, std::min(loss_time_, get_timeout_time()));
  }
  return true;
}

void Stream::on_packets_acked(const RetransmitQueue::AckResult& acked, uint32_t truesize_before,
                              Time now) {
  timeout_count_ = 0;
  last_activity_ = now;
  overflow_detector_.on_packets_acked(acked.count);
  congestion_.set_shallow_buffer_mode(overflow_detector_.is_recurring(now));
  // The congestion window grows only while it is what limits the sender.
  if (2 * truesize_before >= congestion_.size() && congestion_.size() < peer_limit_) {
    congestion_.on_acknowledged(acked.truesize, largest_acked_, rtt_);
  }

  path_mtu_.on_packet_acked(acked.max_packet_size);
  // Only a sender of full packets benefits from a larger MTU.
  if (acked.max_packet_size + soft::min_fragment_size < path_mtu_.size()) return;
  if (path_mtu_.start_reprobe_if_due(now)) update_route_mtu();
  if (const uint32_t size = path_mtu_.take_next_probe(now, rtt_.timeout())) {
    send_size_message(flag_size_probe, size);
  }
}

void Stream::on_spurious_losses(uint32_t count) {
  if (count == 0) return;
  stats_.packets_lost -= std::min<uint64_t>(count, stats_.packets_lost);
  reorder_window_.on_spurious_loss(rtt_);
  congestion_.on_spurious_loss(count);
}

/// Declares the losses that the ACKs so far show, and sends what the windows now allow.
[[gnu::noinline]] void Stream::find_losses(uint32_t batches_acked, Time now) {
  const RetransmitQueue::LossResult losses =
      retransmit_queue_.find_losses(largest_acked_, now, rtt_.loss_delay(), reorder_window_.span());
  loss_time_ = losses.next_loss_time;
  if (offload_fault_detector_.on_outcome(batches_acked, losses.batch_count,
                                         losses.lost_retransmissions) &&
      context_.link.segments()) {
    context_.link.stop_segmenting();
    log::warn(
        "segmented batches of packets to {} are lost while single packets arrive, so UDP "
        "segmentation offload is now off, which is slower; update the kernel or driver "
        "(offload=off silences this)",
        parameters_.peer.describe(context_.link.fabric()));
  }
  if (losses.count != 0) {
    stats_.packets_lost += losses.count;
    last_loss_ = now;
    reorder_window_.on_loss();
    const bool overflow = overflow_detector_.on_losses(losses.count, losses.max_run_length);
    if (overflow && CongestionWindow::is_shallow(rtt_)) {
      overflow_detector_.on_overflow(now, rtt_.smoothed());
    }
    congestion_.on_loss(losses.latest_transmission, losses.count, overflow, next_transmission_,
                        rtt_, delivery_);
  }
  if (losses.lost_retransmissions != 0) {
    const uint32_t before = path_mtu_.size();
    const uint32_t size = std::min(losses.max_lost_retransmission_size, before);
    // The peer responds, so the search for a working packet size needs no backoff.
    if (size > PathMtu::min_size) timeout_count_ = std::min(timeout_count_, 1U);
    path_mtu_.on_retransmission_lost(size);
    if (path_mtu_.size() != before) on_new_packet_size();
  }
  // The first lost packet blocks delivery of all later ones, so it ignores the window.
  transmit(now, std::min(losses.count, 1U));
}

void Stream::on_data(const PacketHeader& header, ReorderBuffer::ReceiveResult result) {
  using enum ReorderBuffer::ReceiveResult;
  context_.budget.on_packet(budget_usage_, truesize_(header.size));
  if (result == duplicate) {
    ++context_.counters.duplicates;
    saw_late_original_ |= (header.flags & flag_retransmitted) == 0;
  } else if (result == beyond_window) {
    ++context_.counters.dropped_no_room;
  } else {
    stats_.bytes_received += header.size;
  }
  delayed_ack_.on_packet((header.flags & flag_ack_now) != 0 ||
                         (result != in_order && result != buffered));
  if (!delayed_ack_.needs_deadline()) return;
  delayed_ack_.set_deadline(context_.scheduler.now());
  context_.scheduler.schedule_if_earlier(timer_, delayed_ack_.deadline());
}

bool Stream::has_recent_loss(Time now) const {
  return last_loss_ != Time{} && now - last_loss_ < recent_loss_interval;
}

Time Stream::get_timeout_time() const {
  if (retransmit_queue_.truesize() == 0) return never;
  const Duration first =
      rtt_.timeout() + reorder_window_.span() + ack_requests_.get_peer_ack_delay();
  return last_activity_ + std::min(first * (1 << std::min(timeout_count_, 14U)), max_timeout);
}

/// A timeout more often means a descheduled peer than loss, so it does not reduce the window. It
/// sends a ping, whose ACK shows what is lost. Where loss is likely, it saves that round trip by
/// retransmitting the oldest packet.
void Stream::on_timeout(Time now) {
  size_t oldest = 0;
  while (retransmit_queue_[oldest].state != RetransmitQueue::State::in_flight) ++oldest;
  // A first packet, with no RTT sample yet, is retransmitted at once: a burst of connects may have
  // filled the queues.
  if (rtt_.has_sample() && !has_recent_loss(now) &&
      now - retransmit_queue_[oldest].sent < max_ping_time &&
      !retransmit_queue_[oldest].is_retransmission()) {
    ++timeout_count_;
    last_activity_ = now;
    ack_requests_.on_sent(0, /*ack_requested=*/true);
    return send_ack(flag_ack_now, now);
  }
  const bool is_large = retransmit_queue_[oldest].size > PathMtu::min_size;
  // The route MTU may have fallen, and Link::send would let IP fragment the packet.
  if (is_large) update_route_mtu();
  const bool was_unresponsive = std::exchange(is_peer_unresponsive_, true);
  send_packets(oldest, 1, /*request_ack=*/true, now);
  is_peer_unresponsive_ = was_unresponsive;
  ack_requests_.on_sent(0, /*ack_requested=*/true);
  // If the packet exceeds the path MTU, only the ACK of a small ping can reveal that.
  if (++timeout_count_ > 1 && is_large) send_ack(flag_ack_now, now);
}

void Stream::on_timer() {
  const Time now = context_.scheduler.now();
  if (now >= loss_time_) {
    find_losses(0, now);
    context_.scheduler.post_task(retry_task_);
  }
  if (now >= get_timeout_time()) on_timeout(now);
  if (now >= delayed_ack_.deadline()) send_ack(0, now);
  Time due = std::min({delayed_ack_.deadline(), loss_time_, get_timeout_time()});
  if (due == never) due = release_idle_memory(now);
  if (due != never) context_.scheduler.schedule_timer(timer_, due);
}

/// Returns when to call this again, or `never`.
Time Stream::release_idle_memory(Time now) {
  reorder_buffer_.release_memory();
  if (!retransmit_queue_.empty() || retransmit_queue_.capacity() == 0) return never;
  if (now < last_activity_ + idle_release_time) return last_activity_ + idle_release_time;
  retransmit_queue_.release_memory();
  context_.buffer_pool.release_free_blocks();
  return never;
}

}  // namespace dapple::rud
