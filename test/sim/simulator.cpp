#include "test/sim/simulator.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <format>

#include "config/option_table.h"
#include "runtime/async_progress_policy.h"

namespace dapple::sim {
namespace {

constexpr uint32_t first_ip = 0x0a000000;
constexpr uint32_t ips_per_rail = 1 << 20;
constexpr uint8_t prefix_length = 12;
constexpr Duration time_per_poll = 1us;
constexpr Duration time_per_datagram = 2us;
constexpr int datagrams_per_poll = 16;
constexpr uint64_t ring_bytes_per_us = 16 << 10;

const Options& get_default_options() {
  static const Options options = [] {
    log::configure(log::Level::off, "");
    return parse_configuration("lo 0", {}).value().options;
  }();
  return options;
}

std::string format_datagram(const Datagram& datagram) {
  if (!datagram.bytes) return "port closed";
  const Bytes bytes{*datagram.bytes};
  if (const auto parsed = cm::parse(bytes, Fabric::udp)) {
    const cm::Message& message = parsed->message;
    return std::format("opcode {} reason {} ids {:x}>{:x} sessions {:x}>{:x}", +message.opcode,
                       static_cast<int>(message.dapple.reason), +message.source_id,
                       +message.target_id, +message.dapple.source_session,
                       +message.dapple.target_session);
  }
  rud::PacketHeader header{};
  copy_bytes(reinterpret_cast<std::byte*>(&header), bytes.data(),
             std::min(bytes.size(), sizeof header));
  return std::format("type {:x} session {:x} sequence {:x} ack {:x} size {}",
                     static_cast<int>(header.type), +header.session, +header.sequence, +header.ack,
                     bytes.size());
}

}  // namespace

Simulator::Simulator(uint64_t seed) : random{seed}, tracing_{std::getenv("SIM_TRACE") != nullptr} {
  streams.delay = [this](Duration extra_delay, std::function<void()> action) {
    schedule_after(extra_delay + fault_rates.latency + draw_log_uniform(4 * fault_rates.latency),
                   std::move(action));
  };
  streams.draw_fault = [this] {
    using enum StreamNetwork::Fault;
    return draw_bool(fault_rates.stream_failure) ? draw_choice({reset, reset, black_hole}) : none;
  };
}

Simulator::~Simulator() = default;

void Simulator::schedule_after(Duration duration, std::function<void()> action) {
  events_.push_back({now_ + duration, next_order_++, std::move(action)});
  std::push_heap(events_.begin(), events_.end());
}

bool Simulator::run_for(Duration duration) {
  const Time end = now_ + duration;
  while (!events_.empty() && events_.front().due <= end && failure_.empty()) {
    std::pop_heap(events_.begin(), events_.end());
    const Event event = std::move(events_.back());
    events_.pop_back();
    now_ = event.due;
    event.action();
  }
  now_ = end;
  return events_.empty();
}

void Simulator::run_until_idle() {
  require(run_for(20min), "the simulation terminates");
  for (Host* host : hosts_) require(host == nullptr || !host->has_state(), "no state is left");
}

void Simulator::transmit(Datagram datagram) {
  ++datagrams;
  const StreamNetwork::Rail& rail = streams.rails[datagram.rail_index];
  if (rail.is_down || (packet_filter && !packet_filter(datagram)) || draw_bool(fault_rates.loss)) {
    if (tracing_) trace("{}>{} loses {}", datagram.from, datagram.to, format_datagram(datagram));
    return;
  }
  const auto draw_delay = [&] {
    if (draw_bool(fault_rates.delay))
      return fault_rates.latency + draw_log_uniform(fault_rates.max_delay);
    return fault_rates.latency *
           static_cast<int>(draw_bool(fault_rates.reordering) ? 2 + draw_below(3) : 1);
  };
  if (draw_bool(fault_rates.duplication)) deliver_after(datagram, draw_delay());
  if (std::vector<std::byte>& bytes = *datagram.bytes; draw_bool(fault_rates.truncation)) {
    // A truncation that leaves whole records is the hardest to detect.
    bytes.resize(draw_bool(0.5) ? draw_below(bytes.size())
                                : std::min(bytes.size(), sizeof(rud::PacketHeader)));
  }
  deliver_after(std::move(datagram), draw_delay() + rail.extra_delay);
}

void Simulator::deliver_after(Datagram datagram, Duration duration) {
  schedule_after(duration, [this, datagram = std::move(datagram)]() mutable { deliver(datagram); });
}

void Simulator::deliver(Datagram& datagram) {
  if (Host* host = datagram.to < hosts_.size() ? hosts_[datagram.to] : nullptr) {
    host->enqueue(std::move(datagram));
  } else if (reports_closed_ports && datagram.bytes) {
    deliver_after({datagram.to, datagram.from, {}, datagram.rail_index}, fault_rates.latency);
  }
}

Host* Simulator::find_host(const TransportAddress& peer_address) const {
  const uint32_t address = peer_address.ip.v4() - first_ip;
  return address < hosts_.size() ? hosts_[address] : nullptr;
}

uint64_t Simulator::draw_log_uniform(uint64_t max_value) {
  return draw_below((max_value >> draw_below(std::bit_width(max_value | 1))) + 1);
}

void Simulator::fail(const char* property) {
  if (!failure_.empty()) return;
  failure_ = std::format("at {} us, it is not true that {}", (now_ - Time{1h}) / 1us, property);
  trace("{}", failure_);
}

void Simulator::print(const std::string& line) const {
  std::puts(std::format("{:10} {}", (now_ - Time{1h}) / 1us, line).c_str());
}

/// One NIC of a host that has several.
class Host::NicLink final : public Link {
 public:
  NicLink(Host& host, uint8_t index) : host_{host}, index_{index} {
    local_address_ = get_transport_address(host.address_, index);
    mtu_ = host.mtu_;
  }

