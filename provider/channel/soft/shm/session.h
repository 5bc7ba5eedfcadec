#pragma once

#include "channel/soft/engine.h"
#include "channel/soft/shm/pipe.h"

namespace dapple::shm {

using ShmChannel = soft::SoftChannel<Pipe>;

/// All shared-memory connections to one peer: the software engine over a pair of rings. It makes no
/// system call but to free pages, so the simulation runs it too. Every call needs the IA's lock.
class Session {
 public:
  /// The process at the other end of the rings. No call may destroy the session.
  class Observer {
   public:
    virtual void ring_doorbell() = 0;
    /// The bytes are valid only during the call, and the peer can change them.
    virtual void on_datagram(Bytes datagram) = 0;
    /// The peer has written something that is not a record. Nothing more will be read.
    virtual void on_corrupt() = 0;

   protected:
    ~Observer() = default;
  };

  /// All but `side`, which is 0 or 1, must outlive the session.
  Session(Layout& layout, int side, Observer& observer, RingBudget& budget,
          const soft::Context& context)
      : pipe_{layout, side, Callback::to<&Observer::ring_doorbell>(&observer), budget,
              context.scheduler},
        engine_{pipe_, context},
        observer_{observer} {}

  /// Throws std::bad_alloc.
  std::unique_ptr<Channel> open_channel(EndpointQueues& queues, Channel::Observer& observer,
                                        soft::ChannelIds ids) {
    return engine_.open_channel(queues, observer, ids);
  }

  /// Sends a datagram that belongs to no connection. False if the ring has no space for it.
  bool send_datagram(Bytes datagram);

  /// Whether `poll` can be left out. It makes no call, so a loop over sessions needs no stack
  /// frame.
  bool can_skip_poll() {
    return !pipe_.has_record() && !pipe_.acks().has_new_ack(pipe_.select_ack_slots()) &&
           !engine_.output().is_blocked();
  }
  /// Does the work that is pending, and returns whether there was any.
  bool poll() {
    bool has_worked = pipe_.has_record();
    if (has_worked) read_records();
    if (const uint64_t mask = pipe_.select_ack_slots()) has_worked |= pipe_.acks().poll(mask);
    if (engine_.output().is_blocked() && pipe_.is_writable()) [[unlikely]] {
      engine_.output().progress_send_queue();
      has_worked = true;
    }
    return has_worked;
  }
  /// Reads the records and ACKs that the peer wrote before it exited.
  void read_remaining();

  [[nodiscard]] bool is_drained() const { return engine_.output().is_drained(); }
  Pipe& pipe() { return pipe_; }
  [[nodiscard]] const Pipe& pipe() const { return pipe_; }

 private:
  // A poll copies for about 16 us at most, which bounds the delay of other sources.
  static constexpr uint32_t max_batch_count = 8;

  void read_records();

  Pipe pipe_;
  soft::Engine<Pipe> engine_;
  Observer& observer_;
};

}  // namespace dapple::shm
