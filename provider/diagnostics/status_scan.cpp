#include "diagnostics/status_scan.h"

#include "base/format.h"
#include "base/status_protocol.h"
#include "base/strings.h"
#include "diagnostics/traffic.h"

namespace dapple {
namespace {

// `StallDetector` scans every 2 s, so a longer gap means that the process was not running.
constexpr Duration max_scan_interval = 4s;
// Scanning an object costs a few cache misses, so this many take about 0.2 ms.
constexpr int objects_per_step = 512;

using StallReason = StatusScan::StallReason;

std::string_view get_stall_reason_name(StallReason stall_reason) {
  static constexpr std::array names{"", "receive", "window", "peer", "handshake"};
  return names.at(static_cast<size_t>(stall_reason));
}

StallReason get_stall_reason(const Ep& ep, const Channel* channel) {
  if (channel == nullptr || ep.requests.empty()) {
    return ep.state() == DAT_EP_STATE_CONNECTED ? StallReason::none : StallReason::handshake;
  }
  switch (channel->waits_for()) {
    case WaitReason::credit:
      return StallReason::receive;
    case WaitReason::window:
      return StallReason::window;
    case WaitReason::peer:
      return StallReason::peer;
    case WaitReason::nothing:
      break;
  }
  return StallReason::none;
}

/// All bytes between two IAs, including protocol headers. Unlike the counts of an
/// endpoint, it includes the RDMA that the peer has started.
struct PipeBytes {
  uint64_t sent;
  uint64_t received;
};

std::optional<PipeBytes> get_pipe_bytes(const cm::Connection& connection,
                                        const TransportStack& stack) {
  if (const auto stream = get_stream_stats(connection)) {
    const tcp::BulkTotals bulk = connection.peer()->session->get_bulk_totals();
    return PipeBytes{stream->bytes_sent + bulk.bytes_sent,
                     stream->bytes_received + bulk.bytes_received};
  }
  const shm::Session* rings =
      connection.path() == Path::shm ? stack.find_shm_session(connection.peer_address()) : nullptr;
  if (rings == nullptr) return std::nullopt;
  return PipeBytes{rings->pipe().writer().bytes_written(), rings->pipe().reader().bytes_read()};
}

/// A number that changes whenever the endpoint's oldest request makes progress. A long transfer
/// makes progress while its bytes move, although nothing completes.
uint64_t get_progress_mark(const Ep& ep, StallReason stall_reason, PipeBytes pipe) {
  const uint64_t moved = stall_reason == StallReason::window ? pipe.sent
                         : stall_reason == StallReason::peer ? pipe.received
                                                             : 0;
  return mix(mix(ep.requests.head(), uint64_t{ep.state()} << 32), moved);
}

bool is_link_down(const cm::Connection& connection, StallClock& oldest_packet, Time running_time) {
  // A working link acknowledges a packet far sooner than this, even if it must be retransmitted.
  constexpr Duration max_ack_time = 500ms;
  constexpr Duration max_idle_time =
      cm::Liveness::max_udp_probe_interval + 2 * cm::Liveness::retry_interval;
  const cm::Peer* peer = connection.peer();
  if (connection.path() != Path::rud || peer == nullptr || !peer->session) return false;
  const rud::Stream& stream = peer->session->stream();
  if (!stream.is_idle()) {
    return oldest_packet.sample(stream.oldest_sequence(), running_time) > max_ack_time;
  }
  oldest_packet.reset();
  return peer->liveness.has_outstanding_probe() &&
         peer->liveness.get_idle_time(Clock::now()) > max_idle_time;
}

/// Such as "eth0,eth1", for the rails that satisfy `is_listed`.
std::string list_rails(const auto& rails, auto is_listed) {
  std::vector<std::string_view> names;
  for (const auto& rail : rails) {
    if (std::invoke(is_listed, rail)) names.push_back(rail.interface);
  }
  return join(names, ",");
}

void write_peer(const StatusScan::PeerSummary& peer, Fabric fabric, std::string& lines) {
  status::LineWriter line{lines, "peer"};
  line.add_text("address", peer.peer_address.to_string())
      .add_text("address_text", peer.peer_address.describe(fabric))
      .add_text("host", peer.identity.host_name())
      .add_number("rank", peer.identity.rank)
      .add_text("path", peer.path)
      .add_number("connections", peer.connection_count)
      .add_number("requests", peer.request_count)
      .add_number("receives_completed", peer.receives_completed)
      .add_number("bytes_sent", peer.bytes_sent)
      .add_number("bytes_received", peer.bytes_received)
      .add_text("waits_for", get_stall_reason_name(peer.stall_reason))
      .add_number("stalled_ms", peer.stall_time / 1ms)
      .add_number("peer_wants_receive", peer.needs_receive);
  if (peer.identity.pid != 0) line.add_number("pid", peer.identity.pid);
  if (peer.idle_time) line.add_number("silent_ms", *peer.idle_time / 1ms);
  if (!peer.stream) return;
  line.add_text("rails_up", list_rails(peer.rails, &RailStatus::path_id))
      .add_text("rails_down", list_rails(peer.rails, &RailStatus::has_failed))
      .add_number("round_trip_us", peer.stream->round_trip / 1us)
      .add_number("window_bytes", peer.stream->window_bytes)
      .add_number("packet_size", peer.stream->packet_size)
      .add_number("packets_sent", peer.stream->packets_sent)
      .add_number("packets_lost", peer.stream->packets_lost)
      .add_number("resends", peer.stream->resends);
}

}  // namespace

Time ScanState::get_running_time() {
  const Time now = Clock::now();
  return running_time += std::min(now - std::exchange(last_scan_time, now), max_scan_interval);
}

std::string StatusScan::PeerSummary::describe(Fabric fabric) const {
  if (identity.pid == 0) return peer_address.describe(fabric);
  const std::string process = std::format("pid {} on {}, at {}", identity.pid, identity.host_name(),
                                          peer_address.describe(fabric));
  return identity.rank ? std::format("rank {} ({})", *identity.rank, process) : process;
}

StatusScan::StatusScan(Ia& ia, ScanState& state, Listing listing)
    : ia_{ia}, state_{state}, listing_{listing} {}

std::string StatusScan::run_step() {
  now_ = state_.get_running_time();
  std::string lines;
  for (int i = 0;
       i < objects_per_step && lines.size() < status::message_flush_size && !is_finished(); ++i) {
    scan_next_item(lines);
  }
  return lines;
}

void StatusScan::scan_next_item(std::string& lines) {
  switch (phase_) {
    case Phase::settings:
      if (listing_ == Listing::connections) write_settings(lines);
      ia_.start_walk(cursor_, Evd::type);
      phase_ = Phase::evds;
      return;
    case Phase::evds:
      if (Object* evd = cursor_.next()) return scan_object(static_cast<Evd&>(*evd));
      record_activity();
      ia_.start_walk(cursor_, Ep::type);
      phase_ = Phase::endpoints;
      return;
    case Phase::endpoints:
      if (Object* ep = cursor_.next()) return scan_object(static_cast<Ep&>(*ep), lines);
      phase_ = listing_ == Listing::none ? Phase::finished : Phase::peers;
      return;
    case Phase::peers:
      if (!peers_.empty())
        return write_peer(peers_.extract(peers_.begin()).mapped(), ia_.stack().port().fabric,
                          lines);
      phase_ = Phase::totals;
      return;
    case Phase::totals:
      write_totals(lines);
      phase_ = Phase::finished;
      return;
    case Phase::finished:
      return;
  }
}

void StatusScan::scan_object(const Evd& evd) {
  // Many programs keep a thread asleep on connection events, which says nothing of the rest.
  if (!evd.takes(DAT_EVD_DTO_FLAG)) return;
  poll_count_ += evd.get_call_count();
  queued_completion_count_ += evd.size();
  has_blocked_waiter_ |= evd.is_awaited();
}

void StatusScan::record_activity() {
  const bool has_polled = std::exchange(state_.poll_count, poll_count_) != poll_count_;
  if (has_polled || has_blocked_waiter_) state_.last_poll_time = now_;
  const uint64_t failed_count = ia_.stack().counters().dropped_send_failed;
  if (std::exchange(state_.failed_send_count, failed_count) != failed_count)
    state_.last_failed_send_time = now_;
}

void StatusScan::scan_object(Ep& ep, std::string& lines) {
  const cm::Connection* connection = ep.connection();
  if (connection == nullptr) return ep.snapshot().oldest_request.reset();
  ++connection_count_;
  ep.count_traffic();

  const Channel* channel = connection->channel();
  StallReason stall_reason = get_stall_reason(ep, channel);
  if (stall_reason == StallReason::none) ep.snapshot().oldest_request.reset();
  // The connection manager logs its own warnings about handshakes.
  if (listing_ == Listing::none &&
      (stall_reason == StallReason::none || stall_reason == StallReason::handshake)) {
    return;
  }
  const std::optional<PipeBytes> pipe = get_pipe_bytes(*connection, ia_.stack());
  Duration stall_time{};
  if (stall_reason != StallReason::none) {
    stall_time = ep.snapshot().oldest_request.sample(
        get_progress_mark(ep, stall_reason, pipe.value_or(PipeBytes{})), now_);
  }
  if (stall_reason == StallReason::handshake) {
    stall_time = Clock::now() - ep.snapshot().handshake_start_time;
  }
  // Credit cannot come over a link that is down, though the peer may have posted its receives.
  if (is_link_down(*connection, ep.snapshot().oldest_packet, now_) &&
      stall_reason == StallReason::receive) {
    stall_reason = StallReason::peer;
  }
  if (listing_ == Listing::none && stall_time == Duration{}) return;

  PeerSummary& peer = get_peer_summary(*connection);
  const Traffic traffic = get_traffic(ep);
  const bool needs_receive = channel != nullptr && channel->peer_waits_for_receive();
  ++peer.connection_count;
  peer.request_count += ep.requests.size();
  peer.receives_completed += traffic.receive_count;
  peer.bytes_sent = pipe ? pipe->sent : peer.bytes_sent + traffic.get_bytes_sent();
  peer.bytes_received = pipe ? pipe->received : peer.bytes_received + traffic.get_bytes_received();
  peer.needs_receive |= needs_receive;
  if (stall_reason != StallReason::none && stall_time >= peer.stall_time) {
    peer.stall_reason = stall_reason;
    peer.stall_time = stall_time;
  }

  if (listing_ != Listing::connections) return;
  status::LineWriter{lines, "connection"}
      .add_text("peer", peer.peer_address.to_string())
      .add_text("qualifier", std::to_string(connection->qualifier()))
      .add_text("state", connection->state_name())
      .add_text("path", peer.path)
      .add_number("requests", ep.requests.size())
      .add_number("receives", ep.receives.size())
      .add_text("waits_for", get_stall_reason_name(stall_reason))
      .add_number("stalled_ms", stall_time / 1ms)
      .add_number("peer_wants_receive", needs_receive);
}

StatusScan::PeerSummary& StatusScan::get_peer_summary(const cm::Connection& connection) {
  const auto [entry, is_new] =
      peers_.try_emplace({connection.peer_address().hash(), connection.path()});
  PeerSummary& summary = entry->second;
  if (!is_new) return summary;
  summary.peer_address = connection.peer_address();
  if (connection.path() != Path::none) summary.path = connection.path_name();
  summary.stream = get_stream_stats(connection);
  summary.rails = ia_.stack().get_rails(summary.peer_address);
  if (const cm::Peer* peer = connection.peer()) {
    summary.identity = peer->identity;
    if (connection.path() != Path::shm)
      summary.idle_time = peer->liveness.get_idle_time(Clock::now());
  }
  return summary;
}

void StatusScan::write_settings(std::string& lines) const {
  for (const Setting& setting : state_.settings) {
    status::LineWriter{lines, "setting"}
        .add_text("option", setting.option->key)
        .add_text("value", setting.value)
        .add_text("source", setting.source);
  }
}

void StatusScan::write_totals(std::string& lines) const {
  const TransportStack& stack = ia_.stack();
  for (const CounterField& field : counter_fields) {
    status::LineWriter{lines, "counter"}
        .add_text("name", field.name)
        .add_number("value", stack.counters().*field.value);
  }
  status::LineWriter line{lines, "ia"};
  if (state_.last_failed_send_time)
    line.add_number("send_refused_ms_ago", (now_ - *state_.last_failed_send_time) / 1ms);
  line.add_text("entry", state_.entry_name)
      .add_text("address", stack.local_address().to_string())
      .add_text("link", get_fabric_name(stack.port().fabric))
      .add_text("interface", stack.port().interface)
      .add_text("rails", list_rails(stack.port().rails, [](const Rail&) { return true; }))
      .add_text("device", stack.port().device)
      .add_number("mtu", stack.mtu())
      .add_number("connections", connection_count_)
      .add_number("sampled_ms", state_.wait_sampler.get_sampled_time() / 1ms)
      .add_number("wait_ms", state_.wait_sampler.get_wait_time() / 1ms)
      .add_number("completions_waiting", queued_completion_count_)
      .add_number("unpolled_ms", std::max(now_ - state_.last_poll_time, Duration{}) / 1ms);
  status::LineWriter{lines, "end"};
}

}  // namespace dapple
