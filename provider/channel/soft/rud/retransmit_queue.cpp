#include "channel/soft/rud/retransmit_queue.h"

#include <algorithm>
#include <bit>

namespace dapple::rud {
namespace {

// Without reordering, a packet is lost once one sent this much later is acknowledged (RFC 9002).
constexpr uint64_t packet_threshold = 3;

}  // namespace

[[gnu::noinline]] void RetransmitQueue::grow(size_t count) {
  const uint32_t capacity = std::bit_ceil(size_ + count + 1);
  auto packets = std::make_unique<Packet[]>(capacity);
  for (uint32_t index = 0; index < size_; ++index)
    packets[(first_ + index) & (capacity - 1)] = std::move((*this)[index]);
  packets_ = std::move(packets);
  capacity_ = capacity;
}

void RetransmitQueue::on_sent(size_t index, uint64_t transmission, Time now) {
  Packet& packet = (*this)[index];
  DAPPLE_INVARIANT(packet.state != State::acked, "an acknowledged packet is not retransmitted");
  DAPPLE_INVARIANT(index <= sent_, "new packets are sent in order");
  if (packet.state == State::unsent) {
    ++sent_;
  } else {
    // A timeout retransmits the oldest packet before the rest of its batch is declared lost.
    if (packet.state == State::in_flight && !packet.is_retransmission()) extend_loss_run(packet);
    packet.retransmit_count = std::min(packet.retransmit_count + 1, UINT8_MAX);
    packet.batch_length = 0;
  }
  if (packet.state == State::lost) --lost_;
  if (packet.state != State::in_flight) truesize_ += get_truesize_(packet.size);
  packet.state = State::in_flight;
  packet.transmission = transmission;
  packet.sent = now;
}

void RetransmitQueue::mark_acked(Packet& packet, LargestReceived largest, AckResult& acked) {
  const State before = std::exchange(packet.state, State::acked);
  if (before == State::acked) return;
  const uint32_t truesize = get_truesize_(packet.size);
  ++acked.count;
  acked.truesize += truesize;
  acked.max_packet_size = std::max<uint32_t>(acked.max_packet_size, packet.size);
  acked.batch_count += packet.batch_length != 0 ? 1 : 0;
  if (before == State::lost) {
    --lost_;
  } else {
    truesize_ -= truesize;
  }
  const bool is_named = packet.transmission == largest.transmission;
  if (is_named) acked.rtt_sample_start = packet.sent;
  if (!packet.was_declared_lost && !packet.is_retransmission()) return;

  // An earlier transmission arrived if the latest was not sent, or the peer has not received it
  // yet.
  const bool has_earlier_arrived =
      before == State::lost || packet.transmission > largest.transmission;
  if (packet.was_declared_lost && has_earlier_arrived) ++acked.spurious_losses;
  // A retransmission on a timeout counts as needed only if the ACK says so.
  const bool was_needed =
      is_named ? !largest.was_duplicate : packet.was_declared_lost && !has_earlier_arrived;
  (was_needed ? acked.needed_retransmissions : acked.spurious_retransmissions) +=
      packet.retransmit_count;
  acked.probe_repaired_loss |= was_needed && !packet.was_declared_lost;
}

RetransmitQueue::AckResult RetransmitQueue::on_ack(size_t count, Bytes bitmap,
                                                   LargestReceived largest) {
  DAPPLE_INVARIANT(count <= sent_, "only packets that were sent are acknowledged");
  AckResult acked;
  for (size_t i = 0; i < count; ++i) {
    Packet& packet = (*this)[i];
    mark_acked(packet, largest, acked);
    packet.block.reset();
  }
  size_ -= count;
  first_ += count;
  sent_ -= count;
  // Bit 0 is the first missing packet.
  const size_t bits = std::min<size_t>(bitmap.size() * 8, sent_);
  for (size_t bit = 1; bit < bits; ++bit) {
    if ((std::to_integer<unsigned>(bitmap[bit / 8]) >> (bit % 8) & 1) != 0) {
      mark_acked((*this)[bit], largest, acked);
    }
  }
  DAPPLE_INVARIANT(sent_ != 0 || (truesize_ == 0 && lost_ == 0),
                   "no bytes are in flight or lost once all packets are acknowledged");
  return acked;
}

void RetransmitQueue::extend_loss_run(const Packet& packet) {
  run_length_ = packet.transmission == run_end_ + 1 ? run_length_ + 1 : 1;
  run_end_ = packet.transmission;
}

RetransmitQueue::LossResult RetransmitQueue::find_losses(uint64_t largest_received, Time now,
                                                         Duration loss_delay,
                                                         Duration reorder_window) {
  LossResult losses;
  for (size_t index = 0; index < sent_; ++index) {
    Packet& packet = (*this)[index];
    // First transmissions are in order, so no later packet is older than `largest_received` either.
    if (packet.transmission > largest_received && !packet.is_retransmission()) break;
    if (packet.state != State::in_flight || packet.transmission > largest_received) continue;
    const bool is_past_threshold =
        reorder_window == Duration{} && packet.transmission + packet_threshold <= largest_received;
    if (const Time loss_time = packet.sent + loss_delay + reorder_window;
        !is_past_threshold && now < loss_time) {
      losses.next_loss_time = std::min(losses.next_loss_time, loss_time);
      continue;
    }
    extend_loss_run(packet);
    losses.max_run_length = std::max(losses.max_run_length, run_length_);
    losses.latest_transmission = std::max(losses.latest_transmission, packet.transmission);
    ++losses.count;
    losses.batch_count += packet.batch_length != 0 && run_length_ >= packet.batch_length ? 1 : 0;
    if (packet.is_retransmission()) {
      ++losses.lost_retransmissions;
      losses.max_lost_retransmission_size =
          std::max<uint32_t>(losses.max_lost_retransmission_size, packet.size);
    }
    packet.state = State::lost;
    packet.was_declared_lost = true;
    packet.batch_length = 0;
    truesize_ -= get_truesize_(packet.size);
    ++lost_;
  }
  return losses;
}

}  // namespace dapple::rud
