// EVDs and CNOs, and what may happen to a thread that waits on one.
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <future>
#include <set>
#include <thread>

#include "fixture.h"

namespace conformance {
namespace {

DAT_RETURN wait_on_evd(DAT_EVD_HANDLE evd, int threshold = 1) {
  DAT_EVENT event{};
  DAT_COUNT remaining_count = 0;
  return dat_evd_wait(evd, test_timeout_us, threshold, &event, &remaining_count);
}

/// Starts a thread that waits on `evd`, and returns once it does.
std::future<DAT_RETURN> start_waiter(Evd evd, int threshold = 1) {
  auto waiter = std::async(std::launch::async, wait_on_evd, evd.handle, threshold);
  evd.wait_until_has_waiter();
  return waiter;
}

void* get_software_pointer(const DAT_EVENT& event) {
  return event.event_data.software_event_data.pointer;
}

class EventQueue : public testing::Test {
 protected:
  Adapter adapter;
  Evd evd = adapter.create_evd(DAT_EVD_SOFTWARE_FLAG, 4);
  DAT_EVENT event{};
  DAT_COUNT remaining_count = -1;
  std::array<char, 100> markers{};
};

TEST_F(EventQueue, ReportsItsParameters) {
  const DAT_EVD_PARAM param = evd.query();
  EXPECT_EQ(param.ia_handle, adapter.ia);
  EXPECT_EQ(param.evd_qlen, 4);
  EXPECT_EQ(param.evd_flags, DAT_EVD_SOFTWARE_FLAG);
  EXPECT_EQ(param.cno_handle, nullptr);
  EXPECT_EQ(param.evd_state & 0xF, DAT_EVD_STATE_ENABLED | DAT_EVD_STATE_WAITABLE);
}

TEST_F(EventQueue, TakesAnyMixOfStreams) {
  for (const int flags : {DAT_EVD_DTO_FLAG | DAT_EVD_CONNECTION_FLAG, int{DAT_EVD_ASYNC_FLAG},
                          DAT_EVD_DEFAULT_FLAG | DAT_EVD_SOFTWARE_FLAG}) {
    EXPECT_EQ(adapter.create_evd(flags).query().evd_flags, flags);
  }
}

TEST_F(EventQueue, RejectsBadArguments) {
  const auto expect_invalid_parameter = [](DAT_RETURN result, CallSite call_site = {}) {
    expect_error(DAT_INVALID_PARAMETER, result, call_site);
  };
  DAT_EVD_HANDLE created{};
  DAT_EVD_PARAM param{};
  expect_invalid_parameter(dat_evd_create(adapter.ia, 0, nullptr, DAT_EVD_DTO_FLAG, &created));
  expect_invalid_parameter(dat_evd_create(adapter.ia, -1, nullptr, DAT_EVD_DTO_FLAG, &created));
  expect_invalid_parameter(
      dat_evd_create(adapter.ia, 4, nullptr, DAT_EVD_FLAGS(unknown_bit), &created));
  expect_invalid_parameter(dat_evd_query(evd, DAT_EVD_PARAM_MASK(unknown_bit), &param));
  expect_invalid_parameter(dat_evd_query(evd, DAT_EVD_FIELD_ALL, nullptr));
  expect_invalid_parameter(dat_evd_resize(evd, 0));
  expect_invalid_parameter(dat_evd_dequeue(evd, nullptr));
  expect_invalid_parameter(dat_evd_wait(evd, 0, 0, &event, &remaining_count));
  expect_invalid_parameter(dat_evd_wait(evd, 0, 5, &event, &remaining_count));
  expect_invalid_parameter(dat_evd_wait(evd, 0, 1, nullptr, &remaining_count));
  expect_invalid_parameter(dat_evd_post_se(evd, nullptr));
  event.event_number = DAT_DTO_COMPLETION_EVENT;
  expect_invalid_parameter(dat_evd_post_se(evd, &event));
  expect_invalid_parameter(dat_evd_create(adapter.ia, 4, nullptr, DAT_EVD_DTO_FLAG, nullptr));
  EXPECT_NE(dat_evd_create(adapter.ia, adapter.limits.max_evd_qlen + 1, nullptr, DAT_EVD_DTO_FLAG,
                           &created),
            DAT_SUCCESS);
}

TEST_F(EventQueue, ReturnsNoSubtypeFromAnEmptyDequeue) {
  EXPECT_EQ(dat_evd_dequeue(evd, &event), DAT_QUEUE_EMPTY);
}

TEST_F(EventQueue, GivesEventsInOrderAndCountsTheRest) {
  for (int i = 0; i < 3; ++i) evd.post(&markers[i]);
  assert_success(dat_evd_wait(evd, 0, 1, &event, &remaining_count));
  EXPECT_EQ(event.event_number, DAT_SOFTWARE_EVENT);
  EXPECT_EQ(get_software_pointer(event), markers.data());
  EXPECT_EQ(remaining_count, 2);
  assert_success(dat_evd_dequeue(evd, &event));
  EXPECT_EQ(event.evd_handle, evd.handle);
  EXPECT_EQ(get_software_pointer(event), &markers[1]);
}

TEST_F(EventQueue, ATimeoutBelowTheThresholdRemovesNothing) {
  evd.post(markers.data());
  const auto start = std::chrono::steady_clock::now();
  expect_error(DAT_TIMEOUT_EXPIRED,
               dat_evd_wait(evd, no_event_timeout_us, 2, &event, &remaining_count));
  EXPECT_GE(std::chrono::steady_clock::now() - start,
            std::chrono::microseconds{no_event_timeout_us});
  EXPECT_EQ(remaining_count, 1);
  EXPECT_EQ(get_software_pointer(evd.wait_for_event()), markers.data());
}

TEST_F(EventQueue, WakesAWaiterOnlyAtItsThreshold) {
  auto waiter = start_waiter(evd, 2);
  evd.post();
  EXPECT_EQ(waiter.wait_for(20ms), std::future_status::timeout);
  evd.post();
  assert_success(waiter.get());
}

TEST_F(EventQueue, BelongsToOneWaiterAtATime) {
  auto waiter = start_waiter(evd);
  expect_error(DAT_INVALID_STATE, dat_evd_wait(evd, 0, 1, &event, &remaining_count));
  expect_error(DAT_INVALID_STATE, dat_evd_resize(evd, 16));
  evd.post();
  assert_success(waiter.get());
}

TEST_F(EventQueue, UnwaitableEndsPresentAndFutureWaitsButStillDequeues) {
  const Evd both = adapter.create_evd(DAT_EVD_SOFTWARE_FLAG | DAT_EVD_DTO_FLAG);
  auto waiter = start_waiter(both);
  assert_success(dat_evd_set_unwaitable(both));
  expect_error(DAT_INVALID_STATE, waiter.get());
  EXPECT_TRUE(both.query().evd_state & DAT_EVD_STATE_UNWAITABLE);
  both.post();
  expect_error(DAT_INVALID_STATE, wait_on_evd(both));
  assert_success(dat_evd_dequeue(both, &event));

  assert_success(dat_evd_clear_unwaitable(both));
  both.post();
  assert_success(wait_on_evd(both));
}

TEST_F(EventQueue, ResizeKeepsEventsAndNeverGoesBelowThem) {
  for (int i = 0; i < 3; ++i) evd.post(&markers[i]);
  expect_error(DAT_INVALID_STATE, dat_evd_resize(evd, 2));
  for (const int length : {50, 3}) {
    assert_success(dat_evd_resize(evd, length));
    EXPECT_EQ(evd.query().evd_qlen, length);
  }
  for (int i = 0; i < 3; ++i) EXPECT_EQ(get_software_pointer(evd.wait_for_event()), &markers[i]);
  assert_success(dat_evd_free(evd));
}

TEST_F(EventQueue, GrowsBeyondTheRequestedLength) {
  evd.post();
  evd.wait_for_event();
  for (char& marker : markers) evd.post(&marker);
  EXPECT_EQ(evd.query().evd_qlen, 4);
  for (char& marker : markers) EXPECT_EQ(get_software_pointer(evd.wait_for_event()), &marker);
  adapter.async.expect_no_event();
}

TEST_F(EventQueue, OverflowsOnlyAtTheStatedCap) {
  const Evd full = adapter.create_evd(DAT_EVD_SOFTWARE_FLAG | DAT_EVD_CONNECTION_FLAG, 4);
  const Endpoint endpoint =
      adapter.create_endpoint_like({.receives = {}, .requests = {}, .events = full});
  const Listener idle_listener = adapter.listen();
  for (int i = 0; i < adapter.limits.max_evd_qlen; ++i) full.post();
  adapter.async.expect_no_event();

  endpoint.connect(idle_listener.address, idle_listener.qualifier, {}, no_event_timeout_us);
  EXPECT_EQ(get_async_data(adapter.async.expect(DAT_ASYNC_ERROR_EVD_OVERFLOW)).dat_handle,
            full.handle);
  event.event_number = DAT_SOFTWARE_EVENT;
  expect_error(DAT_QUEUE_FULL, dat_evd_post_se(full, &event));
}

TEST_F(EventQueue, CanBeFreedWithEventsButNotWhileInUse) {
  evd.post();
  assert_success(dat_evd_free(evd));
  const Endpoint endpoint = adapter.create_endpoint();
  const Listener listener = adapter.listen();
  const std::array used{endpoint.receives, endpoint.requests, endpoint.events, listener.arrivals};
  for (const Evd each : used) expect_error(DAT_INVALID_STATE, dat_evd_free(each));
  assert_success(dat_ep_free(endpoint));
  assert_success(dat_psp_free(listener.handle));
  for (const Evd each : used) assert_success(dat_evd_free(each));
}

TEST_F(EventQueue, ClosingTheAdapterAbortsAWaiter) {
  auto waiter = start_waiter(evd);
  // Keeps the library loaded while the waiter leaves it.
  const Adapter other;
  assert_success(adapter.close());
  expect_error(DAT_ABORT, waiter.get());
}

TEST_F(EventQueue, LosesNothingThatTwoThreadsPost) {
  const int each = select_size(5000, 300);
  const Evd shared = adapter.create_evd(DAT_EVD_SOFTWARE_FLAG, 2 * each);
  std::vector<char> sources(2 * size_t(each));
  const auto post_events = [&](int first) {
    for (int i = 0; i < each; ++i) shared.post(&sources[first + i]);
  };
  auto one = std::async(std::launch::async, post_events, 0);
  auto two = std::async(std::launch::async, post_events, each);
  std::array<ptrdiff_t, 2> expected{0, each};
  for (int i = 0; i < 2 * each; ++i) {
    const ptrdiff_t index =
        static_cast<char*>(get_software_pointer(shared.wait_for_event())) - sources.data();
    ASSERT_EQ(index, expected.at(index / each)++);
  }
  one.get();
  two.get();
}

class Notification : public Connected {
 protected:
  Notification() {
    assert_success(dat_cno_create(server.ia, {}, &cno));
    evd = server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno);
  }

