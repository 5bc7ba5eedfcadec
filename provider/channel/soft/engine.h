// The software engine: sends, RDMA and atomics for all connections to one peer, over one pipe.
// docs/architecture.md explains its flow control.
#pragma once

#include <memory>

#include "channel/soft/soft_channel.h"

namespace dapple::soft {

/// Opens the channels of one pipe, and passes each record to its channel. The pipe's owner calls
/// `on_record` for each record of a batch and then `end_batch`, and has the output scheduler
/// continue when a full pipe has free space. Every call needs the IA's lock.
template <Pipe P>
class Engine {
 public:
  /// The pipe must outlive the engine.
  Engine(P& pipe, const Context& context) : shared_{pipe, context} {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  /// Breaks the channels that are left.
  ~Engine() {
    while (!channels_.by_id.empty()) channels_.by_id.begin()->second->on_pipe_destroyed();
  }

  /// Throws std::bad_alloc.
  std::unique_ptr<Channel> open_channel(EndpointQueues& queues, Channel::Observer& observer,
                                        ChannelIds ids) {
    shared_.output.reserve_control_records(channels_.by_id.size() + 1);
    return std::make_unique<SoftChannel<P>>(shared_, channels_, queues, observer, ids);
  }

  /// Takes a record with any contents. Returns false if it has consumed its endpoint's last
  /// receive: a pipe that can end its batch there saves the next message from being buffered.
  bool on_record(Bytes record) {
    if (record.size() < RecordHeader::size) [[unlikely]] {
      ++shared_.context.counters.dropped_malformed;
      return true;
    }
    const uint32_t id = RecordHeader::parse_channel_id(record);
    if ((channels_.current == nullptr || channels_.current->get_id() != id) && !switch_channel(id))
        [[unlikely]] {
      return true;
    }
    return channels_.current->on_record(record);
  }
  void end_batch() {
    if (channels_.current != nullptr) channels_.current->end_batch();
  }

  /// For a pipe that has lost records, but can still send.
  void fail_all_channels() {
    for (const auto& [id, channel] : channels_.by_id) channel->fail();
  }

  /// Null if no channel has that local id.
  [[nodiscard]] SoftChannel<P>* find_channel(uint32_t id) const { return channels_.find(id); }
  OutputScheduler<P>& output() { return shared_.output; }
  [[nodiscard]] const OutputScheduler<P>& output() const { return shared_.output; }

 private:
  [[gnu::noinline]] bool switch_channel(uint32_t id) {
    end_batch();
    channels_.current = channels_.find(id);
    if (channels_.current == nullptr) ++shared_.context.counters.dropped_unknown_connection;
    return channels_.current != nullptr;
  }

  ChannelTable<SoftChannel<P>> channels_;
  PipeState<P> shared_;
};

}  // namespace dapple::soft
