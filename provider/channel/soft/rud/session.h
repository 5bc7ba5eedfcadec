#pragma once

#include "channel/soft/engine.h"
#include "channel/soft/rud/pipe.h"

namespace dapple::rud {

/// All reliable-datagram connections to one peer: the software engine over a Stream, and over TCP
/// for large payloads. Every call needs the IA's lock.
class Session final : private tcp::BulkHost {
 public:
  Session(StreamContext& context, const SessionParameters& parameters, AtomicUnit* atomics);

  /// Throws std::bad_alloc.
  std::unique_ptr<Channel> open_channel(EndpointQueues& queues, Channel::Observer& observer,
                                        soft::ChannelIds ids);
  /// False if the packet is malformed.
  bool receive(Bytes packet);
  /// Whether the peer has acknowledged all that there was to send.
  [[nodiscard]] bool is_drained() const;

  Pipe& pipe() { return pipe_; }
  Stream& stream() { return stream_; }
  [[nodiscard]] const Stream& stream() const { return stream_; }
  /// The payload that has travelled on TCP.
  [[nodiscard]] tcp::BulkTotals get_bulk_totals() const;

 private:
  void on_record(Bytes record);
  void on_bulk_record(Bytes record);
  void end_batch();
  void transmit();

  [[nodiscard]] tcp::BulkEnvironment get_environment() const override;
  [[nodiscard]] Duration get_min_rtt() const override { return stream_.get_min_rtt(); }
  Buffer reserve_record(size_t size) override { return stream_.reserve(size); }
  void commit_record(size_t size) override { stream_.commit(size); }
  void deliver_record(Bytes record) override;
  soft::BulkChannel* find_channel(uint32_t id) override { return engine_.find_channel(id); }
  void on_records_lost() override { engine_.fail_all_channels(); }
  void schedule_progress() override;

  StreamContext& context_;
  Stream stream_;
  Task end_batch_task_{Callback::to<&Session::end_batch>(this)};
  FlushScheduler flush_scheduler_{context_.scheduler, Callback::to<&Session::transmit>(this)};
  Pipe pipe_{stream_, flush_scheduler_, *this};
  soft::Engine<Pipe> engine_;
};

}  // namespace dapple::rud