  DAT_EVD_HANDLE wait_for_notification(CallSite call_site = {}) const {
    DAT_EVD_HANDLE notifying_evd{};
    assert_success(dat_cno_wait(cno, test_timeout_us, &notifying_evd), call_site);
    return notifying_evd;
  }

  void expect_no_notification(CallSite call_site = {}) const {
    DAT_EVD_HANDLE notifying_evd = evd;
    expect_error(DAT_QUEUE_EMPTY, dat_cno_wait(cno, no_event_timeout_us, &notifying_evd),
                 call_site);
    EXPECT_EQ(notifying_evd, nullptr);
  }

  DAT_CNO_PARAM query_cno() const {
    DAT_CNO_PARAM param{};
    assert_success(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &param));
    return param;
  }

  /// A thread's wait on a CNO cannot be observed, so this only makes it likely to have begun.
  std::future<DAT_EVD_HANDLE> start_cno_waiter() const {
    std::promise<void> started;
    auto has_started = started.get_future();
    auto waiter = std::async(std::launch::async, [this, started = std::move(started)]() mutable {
      DAT_EVD_HANDLE notifying_evd{};
      const auto start_time = std::chrono::steady_clock::now();
      started.set_value();
      dat_cno_wait(cno, test_timeout_us, &notifying_evd);
      EXPECT_LT(std::chrono::steady_clock::now() - start_time, test_timeout)
          << "nothing woke the waiter";
      return notifying_evd;
    });
    has_started.wait();
    std::this_thread::sleep_for(50ms);
    return waiter;
  }

