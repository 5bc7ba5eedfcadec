// Sends, RDMA, immediate data and atomics on a healthy connection.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "fixture.h"

namespace conformance {
namespace {

constexpr auto no_flags = DAT_COMPLETION_DEFAULT_FLAG;

/// Sizes on both sides of the points where a path is likely to change its method.
std::vector<size_t> get_boundary_sizes() {
  std::vector<size_t> sizes{1, 3, 8, 63, 65, 257, 1399, 1473, 4095, 4096, 4097, 8193, 65537};
  sizes.push_back(select_size(3 * mib, 200 * kib) + 5);
  return sizes;
}

class AnySize : public Connected {
 protected:
  /// `transfer` carries `size` bytes from offset 1 of `from` to offset 3 of `to`.
  static void check_all_sizes(const Region& from, const Region& to,
                              const std::function<void(size_t)>& transfer) {
    from.fill();
    for (const size_t size : get_boundary_sizes()) {
      SCOPED_TRACE(size);
      std::memset(to.bytes, 0, size + 64);
      transfer(size);
      expect_equal_bytes(to.view(3, size), from.view(1, size));
      expect_zero_bytes(to.view(0, 3));
      expect_zero_bytes(to.view(3 + size, 32));
    }
  }

  void expect_request(DAT_DTOS operation, size_t size) const {
    const auto done = get_dto_data(client_ep.requests.expect(DAT_DTO_COMPLETION_EVENT));
    EXPECT_EQ(done.status, DAT_DTO_SUCCESS);
    EXPECT_EQ(done.ep_handle, client_ep.handle);
    EXPECT_EQ(done.user_cookie.as_64, ~size);
    EXPECT_EQ(done.transfered_length, size);
    EXPECT_EQ(done.operation, operation);
  }

