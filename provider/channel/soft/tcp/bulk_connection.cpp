#include "channel/soft/tcp/bulk_connection.h"

#include <algorithm>
#include <bit>
#include <random>

namespace dapple::tcp {
namespace {

/// Throws std::runtime_error if the system has no entropy source.
StreamToken make_token() {
  std::random_device entropy;
  std::array<uint32_t, sizeof(StreamToken) / sizeof(uint32_t)> words{};
  std::ranges::generate(words, std::ref(entropy));
  return std::bit_cast<StreamToken>(words);
}

}  // namespace

BulkConnection::BulkConnection(BulkHost& host, uint8_t rail_index, Callback on_closed)
    : host_{host}, on_closed_{on_closed}, rail_index_{rail_index} {
  const BulkEnvironment environment = host.get_environment();
  // Equal ids mean that the IA has connected to itself.
  if (environment.link.fabric() != Fabric::udp || std::is_eq(environment.id_order)) {
    retry_time_ = never;
  }
}

void BulkConnection::queue_record(const auto& record) {
  pending_record_ = record;
  host_.schedule_progress();
}

bool BulkConnection::write_pending_record(uint64_t retransmit_end) {
  if (!pending_record_) return true;
  if (auto* reset = std::get_if<ResetRecord>(&*pending_record_)) {
    reset->retransmit_end = retransmit_end;
  }
  const auto write = [this](const auto& record) { return host_.write_record(record); };
  if (std::visit(write, *pending_record_)) pending_record_.reset();
  return !pending_record_;
}

bool BulkConnection::is_listener() const { return std::is_gt(host_.get_environment().id_order); }

void BulkConnection::set_path(uint8_t path_id) {
  if (std::exchange(path_id_, path_id) == path_id || is_disabled()) return;
  if (path_id == 0) return reset(ResetReason::failure);
  retry_time_ = {};
  retry_delay_ = min_retry_delay;
  // Only the side that connects knows which path the connection takes.
  if (!is_listener() && state_ != State::requested) reset(ResetReason::idle);
}

bool BulkConnection::open() {
  if (state_ != State::closed || path_id_ == 0 || pending_record_ || is_disabled() ||
      host_.get_environment().scheduler.now() < retry_time_)
    return false;
  if (is_listener()) {
    listen();
  } else {
    state_ = State::requested;
    queue_record(RequestRecord{.rail_index = rail_index_});
  }
  return true;
}

void BulkConnection::start_attempt(auto start) {
  state_ = State::opening;
  try {
    // The retry delay does not apply to the peer's attempts, or the two sides would alternately
    // reject each other's.
    if (!is_disabled()) {
      attempt_ = start(host_.get_environment(), [this](std::unique_ptr<ByteStream> stream) {
        on_stream(std::move(stream));
      });
    }
  } catch (const std::exception&) {
    attempt_.reset();
  }
  if (!attempt_) reset(ResetReason::failure);
}

void BulkConnection::listen() {
  start_attempt([this](const BulkEnvironment& environment, OnStream on_stream) {
    const StreamToken token = make_token();
    queue_record(OfferRecord{.rail_index = rail_index_, .token = token});
    return environment.link.accept_stream(token, std::move(on_stream));
  });
}

void BulkConnection::on_request() {
  // In any other state, our offer or reset has crossed the request, and serves as its response.
  if (state_ == State::closed) listen();
}

void BulkConnection::on_offer(const StreamToken& token) {
  if (state_ != State::closed && state_ != State::requested) return;
  pending_record_.reset();
  if (path_id_ == 0) {
    // The peer's probes may have returned before this side's, so it need not wait to try again.
    state_ = State::opening;
    return reset(ResetReason::idle);
  }
  start_attempt([&](const BulkEnvironment& environment, OnStream on_stream) {
    return environment.link.connect_stream(environment.peer_address, rail_index_, token,
                                           std::move(on_stream));
  });
}

void BulkConnection::on_stream(std::unique_ptr<ByteStream> stream) {
  if (!stream) return reset(ResetReason::failure);
  state_ = State::open;
  stream_ = std::move(stream);
  open_time_ = host_.get_environment().scheduler.now();
  ++host_.get_environment().counters.tcp_connections;
  host_.schedule_progress();
  attempt_.reset();
}

void BulkConnection::reset(ResetReason reason) {
  if (state_ == State::closed || state_ == State::resetting) return;
  const BulkEnvironment environment = host_.get_environment();
  if (reason == ResetReason::idle) {
    retry_delay_ = min_retry_delay;
  } else if (!is_disabled()) {
    const Time now = environment.scheduler.now();
    if (is_open()) ++environment.counters.tcp_resets;
    // A connection that has lasted shows that this failure is not a repeat of the last.
    if (is_open() && now - open_time_ > retry_delay_) retry_delay_ = min_retry_delay;
    retry_time_ = now + retry_delay_;
    retry_delay_ = std::min(2 * retry_delay_, max_retry_delay);
  }
  const bool was_open = std::exchange(state_, State::resetting) == State::open;
  queue_record(
      ResetRecord{.rail_index = rail_index_, .is_failure = reason == ResetReason::failure});
  if (reason == ResetReason::failure) stream_.reset();
  attempt_.reset();
  if (was_open) on_closed_();
}

void BulkConnection::on_reset(ResetReason reason) {
  // The peer's offer may have been replaced by this reset, which still needs a reset in response.
  if (state_ == State::closed) state_ = State::opening;
  reset(reason);
  state_ = State::closed;
  stream_.reset();
}

}  // namespace dapple::tcp