  DAT_CNO_HANDLE cno{};
  Evd evd;
};

TEST_F(Notification, ReportsItsAdapterAndProxy) {
  EXPECT_EQ(query_cno().ia_handle, server.ia);
  EXPECT_EQ(query_cno().proxy_type, DAT_PROXY_TYPE_NONE);
  EXPECT_EQ(evd.query().cno_handle, cno);
  DAT_CNO_PARAM param{};
  expect_error(DAT_INVALID_PARAMETER, dat_cno_query(cno, DAT_CNO_PARAM_MASK(unknown_bit), &param));
  expect_error(DAT_INVALID_PARAMETER, dat_cno_query(cno, DAT_CNO_FIELD_ALL, nullptr));
  expect_error(DAT_INVALID_PARAMETER, dat_cno_wait(cno, 0, nullptr));
  expect_error(DAT_INVALID_PARAMETER, dat_cno_create(server.ia, {}, nullptr));
}

TEST_F(Notification, NotifiesOfAnEventQueuedBeforeTheWait) {
  expect_no_notification();
  evd.post();
  EXPECT_EQ(wait_for_notification(), evd.handle);
  evd.wait_for_event();
  expect_no_notification();
}

TEST_F(Notification, WakesAWaiterForACompletion) {
  assert_success(dat_evd_modify_cno(server_ep.receives, cno));
  server_ep.receive(server_memory.local(), 1);
  auto waiter = start_cno_waiter();
  client_ep.send(client_memory.local(0, 8), 2);
  EXPECT_EQ(waiter.get(), server_ep.receives.handle);
  server_ep.receives.expect_completion(1);
}

