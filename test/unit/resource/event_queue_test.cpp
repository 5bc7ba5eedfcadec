#include "resource/event_queue.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

struct TestEventQueue final : EventQueue {
  TestEventQueue() : EventQueue{4} {}
  virtual ~TestEventQueue() = default;
  using EventQueue::listen;

  bool push_cookie(uint64_t cookie) {
    return push(DAT_DTO_COMPLETION_EVENT, [&](DAT_EVENT& event) {
      event.event_data.dto_completion_event_data.user_cookie.as_64 = cookie;
    });
  }
  uint64_t pop_cookie() {
    DAT_EVENT event{};
    pop(event, nullptr);
    return event.event_data.dto_completion_event_data.user_cookie.as_64;
  }
  void on_event() override { ++notification_count; }
  void on_overflow() override { ++overflow_count; }

  int notification_count = 0;
  int overflow_count = 0;
};

TEST(EventQueue, KeepsItsOrderAsItGrows) {
  TestEventQueue events;
  for (uint64_t i = 0; i < 100; ++i) {
    events.push_cookie(2 * i);
    events.push_cookie(2 * i + 1);
    ASSERT_EQ(events.pop_cookie(), i);
  }
  EXPECT_EQ(events.size(), 100U);
}

TEST(EventQueue, KeepsItsOrderWhenItNeverEmpties) {
  for (const uint64_t queued_count : {1, 2, 3, 7, 8, 100}) {
    TestEventQueue events;
    for (uint64_t i = 0; i < queued_count; ++i) events.push_cookie(i);
    for (uint64_t i = 0; i < 1000; ++i) {
      events.push_cookie(queued_count + i);
      ASSERT_EQ(events.pop_cookie(), i);
      ASSERT_EQ(events.size(), queued_count);
    }
  }
}

TEST(EventQueue, NotifiesOnlyAListener) {
  TestEventQueue events;
  events.push_cookie(1);
  events.listen(true);
  events.push_cookie(2);
  EXPECT_EQ(events.notification_count, 1);
}

TEST(EventQueue, ReportsOverflowAtItsLimitAndKeepsQueuedEvents) {
  TestEventQueue events;
  for (uint64_t i = 0; i < max_event_count; ++i) events.push_cookie(i);
  EXPECT_FALSE(events.push_cookie(max_event_count));
  EXPECT_EQ(events.overflow_count, 1);
  EXPECT_EQ(events.pop_cookie(), 0U);
}

}  // namespace
}  // namespace dapple::unit
