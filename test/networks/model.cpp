#include "test/networks/model.h"

#include <cstring>

#include "base/log.h"

namespace dapple::networks {
namespace {

// Ethernet, IP and UDP.
constexpr size_t wire_overhead = 66;
constexpr size_t send_buffer = 270 << 10;
constexpr Duration time_to_read = 300ns;
// Timers are never exact.
constexpr Duration timer_slack = 20us;

Duration get_wire_time(size_t bytes, double gigabits) {
  return Duration{static_cast<int64_t>(static_cast<double>(bytes) * 8 / gigabits)};
}

/// The stream's bytes from `offset` on, for as long as any record. The period is a prime.
const std::byte* get_pattern(uint64_t offset) {
  constexpr size_t period = 251;
  static const auto pattern = [] {
    std::vector<std::byte> bytes(period + rud::PacketBufferPool::large_size);
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i % period);
    return bytes;
  }();
  return &pattern[offset % period];
}

}  // namespace

Node::Node(Model& model, uint32_t address)
    : context{*this, model.scheduler_, counters}, model_{model} {
  local_address_ = {Ip::from_v4(address), address};
  mtu_ = model.conditions.interface_mtu;
  truesize_ = {.per_datagram = 832, .per_byte = 1};
  segments_ = true;
}

uint32_t Node::route_mtu(const TransportAddress& /*peer*/) {
  return std::min(mtu_, model_.conditions.route_mtu);
}

uint32_t Node::capacity(size_t size) const {
  return model_.conditions.receive_buffer / 4 * 3 / truesize_(size);
}

void Node::stop_for(Duration span) {
  reader_free_time_ = std::max(reader_free_time_, model_.now()) + span;
}

void Node::send(const TransportAddress& to, Bytes datagrams, size_t size) {
  model_.fragmented += std::min(size, datagrams.size()) > route_mtu(to) ? 1 : 0;
  for (size_t at = 0; at < datagrams.size(); at += size) {
    transmit(to.qpn, datagrams.subspan(at, std::min(size, datagrams.size() - at)));
  }
}

Link::SendResult Node::try_send(const TransportAddress& to, Bytes datagrams, size_t size) {
  const Conditions& conditions = model_.conditions;
  if (size > route_mtu(to)) return {0, SendResult::Status::too_large};
  if (nic_free_time_ - model_.now() > get_wire_time(send_buffer, conditions.nic_gigabits)) {
    ++blocked_send_count;
    return {0, SendResult::Status::buffer_full};
  }
  if (!conditions.drops_gso_batches || !segments_ || datagrams.size() == size)
    send(to, datagrams, size);
  return {datagrams.size()};
}

void Node::transmit(uint32_t to, Bytes datagram) {
  ++counters.packets_sent;
  nic_free_time_ = std::max(nic_free_time_, model_.now()) +
                   get_wire_time(datagram.size() + wire_overhead, model_.conditions.nic_gigabits);
  model_.schedule(
      nic_free_time_, [this, to, packet = Packet(datagram.begin(), datagram.end())]() mutable {
        model_.get_node(to).forward_through_switch(local_address_.qpn, std::move(packet));
      });
}

void Node::forward_through_switch(uint32_t from, Packet packet) {
  const Conditions& conditions = model_.conditions;
  const Time now = model_.now();
  if (packet.size() > conditions.black_hole_mtu || model_.draw_with_probability(conditions.loss)) {
    model_.lost_data_packets += packet[0] == bytes_of(PacketType::data)[0] ? 1 : 0;
    return;
  }
  if (port_free_time_ - now > get_wire_time(conditions.queue, conditions.gigabits)) {
    ++model_.queue_drops;
    return;
  }
  port_free_time_ = std::max(port_free_time_, now) +
                    get_wire_time(packet.size() + wire_overhead, conditions.gigabits);
  const Duration jitter = conditions.jitter * (model_.random_() % 1024) / 1024;
  last_arrival_ = std::max(last_arrival_, port_free_time_ + conditions.delay + jitter);
  const Time due =
      last_arrival_ +
      (model_.draw_with_probability(conditions.reorder_ratio) ? conditions.reorder_delay : 0us);
  model_.schedule(due, [this, from, packet = std::move(packet)]() mutable {
    receive_packet(from, std::move(packet));
  });
}

void Node::receive_packet(uint32_t from, Packet packet) {
  if (unread_bytes_ >= model_.conditions.receive_buffer) {
    ++overflow_count;
    return;
  }
  unread_bytes_ += truesize_(packet.size());
  reader_free_time_ = std::max(reader_free_time_, model_.now()) + time_to_read;
  model_.schedule(reader_free_time_, [this, from, packet = std::move(packet)] {
    unread_bytes_ -= truesize_(packet.size());
    model_.get_end(local_address_.qpn, from).receive(packet);
  });
}

// Sequence numbers wrap early in every test.
constexpr uint32_t first_sequence = UINT32_MAX - 100;

StreamEnd::StreamEnd(Node& node, const TransportAddress& peer)
    : stream{node.context,
             {peer, first_sequence, first_sequence, node.mtu()},
             Callback::to<&StreamEnd::send_pending>(this)},
      scheduler_{node.context.scheduler} {}

void StreamEnd::write(uint64_t bytes) {
  total_size_ += bytes;
  scheduler_.post_task(after_packets_);
}

void StreamEnd::receive(Bytes packet) {
  const uint64_t before = received;
  is_intact &= stream.receive(packet, [this](Bytes record) {
    is_intact &= std::memcmp(record.data(), get_pattern(received), record.size()) == 0;
    received += record.size();
  });
  if (received != before && on_bytes) on_bytes();
  scheduler_.post_task(after_packets_);
}

void StreamEnd::send_pending() {
  while (written_ < total_size_) {
    const Buffer buffer = stream.reserve(std::min<uint64_t>(total_size_ - written_, 1 << 20));
    if (buffer.empty()) break;
    const size_t size = std::min<uint64_t>(buffer.size(), total_size_ - written_);
    std::memcpy(buffer.data(), get_pattern(written_), size);
    stream.commit(size);
    written_ += size;
  }
  stream.flush();
  if (stream.ack_due()) stream.send_ack();
}

Model::Model(const Conditions& initial, uint32_t hosts) : conditions{initial} {
  log::configure(log::Level::off, "");
  for (uint32_t address = 0; address < hosts; ++address) nodes_.emplace_back(*this, address);
}

StreamEnd& Model::get_end(uint32_t host, uint32_t peer) {
  return ends_.try_emplace({host, peer}, get_node(host), get_node(peer).local_address())
      .first->second;
}

void Model::run_for(Duration span) {
  const Time stop = now_ + span;
  for (scheduler_.run_pending_tasks(); now_ < stop; scheduler_.run_pending_tasks()) {
    const Time timer = std::min(scheduler_.next_deadline(), stop) + timer_slack;
    if (events_.empty() || events_.begin()->first > std::min(timer, stop)) {
      now_ = std::clamp(timer, now_, stop);
      scheduler_.run_timers();
    } else {
      auto event = events_.extract(events_.begin());
      now_ = std::max(now_, event.key());
      event.mapped()();
    }
  }
}

bool Model::is_intact() const {
  return std::ranges::all_of(ends_, [](const auto& entry) { return entry.second.is_intact; });
}

}  // namespace dapple::networks
