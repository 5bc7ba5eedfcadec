#include "channel/soft/tcp/bulk_rails.h"

#include "base/log.h"

namespace dapple::tcp {
namespace {

// The receiver reads extents in order, so a socket's buffer must fit one stripe of every other
// rail. A stripe is the larger of this time on the fastest rail and `min_lone_extent_size`.
constexpr Duration stripe_time = 200us;
// Each sample costs a system call or two for each rail.
constexpr Duration min_estimate_interval = 100us;
constexpr Duration max_estimate_interval = 5ms;
// The link probes its paths once no payload has been confirmed for this long.
constexpr Duration min_stall_time_for_probe = 40ms;

}  // namespace

BulkRails::Rail* BulkRails::find_or_add(uint8_t index) try {
  while (rails_.size() <= index && index < max_rail_count) {
    rails_.push_back(std::make_unique<Rail>(*this, rails_.size()));
  }
  return find(index);
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool BulkRails::has_stream() const { return !get_open().empty(); }

uint64_t BulkRails::get_unsent_size() const {
  uint64_t size = 0;
  for (const Rail& rail : get_all()) size += rail.queue.get_unsent_size();
  return size;
}

bool BulkRails::is_send_blocked() const {
  return has_stream() && std::ranges::all_of(get_open(), &Rail::is_send_blocked);
}

void BulkRails::update_paths() {
  const BulkEnvironment environment = host_.get_environment();
  RailStatuses statuses = environment.link.get_rails(environment.peer_address);
  if (statuses.empty()) statuses.push_back({.path_id = RailStatus::primary_path_id});
  for (size_t index = 0; index < statuses.size(); ++index) {
    if (Rail* rail = find_or_add(index)) rail->connection.set_path(statuses[index].path_id);
  }
}

bool BulkRails::open() {
  const BulkEnvironment environment = host_.get_environment();
  environment.link.probe_rails(environment.peer_address, /*has_stalled=*/false);
  update_paths();
  bool has_started = false;
  for (Rail& rail : get_all()) has_started |= rail.connection.open();
  return has_started;
}

void BulkRails::reset(BulkConnection::ResetReason reason) {
  for (Rail& rail : get_all()) rail.connection.reset(reason);
}

/// Records replace all unconfirmed bytes at once, so the other connections must end too.
void BulkRails::on_closed(Rail& rail) {
  const bool has_lost_bytes = sender_.on_closed(rail.queue);
  rail.is_send_blocked = false;
  rail.monitor = {};
  rail.estimator = {};
  if (!has_lost_bytes) return;
  on_active(host_.get_environment().scheduler.now());
  for (Rail& other : get_all()) {
    if (other.connection.is_open()) other.connection.reset(BulkConnection::ResetReason::idle);
  }
}

void BulkRails::check_paths(Time now) {
  const BulkEnvironment environment = host_.get_environment();
  const Duration stall_time =
      stall_timer_.update(now, sender_.get_confirmed_offset(), sender_.has_unconfirmed());
  if (stall_time >= min_stall_time_for_probe) {
    environment.link.probe_rails(environment.peer_address, /*has_stalled=*/true);
  }
  update_paths();
  for (Rail& rail : get_all()) {
    if (!rail.connection.is_open()) continue;
    const ByteStream::Stats stats = rail.connection.get_stream()->get_stats();
    rail.estimator.add_round_trip(std::min(stats.round_trip, stats.min_round_trip));
    if (!rail.monitor.is_degraded({stall_time, rail.queue.sent_size, stats, host_.get_min_rtt()})) {
      continue;
    }
    log::info(
        "bulk data to {} leaves its TCP connection on rail {}, which stalls or loses packets: {} "
        "bytes retransmitted, a round trip of {} us, and {} ms without an ACK",
        environment.peer_address.describe(Fabric::udp), rail.queue.rail_index,
        stats.retransmitted_bytes, stats.round_trip / 1us, stats.ack_wait_time / 1ms);
    rail.connection.reset(BulkConnection::ResetReason::failure);
  }
}

/// The rest is never shorter than a stripe, so it is still sent as an extent.
uint32_t BulkRails::get_stripe_size(uint32_t extent_size) const {
  constexpr uint32_t cache_line_size = 64;
  uint64_t min_size = min_lone_extent_size;
  for (const Rail& rail : get_open()) {
    min_size = std::max(min_size, rail.estimator.get_transfer_size(stripe_time));
  }
  const uint32_t stripe_count = extent_size / min_size;
  return stripe_count > 1 ? extent_size / stripe_count / cache_line_size * cache_line_size
                          : extent_size;
}

BulkRails::Selection BulkRails::select_rail(uint32_t size) {
  auto open_rails = get_open();
  if (open_rails.empty()) return {nullptr, 0};
  // The first of several rails to open may be the slowest, so it too gets only what it delivers.
  if (rails_.size() == 1) return {rails_.front().get(), size};

  update_estimates();
  for (Rail& rail : open_rails) {
    if (rail.queue.queued_size != 0) continue;
    for (const Rail& other : open_rails) rail.estimator.assume_rate_of(other.estimator);
  }
  size = get_stripe_size(size);
  const auto trial_rail = std::ranges::find_if(open_rails, [&](const Rail& rail) {
    return rail.estimator.needs_trial(rail.queue.queued_size, size);
  });
  const bool is_trial = trial_rail != open_rails.end();
  Rail& best = is_trial ? *trial_rail : *std::ranges::min_element(open_rails, {}, [&](Rail& rail) {
    return rail.estimator.predict_arrival(rail.queue.queued_size, size);
  });
  Scheduler& scheduler = host_.get_environment().scheduler;
  const bool is_window_open = best.estimator.is_window_open(best.queue.queued_size);
  if (!estimate_timer_.is_linked() || !is_window_open) {
    scheduler.schedule_if_earlier(estimate_timer_, scheduler.now() + min_estimate_interval);
  }
  is_selection_waiting_ = best.is_send_blocked || !is_window_open;
  if (is_selection_waiting_) return {nullptr, 0};
  for (Rail& rail : open_rails) rail.estimator.on_skipped(best.estimator.get_transfer_time(size));
  best.estimator.on_selected(is_trial);
  return {&best, size};
}

void BulkRails::update_estimates() {
  if (rails_.size() < 2) return;
  const Time now = host_.get_environment().scheduler.now();
  if (now - estimate_time_ < min_estimate_interval) return;
  estimate_time_ = now;
  for (Rail& rail : get_open()) {
    const uint64_t sent_size = rail.queue.sent_size;
    const bool is_idle = rail.estimator.get_backlog_size(sent_size) == 0;
    rail.estimator.add_sample(
        now, sent_size,
        is_idle ? ByteStream::Backlog{} : rail.connection.get_stream()->get_backlog());
  }
}

/// Samples each busy rail before it runs empty, since a lone message makes no further call.
void BulkRails::on_estimate_timer() {
  update_estimates();
  if (!std::ranges::all_of(get_all(), &BulkConnection::is_open, &Rail::connection)) open();
  if (std::exchange(is_selection_waiting_, false)) host_.schedule_progress();
  Duration drain_time = Duration::max();
  for (const Rail& rail : get_open()) {
    const uint64_t size = rail.estimator.get_backlog_size(rail.queue.queued_size);
    if (size != 0) drain_time = std::min(drain_time, rail.estimator.get_transfer_time(size));
  }
  if (drain_time == Duration::max() || !sender_.has_unconfirmed()) return;
  Scheduler& scheduler = host_.get_environment().scheduler;
  scheduler.schedule_timer(
      estimate_timer_,
      scheduler.now() + std::clamp(drain_time / 2, min_estimate_interval, max_estimate_interval));
}

}  // namespace dapple::tcp