TEST_F(Notification, NotifiesExactlyOnceForEachOfTwoQueues) {
  const Evd second = server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno);
  evd.post();
  second.post();
  std::set<DAT_EVD_HANDLE> seen;
  for (int i = 0; i < 2; ++i) {
    DAT_EVD_HANDLE notifying_evd = wait_for_notification();
    DAT_EVENT event{};
    assert_success(dat_evd_dequeue(notifying_evd, &event));
    seen.insert(notifying_evd);
  }
  EXPECT_EQ(seen.size(), 2U);
  expect_no_notification();
}

TEST_F(Notification, NamesEachQueueOnceWhileOtherThreadsDrainThemLater) {
  const Evd second = server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno);
  evd.post();
  EXPECT_EQ(wait_for_notification(), evd.handle);
  second.post();
  EXPECT_EQ(wait_for_notification(), second.handle);
  for (const Evd each : {evd, second}) {
    expect_no_notification();
    std::thread{[each] { each.wait_for_event(); }}.join();
  }
  expect_no_notification();
}

TEST_F(Notification, NamesThousandsOfQueuesInTheOrderOfTheirEvents) {
  std::vector<Evd> queues(select_size(5000, 100));
  for (Evd& each : queues) each = server.create_evd(DAT_EVD_SOFTWARE_FLAG, 1, cno);
  for (const Evd each : queues) each.post();
  for (const Evd each : queues) ASSERT_EQ(wait_for_notification(), each.handle);
  expect_no_notification();
}

