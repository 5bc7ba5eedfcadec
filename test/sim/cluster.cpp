#include "test/sim/cluster.h"

#include <algorithm>

namespace dapple::sim {

TestConnection::TestConnection(Cluster& cluster, uint32_t number, Host& from, uint32_t to,
                               const ConnectionConfig& connection_config)
    : active{from, *this, connection_config.active, cluster.max_length_,
             cluster.address_states_[from.address()].srq},
      cluster_{cluster},
      number_{number},
      to_{to},
      config_{connection_config} {
  from.call_after(connection_config.start_delay, [this] {
    connect_time_ = cluster_.now();
    const bool listens = config_.response != ConnectionConfig::Response::no_listener;
    active.connect(to_, Host::qualifier + (listens ? 0 : 1), config_.timeout, bytes_of(number_));
  });
}

bool TestConnection::has_network_fault() const {
  return was_started_by(&AddressState::down_until) ||
         was_started_by(&AddressState::failures_allowed_until);
}

bool TestConnection::was_started_by(Time AddressState::* limit) const {
  return connect_time_ <= std::max(cluster_.address_states_[to_].*limit,
                                   cluster_.address_states_[active.host.address()].*limit);
}

void TestConnection::on_request(Host& host, cm::Connection& request) {
  // A host keeps a request in time-wait for a minute, which a long partition may outlast.
  cluster_.expect(std::exchange(request_host_, &host) != &host ||
                      was_started_by(&AddressState::failures_allowed_until),
                  "a connect makes one request event");
  ++request_event_count;
  host.call_after(config_.response_delay, [this, &host, &request] { respond(host, request); });
}

void TestConnection::respond(Host& host, cm::Connection& request) {
  has_responded_ = true;
  if (config_.response == ConnectionConfig::Response::reject)
    return request.reject(get_response_data());
  if (config_.response != ConnectionConfig::Response::accept || passive)
    return request.reject_as_provider();
  passive.emplace(host, static_cast<Owner&>(*this), config_.passive, cluster_.max_length_,
                  cluster_.address_states_[host.address()].srq);
  passive->accept(request, active, get_response_data());
}

void TestConnection::on_established(Endpoint& end, Bytes private_data) {
  if (&end == &active) {
    cluster_.expect(passive && std::ranges::equal(private_data, get_response_data()),
                    "the active side is established by an accept, with its data");
  } else {
    cluster_.expect(active.established,
                    "the passive side is established only after the active side");
    established_time = cluster_.now();
  }
}

bool TestConnection::has_cause(const Endpoint& end, cm::Outcome outcome) const {
  const bool has_passive_closed = passive && passive->has_closed;
  const bool accepts = config_.response == ConnectionConfig::Response::accept;
  // A handshake that receives a message from the peer's previous process may fail, but only
  // cleanly.
  const bool may_fail = has_network_fault() || was_started_by(&AddressState::stale_messages_until);
  switch (outcome) {
    case cm::Outcome::disconnected:
      return end.has_closed || (end.established && (active.has_closed || has_passive_closed));
    case cm::Outcome::broken:
      return end.established && (has_network_fault() || active.expected_to_fail || active.revoked ||
                                 (passive && (passive->expected_to_fail || passive->revoked)));
    case cm::Outcome::peer_rejected:
      return has_responded_ && config_.response == ConnectionConfig::Response::reject;
    case cm::Outcome::provider_rejected:
      return !end.established && (may_fail || !accepts || has_passive_closed);
    case cm::Outcome::timed_out:
      return !end.established && cluster_.now() - connect_time_ >= config_.timeout;
    case cm::Outcome::unreachable:
      return !end.established && has_network_fault();
    default:
      return !end.established && (may_fail || (!active.established && active.outcome) ||
                                  (!active.established && active.has_closed));
  }
}

void TestConnection::on_ended(Endpoint& end, cm::Outcome outcome, Bytes private_data) {
  cluster_.expect(has_cause(end, outcome), "every outcome has its cause");
  cluster_.expect(outcome != cm::Outcome::peer_rejected ||
                      std::ranges::equal(private_data, get_response_data()),
                  "a rejection carries its data");
}

Cluster::~Cluster() {
  for (Host& each : hosts_) each.kill();
}

Host& Cluster::start_host(uint32_t address, const HostConfig& config, uint32_t srq_depth) {
  Host& new_host = hosts_.emplace_back(*this, address, config);
  new_host.on_connection_request = [this, &new_host](cm::Connection& request) {
    return on_request(new_host, request);
  };
  address_states_.resize(std::max<size_t>(address_states_.size(), address + 1));
  AddressState& state = address_states_[address];
  if (state.host != nullptr) {
    // The ICMP error for the closed port may still be in flight, or wait at a host that is stopped.
    state.down_until = std::max(now(), stopped_until_) + 2 * fault_rates.latency + 1ms;
    state.stale_messages_until = state.down_until + 4 * fault_rates.latency + fault_rates.max_delay;
  }
  state.host = &new_host;
  state.srq = srq_depth != 0 ? &srqs_.emplace_back(new_host.zone, srq_depth, max_length_) : nullptr;
  return new_host;
}

void Cluster::kill(uint32_t address) {
  trace("{} is killed", address);
  host(address).kill();
  address_states_[address].down_until = never;
}

void Cluster::stop(uint32_t address, Duration duration) {
  trace("{} is stopped for {} ms", address, duration / 1ms);
  host(address).stop_for(duration);
  stopped_until_ = std::max(stopped_until_, now() + duration);
  for (AddressState& state : address_states_) {
    if (state.stale_messages_until >= now()) state.stale_messages_until += duration;
    if (state.down_until >= now() && state.down_until != never) state.down_until += duration;
  }
}

void Cluster::allow_failures(uint32_t address, Duration duration) {
  address_states_[address].failures_allowed_until =
      std::max(address_states_[address].failures_allowed_until, now() + duration);
}

TestConnection& Cluster::connect(uint32_t from, uint32_t to,
                                 const ConnectionConfig& connection_config) {
  return connections_.emplace_back(*this, connections_.size(), host(from), to, connection_config);
}

bool Cluster::on_request(Host& target_host, cm::Connection& request) {
  const Bytes data = request.private_data();
  const uint32_t number = data.size() == sizeof number ? load<uint32_t>(data.data()) : UINT32_MAX;
  expect(number < connections_.size(), "a request carries its data");
  if (number >= connections_.size()) return false;
  connections_[number].on_request(target_host, request);
  return true;
}

void Cluster::check_liveness(Duration timeout) {
  fault_rates = {.latency = fault_rates.latency};
  packet_filter = nullptr;
  std::vector<std::pair<const Endpoint*, size_t>> posted_counts;
  for (const TestConnection& each : connections_) {
    posted_counts.emplace_back(&each.active, each.active.posted_count());
    if (each.passive) posted_counts.emplace_back(&*each.passive, each.passive->posted_count());
  }
  run_for(timeout);
  for (const auto& [endpoint, posted_count] : posted_counts) {
    require(endpoint->has_completed(posted_count),
            "every posted request completes once the faults stop");
  }
}

const std::string& Cluster::finish() {
  run_until_idle();
  for (const TestConnection& test_connection : connections_) {
    test_connection.active.check_final_state();
    if (test_connection.passive) test_connection.passive->check_final_state();
  }
  for (const AddressState& state : address_states_) {
    if (state.srq == nullptr || !state.host->is_alive()) continue;
    require(state.srq->receives.waiting.full() && state.srq->receives.in_use_count == 0,
            "an SRQ gets all its buffers back");
  }
  return failure();
}

}  // namespace dapple::sim
