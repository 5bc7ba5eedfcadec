// A thread that makes many calls in a row takes the fast paths. They must make every check that the
// first call makes.
#include <future>

#include "fixture.h"

namespace conformance {
namespace {

class FastPath : public Connected {
 protected:
  static constexpr auto default_flags = DAT_COMPLETION_DEFAULT_FLAG;

  FastPath() { warm_up(); }

  /// Polls both IAs, so that neither's progress thread takes the lock.
  DAT_EVENT dequeue_event(const Evd& evd) const {
    DAT_EVENT event{};
    wait_until([&] {
      for (const Evd& idle : {client_ep.events, server_ep.events}) dat_evd_dequeue(idle, &event);
      return dat_evd_dequeue(evd, &event) == DAT_SUCCESS;
    });
    return event;
  }
  void transfer_message(size_t offset, size_t size) const {
    server_ep.receive(server_memory.local(offset, size), offset);
    client_ep.send(client_memory.local(offset, size), size);
    const auto received = get_dto_data(dequeue_event(server_ep.receives));
    const auto sent = get_dto_data(dequeue_event(client_ep.requests));
    ASSERT_EQ(received.status, DAT_DTO_SUCCESS);
    ASSERT_EQ(received.user_cookie.as_64, offset);
    ASSERT_EQ(received.transfered_length, size);
    ASSERT_EQ(sent.status, DAT_DTO_SUCCESS);
    ASSERT_EQ(sent.user_cookie.as_64, size);
    ASSERT_EQ(sent.transfered_length, size);
  }
  /// Makes more calls on each IA than the lock's bias needs.
  void warm_up() const {
    for (int i = 0; i < 200; ++i) transfer_message(0, 8);
  }
  void expect_send_to_fail(DAT_LMR_TRIPLET segment) const {
    server_ep.receive(server_memory.local(), 1);
    client_ep.send(segment, 2);
    client_ep.requests.expect_completion(2, DAT_DTO_ERR_LOCAL_PROTECTION);
  }
  void expect_receive_to_fail(DAT_LMR_TRIPLET segment) const {
    server_ep.receive(segment, 1);
    client_ep.send(client_memory.local(0, 8), 2);
    server_ep.receives.expect_completion(1, DAT_DTO_ERR_LOCAL_PROTECTION);
  }
};

TEST_F(FastPath, SendsEveryShortSize) {
  size_t offset = 8;
  for (size_t size = 0; size <= 80; offset += size++) transfer_message(offset, size);
  expect_equal_bytes(server_memory.view(0, offset), client_memory.view(0, offset));
  expect_zero_bytes(server_memory.view(offset));
}

TEST_F(FastPath, WritesEveryShortSizeWithAndWithoutImmediateData) {
  size_t offset = 8;
  for (uint32_t size = 1; size <= 80; offset += 2 * size++) {
    client_ep.write(client_memory.local(offset, size), server_memory.remote(offset, size), 1);
    server_ep.receive(server_memory.local(0, 8), 2);
    DAT_LMR_TRIPLET local = client_memory.local(offset + size, size);
    DAT_RMR_TRIPLET remote = server_memory.remote(offset + size, size);
    assert_success(dat_ib_post_rdma_write_immed(client_ep.handle, 1, &local, make_cookie(3),
                                                &remote, ~size, default_flags));
    EXPECT_EQ(get_extension_data(dequeue_event(server_ep.receives)).val.immed.data, ~size);
    EXPECT_EQ(get_dto_data(dequeue_event(client_ep.requests)).operation, DAT_DTO_RDMA_WRITE);
    EXPECT_EQ(get_extension_data(dequeue_event(client_ep.requests)).type, DAT_IB_RDMA_WRITE_IMMED);
  }
  expect_equal_bytes(server_memory.view(0, offset), client_memory.view(0, offset));
  expect_zero_bytes(server_memory.view(offset));
}

TEST_F(FastPath, RejectsInvalidArguments) {
  DAT_LMR_TRIPLET segment = client_memory.local(0, 8);
  const DAT_DTO_COOKIE cookie = make_cookie(1);
  for (const auto post : {dat_ep_post_send, dat_ep_post_recv}) {
    expect_error(DAT_INVALID_PARAMETER, post(client_ep, 1, nullptr, cookie, default_flags));
    expect_error(DAT_INVALID_PARAMETER,
                 post(client_ep, 1, &segment, cookie, to_completion_flags(unknown_bit)));
    expect_error(DAT_INVALID_HANDLE, post(client_ep.requests, 1, &segment, cookie, default_flags));
  }
  expect_error(DAT_INVALID_PARAMETER,
               dat_ep_post_rdma_write(client_ep, 1, &segment, cookie, nullptr, default_flags));
  DAT_EVENT event{};
  expect_error(DAT_INVALID_PARAMETER, dat_evd_dequeue(client_ep.requests, nullptr));
  expect_error(DAT_INVALID_HANDLE, dat_evd_dequeue(client_ep, &event));
}

TEST_F(FastPath, RejectsFreedHandles) {
  DAT_LMR_TRIPLET segment = client_memory.local(0, 8);
  client_ep.receive(segment, 1);
  assert_success(dat_ep_free(client_ep));
  for (const auto post : {dat_ep_post_send, dat_ep_post_recv})
    expect_error(DAT_INVALID_HANDLE, post(client_ep, 1, &segment, make_cookie(1), default_flags));
  DAT_EVENT event{};
  assert_success(dat_evd_free(client_ep.requests));
  expect_error(DAT_INVALID_HANDLE, dat_evd_dequeue(client_ep.requests, &event));
}

TEST_F(FastPath, RejectsADequeueWhileAnotherThreadWaits) {
  const Evd evd = client.create_evd(DAT_EVD_SOFTWARE_FLAG);
  DAT_EVENT event{};
  for (int i = 0; i < 1000; ++i) ASSERT_EQ(dat_evd_dequeue(evd, &event), DAT_QUEUE_EMPTY);
  auto waiter = std::async(std::launch::async, [&] { return evd.wait_for_event(); });
  evd.wait_until_has_waiter();
  for (int i = 0; i < 1000; ++i) expect_error(DAT_INVALID_STATE, dat_evd_dequeue(evd, &event));
  evd.post();
  EXPECT_EQ(get_event_number(waiter.get()), DAT_SOFTWARE_EVENT);
}

TEST_F(FastPath, StopsAtTheDepthOfTheReceiveQueue) {
  DAT_LMR_TRIPLET segment = server_memory.local(0, 8);
  for (int i = 0; i < server_ep.query().ep_attr.max_recv_dtos; ++i) server_ep.receive(segment, i);
  expect_error(DAT_INSUFFICIENT_RESOURCES,
               dat_ep_post_recv(server_ep, 1, &segment, make_cookie(1), default_flags));
}

TEST_F(FastPath, FailsASendThatEndsPastItsRegion) {
  DAT_LMR_TRIPLET segment = client_memory.local(region_size - 7);
  ++segment.segment_length;
  expect_send_to_fail(segment);
}

TEST_F(FastPath, FailsASendFromAFreedRegion) {
  assert_success(dat_lmr_free(client_memory.lmr));
  expect_send_to_fail(client_memory.local(0, 8));
}

TEST_F(FastPath, FailsAReceiveThatStartsBeforeItsRegion) {
  DAT_LMR_TRIPLET segment = server_memory.local(0, 8);
  --segment.virtual_address;
  expect_receive_to_fail(segment);
}

TEST_F(FastPath, FailsAReceiveIntoAFreedRegion) {
  assert_success(dat_lmr_free(server_memory.lmr));
  expect_receive_to_fail(server_memory.local(8, 8));
  expect_zero_bytes(server_memory.view(8));
}

}  // namespace
}  // namespace conformance