TEST_F(Notification, DoesNotStallAProgramThatIgnoresWhichQueueIsNamed) {
  const Evd expected = server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno);
  DAT_EVENT event{};
  for (int i = 0; i < 2; ++i) {
    evd.post();
    EXPECT_EQ(wait_for_notification(), evd.handle);
    expect_error(DAT_QUEUE_EMPTY, dat_evd_dequeue(expected, &event));
  }
  expect_no_notification();
  expected.post();
  assert_success(dat_evd_dequeue(wait_for_notification(), &event));
  for (int i = 0; i < 2; ++i) assert_success(dat_evd_dequeue(wait_for_notification(), &event));
  expect_no_notification();
}

TEST_F(Notification, NotifiesOfEachEventQueuedBeforeAnEvdWasAttachedOrEnabled) {
  const Evd late = server.create_evd(DAT_EVD_SOFTWARE_FLAG);
  assert_success(dat_evd_disable(evd));
  for (const Evd each : {evd, evd, late, late}) each.post();
  assert_success(dat_evd_enable(evd));
  assert_success(dat_evd_modify_cno(late, cno));
  DAT_EVENT event{};
  for (int i = 0; i < 4; ++i) assert_success(dat_evd_dequeue(wait_for_notification(), &event));
  expect_no_notification();
}

TEST_F(Notification, NotifiesOfAnEventThatADirectWaiterLeavesQueued) {
  auto waiter = start_waiter(evd, 2);
  evd.post();
  evd.post();
  assert_success(waiter.get());
  EXPECT_EQ(wait_for_notification(), evd.handle);
  expect_no_notification();
}

TEST_F(Notification, NotifiesANewAgentOfAnEventThatCameWhileThereWasNone) {
  static std::atomic<DAT_EVD_HANDLE> notified_evd;
  notified_evd = nullptr;
  const DAT_OS_WAIT_PROXY_AGENT agent{
      nullptr, [](void*, DAT_EVD_HANDLE notifying_evd) { notified_evd = notifying_evd; }};
  const Evd second = server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno);
  assert_success(dat_cno_modify_agent(cno, agent));
  evd.post();
  second.post();
  wait_until([&] { return notified_evd == evd.handle; });
  assert_success(dat_cno_modify_agent(cno, agent));
  wait_until([&] { return notified_evd == second.handle; });
  assert_success(dat_cno_modify_agent(cno, agent));
  EXPECT_EQ(query_cno().proxy_type, DAT_PROXY_TYPE_AGENT) << "it was notified of an event twice";
}

TEST_F(Notification, LosesNoWakeUpInARace) {
  const Evd replies = server.create_evd(DAT_EVD_SOFTWARE_FLAG);
  const int rounds = select_size(1000, 50);
  auto producer = std::async(std::launch::async, [&] {
    for (int i = 0; i < rounds; ++i) {
      evd.post();
      replies.wait_for_event();
    }
  });
  for (int i = 0; i < rounds; ++i) {
    DAT_EVENT event{};
    assert_success(dat_evd_dequeue(wait_for_notification(), &event));
    replies.post();
  }
  producer.get();
}

TEST_F(Notification, IgnoresADisabledQueue) {
  assert_success(dat_evd_disable(evd));
  EXPECT_TRUE(evd.query().evd_state & DAT_EVD_STATE_DISABLED);
  evd.post();
  expect_no_notification();
  evd.wait_for_event();
  assert_success(dat_evd_enable(evd));
  evd.post();
  EXPECT_EQ(wait_for_notification(), evd.handle);
}

TEST_F(Notification, YieldsToADirectWaiter) {
  auto waiter = start_waiter(evd);
  evd.post();
  assert_success(waiter.get());
  expect_no_notification();
}

TEST_F(Notification, CanBeFreedOnlyOnceNoQueueUsesIt) {
  expect_error(DAT_INVALID_STATE, dat_cno_free(cno));
  assert_success(dat_evd_modify_cno(evd, nullptr));
  EXPECT_EQ(evd.query().cno_handle, nullptr);
  assert_success(dat_cno_free(cno));
}

