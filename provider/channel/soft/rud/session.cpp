#include "channel/soft/rud/session.h"

namespace dapple::rud {

Session::Session(StreamContext& context, const SessionParameters& parameters, AtomicUnit* atomics)
    : context_{context},
      stream_{context, parameters, Callback::to<&Session::end_batch>(this)},
      engine_{pipe_, {context.scheduler, context.counters, atomics}} {}

std::unique_ptr<Channel> Session::open_channel(EndpointQueues& queues, Channel::Observer& observer,
                                               soft::ChannelIds ids) {
  return engine_.open_channel(queues, observer, ids);
}

bool Session::is_drained() const {
  const tcp::BulkTransport* bulk = pipe_.get_bulk();
  return stream_.is_idle() && engine_.output().is_drained() &&
         (bulk == nullptr || bulk->is_drained());
}

tcp::BulkTotals Session::get_bulk_totals() const {
  const tcp::BulkTransport* bulk = pipe_.get_bulk();
  return bulk != nullptr ? bulk->get_totals() : tcp::BulkTotals{};
}

[[gnu::flatten]] bool Session::receive(Bytes packet) {
  if (packet.size() < sizeof(PacketHeader)) return false;
  schedule_progress();
  return stream_.receive(packet, [this](Bytes record) { on_record(record); });
}

inline void Session::on_record(Bytes record) {
  if (tcp::is_bulk_record(record)) [[unlikely]] {
    on_bulk_record(record);
  } else if (tcp::BulkTransport* bulk = pipe_.get_bulk(); bulk == nullptr || !bulk->defer(record)) {
    deliver_record(record);
  }
}

[[gnu::noinline]] void Session::on_bulk_record(Bytes record) {
  // Without a BulkTransport no extent can come, and an offer may get no response.
  if (tcp::BulkTransport* bulk = pipe_.get_or_create_bulk()) bulk->on_bulk_record(record);
}

[[gnu::noinline, gnu::flatten]] void Session::deliver_record(Bytes record) {
  flush_scheduler_.on_record_received();
  engine_.on_record(record);
}

void Session::schedule_progress() {
  if (!end_batch_task_.is_linked()) context_.scheduler.post_task(end_batch_task_);
}

/// Runs once for all packets that a poll has read, and whenever blocked output may proceed.
void Session::end_batch() {
  using enum tcp::BulkTransport::FlushNeed;
  tcp::BulkTransport* bulk = pipe_.get_bulk();
  const auto bulk_flush = bulk != nullptr ? bulk->progress() : none;
  engine_.end_batch();
  if (engine_.output().is_blocked()) engine_.output().progress_send_queue();
  // The peer must learn of a gap at once.
  const bool is_urgent = bulk_flush == now || (stream_.ack_due() && stream_.has_gaps());
  const bool is_due = bulk_flush == deferred || stream_.ack_due();
  if (is_urgent || (is_due && !flush_scheduler_.defer_transport_ack())) transmit();
}

void Session::transmit() {
  flush_scheduler_.on_transmitted();
  if (tcp::BulkTransport* bulk = pipe_.get_bulk()) bulk->write_confirmation();
  engine_.output().progress_send_queue();
  if (stream_.ack_due()) stream_.send_ack();
}

tcp::BulkEnvironment Session::get_environment() const {
  const SessionParameters& parameters = stream_.get_parameters();
  return {context_.link, context_.scheduler, context_.counters, parameters.peer,
          parameters.local_id <=> parameters.remote_id};
}

}  // namespace dapple::rud
