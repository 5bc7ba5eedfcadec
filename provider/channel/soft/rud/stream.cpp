// How a stream builds packets and sends them.
#include "channel/soft/rud/stream.h"

#include <algorithm>
#include <array>

#include "base/invariant.h"
#include "base/log.h"
#include "base/random.h"

namespace dapple::rud {
namespace {

// Until the peer advertises a window: 16 packets at MTU 1500, since every rank of a job may be
// sending to it.
constexpr uint16_t initial_receive_window = 36;
// The window of a long path may be far larger than its queues. So after an overflow, a batch is
// limited to what the path carries in this time: 12 KB at 1 Gbit/s, and a full batch from 5 Gbit/s.
constexpr Duration shallow_buffer_batch_time = 100us;
// Queueing more than this adds no throughput, and evicts the packets in flight from the cache.
constexpr uint32_t max_queued_bytes = 1200 << 10;

}  // namespace

Stream::Stream(StreamContext& context, const SessionParameters& parameters, Callback retry)
    : context_{context},
      parameters_{parameters},
      truesize_{context.link.truesize()},
      mtu_limit_{context.link.mtu_limit()},
      retransmit_queue_{parameters.local_id, truesize_},
      path_mtu_{read_route_mtu(), parameters.packet_size},
      congestion_{truesize_(path_mtu_.size())},
      max_in_flight_{get_max_in_flight()},
      peer_receive_window_{initial_receive_window},
      reorder_buffer_{parameters.remote_id},
      retry_task_{retry},
      retry_timer_{retry} {
  update_peer_limit();
}

uint32_t Stream::get_queue_limit() const {
  const uint32_t units = std::max(peer_receive_window_ & ~window_overflow_bit, 1);
  return std::min(units * window_unit, max_queued_bytes);
}

/// Bytes in transit do not occupy the peer's buffer, so they are added to its receive window.
void Stream::update_peer_limit() {
  const uint64_t bandwidth_delay_product =
      std::min<uint64_t>(delivery_.get_bytes_in(rtt_.min_rtt()), INT32_MAX);
  peer_limit_ = bandwidth_delay_product + get_queue_limit();
}

/// The bitmap of one ACK must cover every packet in flight.
uint32_t Stream::get_max_in_flight() const {
  return std::min<size_t>({max_window_packets, max_window_bytes / path_mtu_.size(),
                           8 * (parameters_.packet_size - sizeof(PacketHeader))});
}

/// Returns how many full packets the windows allow, up to `max_count`, after `extra_truesize` more
/// bytes have been sent.
uint32_t Stream::get_sendable_count(uint32_t max_count, uint32_t extra_truesize) const {
  const uint32_t packet = truesize_(path_mtu_.size());
  const uint32_t limit = window();
  const uint32_t sendable_count =
      limit - std::min(limit, retransmit_queue_.truesize() + extra_truesize);
  max_count = std::min<size_t>(
      max_count, max_in_flight_ - std::min<size_t>(max_in_flight_, retransmit_queue_.size()));
  return sendable_count >= max_count * packet ? max_count : (sendable_count + packet - 1) / packet;
}

/// A batch reaches a queue all at once, so it is limited to a third of the window.
uint32_t Stream::get_batch_length() const {
  const uint32_t whole =
      std::min<uint32_t>(PacketBufferPool::large_size / path_mtu_.size(), Link::max_batch_count);
  const uint32_t packets = window() / truesize_(path_mtu_.size());
  // In slow start no queue is known yet, and a message that fits the window should not wait.
  uint32_t part = congestion_.in_slow_start() ? packets : packets / 3;
  if (congestion_.is_shallow_buffer_mode() && rtt_.min_rtt() > shallow_buffer_batch_time) {
    part = std::min<uint64_t>(part, packets * shallow_buffer_batch_time / rtt_.min_rtt());
  }
  return std::min(whole, std::max(part, 2U));
}

bool Stream::can_start_batch(uint32_t packets, uint32_t sendable_count) {
  if (get_unsent_count() != 0 || retransmit_queue_.lost_count() != 0) return false;
  // Short batches cost more per packet, so the sender waits for a full one while an ACK is
  // expected.
  if (sendable_count < (retransmit_queue_.truesize() == 0 ? 1 : packets)) {
    ++context_.counters.window_stalls;
    return false;
  }
  if (paced_ && context_.scheduler.now() < pacer_.release_time()) {
    context_.scheduler.schedule_if_earlier(retry_timer_, pacer_.release_time());
    return false;
  }
  return true;
}

/// Starts a batch: packets that are contiguous in one block, and cost little more to send than one.
[[gnu::noinline, gnu::flatten]] bool Stream::start_batch(size_t requested_size) {
  const bool continues_batch = open_packets_ != 0;
  flush();
  constexpr size_t overhead = sizeof(PacketHeader) + sizeof(RecordSize);
  const uint32_t packet_size = path_mtu_.size();
  const size_t payload = packet_size - overhead - sizeof(soft::RecordHeader);
  const size_t packets = requested_size < payload ? 1 : requested_size / payload + 1;
  // An idle stream starts with a small block, which has no space for a second full packet.
  const bool is_lone = retransmit_queue_.empty() && requested_size <= soft::min_fragment_size;
  const uint32_t max_length = is_lone ? 1 : get_batch_length();
  const uint32_t expected = continues_batch ? max_length : std::min<size_t>(packets, max_length);
  const uint32_t sendable_count = get_sendable_count(max_length);
  if (!can_start_batch(expected, sendable_count)) return false;

  const size_t needed =
      continues_batch || packets > 1 ? expected * packet_size : overhead + requested_size;
  try {
    if (get_block_free_space() < needed) {
      block_ = context_.buffer_pool.allocate(needed <= PacketBufferPool::small_size / 2
                                                 ? PacketBufferPool::small_size
                                                 : PacketBufferPool::large_size);
      block_cursor_ = block_->bytes.get();
    }
    uint32_t length =
        is_lone ? 1 : std::clamp<uint32_t>(get_block_free_space() / packet_size, 1, sendable_count);
    // Splits a long message evenly, so that an idle peer receives one batch while the next is
    // built.
    if (retransmit_queue_.empty() && packets > max_length) {
      length = std::min<size_t>(length, packets / (packets / max_length + 1) + 1);
    }
    retransmit_queue_.reserve(length);
    batch_slots_left_ = length;
    batch_packet_size_ = packet_size;
    return true;
  } catch (const std::bad_alloc&) {
    context_.scheduler.schedule_if_earlier(retry_timer_, context_.scheduler.now() + 1ms);
    return false;
  }
}

[[gnu::noinline]] void Stream::flush() {
  batch_slots_left_ = 0;
  if (open_packets_ == 0) return;
  open_packets_ = 0;
  retransmit_queue_.newest().size = cursor_ - retransmit_queue_.newest().data;
  block_cursor_ = cursor_;
  cursor_ = packet_end_ = nullptr;
  transmit(context_.scheduler.now());
}

/// Retransmits lost packets as the window allows, and `forced_count` of them regardless. Then sends
/// the new packets, which were checked against the window when they were built.
void Stream::transmit(Time now, uint32_t forced_count) {
  if (retransmit_queue_.lost_count() == 0 && get_unsent_count() == 0) return;
  if (context_.link_wait_queue.has_earlier_waiters())
    return context_.link_wait_queue.wait(link_ready_task_);
  if (retransmit_queue_.sent_count() == 0) {
    congestion_.on_idle(now - last_activity_);
    if (path_mtu_.start_reprobe_if_due(now)) update_route_mtu();
    last_activity_ = now;
  }

  SendOutcome outcome = SendOutcome::sent;
  for (size_t index = 0; retransmit_queue_.lost_count() != 0 && outcome == SendOutcome::sent;
       ++index) {
    if (retransmit_queue_[index].state != RetransmitQueue::State::lost) continue;
    if (forced_count == 0 && retransmit_queue_.truesize() >= window()) break;
    forced_count -= std::min(forced_count, 1U);
    outcome = send_packets(index, 1, /*request_ack=*/true, now);
  }
  while (outcome == SendOutcome::sent && get_unsent_count() != 0) outcome = transmit_new(now);

  paced_ = pacer_.release_time() > now;
  if (retransmit_queue_.truesize() != 0)
    context_.scheduler.schedule_if_earlier(timer_, get_timeout_time());
}

[[gnu::flatten]] Stream::SendOutcome Stream::transmit_new(Time now) {
  const size_t index = retransmit_queue_.sent_count();
  const size_t count = get_unsent_count();
  const uint32_t amount = (count - 1) * truesize_(retransmit_queue_[index].size) +
                          truesize_(retransmit_queue_[index + count - 1].size);
  // Requesting an ACK speeds up loss detection. The first packet requests one too, to measure the
  // RTT of the unloaded path.
  const uint32_t next = count > 1 ? get_batch_length() : 1;
  const bool urgent =
      has_recent_loss(now) || !rtt_.has_sample() || get_sendable_count(next, amount) < next;
  const uint32_t span = std::min(congestion_.size(), get_queue_limit());
  return send_packets(
      index, count,
      ack_requests_.should_request_ack(amount, retransmit_queue_.truesize(), span, urgent), now);
}

/// Sends up to `count` packets that are contiguous in a block. `request_ack` applies to the last.
/// After `blocked`, an ACK or the link's wait queue triggers the next attempt.
Stream::SendOutcome Stream::send_packets(size_t index, size_t count, bool request_ack, Time now) {
  using Status = Link::SendResult::Status;
  PacketHeader header = make_header(PacketType::data, now);
  if (retransmit_queue_[index].state != RetransmitQueue::State::unsent)
    header.flags |= flag_retransmitted;
  const size_t size = retransmit_queue_[index].size;
  size_t sent_count = 1;
  Status status = Status::ok;
  if (size > path_mtu_.size()) {
    send_fragments(index, header);
  } else {
    const Link::SendResult result = try_send_packets(index, count, header, request_ack);
    sent_count = result.status == Status::ok ? count : (result.bytes + size - 1) / size;
    status = result.status;
    if (sent_count > 1 && context_.link.segments())
      retransmit_queue_[index + sent_count - 1].batch_length = sent_count;
  }

  if (status == Status::too_large) update_route_mtu();
  if (status == Status::queue_full) {
    overflow_detector_.on_overflow(now, rtt_.smoothed());
    congestion_.on_loss(largest_acked_, 0, true, next_transmission_, rtt_, delivery_);
  }
  // If no ACK is expected and a retry cannot succeed, the packet is recorded as sent, so that the
  // retransmission timer handles it.
  const bool is_treated_as_lost =
      status == Status::too_large
          ? size <= path_mtu_.size()
          : status == Status::queue_full && retransmit_queue_.truesize() == 0;
  if (is_treated_as_lost) sent_count = std::max<size_t>(sent_count, 1);

  const uint32_t before = retransmit_queue_.truesize();
  record_sent(index, sent_count, now);
  if (sent_count != 0) {
    ack_requests_.on_sent(retransmit_queue_.truesize() - before,
                          request_ack && sent_count == count);
    pacer_.on_sent(retransmit_queue_.truesize() - before, now, congestion_, rtt_.min_rtt());
    // With gaps, the standalone ACK is still needed for its bitmap.
    if ((header.flags & flag_gaps) == 0) {
      context_.counters.acks_piggybacked += delayed_ack_.is_pending() ? 1 : 0;
      delayed_ack_.on_ack_sent();
    }
  }
  if (status == Status::buffer_full) context_.link_wait_queue.wait(link_ready_task_);
  if (status == Status::too_large && sent_count == 0)
    return send_packets(index, count, request_ack, now);
  return status == Status::ok ? SendOutcome::sent : SendOutcome::blocked;
}

Link::SendResult Stream::try_send_packets(size_t index, size_t count, PacketHeader header,
                                          bool request_ack) {
  const size_t size = retransmit_queue_[index].size;
  const RetransmitQueue::Packet& last = retransmit_queue_[index + count - 1];
  std::byte* const first = retransmit_queue_[index].data;
  DAPPLE_INVARIANT(last.data == first + (count - 1) * size,
                   "the packets of a batch are contiguous");
  const uint32_t sequence = retransmit_queue_.first_sequence() + index;
  for (size_t i = 0; i < count; ++i) {
    std::byte* data = first + i * size;
    store(data, header);
    store_little<uint32_t>(data + offsetof(PacketHeader, sequence), sequence + i);
    store_little<uint16_t>(data + offsetof(PacketHeader, transmission), next_transmission_ + i);
    store_little<uint16_t>(data + offsetof(PacketHeader, size), i + 1 < count ? size : last.size);
  }
  if (request_ack) last.data[offsetof(PacketHeader, flags)] |= std::byte{flag_ack_now};

  const Bytes packets{first, last.data + last.size};
  if (!is_peer_unresponsive_) return context_.link.try_send(parameters_.peer, packets, size);
  context_.link.send(parameters_.peer, packets, size);
  return {packets.size()};
}

/// A packet that was built for a larger path MTU keeps its sequence number, and is fragmented.
[[gnu::noinline]] void Stream::send_fragments(size_t index, PacketHeader header) {
  const RetransmitQueue::Packet& packet = retransmit_queue_[index];
  const Bytes records = Bytes{packet.data, packet.size}.subspan(sizeof header);
  constexpr size_t headers = sizeof header + sizeof(FragmentHeader);
  std::array<std::byte, 1472> fragment;  // NOLINT(*-member-init)
  const size_t max_length = (std::min<size_t>(fragment.size(), path_mtu_.size()) - headers) /
                            fragment_unit * fragment_unit;
  const size_t count = (records.size() + max_length - 1) / max_length;
  header.flags |= flag_fragment;
  header.sequence = retransmit_queue_.first_sequence() + index;
  header.transmission = next_transmission_;
  // A shallow queue would drop the same fragments each time, so each attempt starts at another one.
  const size_t start = mix(next_transmission_, 0) % count;
  for (size_t i = 0; i < count; ++i) {
    const size_t offset = (start + i) % count * max_length;
    const Bytes bytes = records.subspan(offset, std::min(max_length, records.size() - offset));
    if (i + 1 == count) header.flags |= flag_ack_now;
    header.size = headers + bytes.size();
    store(fragment.data(), header);
    store(fragment.data() + sizeof header,
          FragmentHeader{static_cast<uint16_t>(offset), static_cast<uint16_t>(records.size())});
    std::ranges::copy(bytes, fragment.begin() + headers);
    context_.link.send(parameters_.peer, Bytes{fragment}.first(header.size));
  }
}

void Stream::record_sent(size_t index, size_t count, Time now) {
  for (size_t i = index; i < index + count; ++i) {
    if (retransmit_queue_[i].state == RetransmitQueue::State::unsent) {
      stats_.bytes_sent += retransmit_queue_[i].size;
    } else {
      ++stats_.resends;
      ++context_.counters.resends;
      last_activity_ = now;
    }
    retransmit_queue_.on_sent(i, next_transmission_++, now);
  }
  stats_.packets_sent += count;
}

void Stream::on_link_ready() {
  transmit(context_.scheduler.now());
  if (!link_ready_task_.is_linked()) context_.scheduler.post_task(retry_task_);
}

PacketHeader Stream::make_header(PacketType type, Time now) {
  PacketHeader header{type, 0, 0, parameters_.remote_id, 0, 0, 0, 0, sizeof header};
  const uint32_t share = context_.budget.get_share(context_.link.receive_capacity(), now);
  header.window = std::clamp<uint32_t>(share / window_unit, 1, window_overflow_bit - 1) |
                  (context_.link.has_recent_overflow() ? window_overflow_bit : 0);
  reorder_buffer_.fill_ack_fields(header);
  return header;
}

void Stream::send_ack() { send_ack(0, context_.scheduler.now()); }

void Stream::send_ack(uint8_t flags, Time now) {
  struct {
    PacketHeader header;
    std::array<uint8_t, max_window_packets / 8> bitmap;
  } ack{make_header(PacketType::ack, now), {}};
  ack.header.flags |= flags | (std::exchange(saw_late_original_, false) ? flag_late_original : 0);
  if ((flags & flag_ack_now) != 0) ack.header.transmission = next_transmission_++;
  ack.header.size = sizeof ack.header + reorder_buffer_.write_bitmap(ack.bitmap);
  delayed_ack_.on_ack_sent();
  reorder_buffer_.drop_stale_fragments();
  ++context_.counters.acks_alone;
  context_.link.send(parameters_.peer, bytes_of(ack).first(ack.header.size));
}

/// Sends a probe of `size` bytes, or the reply to one.
[[gnu::noinline]] void Stream::send_size_message(uint8_t flag, uint32_t size) {
  const bool probe = flag == flag_size_probe;
  std::vector<std::byte> packet(probe ? size : sizeof(PacketHeader));
  store(packet.data(), PacketHeader{PacketType::ack, flag, 0, parameters_.remote_id, size, 0, 0, 0,
                                    static_cast<uint16_t>(packet.size())});
  if (!probe) return context_.link.send(parameters_.peer, packet);
  if (context_.link.try_send(parameters_.peer, packet, size).status ==
      Link::SendResult::Status::too_large) {
    update_route_mtu();
  }
}

uint32_t Stream::read_route_mtu() const {
  const uint32_t route = context_.link.route_mtu(parameters_.peer);
  // An RDMA fabric counts a packet that exceeds the remote port's MTU as an error.
  return context_.link.fabric() == Fabric::udp ? route : std::min(route, parameters_.packet_size);
}

[[gnu::noinline]] void Stream::update_route_mtu() {
  const uint32_t before = path_mtu_.size();
  path_mtu_.on_route(read_route_mtu());
  if (path_mtu_.size() != before) on_new_packet_size();
}

[[gnu::noinline]] void Stream::on_new_packet_size() {
  max_in_flight_ = get_max_in_flight();
  congestion_.set_packet_truesize(truesize_(path_mtu_.size()));
  log::debug("the maximum packet size to {} is now {} bytes",
             parameters_.peer.describe(context_.link.fabric()), path_mtu_.size());
}

void Stream::mark_unresponsive() {
  is_peer_unresponsive_ = true;
  update_route_mtu();
}

StreamStats Stream::get_stats() const {
  using enum StreamStats::Limit;
  StreamStats now = stats_;
  now.round_trip = rtt_.has_sample() ? rtt_.smoothed() : Duration{};
  now.window_bytes = window();
  now.bytes_in_flight = retransmit_queue_.truesize();
  now.is_peer_overflowing = (peer_receive_window_ & window_overflow_bit) != 0;
  now.packet_size = path_mtu_.size();
  now.losing = has_recent_loss(context_.scheduler.now());
  if (get_unsent_count() != 0) {
    now.limit = send_buffer;
  } else if (!retransmit_queue_.empty() &&
             get_sendable_count(Link::max_batch_count) < get_batch_length()) {
    now.limit = congestion_.size() < peer_limit_ ? congestion : peer_buffer;
  }
  return now;
}

}  // namespace dapple::rud