TEST_F(Notification, FreeingTheLastQueueWakesAWaiterWithNoHandle) {
  auto waiter = start_cno_waiter();
  assert_success(dat_evd_free(evd));
  // If the wait began after that free, another EVD is created and freed.
  while (waiter.wait_for(100ms) == std::future_status::timeout) {
    assert_success(dat_evd_free(server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno)));
  }
  EXPECT_EQ(waiter.get(), nullptr);
}

TEST_F(Notification, ClosingTheAdapterWakesAWaiterWithNoHandle) {
  auto waiter = start_cno_waiter();
  assert_success(server.close());
  EXPECT_EQ(waiter.get(), nullptr);
}

TEST_F(Notification, CallsAnAgentOnceAndLetsItCallBack) {
  static std::atomic<int> calls;
  static std::atomic<DAT_RETURN> dequeued;
  calls = 0;
  const auto agent = [](void* counter, DAT_EVD_HANDLE notifying_evd) {
    DAT_EVENT event{};
    dequeued = dat_evd_dequeue(notifying_evd, &event);
    ++*static_cast<std::atomic<int>*>(counter);
  };
  assert_success(dat_evd_modify_cno(server_ep.receives, cno));
  assert_success(dat_cno_modify_agent(cno, {&calls, agent}));
  EXPECT_EQ(query_cno().proxy_type, DAT_PROXY_TYPE_AGENT);
  EXPECT_EQ(query_cno().proxy.agent.instance_data, &calls);

  server_ep.receive(server_memory.local(), 1);
  client_ep.send(client_memory.local(0, 8), 2);
  wait_until([] { return calls == 1; });
  assert_success(dequeued);
  EXPECT_EQ(query_cno().proxy_type, DAT_PROXY_TYPE_NONE);
  evd.post();
  evd.wait_for_event();
  EXPECT_EQ(calls, 1);

  DAT_CNO_HANDLE with_agent{};
  assert_success(dat_cno_create(server.ia, {&calls, agent}, &with_agent));
  server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, with_agent).post();
  wait_until([] { return calls == 2; });
}

TEST_F(Notification, DoesNotCallTheAgentOfACnoThatHasBeenFreed) {
  static std::atomic<bool> may_return;
  static std::atomic<int> calls;
  may_return = false;
  calls = 0;
  const auto slow = [](void*, DAT_EVD_HANDLE) { may_return.wait(false); };
  const auto count = [](void* step, DAT_EVD_HANDLE) { calls += *static_cast<int*>(step); };
  const auto trigger = [&](DAT_OS_WAIT_PROXY_AGENT agent) {
    assert_success(dat_cno_create(server.ia, agent, &cno));
    evd = server.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno);
    evd.post();
  };
  static int one = 1;
  static int ten = 10;
  // Agents run one at a time and in order, so the first keeps the others waiting.
  trigger({nullptr, slow});
  trigger({&ten, count});
  assert_success(dat_evd_free(evd));
  assert_success(dat_cno_free(cno));
  trigger({&one, count});
  may_return = true;
  may_return.notify_one();
  wait_until([] { return calls % 10 == 1; });
  EXPECT_EQ(calls, 1);
}

TEST_F(Notification, HasADescriptorThatIsReadableWhileATriggerIsPending) {
  pollfd poll_fd{-1, POLLIN, 0};
  assert_success(dapple_cno_fd_create(server.ia, &poll_fd.fd, &cno));
  EXPECT_EQ(query_cno().proxy_type, DAT_PROXY_TYPE_FD);
  EXPECT_EQ(query_cno().proxy.fd, poll_fd.fd);
  assert_success(dat_evd_modify_cno(server_ep.receives, cno));
  DAT_EVD_HANDLE notifying_evd = evd;
  assert_success(dapple_cno_trigger(cno, &notifying_evd));
  EXPECT_EQ(notifying_evd, nullptr);

  for (const bool by_trigger : {true, false}) {
    EXPECT_EQ(poll(&poll_fd, 1, 0), 0);
    server_ep.receive(server_memory.local(), 1);
    client_ep.send(client_memory.local(0, 8), 2);
    ASSERT_EQ(poll(&poll_fd, 1, test_timeout_us / 1000), 1);
    EXPECT_EQ(poll(&poll_fd, 1, 0), 1);
    assert_success(by_trigger ? dapple_cno_trigger(cno, &notifying_evd)
                              : dat_cno_wait(cno, 0, &notifying_evd));
    EXPECT_EQ(notifying_evd, server_ep.receives.handle);
    server_ep.receives.expect_completion(1);
  }
  EXPECT_EQ(poll(&poll_fd, 1, 0), 0);
}

