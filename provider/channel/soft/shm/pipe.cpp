#include "channel/soft/shm/pipe.h"

namespace dapple::shm {

Pipe::Pipe(Layout& layout, int side, Callback doorbell, RingBudget& budget,
           const Scheduler& scheduler)
    : writer_{layout.rings[side].data(), layout.control[side].consumed},
      reader_{layout.rings[1 - side].data(), layout.control[1 - side].consumed},
      outgoing_{layout.control[side]},
      incoming_{layout.control[1 - side]},
      acks_{outgoing_.acks, incoming_.acks},
      incoming_ring_{layout.rings[1 - side]},
      doorbell_{doorbell},
      budget_{budget},
      scheduler_{scheduler} {}

Pipe::~Pipe() {
  budget_.outgoing.remove(outgoing_entry_);
  budget_.incoming.remove(incoming_entry_);
}

[[gnu::noinline]] size_t Pipe::choose_fragment_size(size_t requested_size) {
  // A sleeping reader should not wait for the whole message.
  flush();
  outgoing_entry_.is_used = true;
  const bool is_granted = outgoing_.large_ring_granted.load(std::memory_order_relaxed) != 0;
  if (writer_.is_large() && is_granted) return std::min(requested_size, large_fragment_size);
  if (writer_.is_large()) {
    budget_.outgoing.remove(outgoing_entry_);
    shrink_outgoing_ring();
  } else if (budget_.outgoing.contains(outgoing_entry_) ||
             budget_.outgoing.try_insert(outgoing_entry_, scheduler_.now())) {
    if (is_granted) writer_.grow(prefault_pages);
    if (outgoing_.large_ring_requested == 0) outgoing_.large_ring_requested = 1;
  }
  return small_fragment_size;
}

void Pipe::shrink_outgoing_ring() {
  outgoing_.large_ring_requested = 0;
  if (writer_.is_large()) writer_.shrink(discard_pages);
}

[[gnu::noinline]] void Pipe::on_position_published(ReadResult result) {
  flush();
  if (result != ReadResult::byte_limit_reached) return;
  incoming_entry_.is_used = true;
  if (incoming_.large_ring_requested != 0 && incoming_.large_ring_granted == 0 &&
      !budget_.incoming.contains(incoming_entry_) &&
      budget_.incoming.try_insert(incoming_entry_, scheduler_.now())) {
    incoming_.large_ring_granted = 1;
  }
}

/// The writer frees the pages, when it next has a long message or another ring needs to grow.
void Pipe::shrink_incoming_ring() {
  incoming_.large_ring_granted = 0;
  unmap_pages(incoming_ring_.subspan(small_ring_size));
}

bool Pipe::has_unread_output() const {
  // A reader that has read everything may leave less than a fragment unpublished.
  return writer_.is_large() && writer_.get_unread_size() > small_fragment_size;
}

[[gnu::noinline]] void Pipe::ring_doorbell() {
  if (outgoing_.doorbell_armed.exchange(0) != 0) doorbell_();
}

}  // namespace dapple::shm