  Region large_client_memory = client.allocate_region(get_boundary_sizes().back() + 64);
  Region large_server_memory = server.allocate_region(large_client_memory.size);
};

TEST_F(AnySize, IsSentFromAThreadWithASmallStack) {
  std::function<void()> send = [&] {
    check_all_sizes(large_client_memory, large_server_memory, [&](size_t size) {
      server_ep.receive(large_server_memory.local(3), 1);
      client_ep.send(large_client_memory.local(1, size), ~size);
      server_ep.receives.expect_completion(1);
      expect_request(DAT_DTO_SEND, size);
    });
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  // Half of what dapltest gives its threads, where the system allows so little.
  pthread_attr_setstacksize(&attributes, 32 * kib);
  pthread_t thread{};
  const auto run = [](void* function) -> void* {
    EXPECT_NO_THROW((*static_cast<std::function<void()>*>(function))());
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &send), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

TEST_F(AnySize, IsSentExactly) {
  check_all_sizes(large_client_memory, large_server_memory, [&](size_t size) {
    server_ep.receive(large_server_memory.local(3), 1);
    client_ep.send(large_client_memory.local(1, size), ~size);
    const auto received = get_dto_data(server_ep.receives.expect_completion(1));
    EXPECT_EQ(received.ep_handle, server_ep.handle);
    EXPECT_EQ(received.transfered_length, size);
    EXPECT_EQ(received.operation, DAT_DTO_RECEIVE);
    expect_request(DAT_DTO_SEND, size);
  });
}

TEST_F(AnySize, IsWrittenExactlyWhileTheTargetMakesNoCall) {
  check_all_sizes(large_client_memory, large_server_memory, [&](size_t size) {
    client_ep.write(large_client_memory.local(1, size), large_server_memory.remote(3), ~size);
    expect_request(DAT_DTO_RDMA_WRITE, size);
  });
  server_ep.receives.expect_no_event();
}

TEST_F(AnySize, IsReadExactlyWhileTheTargetMakesNoCall) {
  check_all_sizes(large_server_memory, large_client_memory, [&](size_t size) {
    client_ep.read(large_client_memory.local(3, size), large_server_memory.remote(1, size), ~size);
    expect_request(DAT_DTO_RDMA_READ, size);
  });
}

using Transfer = Connected;

TEST_F(Transfer, GathersAndScattersAndLetsTheListBeReused) {
  std::array from{client_memory.local(5000, 3000), client_memory.local(0, 1),
                  client_memory.local(100, 4000)};
  std::array into{server_memory.local(8000, 10), server_memory.local(0, 5000),
                  server_memory.local(9000, 7000)};
  assert_success(dat_ep_post_send(client_ep, 3, from.data(), make_cookie(1), no_flags));
  from = {};
  assert_success(dat_ep_post_recv(server_ep, 3, into.data(), make_cookie(2), no_flags));
  into = {};
  EXPECT_EQ(get_dto_data(server_ep.receives.expect_completion(2)).transfered_length, 7001U);
  const auto concatenate = [](std::string_view a, std::string_view b, std::string_view c) {
    return std::string{a}.append(b).append(c);
  };
  expect_equal_bytes(concatenate(server_memory.view(8000, 10), server_memory.view(0, 5000),
                                 server_memory.view(9000, 1991)),
                     concatenate(client_memory.view(5000, 3000), client_memory.view(0, 1),
                                 client_memory.view(100, 4000)));
  expect_zero_bytes(server_memory.view(10991));
}

TEST_F(Transfer, GathersAWriteAndScattersARead) {
  const Region back = client.allocate_region(region_size);
  const DAT_RMR_TRIPLET remote_target = server_memory.remote(0, 9000);
  std::array from{client_memory.local(7000, 5000), client_memory.local(0, 4000)};
  std::array into{back.local(7000, 5000), back.local(0, 4000)};
  assert_success(
      dat_ep_post_rdma_write(client_ep, 2, from.data(), make_cookie(1), &remote_target, no_flags));
  assert_success(
      dat_ep_post_rdma_read(client_ep, 2, into.data(), make_cookie(2), &remote_target, no_flags));
  client_ep.requests.expect_completion(1);
  client_ep.requests.expect_completion(2);
  expect_equal_bytes(server_memory.view(0, 5000), client_memory.view(7000, 5000));
  expect_equal_bytes(server_memory.view(5000, 4000), client_memory.view(0, 4000));
  expect_equal_bytes(back.view(7000, 5000), client_memory.view(7000, 5000));
  expect_equal_bytes(back.view(0, 4000), client_memory.view(0, 4000));
}

TEST_F(Transfer, OfZeroBytesSucceedsAndIgnoresTheKey) {
  const DAT_RMR_TRIPLET empty_target{};
  server_ep.receive(server_memory.local(), 1);
  assert_success(
      dat_ep_post_rdma_write(client_ep, 0, nullptr, make_cookie(2), &empty_target, no_flags));
  assert_success(
      dat_ep_post_rdma_read(client_ep, 0, nullptr, make_cookie(3), &empty_target, no_flags));
  assert_success(dat_ep_post_send(client_ep, 0, nullptr, make_cookie(4), no_flags));
  for (const int id : {2, 3, 4}) client_ep.requests.expect_completion(id);
  EXPECT_EQ(get_dto_data(server_ep.receives.expect_completion(1)).transfered_length, 0U);
}

TEST_F(Transfer, ASendWaitsForAReceiveWithoutStoppingTheOtherDirection) {
  client_ep.send(client_memory.local(0, 100), 1);
  client_ep.write(client_memory.local(0, 100), server_memory.remote(1000), 2);
  server_ep.read(server_memory.local(2000, 100), client_memory.remote(), 3);
  server_ep.requests.expect_completion(3);
  expect_message_delivered(server_ep, client_ep);
  std::this_thread::sleep_for(500ms);
  client_ep.requests.expect_no_event();
  expect_zero_bytes(server_memory.view(1000, 100));

  server_ep.receive(server_memory.local(0, 100), 4);
  server_ep.receives.expect_completion(4);
  client_ep.requests.expect_completion(1);
  client_ep.requests.expect_completion(2);
  expect_equal_bytes(server_memory.view(0, 100), client_memory.view(0, 100));
}

TEST_F(Transfer, KeepsLongAndShortMessagesInOrder) {
  const size_t slot = select_size(100 * kib, 10 * kib);
  const Region from = client.allocate_region(32 * slot).fill();
  const Region into = server.allocate_region(from.size);
  const auto get_size = [&](size_t i) { return i % 3 == 0 ? slot : i; };
  for (size_t i = 0; i < 32; ++i) client_ep.send(from.local(i * slot, get_size(i)), i);
  for (size_t i = 0; i < 32; ++i) server_ep.receive(into.local(i * slot, slot), i);
  for (size_t i = 0; i < 32; ++i) {
    EXPECT_EQ(get_dto_data(server_ep.receives.expect_completion(i)).transfered_length, get_size(i));
    expect_equal_bytes(into.view(i * slot, get_size(i)), from.view(i * slot, get_size(i)));
    client_ep.requests.expect_completion(i);
  }
}

TEST_F(Transfer, NeitherASendNorAReadOvertakesAWrite) {
  const size_t size = select_size(mib, 64 * kib);
  const Region block = client.allocate_region(size);
  const Region target = server.allocate_region(size);
  for (uint32_t round = 1; round <= 4; ++round) {
    block.fill(round);
    server_ep.receive(server_memory.local(), 1);
    client_ep.write(block.local(), target.remote(), 2);
    client_ep.read(client_memory.local(8, 64), target.remote(size - 64), 3);
    client_ep.send(client_memory.local(0, 1), 4);
    server_ep.receives.expect_completion(1);
    expect_equal_bytes(target.view(), block.view());
    for (const int id : {2, 3, 4}) client_ep.requests.expect_completion(id);
    expect_equal_bytes(client_memory.view(8, 64), block.view(size - 64));
  }
}

// Ring protocols spin on the last word, read the message, and clear it for the next one.
TEST_F(Transfer, AWritesLastWordAppearsLastAndWholeAndOnce) {
  const Region from = client.allocate_region(select_size(512 * kib, 32 * kib));
  const Region ring = server.allocate_region(from.size);
  const bool stores_whole_words = !client_ep.is_offloaded();  // Soft-RoCE copies byte by byte.
  for (int round = 0; round < select_size(200, 12); ++round) {
    const size_t size = std::array<size_t, 4>{12, 4100, 9000, from.size}.at(round % 4);
    std::memset(from.bytes, round + 1, size);
    const uint32_t marker = 0x01010101U * (round + 1);
    const std::atomic_ref last{*reinterpret_cast<uint32_t*>(ring.bytes + size - 4)};
    client_ep.write(from.local(0, size), ring.remote(), round);
    uint32_t seen = 0;
    wait_until([&] { return (seen = last.load()) == marker || (seen != 0 && stores_whole_words); });
    ASSERT_EQ(seen, marker);
    expect_equal_bytes(ring.view(0, size), from.view(0, size));
    std::memset(ring.bytes, 0, size);
    client_ep.requests.expect_completion(round);
    expect_zero_bytes(ring.view(0, size));
  }
}

TEST_F(Transfer, AStreamOfWritesWithAFullQueueCompletesOnceEachInOrder) {
  constexpr uint64_t depth = 64;
  const uint64_t count = select_size(20'000, 600);
  const Region target = server.allocate_region(8 * count);
  for (uint64_t i = 0; i < count + depth; ++i) {
    if (i >= depth) client_ep.requests.expect_completion(i - depth);
    if (i >= count) continue;
    client_memory.word(i % depth) = i + 1;
    client_ep.write(client_memory.local(i % depth * 8, 8), target.remote(i * 8), i);
  }
  client_ep.requests.expect_no_event();
  for (uint64_t i = 0; i < count; ++i) ASSERT_EQ(target.word(i), i + 1);
}

TEST_F(Transfer, QueuesReadsBeyondWhatEitherEndAllows) {
  DAT_EP_ATTR many_reads_attributes = make_default_attributes();
  many_reads_attributes.max_rdma_read_out = std::min(16, client.limits.max_rdma_read_per_ep_out);
  const Endpoint reader = client.create_endpoint(many_reads_attributes);
  connect_pair(reader, server.create_endpoint());
  server_memory.fill(7);
  for (size_t i = 0; i < 64; ++i)
    reader.read(client_memory.local(i * 256, 256), server_memory.remote(i * 256), i);
  for (size_t i = 0; i < 64; ++i) reader.requests.expect_completion(i);
  expect_equal_bytes(client_memory.view(), server_memory.view());
}

TEST_F(Transfer, AFenceDefersAWriteUntilEarlierReadsAreDone) {
  const Region source = server.allocate_region(select_size(mib, 64 * kib)).fill(9);
  const Region copy = client.allocate_region(source.size);
  client_ep.read(copy.local(), source.remote(), 1);
  client_ep.write(copy.local(copy.size - 1000), server_memory.remote(), 2,
                  DAT_COMPLETION_BARRIER_FENCE_FLAG);
  client_ep.requests.expect_completion(1);
  client_ep.requests.expect_completion(2);
  expect_equal_bytes(server_memory.view(0, 1000), source.view(source.size - 1000));
}

TEST_F(Transfer, SuppressedRequestsMakeNoEventAndStillFreeTheirSlots) {
  for (int i = 0; i < 200; ++i) {
    server_ep.receive(server_memory.local(), i);
    DAT_LMR_TRIPLET from = client_memory.local(0, 8);
    wait_until([&] {
      return dat_ep_post_send(client_ep, 1, &from, {}, DAT_COMPLETION_SUPPRESS_FLAG) == DAT_SUCCESS;
    });
    server_ep.receives.expect_completion(i);
  }
  client_ep.requests.expect_no_event();
}

TEST_F(Transfer, SolicitedAndUnsignalledRequestsStillComplete) {
  for (const int flag : {DAT_COMPLETION_SOLICITED_WAIT_FLAG, DAT_COMPLETION_UNSIGNALLED_FLAG}) {
    client_ep.send(client_memory.local(0, 8), 1, flag);
    auto waiter = std::async(std::launch::async, [&] { client_ep.requests.expect_completion(1); });
    server_ep.receive(server_memory.local(), 2);
    server_ep.receives.expect_completion(2);
    waiter.get();
  }
}

TEST_F(Transfer, AcceptsTheNonconformingAttributesOfLegacyPrograms) {
  DAT_EP_ATTR legacy_attributes = make_default_attributes();
  legacy_attributes.max_message_size = legacy_attributes.max_rdma_size = 0;
  legacy_attributes.max_rdma_read_iov = legacy_attributes.max_rdma_write_iov = 0;
  legacy_attributes.request_completion_flags = DAT_COMPLETION_UNSIGNALLED_FLAG;
  const Endpoint active = client.create_endpoint(legacy_attributes);
  const Endpoint passive = server.create_endpoint(legacy_attributes);
  connect_pair(active, passive);
  const Region unreadable =
      client.allocate_region(region_size, DAT_MEM_PRIV_LOCAL_WRITE_FLAG).fill();
  passive.receive(server_memory.local(), 1);
  active.send(unreadable.local(), 2, DAT_COMPLETION_SUPPRESS_FLAG);
  active.write(unreadable.local(), server_memory.remote(), 3);
  active.read(client_memory.local(), server_memory.remote(), 4);
  passive.receives.expect_completion(1);
  active.requests.expect_completion(3);
  active.requests.expect_completion(4);
  expect_equal_bytes(client_memory.view(), unreadable.view());
}

TEST_F(Transfer, WorksWithoutARequestEvdOrAReceiveEvd) {
  DAT_EP_ATTR attributes = make_default_attributes();
  const Endpoint no_request_evd_ep =
      client.create_endpoint_like({nullptr, client_ep.receives, {}, client_ep.events}, attributes);
  attributes.max_recv_dtos = 0;
  const Endpoint no_receive_evd_ep =
      server.create_endpoint_like({nullptr, {}, server_ep.requests, server_ep.events}, attributes);
  connect_pair(no_request_evd_ep, no_receive_evd_ep);
  expect_message_delivered(no_receive_evd_ep, no_request_evd_ep);
  no_request_evd_ep.write(client_memory.local(0, 8), server_memory.remote(), 1);
  wait_until(
      [&] { return std::atomic_ref{server_memory.word(0)}.load() == client_memory.word(0); });
}

TEST_F(Transfer, RejectsAPostBeyondTheReportedDepth) {
  const DAT_EP_ATTR depths = client_ep.query().ep_attr;
  DAT_LMR_TRIPLET part = client_memory.local(0, 8);
  for (int i = 0; i < depths.max_recv_dtos; ++i) client_ep.receive(part, i);
  expect_error(DAT_INSUFFICIENT_RESOURCES, dat_ep_post_recv(client_ep, 1, &part, {}, no_flags));
  for (int i = 0; i < depths.max_request_dtos; ++i) client_ep.send(part, i);
  expect_error(DAT_INSUFFICIENT_RESOURCES, dat_ep_post_send(client_ep, 1, &part, {}, no_flags));

  // The slot is free once the send completes, with its event still queued.
  server_ep.receive(server_memory.local(), 1);
  wait_until([&] { return dat_ep_post_send(client_ep, 1, &part, {}, no_flags) == DAT_SUCCESS; });
}

TEST_F(Transfer, AcceptsMoreReceivesThanWereRequestedAndLogsOnlyTheFirstError) {
  DAT_EP_ATTR attributes = make_default_attributes();
  attributes.max_recv_dtos = 128;
  const Endpoint sender = client.create_endpoint();
  const Endpoint receiver = server.create_endpoint(attributes);
  const int depth = receiver.query().ep_attr.max_recv_dtos;
  ASSERT_GE(depth, 200);
  connect_pair(sender, receiver);
  // The queue has to grow while its oldest entry is not its first.
  expect_message_delivered(sender, receiver);
  for (int i = 0; i < depth; ++i) receiver.receive(server_memory.local(8 * i, 8), i);

  const OutputCapture log{STDERR_FILENO};
  DAT_LMR_TRIPLET part = server_memory.local(0, 8);
  for (int i = 0; i < 2; ++i) {
    expect_error(DAT_INSUFFICIENT_RESOURCES, dat_ep_post_recv(receiver, 1, &part, {}, no_flags));
  }
  const std::string output = log.finish();
  EXPECT_NE(output.find("max_recv_dtos"), std::string::npos) << output;
  EXPECT_EQ(std::ranges::count(output, '\n'), 1) << output;

  for (int i = 0; i < depth; ++i) {
    sender.send(client_memory.local(8 * i, 8), i);
    sender.requests.expect_completion(i);
    receiver.receives.expect_completion(i);
  }
  expect_equal_bytes(server_memory.view(0, 8 * depth), client_memory.view(0, 8 * depth));
}

TEST_F(Transfer, RejectsBadCountsAndFlagsAndStaysUsable) {
  const int too_many = client.limits.max_iov_segments_per_dto + 1;
  std::vector<DAT_LMR_TRIPLET> list(too_many, client_memory.local(0, 1));
  const DAT_RMR_TRIPLET remote_target = server_memory.remote();
  const auto expect_rejected = [&](int count, DAT_LMR_TRIPLET* local, int bits) {
    SCOPED_TRACE(count);
    const auto flags = to_completion_flags(bits);
    constexpr auto invalid_parameter = DAT_INVALID_PARAMETER;
    expect_error(invalid_parameter, dat_ep_post_send(client_ep, count, local, {}, flags));
    expect_error(invalid_parameter, dat_ep_post_recv(client_ep, count, local, {}, flags));
    expect_error(invalid_parameter,
                 dat_ep_post_rdma_write(client_ep, count, local, {}, &remote_target, flags));
    expect_error(invalid_parameter,
                 dat_ep_post_rdma_read(client_ep, count, local, {}, &remote_target, flags));
  };
  expect_rejected(too_many, list.data(), 0);
  expect_rejected(-1, list.data(), 0);
  expect_rejected(1, list.data(), unknown_bit);
  expect_rejected(1, nullptr, 0);
  expect_error(DAT_INVALID_PARAMETER,
               dat_ep_post_rdma_write(client_ep, 1, list.data(), {}, nullptr, no_flags));
  expect_message_delivered(client_ep, server_ep);
  expect_message_delivered(server_ep, client_ep);
}

TEST_F(Transfer, StatusReportsWhichDirectionsAreIdle) {
  const auto get_idle_flags = [&] {
    DAT_BOOLEAN receives{};
    DAT_BOOLEAN requests{};
    assert_success(dat_ep_get_status(client_ep, nullptr, &receives, &requests));
    return std::pair<int, int>{receives, requests};
  };
  EXPECT_EQ(get_idle_flags(), std::pair(1, 1));
  client_ep.receive(client_memory.local(8, 8), 1);
  EXPECT_EQ(get_idle_flags(), std::pair(0, 1));
  client_ep.send(client_memory.local(0, 8), 2);
  EXPECT_EQ(get_idle_flags(), std::pair(0, 0));
  server_ep.receive(server_memory.local(), 3);
  client_ep.requests.expect_completion(2);
  EXPECT_EQ(get_idle_flags(), std::pair(0, 1));
}

TEST_F(Transfer, AnEndpointCountsItsPostedReceives) {
  for (int i = 0; i < 3; ++i) server_ep.receive(server_memory.local(), i);
  client_ep.send(client_memory.local(0, 8), 1);
  server_ep.receives.expect_completion(0);
  DAT_COUNT buffer_count = 0;
  DAT_COUNT span = 0;
  assert_success(dat_ep_recv_query(server_ep, &buffer_count, &span));
  EXPECT_EQ(buffer_count, 2);
  EXPECT_EQ(span, 2);
  assert_success(dat_ep_recv_query(server_ep, nullptr, nullptr));
}

TEST_F(Transfer, PollingOneEvdAdvancesEveryEndpoint) {
  const Endpoint active = client.create_endpoint();
  const Endpoint passive = server.create_endpoint();
  connect_pair(active, passive);
  server_memory.fill(5);
  active.read(client_memory.local(), server_memory.remote(), 1);
  active.write(client_memory.local(0, 8), server_memory.remote(8), 2,
               DAT_COMPLETION_BARRIER_FENCE_FLAG);
  const uint64_t first = server_memory.word(0);
  wait_until([&] {
    DAT_EVENT event{};
    expect_error(DAT_QUEUE_EMPTY, dat_evd_dequeue(client_ep.receives, &event));
    expect_error(DAT_QUEUE_EMPTY, dat_evd_dequeue(server_ep.receives, &event));
    return std::atomic_ref{server_memory.word(1)}.load() == first;
  });
}

using Immediate = Connected;

TEST_F(Immediate, DataFollowsItsWriteAndUsesUpAReceive) {
  const Region receive_memory = server.allocate_region(64);
  DAT_LMR_TRIPLET from = client_memory.local();
  const DAT_RMR_TRIPLET remote_target = server_memory.remote();
  assert_success(dat_ib_post_rdma_write_immed(client_ep, 1, &from, make_cookie(1), &remote_target,
                                              0x01020304, no_flags));
  client_ep.requests.expect_no_event();
  server_ep.receive(receive_memory.local(), 2);

  const DAT_EVENT received = server_ep.receives.expect_completion(2);
  expect_equal_bytes(server_memory.view(), client_memory.view());
  expect_zero_bytes(receive_memory.view());
  EXPECT_EQ(get_event_number(received), DAT_IB_DTO_EVENT);
  EXPECT_EQ(get_extension_data(received).type, DAT_IB_RDMA_WRITE_IMMED_DATA);
  EXPECT_EQ(get_extension_data(received).val.immed.data, 0x01020304U);
  EXPECT_EQ(int{get_dto_data(received).operation}, DAT_IB_DTO_RECV_IMMED);
  EXPECT_EQ(get_dto_data(received).transfered_length, region_size);

  const DAT_EVENT sent = client_ep.requests.expect_completion(1);
  EXPECT_EQ(get_event_number(sent), DAT_IB_DTO_EVENT);
  EXPECT_EQ(get_extension_data(sent).type, DAT_IB_RDMA_WRITE_IMMED);
  EXPECT_EQ(int{get_dto_data(sent).operation}, DAT_IB_DTO_RDMA_WRITE_IMMED);
}

TEST_F(Immediate, DataIsDeliveredWithoutAPayload) {
  const DAT_RMR_TRIPLET empty_target{};
  assert_success(dat_ep_post_recv(server_ep, 0, nullptr, make_cookie(1), no_flags));
  assert_success(dat_ib_post_rdma_write_immed(client_ep, 0, nullptr, make_cookie(2), &empty_target,
                                              77, no_flags));
  EXPECT_EQ(get_extension_data(server_ep.receives.expect_completion(1)).val.immed.data, 77U);
}

class Atomics : public Connected {
 protected:
  void SetUp() override { skip_if_device_lacks("atomics"); }

  Region shared =
      server.allocate_region(64, int{DAT_MEM_PRIV_ALL_FLAG} | DAT_IB_MEM_PRIV_REMOTE_ATOMIC);
  DAT_LMR_TRIPLET result = client_memory.local(0, 8);
  DAT_RMR_TRIPLET counter = shared.remote(8, 8);
};

TEST_F(Atomics, FetchAndAddReturnsThePriorValue) {
  shared.word(1) = 0xFFFFFFFF;
  assert_success(dat_ib_post_fetch_and_add(client_ep, 0x100000002, &result, make_cookie(1),
                                           &counter, no_flags));
  const DAT_EVENT done = client_ep.requests.expect_completion(1);
  EXPECT_EQ(get_event_number(done), DAT_IB_DTO_EVENT);
  EXPECT_EQ(get_extension_data(done).type, DAT_IB_FETCH_AND_ADD);
  EXPECT_EQ(get_extension_data(done).status, DAT_OP_SUCCESS);
  EXPECT_EQ(int{get_dto_data(done).operation}, DAT_IB_DTO_FETCH_ADD);
  EXPECT_EQ(client_memory.word(0), 0xFFFFFFFFU);
  EXPECT_EQ(shared.word(1), 0x200000001U);
}

TEST_F(Atomics, CompareAndSwapStoresOnlyOnAMatch) {
  shared.word(1) = 5;
  for (const uint64_t compare_value : {4, 5}) {
    assert_success(dat_ib_post_cmp_and_swap(client_ep, compare_value, 9, &result, make_cookie(1),
                                            &counter, no_flags));
    const DAT_EVENT done = client_ep.requests.expect_completion(1);
    EXPECT_EQ(get_extension_data(done).type, DAT_IB_CMP_AND_SWAP);
    EXPECT_EQ(int{get_dto_data(done).operation}, DAT_IB_DTO_CMP_SWAP);
    EXPECT_EQ(client_memory.word(0), 5U);
    EXPECT_EQ(shared.word(1), compare_value == 5 ? 9U : 5U);
  }
}

TEST_F(Atomics, NeedOnlyTheWritePermissionOrTheAtomicPermission) {
  for (const int access_flag :
       {int{DAT_MEM_PRIV_REMOTE_WRITE_FLAG}, int{DAT_IB_MEM_PRIV_REMOTE_ATOMIC}}) {
    const Region word = server.allocate_region(8, access_flag | DAT_MEM_PRIV_LOCAL_WRITE_FLAG);
    counter = word.remote();
    assert_success(
        dat_ib_post_fetch_and_add(client_ep, 3, &result, make_cookie(1), &counter, no_flags));
    client_ep.requests.expect_completion(1);
    EXPECT_EQ(word.word(0), 3U);
  }
}

TEST_F(Atomics, FromTwoConnectionsAtOnceEachHappenOnce) {
  const size_t each = select_size(1000, 50);
  const Endpoint second = client.create_endpoint();
  connect_pair(second, server.create_endpoint());
  const auto increment_counter = [&](const Endpoint& from, size_t first) {
    for (size_t i = first; i < first + each; ++i) {
      DAT_LMR_TRIPLET prior = client_memory.local(8 * i, 8);
      assert_success(
          dat_ib_post_fetch_and_add(from, 1, &prior, make_cookie(i), &counter, no_flags));
      from.requests.expect_completion(i);
    }
  };
  auto other = std::async(std::launch::async, increment_counter, second, each);
  increment_counter(client_ep, 0);
  other.get();
  std::sort(&client_memory.word(0), &client_memory.word(2 * each));
  for (size_t i = 0; i < 2 * each; ++i) ASSERT_EQ(client_memory.word(i), i);
}

using Threads = Connected;

TEST_F(Threads, CanPostToOneEndpointAtOnce) {
  const uint64_t each = select_size(2000, 60);
  const Region target = server.allocate_region(4 * each * 8);
  const Region source = client.allocate_region(target.size).fill();
  std::atomic<int> free_slot_count{64};
  std::vector<std::future<void>> posters;
  for (uint64_t thread = 0; thread < 4; ++thread) {
    posters.push_back(std::async(std::launch::async, [&, thread] {
      for (uint64_t id = thread * each; id < (thread + 1) * each; ++id) {
        wait_until([&] {
          int seen = free_slot_count;
          return seen > 0 && free_slot_count.compare_exchange_strong(seen, seen - 1);
        });
        client_ep.write(source.local(8 * id, 8), target.remote(8 * id), id);
      }
    }));
  }
  std::array<uint64_t, 4> done{};
  for (uint64_t i = 0; i < 4 * each; ++i) {
    const auto completion = get_dto_data(client_ep.requests.wait_for_event());
    const uint64_t id = completion.user_cookie.as_64;
    ASSERT_EQ(completion.status, DAT_DTO_SUCCESS);
    ASSERT_EQ(id % each, done.at(id / each)++);
    ++free_slot_count;
  }
  for (auto& poster : posters) poster.get();
  expect_equal_bytes(target.view(), source.view());
}

TEST_F(Threads, CanEachRunAWholeLifeCycleOnSharedAdapters) {
  const auto run_life_cycles = [&](char* from_bytes, char* into_bytes, uint32_t seed) {
    for (int round = 0; round < select_size(20, 2); ++round) {
      const Listener own = server.listen();
      const Endpoint active = client.create_endpoint();
      const Endpoint passive = server.create_endpoint();
      const Region from = client.register_memory(from_bytes, region_size).fill(seed + round);
      const Region into = server.register_memory(into_bytes, region_size);
      active.connect(own.address, own.qualifier);
      accept_connection(own, active, passive);
      passive.receive(into.local(), 1);
      active.send(from.local(), 2);
      passive.receives.expect_completion(1);
      active.requests.expect_completion(2);
      expect_equal_bytes(into.view(), from.view());
      assert_success(dat_ep_disconnect(active, DAT_CLOSE_GRACEFUL_FLAG));
      for (const Endpoint& end : {active, passive}) {
        end.events.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
        assert_success(dat_ep_free(end));
        for (const Evd evd : {end.receives, end.requests, end.events})
          assert_success(dat_evd_free(evd));
      }
      assert_success(dat_lmr_free(from.lmr));
      assert_success(dat_lmr_free(into.lmr));
      assert_success(dat_psp_free(own.handle));
    }
  };
  std::vector<std::future<void>> workers;
  for (uint32_t seed = 100; seed <= 400; seed += 100) {
    workers.push_back(std::async(std::launch::async, run_life_cycles, client.map_pages(region_size),
                                 server.map_pages(region_size), seed));
  }
  for (auto& worker : workers) worker.get();
}

}  // namespace
}  // namespace conformance