/// A CNO with a descriptor, two queues, and an edge-triggered epoll set that watches it.
class EventLoop : public testing::Test {
 protected:
  EventLoop() {
    assert_success(dapple_cno_fd_create(adapter.ia, &fd, &cno));
    for (Evd& each : queues) each = adapter.create_evd(DAT_EVD_SOFTWARE_FLAG, 8, cno);
    epoll_event interest{EPOLLIN | EPOLLET, {}};
    if (epoll_ctl(epoll_fd_, EPOLL_CTL_ADD, fd, &interest) != 0) fail_test("epoll_ctl failed");
  }
  ~EventLoop() override { close(epoll_fd_); }

  bool is_readable() const {
    pollfd poll_fd{fd, POLLIN, 0};
    return poll(&poll_fd, 1, 0) == 1;
  }
  bool has_new_edge() const {
    epoll_event event{};
    return epoll_wait(epoll_fd_, &event, 1, 0) == 1;
  }
  bool try_read() const {
    uint64_t count = 0;
    return is_readable() && read(fd, &count, sizeof count) > 0;
  }

  /// A loop that takes one event each time that `is_ready` returns true must get them all, and then
  /// be idle.
  void expect_one_event_per_iteration(bool (EventLoop::*is_ready)() const) const {
    for (const bool calls_cno_trigger : {true, false}) {
      SCOPED_TRACE(calls_cno_trigger ? "with cno_trigger" : "without cno_trigger");
      for (const int index : {0, 1, 0}) queues.at(index).post();
      for (const int index : {0, 1, 0}) {
        ASSERT_TRUE((this->*is_ready)());
        DAT_EVD_HANDLE notifying_evd = queues.at(index);
        if (calls_cno_trigger) assert_success(dapple_cno_trigger(cno, &notifying_evd));
        DAT_EVENT event{};
        assert_success(dat_evd_dequeue(notifying_evd, &event));
      }
      EXPECT_FALSE((this->*is_ready)());
    }
  }

  static constexpr auto level_check = &EventLoop::is_readable;
  static constexpr auto edge_check = &EventLoop::has_new_edge;
  static constexpr auto read_check = &EventLoop::try_read;

  Adapter adapter;
  DAT_FD fd = -1;
  DAT_CNO_HANDLE cno{};
  std::array<Evd, 2> queues;

 private:
  int epoll_fd_ = epoll_create1(EPOLL_CLOEXEC);
};

TEST_F(EventLoop, MayBeLevelTriggered) { expect_one_event_per_iteration(level_check); }
TEST_F(EventLoop, MayBeEdgeTriggered) { expect_one_event_per_iteration(edge_check); }
TEST_F(EventLoop, MayReadTheDescriptor) { expect_one_event_per_iteration(read_check); }

TEST_F(EventLoop, MayReadTheDescriptorInBlockingMode) {
  ASSERT_EQ(fcntl(fd, F_SETFL, 0), 0);
  for (int i = 0; i < 2; ++i) {
    queues[0].post();
    EXPECT_TRUE(try_read());
    queues[0].wait_for_event();
  }
}

TEST_F(EventLoop, IsNotifiedOfANewEventWhileAnOlderOneIsQueued) {
  for (const Evd each : {queues[0], queues[1], queues[0]}) {
    each.post();
    EXPECT_TRUE(has_new_edge());
    EXPECT_TRUE(try_read());
  }
}

