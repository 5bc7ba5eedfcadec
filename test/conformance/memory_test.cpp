// LMRs and RMRs, and every way in which an access to them can fail.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "fixture.h"

namespace conformance {
namespace {

constexpr int local_access_flags = DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_LOCAL_WRITE_FLAG;

class Faulting : public Connected {
 protected:
  /// Request `id` of `client_ep` must fail with `status` and break the connection.
  void expect_broken_by(uint64_t id, int status, CallSite call_site = {}) const {
    client_ep.requests.expect_completion(id, status, call_site);
    client_ep.expect_final_event(DAT_CONNECTION_EVENT_BROKEN, call_site);
    server_ep.expect_broken_or_disconnected(call_site);
  }

  void expect_write_rejected(DAT_RMR_TRIPLET target, CallSite call_site = {}) const {
    client_ep.write(client_memory.local(0, target.segment_length), target, 1, 0, call_site);
    expect_broken_by(1, DAT_DTO_ERR_REMOTE_ACCESS, call_site);
    expect_zero_bytes(server_memory.view(), call_site);
  }

  void expect_read_rejected(DAT_RMR_TRIPLET source, CallSite call_site = {}) const {
    client_ep.read(client_memory.local(0, source.segment_length), source, 1, call_site);
    expect_broken_by(1, DAT_DTO_ERR_REMOTE_ACCESS, call_site);
    expect_equal_bytes(client_memory.view(), original, call_site);
  }

  /// `server_memory` again, with other permissions or in another zone.
  Region register_server_memory(int access_flags, DAT_PZ_HANDLE other_pz = nullptr) const {
    return server.register_memory(server_memory.bytes, region_size, access_flags, other_pz);
  }

  const std::string original{client_memory.view()};
};

class Registration : public Faulting {
 protected:
  DAT_RETURN create_lmr(DAT_MEM_TYPE type, DAT_REGION_DESCRIPTION description, DAT_VLEN length,
                        int access_flags = DAT_MEM_PRIV_ALL_FLAG,
                        DAT_VA_TYPE addressing = DAT_VA_TYPE_VA) {
    return dat_lmr_create(server.ia, type, description, length, server.pz,
                          DAT_MEM_PRIV_FLAGS(access_flags), addressing, &created.lmr,
                          &created.lmr_context, &created.rmr_context, &registered_size,
                          &registered_address);
  }

  void expect_region_usable() const {
    client_ep.write(client_memory.local(), created.remote(), 1);
    client_ep.requests.expect_completion(1);
    expect_equal_bytes(server_memory.view(), client_memory.view());
  }

