#include "channel/soft/tcp/bulk_transport.h"

namespace dapple::tcp {

using ResetReason = BulkConnection::ResetReason;

bool BulkTransport::request_stream() {
  if (rails_.has_stream()) return sender_.reserve_extent();
  if (rails_.open()) start_sampling();
  return false;
}

uint32_t BulkTransport::write_extent(const soft::Extent& extent) {
  if (!prepare_record()) return 0;
  uint32_t extent_size = 0;
  for (const Segment& segment : extent.segments) extent_size += segment.length;
  // A flush may have reset the connections since `request_stream`. That has scheduled a retry.
  const auto [rail, size] = rails_.select_rail(extent_size);
  if (rail == nullptr || !sender_.write_extent(extent, size, rail->queue)) return 0;
  start_sampling();
  return size;
}

bool BulkTransport::write_confirmation() {
  const uint64_t offset = receiver_.get_completed_offset();
  if (offset == confirmation_offset_) return true;
  if (!host_.write_record(ConfirmRecord{.offset = offset})) return false;
  confirmation_offset_ = offset;
  return true;
}

void BulkTransport::send_payload(Rail& rail) {
  rails_.update_estimates();
  uint64_t payload_size = 0;
  const auto result = sender_.send(rail.queue, *rail.connection.get_stream(), payload_size);
  totals_.bytes_sent += payload_size;
  host_.get_environment().counters.tcp_bytes_sent += payload_size;
  if (result == BulkSender::SendResult::failed) return rail.connection.reset(ResetReason::failure);
  const bool is_blocked = result == BulkSender::SendResult::blocked;
  if (std::exchange(rail.is_send_blocked, is_blocked) && !is_blocked) host_.schedule_progress();
  update_interest();
}

BulkTransport::Rail* BulkTransport::find_receiving_rail() const {
  Rail* rail = receiver_.needs_stream() ? rails_.find(receiver_.get_rail_index()) : nullptr;
  return rail != nullptr && rail->connection.is_open() ? rail : nullptr;
}

void BulkTransport::receive_payload() {
  using enum BulkReceiver::ReceiveResult;
  // After `max_extent_size` bytes of copying, the caller's other traffic is served.
  for (uint64_t total_size = 0; total_size < soft::max_extent_size;) {
    Rail* rail = find_receiving_rail();
    if (rail == nullptr) return;
    uint64_t payload_size = 0;
    const auto result = receiver_.receive(*rail->connection.get_stream(), payload_size);
    total_size += payload_size;
    totals_.bytes_received += payload_size;
    if (payload_size != 0) host_.get_environment().counters.tcp_bytes_received += payload_size;
    if (result == failed) rail->connection.reset(ResetReason::failure);
    if (result != extent_complete) return;
  }
}

void BulkTransport::update_interest() {
  const Rail* receiving_rail = find_receiving_rail();
  has_blocked_rail_ = false;
  for (Rail& rail : rails_.get_all()) {
    has_blocked_rail_ |= rail.is_send_blocked;
    rail.connection.set_interest({.receive = &rail == receiving_rail, .send = rail.is_send_blocked},
                                 *this);
  }
}

uint64_t BulkTransport::get_transfer_count() const {
  return sender_.get_end_offset() - rails_.get_unsent_size() + receiver_.get_offset();
}

bool BulkTransport::on_stream_ready() {
  const uint64_t transfer_count = get_transfer_count();
  const uint64_t completed_offset = receiver_.get_completed_offset();
  receive_payload();
  if (receiver_.get_completed_offset() != completed_offset) host_.schedule_progress();
  for (Rail& rail : rails_.get_all()) {
    if (rail.is_send_blocked) send_payload(rail);
  }
  update_interest();
  return get_transfer_count() != transfer_count;
}

BulkTransport::FlushNeed BulkTransport::progress() {
  receive_payload();
  update_interest();
  bool has_control_output = sender_.is_retransmitting();
  bool is_written = true;
  for (Rail& rail : rails_.get_all()) {
    has_control_output |= rail.connection.has_pending_record();
    is_written &= rail.connection.write_pending_record(sender_.get_retransmit_end());
  }
  if (is_written) sender_.retransmit();
  const uint64_t unconfirmed_size = receiver_.get_completed_offset() - confirmation_offset_;
  if (has_control_output || unconfirmed_size >= max_unconfirmed_size) return FlushNeed::now;
  return unconfirmed_size != 0 && !receiver_.is_waiting() ? FlushNeed::deferred : FlushNeed::none;
}

bool BulkTransport::defer(Bytes record) {
  if (!receiver_.is_waiting()) return false;
  if (!receiver_.queue_record(record)) on_records_lost();
  return true;
}

void BulkTransport::on_bulk_record(Bytes record) {
  if (handle_bulk_record(record)) return;
  ++host_.get_environment().counters.dropped_malformed;
  on_records_lost();
}

/// Calls `handle` with a record about one rail's connection. Returns false if it is malformed.
template <class Record>
bool BulkTransport::handle_connection_record(Bytes bytes, auto handle) {
  const auto record = parse_record<Record>(bytes);
  if (!record || record->rail_index >= max_rail_count) return false;
  rails_.update_paths();
  // Without memory for the rail, the peer's attempt gets no response.
  if (Rail* rail = rails_.find_or_add(record->rail_index)) handle(rail->connection, *record);
  return true;
}

bool BulkTransport::handle_bulk_record(Bytes record) {
  switch (load<Opcode>(record.data())) {
    case Opcode::extent:
      start_sampling();
      return receiver_.on_extent(record);
    case Opcode::confirm: {
      const auto confirmation = parse_record<ConfirmRecord>(record);
      return confirmation && sender_.on_confirmed(confirmation->offset);
    }
    case Opcode::request:
      start_sampling();
      return handle_connection_record<RequestRecord>(
          record, [](BulkConnection& connection, RequestRecord) { connection.on_request(); });
    case Opcode::offer:
      start_sampling();
      return handle_connection_record<OfferRecord>(
          record, [](BulkConnection& connection, const OfferRecord& offer) {
            connection.on_offer(offer.token);
          });
    case Opcode::reset: {
      const auto reset = parse_record<ResetRecord>(record);
      return reset && receiver_.set_retransmit_end(reset->retransmit_end) &&
             handle_connection_record<ResetRecord>(
                 record, [](BulkConnection& connection, const ResetRecord& parsed) {
                   connection.on_reset(parsed.is_failure != 0 ? ResetReason::failure
                                                              : ResetReason::idle);
                 });
    }
    case Opcode::payload:
      return receiver_.on_payload(record);
    case Opcode::cancel:
      return receiver_.on_cancel(record);
  }
  return false;
}

/// The discarded bytes may still come on the connection, so it cannot be used any more.
void BulkTransport::on_records_lost() {
  receiver_.discard_all();
  rails_.reset(ResetReason::failure);
  host_.on_records_lost();
}

void BulkTransport::start_sampling() {
  if (std::exchange(is_sampling_, true)) return;
  Scheduler& scheduler = host_.get_environment().scheduler;
  const Time now = scheduler.now();
  rails_.on_active(now);
  scheduler.schedule_timer(timer_, now + PathMonitor::sample_interval);
}

void BulkTransport::on_timer() {
  if (!is_sampling_) return rails_.reset(ResetReason::idle);
  Scheduler& scheduler = host_.get_environment().scheduler;
  const Time now = scheduler.now();
  rails_.check_paths(now);
  const uint64_t transfer_count = get_transfer_count();
  const bool has_moved = std::exchange(sampled_transfer_count_, transfer_count) != transfer_count;
  // On the receiving side too, since its paths may be the last to be found usable.
  if (has_moved && rails_.has_stream()) rails_.open();
  is_sampling_ = has_moved || (rails_.has_stream() && sender_.has_unconfirmed());
  if (!is_sampling_) {
    sender_.shrink();
    receiver_.shrink();
  }
  scheduler.schedule_timer(timer_,
                           now + (is_sampling_ ? PathMonitor::sample_interval : idle_timeout));
}

}  // namespace dapple::tcp
