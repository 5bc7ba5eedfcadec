#include "diagnostics/stats_recorder.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "base/format.h"
#include "base/job.h"
#include "base/json.h"
#include "base/launcher.h"
#include "base/strings.h"
#include "diagnostics/traffic.h"

namespace dapple {
namespace {

int64_t get_unix_time_us() { return std::chrono::system_clock::now().time_since_epoch() / 1us; }

std::string format_optional(std::optional<uint32_t> value) {
  return value ? std::to_string(*value) : "null";
}

/// The fields that never change. They are read at open, on the consumer's thread: getenv on the
/// progress thread would race with the program's setenv.
std::string format_constant_fields(Ia& ia, std::string_view entry_name) {
  const JobIdentity job = read_job_identity([](const char* name) -> std::string_view {
    const char* value = secure_getenv(name);
    return value != nullptr ? value : "";
  });
  utsname system{};
  uname(&system);
  struct stat network_namespace{};
  stat("/proc/self/ns/net", &network_namespace);
  const TransportStack& stack = ia.stack();
  std::vector<std::string> warnings;
  for (const std::string& warning : stack.port().warnings) warnings.push_back(quote_json(warning));
  return std::format(
      R"("dapple_stats": 1, "job": {}, "rank_count": {}, "rank": {}, "host": {}, "pid": {},)"
      "\n"
      R"( "uid": {}, "network_namespace": {}, "command": {}, "entry": {}, "address": {},)"
      "\n"
      R"( "shm": {}, "mode": "{}", "warnings": [{}], "open_time_us": {},)",
      quote_json(job.id), format_optional(job.rank_count), format_optional(get_launcher_rank()),
      quote_json(system.nodename), getpid(), geteuid(), network_namespace.st_ino,
      quote_json(program_invocation_short_name), quote_json(entry_name),
      quote_json(stack.local_address().to_string()), stack.options().shm,
      stack.options().mode == DataMode::rc ? "rc" : "rud", join(warnings, ", "),
      get_unix_time_us());
}

std::string format_peer(const PeerRecord& peer) {
  const Traffic& traffic = peer.traffic;
  return std::format(
      R"({{"rank": {}, "host": {}, "pid": {}, "address": {}, "path": "{}", "send_bytes": {}, )"
      R"("write_bytes": {}, "read_bytes": {}, "receive_bytes": {}, "packets_sent": {}, )"
      R"("packets_lost": {}, "break_time_us": {}}})",
      format_optional(peer.identity.rank), quote_json(peer.identity.host_name()), peer.identity.pid,
      quote_json(peer.address == TransportAddress{} ? "" : peer.address.to_string()),
      peer.path_name, traffic.send_bytes, traffic.write_bytes, traffic.read_bytes,
      traffic.receive_bytes, peer.packets.sent, peer.packets.lost, peer.break_time_us);
}

}  // namespace

StatsRecorder::StatsRecorder(Ia& ia, std::string_view entry_name, WaitSampler& wait_sampler)
    : ia_{ia},
      wait_sampler_{wait_sampler},
      constant_fields_{format_constant_fields(ia, entry_name)},
      file_{ia.stack().options().stats_dir,
            std::format("dapple-{}-{:016x}.json", getpid(), ia.stack().random()())} {
  datagram_peers_.path_name = "ud";
  unknown_peers_.path_name = "unknown";
  file_.write(format_document("open"), /*is_final=*/false);
  ia_.start_walk(update_cursor_, Ep::type);
  wait_sampler.on_sample = Callback::to<&StatsRecorder::update_next_endpoints>(this);
  wait_sampler.sample_until(never);
  ia_.progress().scheduler().schedule_timer(checkpoint_timer_, Clock::now() + checkpoint_interval_);
}

void StatsRecorder::on_established(Ep& ep) {
  // Bounds the memory of a server whose clients come and go.
  constexpr size_t max_record_count = 1 << 18;
  const cm::Connection& connection = *ep.connection();
  const cm::ProcessIdentity identity =
      connection.peer() != nullptr ? connection.peer()->identity : cm::ProcessIdentity{};
  const PeerKey key{connection.peer_address().hash(), identity.pid, connection.path()};
  if (peers_.size() >= max_record_count && !peers_.contains(key)) return;
  PeerRecord& peer = peers_[key];
  peer.address = connection.peer_address();
  peer.identity = identity;
  const bool is_tunneled =
      connection.path() == Path::rud && ia_.stack().options().link == LinkChoice::tcp;
  peer.path_name = is_tunneled ? "tcp" : connection.path_name();
  ep.snapshot().peer_record = &peer;
}

void StatsRecorder::on_connection_ended(Ep& ep, bool is_broken) {
  PeerRecord* peer = std::exchange(ep.snapshot().peer_record, nullptr);
  if (!is_broken || peer == nullptr) return;
  peer->is_broken = true;
  record_break(*peer);
}

void StatsRecorder::record_break(PeerRecord& peer) {
  // When a job ends without disconnecting, every connection breaks.
  constexpr int max_early_checkpoint_count = 4;
  if (peer.break_time_us != 0) return;
  peer.break_time_us = get_unix_time_us();
  if (early_checkpoint_count_ == max_early_checkpoint_count) return;
  ++early_checkpoint_count_;
  ia_.progress().scheduler().schedule_timer(checkpoint_timer_, Clock::now());
}

void StatsRecorder::record_traffic(Ep& ep, const Traffic& increase) {
  PeerRecord* peer = ep.snapshot().peer_record;
  if (peer == nullptr) {
    return add_traffic((ep.is_datagram() ? datagram_peers_ : unknown_peers_).traffic, increase);
  }
  add_traffic(peer->traffic, increase);
  // The launcher may kill this process before keep-alive has confirmed an ICMP error.
  if (const cm::Peer* remote = ep.connection()->peer(); remote != nullptr && !peer->is_broken) {
    if (remote->liveness.has_port_unreachable_error()) {
      record_break(*peer);
    } else {
      peer->break_time_us = 0;
    }
  }
  if (const auto stream = get_stream_stats(*ep.connection())) {
    const auto previous =
        std::exchange(peer->last_stream_packets, {stream->packets_sent, stream->packets_lost});
    const bool is_new_session = stream->packets_sent < previous.sent;
    peer->packets.sent += get_increase(previous.sent, stream->packets_sent);
    // The count of losses falls when a loss proves to be spurious; unsigned addition follows it.
    peer->packets.lost += stream->packets_lost - (is_new_session ? 0 : previous.lost);
  }
}

/// A peer's packet counts are destroyed with its session when it exits, so they are copied often.
void StatsRecorder::update_next_endpoints() {
  constexpr int endpoints_per_update = 32;
  for (int i = 0; i < endpoints_per_update; ++i) {
    auto* ep = static_cast<Ep*>(update_cursor_.next());
    if (ep == nullptr) return ia_.start_walk(update_cursor_, Ep::type);
    ep->count_traffic();
  }
}

void StatsRecorder::write_checkpoint() {
  // 10,000 ranks then replace 17 files a second on a shared file system.
  constexpr Duration max_checkpoint_interval = 10min;
  checkpoint_interval_ = std::min(2 * checkpoint_interval_, max_checkpoint_interval);
  ia_.progress().scheduler().schedule_timer(checkpoint_timer_, Clock::now() + checkpoint_interval_);
  // A slow file system must not block the consumer's calls.
  ia_.progress().run_unlocked([this, document = format_document("open")] {
    try {
      file_.write(document, /*is_final=*/false);
    } catch (const std::bad_alloc&) {
      log_out_of_memory();
    }
  });
}

void StatsRecorder::write_final_file(std::string_view state) {
  file_.write(format_document(state), /*is_final=*/true);
}

std::string StatsRecorder::format_document(std::string_view state) {
  const Counters& counters = ia_.update_counters();
  std::vector<std::string> counter_items;
  counter_items.reserve(counter_fields.size());
  for (const CounterField& field : counter_fields) {
    counter_items.push_back(std::format(R"("{}": {})", field.name, counters.*field.value));
  }
  std::vector<std::string> peer_items;
  for (const auto& [key, peer] : peers_) peer_items.push_back(format_peer(peer));
  for (const PeerRecord* peer : {&datagram_peers_, &unknown_peers_}) {
    if (peer->traffic.request_count + peer->traffic.receive_count == 0) continue;
    peer_items.push_back(format_peer(*peer));
  }
  return std::format(
      "{{{}\n"
      R"( "state": "{}", "write_time_us": {}, "sampled_ms": {}, "wait_ms": {},)"
      "\n \"message_sizes\": [{}],\n \"counters\": {{{}}},\n \"peers\": [\n  {}]}}\n",
      constant_fields_, state, get_unix_time_us(), wait_sampler_.get_sampled_time() / 1ms,
      wait_sampler_.get_wait_time() / 1ms, join(counters.message_sizes, ", "),
      join(counter_items, ", "), join(peer_items, ",\n  "));
}

}  // namespace dapple