  Region created{.bytes = server_memory.bytes, .size = region_size};
  DAT_VLEN registered_size{};
  DAT_VADDR registered_address{};
};

TEST_F(Registration, CoversTheRequestedRangeAndReportsIt) {
  char* start = server_memory.bytes + 3;
  assert_success(create_lmr(DAT_MEM_TYPE_VIRTUAL, {.for_va = start}, 1001));
  EXPECT_LE(registered_address, reinterpret_cast<DAT_VADDR>(start));
  EXPECT_GE(registered_address + registered_size, reinterpret_cast<DAT_VADDR>(start + 1001));
  DAT_LMR_PARAM param{};
  assert_success(dat_lmr_query(created.lmr, DAT_LMR_FIELD_ALL, &param));
  EXPECT_EQ(param.ia_handle, server.ia);
  EXPECT_EQ(param.pz_handle, server.pz);
  EXPECT_EQ(param.mem_type, DAT_MEM_TYPE_VIRTUAL);
  EXPECT_EQ(param.region_desc.for_va, start);
  EXPECT_EQ(param.length, 1001U);
  EXPECT_EQ(param.mem_priv, DAT_MEM_PRIV_ALL_FLAG);
  EXPECT_EQ(param.lmr_context, created.lmr_context);
  EXPECT_EQ(param.rmr_context, created.rmr_context);
  EXPECT_EQ(param.registered_size, registered_size);
  expect_error(DAT_INVALID_PARAMETER,
               dat_lmr_query(created.lmr, DAT_LMR_PARAM_MASK(unknown_bit), &param));
  expect_error(DAT_INVALID_PARAMETER, dat_lmr_query(created.lmr, DAT_LMR_FIELD_ALL, nullptr));
}

TEST_F(Registration, OfAnotherLmrOutlivesIt) {
  assert_success(create_lmr(DAT_MEM_TYPE_LMR, {.for_lmr_handle = server_memory.lmr}, 0));
  EXPECT_GE(registered_size, region_size);
  assert_success(dat_lmr_free(server_memory.lmr));
  expect_region_usable();
}

TEST_F(Registration, OfSharedMemoryWorks) {
  char name[DAT_LMR_COOKIE_SIZE] = "conformance";
  assert_success(create_lmr(DAT_MEM_TYPE_SHARED_VIRTUAL,
                            {.for_shared_memory = {server_memory.bytes, &name}}, region_size));
  expect_region_usable();
}

TEST_F(Registration, MayOverlapAnother) {
  const Region inner = server.register_memory(server_memory.bytes + 4096, 4096);
  assert_success(create_lmr(DAT_MEM_TYPE_VIRTUAL, {.for_va = server_memory.bytes}, region_size));
  assert_success(dat_lmr_free(inner.lmr));
  assert_success(dat_lmr_free(server_memory.lmr));
  expect_region_usable();
}

TEST_F(Registration, RejectsBadArguments) {
  const DAT_REGION_DESCRIPTION description{.for_va = server_memory.bytes};
  constexpr auto virtual_type = DAT_MEM_TYPE_VIRTUAL;
  expect_error(DAT_LENGTH_ERROR, create_lmr(virtual_type, {.for_va = nullptr}, 0));
  expect_error(DAT_MODEL_NOT_SUPPORTED,
               create_lmr(virtual_type, description, 64, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_ZB));
  expect_error(DAT_INVALID_PARAMETER, create_lmr(virtual_type, description, 64, unknown_bit));
  expect_error(DAT_INVALID_PARAMETER, create_lmr(DAT_MEM_TYPE(3), description, 64));
  expect_error(DAT_INVALID_HANDLE, create_lmr(DAT_MEM_TYPE_LMR, {.for_lmr_handle = server.pz}, 0));
  EXPECT_NE(create_lmr(virtual_type, description, UINT64_MAX), DAT_SUCCESS);
}

TEST_F(Registration, SyncChecksItsSegments) {
  const DAT_LMR_TRIPLET inside = server_memory.local(8, 8);
  const DAT_LMR_TRIPLET beyond = server_memory.local(8, region_size);
  for (const auto sync : {dat_lmr_sync_rdma_read, dat_lmr_sync_rdma_write}) {
    assert_success(sync(server.ia, &inside, 1));
    expect_error(DAT_INVALID_PARAMETER, sync(server.ia, &beyond, 1));
  }
}

TEST_F(Registration, CanBeFreedWithReceivesPostedAndItsMemoryGone) {
  server_ep.receive(server_memory.local(), 1);
  ASSERT_EQ(mprotect(server_memory.bytes, region_size, PROT_NONE), 0);
  assert_success(dat_lmr_free(server_memory.lmr));
  assert_success(dat_ep_disconnect(server_ep, DAT_CLOSE_GRACEFUL_FLAG));
  server_ep.receives.expect_completion(1, DAT_DTO_ERR_FLUSHED);
  server_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
}

TEST_F(Registration, OfNewPagesAtAnOldAddressMovesTheNewBytesUnderANewKey) {
  const Region copy = client.allocate_region(select_size(mib, 32 * kib));
  const Region old = server.allocate_region(copy.size).fill(2);
  client_ep.read(copy.local(), old.remote(), 1);
  client_ep.requests.expect_completion(1);
  ASSERT_EQ(mmap(old.bytes, old.size, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            old.bytes);
  assert_success(dat_lmr_free(old.lmr));
  const Region replacement = server.register_memory(old.bytes, old.size).fill(3);
  client_ep.read(copy.local(), replacement.remote(), 2);
  client_ep.requests.expect_completion(2);
  expect_equal_bytes(copy.view(), replacement.view());
  expect_read_rejected(old.remote(0, 8));
}

class PagePermissions : public Registration {
 protected:
  static constexpr int read_access_flags =
      DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_REMOTE_READ_FLAG;

  DAT_RETURN register_memory(char* start, size_t length, int access_flags = DAT_MEM_PRIV_ALL_FLAG) {
    return create_lmr(DAT_MEM_TYPE_VIRTUAL, {.for_va = start}, length, access_flags);
  }
  static void set_protection(char* start, size_t length, int protection) {
    if (mprotect(start, length, protection) != 0) fail_test("mprotect failed");
  }

  const size_t page = getpagesize();
};

TEST_F(PagePermissions, OneBadPageAnywhereRejectsTheRegion) {
  constexpr size_t page_count = 11;
  char* start = server.map_pages(page_count * page);
  for (size_t bad = 0; bad < page_count; ++bad) {
    SCOPED_TRACE(bad);
    // The region has one byte in its first page and one in its last.
    const auto register_all = [&](int access_flags) {
      return register_memory(start + page - 1, (page_count - 2) * page + 2, access_flags);
    };
    set_protection(start + bad * page, page, PROT_READ);
    expect_error(DAT_INVALID_PARAMETER, register_all(DAT_MEM_PRIV_ALL_FLAG));
    assert_success(register_all(read_access_flags));
    set_protection(start + bad * page, page, PROT_NONE);
    expect_error(DAT_INVALID_PARAMETER, register_all(read_access_flags));
    if (bad > 0) assert_success(register_memory(start, bad * page));
    set_protection(start + bad * page, page, PROT_READ | PROT_WRITE);
  }
}

TEST_F(PagePermissions, ReadOnlyPagesGetNoWritePermissionFromAnyCall) {
  char* start = server.map_pages(page);
  set_protection(start, page, PROT_READ);
  for (const int access_flag :
       {int{DAT_MEM_PRIV_LOCAL_WRITE_FLAG}, int{DAT_MEM_PRIV_REMOTE_WRITE_FLAG},
        int{DAT_IB_MEM_PRIV_REMOTE_ATOMIC}}) {
    expect_error(DAT_INVALID_PARAMETER, register_memory(start, page, access_flag));
  }
  const Region readable = server.register_memory(start, page, read_access_flags);
  expect_error(DAT_INVALID_PARAMETER,
               create_lmr(DAT_MEM_TYPE_LMR, {.for_lmr_handle = readable.lmr}, 0));
  char name[DAT_LMR_COOKIE_SIZE] = "conformance";
  expect_error(DAT_INVALID_PARAMETER, create_lmr(DAT_MEM_TYPE_SHARED_VIRTUAL,
                                                 {.for_shared_memory = {start, &name}}, page));

  DAT_RMR_HANDLE window{};
  DAT_RMR_CONTEXT key{};
  DAT_LMR_TRIPLET part = readable.local();
  skip_if_device_lacks("pz-windows");
  assert_success(dat_rmr_create(server.pz, &window));
  expect_error(DAT_PRIVILEGES_VIOLATION,
               dat_rmr_bind(window, readable.lmr, &part, DAT_MEM_PRIV_REMOTE_WRITE_FLAG,
                            DAT_VA_TYPE_VA, server_ep, {}, DAT_COMPLETION_DEFAULT_FLAG, &key));
}

TEST_F(PagePermissions, PagesPastTheEndOfAFileAreRejected) {
  char* start = server.map_pages(8 * page);
  const int file = memfd_create("short", MFD_CLOEXEC);
  ASSERT_EQ(ftruncate(file, page), 0);
  ASSERT_EQ(mmap(start, 2 * page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0), start);
  close(file);
  assert_success(register_memory(start, page));
  for (const size_t length : {page + 1, 8 * page}) {
    expect_error(DAT_INVALID_PARAMETER, register_memory(start, length));
    expect_error(DAT_INVALID_PARAMETER, register_memory(start, length, read_access_flags));
  }
}

TEST_F(PagePermissions, AreCheckedWithoutChangingAByteOrNeedingADescriptor) {
  const std::string before{server_memory.fill(5).view()};
  char* start = server.map_pages(3 * page);
  set_protection(start + page, page, PROT_READ);
  const ScopedFdLimit zero_limit{0};
  assert_success(register_memory(server_memory.bytes, region_size));
  expect_error(DAT_INVALID_PARAMETER, register_memory(start, 3 * page));
  expect_equal_bytes(server_memory.view(), before);
}

TEST_F(PagePermissions, OfAHugeSparseRegionAreCheckedWithoutTouchingIt) {
  if (server.get_named_attribute("DAPPLE_LINK") != "UDP")
    GTEST_SKIP() << "an RDMA device pins every page";
  constexpr size_t huge_size = 256 * mib;
  char* start = server.map_pages(huge_size);
  assert_success(register_memory(start, huge_size));
  set_protection(start + huge_size / 3 / page * page, page, PROT_READ);
  expect_error(DAT_INVALID_PARAMETER, register_memory(start, huge_size));
  std::vector<unsigned char> resident(huge_size / page);
  ASSERT_EQ(mincore(start, huge_size, resident.data()), 0);
  EXPECT_EQ(std::ranges::count(resident, 1), 0);
}

using RemoteFault = Faulting;

TEST_F(RemoteFault, AWriteWithAWrongKeyChangesNothing) {
  DAT_RMR_TRIPLET target = server_memory.remote(0, 8);
  target.rmr_context ^= 0x5A5A;
  expect_write_rejected(target);
}

TEST_F(RemoteFault, AWriteWithAFreedKeyChangesNothing) {
  assert_success(dat_lmr_free(server_memory.lmr));
  expect_write_rejected(server_memory.remote());
}

TEST_F(RemoteFault, AWriteThatEndsOneByteOutsideChangesNothing) {
  expect_write_rejected(
      server.register_memory(server_memory.bytes, region_size - 1).remote(0, region_size));
}

TEST_F(RemoteFault, AWriteThatStartsOneByteOutsideChangesNothing) {
  DAT_RMR_TRIPLET target =
      server.register_memory(server_memory.bytes + 1, region_size - 1).remote(0, 8);
  --target.virtual_address;
  expect_write_rejected(target);
}

TEST_F(RemoteFault, AWriteWhoseEndWrapsAroundChangesNothing) {
  expect_write_rejected({UINT64_MAX - 3, 8, server_memory.rmr_context});
}

TEST_F(RemoteFault, AWriteWithoutPermissionChangesNothing) {
  expect_write_rejected(
      register_server_memory(local_access_flags | DAT_MEM_PRIV_REMOTE_READ_FLAG).remote());
}

TEST_F(RemoteFault, AWriteIntoAnotherZoneChangesNothing) {
  expect_write_rejected(register_server_memory(DAT_MEM_PRIV_ALL_FLAG, server.create_pz()).remote());
}

TEST_F(RemoteFault, ABulkWriteOutOfBoundsChangesNothing) {
  const Region from = client.allocate_region(select_size(mib, 64 * kib)).fill();
  const Region target = server.allocate_region(from.size);
  client_ep.write(from.local(), target.remote(1, from.size), 1);
  expect_broken_by(1, DAT_DTO_ERR_REMOTE_ACCESS);
  expect_zero_bytes(target.view());
}

TEST_F(RemoteFault, AReadWithoutPermissionGetsNothing) {
  expect_read_rejected(
      register_server_memory(local_access_flags | DAT_MEM_PRIV_REMOTE_WRITE_FLAG).remote());
}

TEST_F(RemoteFault, AReadOutOfBoundsGetsNothing) {
  expect_read_rejected(server_memory.remote(1, region_size));
}

TEST_F(RemoteFault, AnAtomicWithoutPermissionChangesNothing) {
  DAT_LMR_TRIPLET result = client_memory.local(0, 8);
  const auto target =
      register_server_memory(local_access_flags | DAT_MEM_PRIV_REMOTE_READ_FLAG).remote(0, 8);
  skip_if_device_lacks("atomics");
  assert_success(dat_ib_post_fetch_and_add(client_ep, 1, &result, make_cookie(1), &target, 0));
  expect_broken_by(1, DAT_DTO_ERR_REMOTE_ACCESS);
  expect_zero_bytes(server_memory.view());
}

TEST_F(RemoteFault, AMisalignedAtomicChangesNothing) {
  DAT_LMR_TRIPLET result = client_memory.local(0, 8);
  const auto target = server_memory.remote(4, 8);
  skip_if_device_lacks("atomics");
  const DAT_RETURN posted =
      dat_ib_post_fetch_and_add(client_ep, 1, &result, make_cookie(1), &target, 0);
  if (posted == DAT_SUCCESS) {
    client_ep.requests.expect_failure(1);
  } else {
    expect_error(DAT_INVALID_PARAMETER, posted);
  }
  expect_zero_bytes(server_memory.view());
}

TEST_F(RemoteFault, EarlierRequestsSucceedAndLaterOnesAreFlushed) {
  client_ep.receive(client_memory.local(1000, 8), 9);
  client_ep.send(client_memory.local(0, 8), 1);  // Blocks the later requests until all are posted.
  client_ep.write(client_memory.local(0, 8), server_memory.remote(region_size, 8), 2,
                  DAT_COMPLETION_SUPPRESS_FLAG);
  client_ep.write(client_memory.local(0, 8), server_memory.remote(8, 8), 3);
  server_ep.receive(server_memory.local(0, 8), 4);
  client_ep.requests.expect_completion(1);
  expect_broken_by(2, DAT_DTO_ERR_REMOTE_ACCESS);
  client_ep.requests.expect_completion(3, DAT_DTO_ERR_FLUSHED);
  client_ep.receives.expect_completion(9, DAT_DTO_ERR_FLUSHED);
  expect_zero_bytes(server_memory.view(8));
}

TEST_F(RemoteFault, AffectsNoOtherConnectionAndCanBeReset) {
  const Endpoint active = client.create_endpoint_like(client_ep);
  const Endpoint passive = server.create_endpoint_like(server_ep);
  connect_pair(active, passive);
  expect_write_rejected(server_memory.remote(region_size, 8));
  expect_message_delivered(active, passive);
  assert_success(dat_ep_reset(client_ep));
  assert_success(dat_ep_reset(server_ep));
  connect_pair(client_ep, server_ep);
  expect_message_delivered(client_ep, server_ep);
}

class LocalFault : public Faulting {
 protected:
  void expect_failure(const Evd& evd, uint64_t id, int status, CallSite call_site = {}) const {
    const int actual = evd.expect_failure(id, call_site);
    // Soft-RoCE reports most unusable segments as a fault of the queue pair.
    if (is_offloaded_ && actual == DAT_DTO_ERR_LOCAL_EP) return;
    EXPECT_EQ(actual, status);
  }

  void expect_send_rejected(DAT_LMR_TRIPLET from, CallSite call_site = {}) const {
    server_ep.receive(server_memory.local(), 2);
    client_ep.send(from, 1);
    expect_failure(client_ep.requests, 1, DAT_DTO_ERR_LOCAL_PROTECTION, call_site);
    client_ep.expect_final_event(DAT_CONNECTION_EVENT_BROKEN, call_site);
    server_ep.expect_broken_or_disconnected(call_site);
    server_ep.receives.expect_completion(2, DAT_DTO_ERR_FLUSHED, call_site);
    expect_zero_bytes(server_memory.view(), call_site);
  }

  /// Sends 100 bytes at receive 2, which must fail with `status`.
  void expect_receive_rejected(int status) const {
    client_ep.send(client_memory.local(0, 100), 1);
    expect_failure(server_ep.receives, 2, status);
    client_ep.requests.expect_failure(1);
    server_ep.expect_broken_or_disconnected();
    client_ep.expect_broken_or_disconnected();
  }

 private:
  const bool is_offloaded_ = client_ep.is_offloaded();
};

TEST_F(LocalFault, ASendWithAnUnknownKeyBreaksTheConnection) {
  DAT_LMR_TRIPLET from = client_memory.local();
  from.lmr_context ^= 0x5A5A;
  expect_send_rejected(from);
}

TEST_F(LocalFault, ATinySendFromAFreedRegionBreaksTheConnection) {
  assert_success(dat_lmr_free(client_memory.lmr));
  expect_send_rejected(client_memory.local(0, 8));
}

TEST_F(LocalFault, ASendOutOfBoundsBreaksTheConnection) {
  expect_send_rejected(client.register_memory(client_memory.bytes, 1000).local(0, 1001));
}

TEST_F(LocalFault, ASendFromAnotherZoneBreaksTheConnection) {
  expect_send_rejected(client
                           .register_memory(client_memory.bytes, region_size, DAT_MEM_PRIV_ALL_FLAG,
                                            client.create_pz())
                           .local());
}

TEST_F(LocalFault, AReadIntoMemoryWithoutTheWritePermissionChangesNothing) {
  client_ep.read(
      client.register_memory(client_memory.bytes, region_size, DAT_MEM_PRIV_LOCAL_READ_FLAG)
          .local(),
      server_memory.remote(), 1);
  expect_broken_by(1, DAT_DTO_ERR_LOCAL_PROTECTION);
  expect_equal_bytes(client_memory.view(), original);
}

TEST_F(LocalFault, AReceiveThatIsTooSmallFailsAtBothEnds) {
  server_ep.receive(server_memory.local(0, 99), 2);
  expect_receive_rejected(DAT_DTO_ERR_LOCAL_LENGTH);
  expect_zero_bytes(server_memory.view(99));
}

TEST_F(LocalFault, AReceiveWithoutTheWritePermissionFailsWhenAMessageNeedsIt) {
  server_ep.receive(register_server_memory(DAT_MEM_PRIV_LOCAL_READ_FLAG).local(), 2);
  server_ep.receives.expect_no_event();
  expect_receive_rejected(DAT_DTO_ERR_LOCAL_PROTECTION);
  expect_zero_bytes(server_memory.view());
}

TEST_F(LocalFault, AReceiveWhoseRegionWasFreedTouchesNothing) {
  server_ep.receive(server_memory.local(), 2);
  assert_success(dat_lmr_free(server_memory.lmr));
  expect_receive_rejected(DAT_DTO_ERR_LOCAL_PROTECTION);
  expect_zero_bytes(server_memory.view());
}

/// A window of the server onto `server_memory`, whose own key grants nothing.
class Window : public Faulting {
 protected:
  void SetUp() override {
    skip_if_device_lacks("pz-windows");
    assert_success(dat_rmr_create(server.pz, &rmr));
  }

  DAT_RETURN start_bind(DAT_LMR_TRIPLET part, int access_flags, const Endpoint& over) {
    return dat_rmr_bind(rmr, backing.lmr, &part, DAT_MEM_PRIV_FLAGS(access_flags), DAT_VA_TYPE_VA,
                        over, make_cookie(7), DAT_COMPLETION_DEFAULT_FLAG, &key);
  }

  DAT_RMR_TRIPLET bind_window(size_t offset, size_t length,
                              int access_flags = DAT_MEM_PRIV_ALL_FLAG) {
    const DAT_LMR_TRIPLET part = backing.local(offset, length);
    assert_success(start_bind(part, access_flags, server_ep));
    const auto done = server_ep.requests.expect(DAT_RMR_BIND_COMPLETION_EVENT)
                          .event_data.rmr_completion_event_data;
    EXPECT_EQ(done.rmr_handle, rmr);
    EXPECT_EQ(done.user_cookie.as_64, 7U);
    EXPECT_EQ(done.status, DAT_RMR_BIND_SUCCESS);
    return {part.virtual_address, part.segment_length, key};
  }

  void expect_writable(DAT_RMR_TRIPLET window, size_t offset) const {
    client_ep.write(client_memory.local(0, window.segment_length), window, 1);
    client_ep.requests.expect_completion(1);
    expect_equal_bytes(server_memory.view(offset, window.segment_length),
                       client_memory.view(0, window.segment_length));
    std::fill_n(server_memory.bytes, region_size, 0);
  }

  DAT_RMR_PARAM query_rmr() const {
    DAT_RMR_PARAM param{};
    assert_success(dat_rmr_query(rmr, DAT_RMR_FIELD_ALL, &param));
    return param;
  }

  void send_invalidating(DAT_BOOLEAN invalidate, DAT_RMR_CONTEXT context) const {
    DAT_LMR_TRIPLET from = client_memory.local(0, 8);
    server_ep.receive(receive_memory.local(), 2);
    assert_success(dapple_ep_post_send_with_invalidate(
        client_ep, 1, &from, make_cookie(3), DAT_COMPLETION_DEFAULT_FLAG, invalidate, context));
  }

  Region backing = register_server_memory(local_access_flags);
  Region receive_memory = server.allocate_region(8);
  DAT_RMR_HANDLE rmr{};
  DAT_RMR_CONTEXT key{};
};

TEST_F(Window, ReportsItsBinding) {
  EXPECT_EQ(query_rmr().ia_handle, server.ia);
  EXPECT_EQ(query_rmr().pz_handle, server.pz);
  EXPECT_EQ(query_rmr().lmr_triplet.segment_length, 0U);
  const DAT_RMR_TRIPLET window = bind_window(100, 200, DAT_MEM_PRIV_REMOTE_READ_FLAG);
  DAT_RMR_PARAM param = query_rmr();
  EXPECT_EQ(param.lmr_triplet.virtual_address, window.virtual_address);
  EXPECT_EQ(param.lmr_triplet.segment_length, 200U);
  EXPECT_EQ(param.mem_priv, DAT_MEM_PRIV_REMOTE_READ_FLAG);
  EXPECT_EQ(param.rmr_context, window.rmr_context);
  expect_error(DAT_INVALID_PARAMETER, dat_rmr_query(rmr, DAT_RMR_PARAM_MASK(unknown_bit), &param));
}

TEST_F(Window, GrantsAccessOnlyToItsRange) {
  DAT_RMR_TRIPLET window = bind_window(100, 200);
  expect_writable(window, 100);
  if (client_ep.is_offloaded() &&
      server.get_named_attribute("DAT_IB_DEVICE_NAME").starts_with("rxe")) {
    GTEST_SKIP() << "Soft-RoCE checks the bounds of the region, and not those of the window";
  }
  ++window.segment_length;
  expect_write_rejected(window);
}

TEST_F(Window, GrantsOnlyItsOwnPermissions) {
  const DAT_RMR_TRIPLET window = bind_window(0, 200, DAT_MEM_PRIV_REMOTE_READ_FLAG);
  client_ep.read(client_memory.local(1000, 200), window, 1);
  client_ep.requests.expect_completion(1);
  expect_zero_bytes(client_memory.view(1000, 200));
  expect_write_rejected(window);
}

TEST_F(Window, RebindingRevokesTheOldKey) {
  const DAT_RMR_TRIPLET old = bind_window(0, 200);
  const DAT_RMR_TRIPLET replacement = bind_window(0, 400);
  EXPECT_NE(replacement.rmr_context, old.rmr_context);
  expect_writable(replacement, 0);
  expect_write_rejected(old);
}

TEST_F(Window, PinsItsRegionUntilAZeroLengthBind) {
  const DAT_RMR_TRIPLET window = bind_window(0, 200);
  expect_error(DAT_INVALID_STATE, dat_lmr_free(backing.lmr));
  bind_window(0, 0);
  assert_success(dat_lmr_free(backing.lmr));
  expect_write_rejected(window);
}

TEST_F(Window, FreeingRevokesItsKey) {
  const DAT_RMR_TRIPLET window = bind_window(0, 200);
  assert_success(dat_rmr_free(rmr));
  assert_success(dat_lmr_free(backing.lmr));
  expect_write_rejected(window);
}

TEST_F(Window, PinsItsZone) {
  DAT_PZ_HANDLE other_pz = server.create_pz();
  assert_success(dat_rmr_create(other_pz, &rmr));
  expect_error(DAT_INVALID_STATE, dat_pz_free(other_pz));
  assert_success(dat_rmr_free(rmr));
  assert_success(dat_pz_free(other_pz));
}

TEST_F(Window, IsReadyByTheTimeALaterSendArrives) {
  client_ep.receive(client_memory.local(1000, 8), 2);
  assert_success(start_bind(backing.local(0, 200), DAT_MEM_PRIV_ALL_FLAG, server_ep));
  server_ep.send(receive_memory.local(), 3);
  client_ep.receives.expect_completion(2);
  expect_writable({backing.local().virtual_address, 200, key}, 0);
  server_ep.requests.expect(DAT_RMR_BIND_COMPLETION_EVENT);
  server_ep.requests.expect_completion(3);
}

TEST_F(Window, RejectsABadBind) {
  constexpr int all_access_flags = DAT_MEM_PRIV_ALL_FLAG;
  expect_error(DAT_INVALID_STATE,
               start_bind(backing.local(), all_access_flags, server.create_endpoint()));
  expect_error(DAT_INVALID_HANDLE, start_bind(backing.local(), all_access_flags, {}));
  expect_error(DAT_INVALID_PARAMETER, start_bind(backing.local(), unknown_bit, server_ep));
  EXPECT_NE(start_bind(backing.local(1, region_size), all_access_flags, server_ep), DAT_SUCCESS);
  backing = register_server_memory(DAT_MEM_PRIV_LOCAL_READ_FLAG);
  expect_error(DAT_PRIVILEGES_VIOLATION, start_bind(backing.local(), all_access_flags, server_ep));
  backing = register_server_memory(all_access_flags, server.create_pz());
  expect_error(DAT_PROTECTION_VIOLATION, start_bind(backing.local(), all_access_flags, server_ep));
  expect_message_delivered(server_ep, client_ep);
}

TEST_F(Window, ABindOnADisconnectedEndpointFails) {
  assert_success(dat_ep_disconnect(server_ep, DAT_CLOSE_ABRUPT_FLAG));
  server_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
  assert_success(start_bind(backing.local(), DAT_MEM_PRIV_ALL_FLAG, server_ep));
  const DAT_EVENT done = server_ep.requests.expect(DAT_RMR_BIND_COMPLETION_EVENT);
  EXPECT_EQ(done.event_data.rmr_completion_event_data.status, DAT_RMR_BIND_FAILURE);
}

TEST_F(Window, OfAZoneServesEveryConnectionInIt) {
  if (server.provider.rmr_scope_supported == DAT_RMR_SCOPE_EP) {
    GTEST_SKIP() << "the device has only type 2 windows, which serve one connection";
  }
  const DAT_RMR_TRIPLET window = bind_window(0, 200);
  client_ep = client.create_endpoint();
  connect_pair(client_ep, server.create_endpoint());
  expect_writable(window, 0);
}

TEST_F(Window, OfAnEndpointServesOnlyTheConnectionThatBoundIt) {
  skip_if_device_lacks("ep-windows");
  assert_success(dapple_rmr_create_for_ep(server.pz, &rmr));
  const DAT_RMR_TRIPLET window = bind_window(0, 200);
  EXPECT_EQ(query_rmr().rmr_scope, DAT_RMR_SCOPE_EP);
  expect_writable(window, 0);
  client_ep = client.create_endpoint();
  server_ep = server.create_endpoint();
  connect_pair(client_ep, server_ep);
  expect_write_rejected(window);
}

TEST_F(Window, OfAnEndpointTakesAtomicsAndEndsWithItsConnection) {
  skip_if_device_lacks("ep-windows");
  assert_success(dapple_rmr_create_for_ep(server.pz, &rmr));
  bind_window(16, 8);
  const DAT_RMR_TRIPLET window = bind_window(8, 8);
  DAT_LMR_TRIPLET prior = client_memory.local(0, 8);
  skip_if_device_lacks("atomics");
  assert_success(dat_ib_post_fetch_and_add(client_ep, 5, &prior, make_cookie(1), &window, 0));
  client_ep.requests.expect_completion(1);
  EXPECT_EQ(server_memory.word(1), 5U);
  assert_success(dat_ep_disconnect(server_ep, DAT_CLOSE_ABRUPT_FLAG));
  server_ep.expect_final_event(DAT_CONNECTION_EVENT_DISCONNECTED);
  assert_success(dat_lmr_free(backing.lmr));
}

TEST_F(Window, IsRevokedByASendWithInvalidate) {
  skip_if_device_lacks("ep-windows");
  assert_success(dapple_rmr_create_for_ep(server.pz, &rmr));
  const DAT_RMR_TRIPLET window = bind_window(0, 200);
  send_invalidating(DAT_FALSE, key);
  EXPECT_EQ(get_dto_data(server_ep.receives.expect_completion(2)).operation, DAT_DTO_RECEIVE);
  client_ep.requests.expect_completion(3);
  expect_writable(window, 0);

  send_invalidating(DAT_TRUE, key);
  const auto received = get_dto_data(server_ep.receives.expect_completion(2));
  EXPECT_EQ(received.operation, DAT_DTO_RECEIVE_WITH_INVALIDATE);
  EXPECT_EQ(received.rmr_context, key);
  expect_equal_bytes(receive_memory.view(), client_memory.view(0, 8));
  client_ep.requests.expect_completion(3);
  expect_write_rejected(window);
}

TEST_F(Window, CanBeBoundAgainAfterAnInvalidate) {
  skip_if_device_lacks("ep-windows");
  assert_success(dapple_rmr_create_for_ep(server.pz, &rmr));
  send_invalidating(DAT_TRUE, bind_window(0, 200).rmr_context);
  server_ep.receives.expect_completion(2);
  client_ep.requests.expect_completion(3);
  expect_writable(bind_window(300, 200), 300);
}

TEST_F(Window, ASendWithInvalidateCannotRevokeAnLmr) {
  const Endpoint other = client.create_endpoint();
  connect_pair(other, server.create_endpoint());
  send_invalidating(DAT_TRUE, server_memory.rmr_context);
  client_ep.requests.wait_for_event();
  client_ep = other;
  expect_writable(server_memory.remote(0, 200), 0);
}

TEST_F(Window, CanBeTheSinkOfARead) {
  const DAT_RMR_TRIPLET sink = bind_window(100, 200);
  const DAT_RMR_TRIPLET source = client_memory.remote(0, 200);
  assert_success(dapple_ep_post_rdma_read_to_rmr(server_ep, &sink, make_cookie(1), &source,
                                                 DAT_COMPLETION_DEFAULT_FLAG));
  EXPECT_EQ(get_dto_data(server_ep.requests.expect_completion(1)).transfered_length, 200U);
  expect_equal_bytes(server_memory.view(100, 200), client_memory.view(0, 200));
  expect_zero_bytes(server_memory.view(300));
}

}  // namespace
}  // namespace conformance
