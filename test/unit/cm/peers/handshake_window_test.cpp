// The limit on unacknowledged handshake messages.
#include "cm/peers/handshake_window.h"
#include <gtest/gtest.h>
#include <deque>

namespace dapple::unit {
namespace {

TEST(HandshakeWindow, ReassignsASlotIfItsNewOwnerIsCancelledBeforeItRuns) {
  using Status = cm::HandshakeWindow::Status;
  constexpr size_t slot_count = cm::HandshakeWindow::slot_count;
  Scheduler scheduler;
  cm::HandshakeWindow window;
  std::deque<cm::HandshakeWindow::Sender> senders;
  for (size_t i = 0; i < slot_count + 4; ++i) {
    senders.emplace_back(Callback::to<&Scheduler::run_timers>(&scheduler));
    EXPECT_EQ(window.acquire(senders.back()), i < slot_count);
  }
  window.release(senders[0], scheduler);
  window.release(senders[slot_count], scheduler);
  EXPECT_EQ(senders[slot_count + 1].status, Status::has_slot);
  EXPECT_FALSE(window.acquire(senders[0])) << "a new sender does not overtake the waiters";

  window.release(senders[slot_count + 2], scheduler);
  window.expire_waiters(scheduler);
  EXPECT_EQ(senders[slot_count + 2].status, Status::idle);
  EXPECT_EQ(senders[slot_count + 3].status, Status::expired);
}

}  // namespace
}  // namespace dapple::unit