  void send(const TransportAddress& to, Bytes datagrams, size_t size) override {
    host_.send_on_rail(index_, to, datagrams, size);
  }
  [[nodiscard]] uint32_t capacity(size_t size) const override { return host_.capacity(size); }
  std::unique_ptr<PendingStream> accept_stream(const StreamToken& token,
                                               OnStream on_stream) override {
    if (!host_.config_.has_streams) return nullptr;
    return host_.simulator.streams.accept(host_.get_stream_host(), token, std::move(on_stream),
                                          index_);
  }
  std::unique_ptr<PendingStream> connect_stream(const TransportAddress& peer,
                                                uint8_t /*rail_index*/, const StreamToken& token,
                                                OnStream on_stream) override {
    return host_.connect_stream(peer, index_, token, std::move(on_stream));
  }
  Receiver& get_receiver() { return *receiver_; }

 private:
  Host& host_;
  uint8_t index_;
};

Link& Host::open_link() {
  if (config_.rail_count == 1) return *this;
  std::vector<MultiRailLink::Member> members;
  for (uint8_t index = 0; index < config_.rail_count; ++index) {
    auto link = std::make_unique<NicLink>(*this, index);
    nic_links_.push_back(link.get());
    members.push_back({std::move(link), std::format("eth{}", index), index, prefix_length});
  }
  return multi_rail_link.emplace(std::move(members), 0, scheduler, counters);
}

Host::Host(Simulator& owner, uint32_t address, const HostConfig& config)
    : simulator{owner},
      random{owner.random()},
      options{get_default_options()},
      address_{address},
      config_{config} {
  local_address_ = get_transport_address(address);
  mtu_ = config.mtu;
  options.keepalive_seconds = config.keepalive_seconds;
  options.is_completion_buffered = config.is_completion_buffered;
  if (config.near_wrap) random.count_ids_down_from(UINT32_MAX - 4 - simulator.draw_below(16));
  (void)regions.add(
      {0, UINT64_MAX, &zone, local_key, 0, access_flag::local_read | access_flag::local_write});
  Link& link = open_link();
  cm::Services services{link, scheduler, counters, random, options};
  services.key = simulator.key ? &*simulator.key : nullptr;
  protocols.emplace(std::move(services), std::vector<cm::DataPath*>{&shm_path});
  // The kernel knows whether a new process has taken the address of one that hung up.
  protocols->peers.set_local_peer_queries(
      {.has_ended = [this](const TransportAddress& peer_address) {
        return simulator.find_host(peer_address) == nullptr;
      }});
  protocols->demultiplexer.on_raw_datagram =
      std::bind_front(&ud::QpnDemultiplexer::deliver, &qpn_demultiplexer);
  for (Link* each : {&link, static_cast<Link*>(this)}) {
    each->set_local_bypass(std::bind_front(&LocalPeers::send_datagram, &local_peers));
  }
  protocols->manager.listen(qualifier, *this);
  simulator.hosts_.resize(std::max<size_t>(simulator.hosts_.size(), address + 1));
  simulator.hosts_[address] = this;
}

Host::~Host() { kill(); }

TransportAddress Host::get_transport_address(uint32_t address, uint8_t rail_index) {
  return {Ip::from_v4(first_ip + rail_index * ips_per_rail + address), 4000};
}

bool Host::has_state() {
  return protocols->manager.get_connection_count() != 0 || protocols->peers.size() != 0 ||
         protocols->manager.get_time_wait_count() != 0 || !protocols->manager.is_drained() ||
         scheduler.has_pending_tasks() || scheduler.next_deadline() != never;
}

void Host::kill() {
  if (!std::exchange(alive_, false)) return;
  simulator.hosts_[address_] = nullptr;
  local_peers.hang_up();
}

void Host::call_after(Duration duration, std::function<void()> action) {
  simulator.schedule_after(duration, [this, action = std::move(action)]() mutable {
    if (!alive_) return;
    const Duration busy = busy_until_ - simulator.now();
    if (busy > time_per_datagram * datagrams_per_poll) return call_after(busy, std::move(action));
    action();
    scheduler.run_pending_tasks();
    schedule_next_poll();
  });
}

void Host::send(const TransportAddress& to, Bytes datagrams, size_t size) {
  send_on_rail(0, to, datagrams, size);
}

void Host::send_on_rail(uint8_t rail_index, const TransportAddress& to, Bytes datagrams,
                        size_t size) {
  while (alive_ && !datagrams.empty()) {
    const Bytes one = datagrams.first(std::min(size, datagrams.size()));
    datagrams = datagrams.subspan(one.size());
    // IP fragments a raw UD message.
    simulator.require(one.size() <= std::max<size_t>(mtu_, 512) ||
                          static_cast<PacketType>(one[0]) == PacketType::raw,
                      "a datagram fits the link");
    simulator.transmit({address_, to.ip.v4() - first_ip - rail_index * ips_per_rail,
                        std::vector(one.begin(), one.end()), rail_index});
  }
}

StreamNetwork::Host Host::get_stream_host() {
  return {scheduler, [this] { schedule_poll_by(simulator.now()); }};
}

std::unique_ptr<PendingStream> Host::accept_stream(const StreamToken& token, OnStream on_stream) {
  if (!config_.has_streams) return nullptr;
  return simulator.streams.accept(get_stream_host(), token, std::move(on_stream));
}

std::unique_ptr<PendingStream> Host::connect_stream(const TransportAddress& /*peer*/,
                                                    uint8_t rail_index, const StreamToken& token,
                                                    OnStream on_stream) {
  if (!config_.has_streams) return nullptr;
  return simulator.streams.connect(get_stream_host(), token, std::move(on_stream), rail_index);
}

bool Host::on_request(cm::Connection& request) {
  return on_connection_request && on_connection_request(request);
}

void Host::enqueue(Datagram&& datagram) {
  if (datagram.rail_index >= config_.rail_count) return;
  if (queue_.size() >= config_.queue_length) {
    ++overrun_count;
    return;
  }
  queue_.push_back(std::move(datagram));
  schedule_poll_by(simulator.now());
}

void Host::schedule_poll_by(Time due) {
  due = std::max({due, busy_until_, simulator.now()});
  if (due >= next_poll_time_) return;
  next_poll_time_ = due;
  simulator.schedule_after(due - simulator.now(), [this] {
    if (!alive_ || next_poll_time_ != simulator.now()) return;
    next_poll_time_ = never;
    if (!polls_on_demand) return;
    if (busy_until_ > simulator.now()) return schedule_poll_by(busy_until_);
    poll();
    schedule_next_poll();
  });
}

bool Host::poll() {
  using enum Scheduler::Caller;
  const bool consumer_polls = config_.polling_mode == PollingMode::sometimes
                                  ? simulator.draw_bool(0.5)
                                  : config_.polling_mode == PollingMode::always;
  scheduler.set_has_sleeper(false);
  scheduler.set_caller(std::exchange(has_consumer_stopped_polling_, false) ? has_left
                       : consumer_polls                                    ? polls
                                                                           : absent);
  scheduler.begin_poll();
  const std::optional<uint64_t> ring_bytes = local_peers.poll();
  const int count = std::min<size_t>(queue_.size(), datagrams_per_poll);
  for (int i = 0; i < count; ++i) {
    const Datagram& datagram = queue_.front();
    if (simulator.tracing_)
      simulator.trace("{}>{} {}", datagram.from, address_, format_datagram(datagram));
    Receiver& receiver =
        multi_rail_link ? nic_links_[datagram.rail_index]->get_receiver() : *receiver_;
    const TransportAddress from = get_transport_address(datagram.from, datagram.rail_index);
    if (datagram.bytes) {
      receiver.on_datagram(from, *datagram.bytes);
    } else {
      receiver.on_port_closed(from);
    }
    queue_.pop_front();
  }
  scheduler.run_pending_tasks();
  scheduler.run_timers();
  busy_until_ = simulator.now() + std::max<Duration>(time_per_poll, time_per_datagram * count) +
                ring_bytes.value_or(0) / ring_bytes_per_us * 1us;
  had_ring_traffic_ = ring_bytes.has_value();
  return had_ring_traffic_ || count != 0;
}

void Host::schedule_next_poll() {
  if (!queue_.empty() || had_ring_traffic_) return schedule_poll_by(simulator.now());
  if (!scheduler.has_pending_tasks()) return schedule_poll_by(scheduler.next_deadline());
  has_consumer_stopped_polling_ =
      config_.polling_mode == PollingMode::sometimes && simulator.draw_bool(0.05);
  schedule_poll_by(simulator.now() +
                   (has_consumer_stopped_polling_ ? tuning::max_sleep_interval : 0us));
}

}  // namespace dapple::sim