TEST_F(EventLoop, IsIdleOnceAQueueWithEventsIsDisabledOrFreed) {
  for (const Evd each : queues) each.post();
  assert_success(dat_evd_disable(queues[0]));
  EXPECT_TRUE(is_readable());
  assert_success(dat_evd_free(queues[1]));
  EXPECT_FALSE(is_readable());
}

class Waiting : public Notification {
 protected:
  struct Wait {
    DAT_HANDLE handle;
    bool on_cno;
    int cancel_type;
    std::atomic<DAT_RETURN> result{DAT_SUCCESS};
  };

  static pthread_t start_wait_thread(Wait& wait) {
    const auto body = [](void* argument) -> void* {
      Wait& wait = *static_cast<Wait*>(argument);
      DAT_EVD_HANDLE notifying_evd{};
      pthread_setcanceltype(wait.cancel_type, nullptr);
      wait.result = wait.on_cno ? dat_cno_wait(wait.handle, test_timeout_us, &notifying_evd)
                                : wait_on_evd(wait.handle);
      return nullptr;
    };
    pthread_t thread{};
    if (pthread_create(&thread, nullptr, body, &wait) != 0) fail_test("pthread_create failed");
    return thread;
  }

  static void cancel_and_join(pthread_t thread) {
    void* thread_result = nullptr;
    pthread_cancel(thread);
    pthread_join(thread, &thread_result);
    EXPECT_EQ(thread_result, PTHREAD_CANCELED);
  }
};

TEST_F(Waiting, OnAnEvdCanBeCancelledAndLeavesAllUsable) {
  for (const int type : {PTHREAD_CANCEL_DEFERRED, PTHREAD_CANCEL_ASYNCHRONOUS}) {
    for (const auto pause : {0ms, 20ms}) {
      Wait wait{server_ep.receives, false, type};
      const pthread_t thread = start_wait_thread(wait);
      server_ep.receives.wait_until_has_waiter();
      std::this_thread::sleep_for(pause);
      cancel_and_join(thread);

      // The progress thread must resume polling after the cancellation.
      client_ep.write(client_memory.local(0, 8), server_memory.remote(), 1);
      client_ep.requests.expect_completion(1);
      expect_message_delivered(client_ep, server_ep);
    }
  }
  assert_success(dat_ep_free(server_ep));
  assert_success(dat_evd_free(server_ep.receives));
}

TEST_F(Waiting, OnACnoCanBeCancelledAndLeavesAllUsable) {
  Wait wait{cno, true, PTHREAD_CANCEL_DEFERRED};
  const pthread_t thread = start_wait_thread(wait);
  std::this_thread::sleep_for(20ms);
  cancel_and_join(thread);
  expect_message_delivered(client_ep, server_ep);
  assert_success(dat_evd_free(evd));
  assert_success(dat_cno_free(cno));
}

TEST_F(Waiting, IsInterruptedByASignal) {
  struct sigaction action{};
  struct sigaction before{};
  action.sa_handler = [](int) {};
  sigaction(SIGUSR2, &action, &before);
  for (const bool on_cno : {false, true}) {
    Wait wait{on_cno ? cno : server_ep.receives.handle, on_cno, PTHREAD_CANCEL_DEFERRED};
    const pthread_t thread = start_wait_thread(wait);
    // A signal that comes before the sleep is missed, as with any system call.
    while (pthread_tryjoin_np(thread, nullptr) != 0) {
      pthread_kill(thread, SIGUSR2);
      std::this_thread::sleep_for(10ms);
    }
    expect_error(DAT_INTERRUPTED_CALL, wait.result);
  }
  sigaction(SIGUSR2, &before, nullptr);
  expect_message_delivered(client_ep, server_ep);
}

TEST_F(Waiting, OnAnIdleConnectionUsesUnderOnePercentOfACore) {
  expect_message_delivered(client_ep, server_ep);
  auto waiter = start_waiter(server_ep.receives);
  expect_idle_cpu(0.01);
  server_ep.receive(server_memory.local(), 1);
  client_ep.send(client_memory.local(0, 8), 2);
  assert_success(waiter.get());
}

}  // namespace
}  // namespace conformance
