// Thin helpers over libdat2. A step that fails throws, which ends the test and names its line.
#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "dat_compat/include/dapple.h"
// This one compiles only after the other DAT headers.
#include <dat2/dat_ib_extensions.h>

namespace conformance {

using namespace std::chrono_literals;

/// The timeout for an expected event. Only a failing test waits this long.
constexpr auto test_timeout = 20s;
constexpr DAT_TIMEOUT test_timeout_us = std::chrono::microseconds{test_timeout}.count();
/// The time to wait for an event that must not occur.
constexpr DAT_TIMEOUT no_event_timeout_us = 20'000;
/// A bit that no mask or flag of DAT uses.
constexpr int unknown_bit = 0x40000000;
constexpr size_t kib = 1024;
constexpr size_t mib = 1024 * kib;

/// The caller's source location, as a default argument that is written `= {}`.
struct CallSite : std::source_location {
  CallSite(std::source_location location = current()) : std::source_location{location} {}
};

[[noreturn]] void fail_test(const std::string& message, CallSite call_site = {});
/// Ends the test as skipped if `feature` is one of the words of $DAPPLE_TEST_LACKS.
void skip_if_device_lacks(const std::string& feature);
void assert_success(DAT_RETURN result, CallSite call_site = {});
void expect_error(DAT_RETURN_TYPE type, DAT_RETURN result, CallSite call_site = {});
/// Yields until `condition` returns true. Fails the test after test_timeout.
void wait_until(const std::function<bool()>& condition, CallSite call_site = {});
/// The process's CPU use must fall below this fraction of a core.
void expect_idle_cpu(double fraction, CallSite call_site = {});

char* get_entry_name();
/// `small` under $DAPPLE_TEST_SMALL, else `full`.
int select_size(int full, int small);
DAT_CONN_QUAL allocate_qualifier();
std::string find_named_value(const DAT_NAMED_ATTR* list, DAT_COUNT count, std::string_view name);

inline DAT_DTO_COOKIE make_cookie(uint64_t value) { return {.as_64 = value}; }
inline DAT_COMPLETION_FLAGS to_completion_flags(int bits) { return DAT_COMPLETION_FLAGS(bits); }
inline int get_event_number(const DAT_EVENT& event) { return event.event_number; }
inline const DAT_DTO_COMPLETION_EVENT_DATA& get_dto_data(const DAT_EVENT& event) {
  return event.event_data.dto_completion_event_data;
}
inline const DAT_CR_ARRIVAL_EVENT_DATA& get_arrival_data(const DAT_EVENT& event) {
  return event.event_data.cr_arrival_event_data;
}
inline const DAT_CONNECTION_EVENT_DATA& get_connection_data(const DAT_EVENT& event) {
  return event.event_data.connect_event_data;
}
inline const DAT_ASYNCH_ERROR_EVENT_DATA& get_async_data(const DAT_EVENT& event) {
  return event.event_data.asynch_error_event_data;
}
DAT_IB_EXTENSION_EVENT_DATA get_extension_data(const DAT_EVENT& event);
std::string get_private_data(const DAT_EVENT& event);
std::string get_private_data(DAT_CR_HANDLE request);
DAT_CR_PARAM query_request(DAT_CR_HANDLE request, CallSite call_site = {});

/// Sets an environment variable for the IAs that are opened while this lives.
class ScopedEnvironmentVariable {
 public:
  ScopedEnvironmentVariable(const char* name, const char* value) : name_{name} {
    setenv(name, value, 1);
  }
  ~ScopedEnvironmentVariable() { unsetenv(name_); }
  ScopedEnvironmentVariable(const ScopedEnvironmentVariable&) = delete;
  ScopedEnvironmentVariable& operator=(const ScopedEnvironmentVariable&) = delete;

 private:
  const char* name_;
};

/// Lowers the process's limit on descriptors while this lives.
class ScopedFdLimit {
 public:
  explicit ScopedFdLimit(rlim_t count);
  ~ScopedFdLimit() { setrlimit(RLIMIT_NOFILE, &before_); }
  ScopedFdLimit(const ScopedFdLimit&) = delete;
  ScopedFdLimit& operator=(const ScopedFdLimit&) = delete;

 private:
  rlimit before_{};
};

/// Captures what is written to a descriptor. GoogleTest's own needs /tmp, which may be read-only.
class OutputCapture {
 public:
  explicit OutputCapture(int descriptor);
  /// Restores the descriptor, and returns what was written.
  std::string finish() const;

 private:
  int descriptor_;
  int original_;
};

/// Any form of address that ep_connect takes.
struct Address {
  static Address from_sockaddr(const sockaddr* address);
  operator DAT_IA_ADDRESS_PTR() const {
    return reinterpret_cast<sockaddr*>(const_cast<sockaddr_in6*>(&raw));
  }
  /// Whether both name one IA, which their first 8 bytes decide.
  bool is_same_ia(const sockaddr* other) const;

  sockaddr_in6 raw{};
};

struct Evd {
  operator DAT_EVD_HANDLE() const { return handle; }
  DAT_EVD_PARAM query(CallSite call_site = {}) const;
  DAT_EVENT wait_for_event(CallSite call_site = {}) const;
  DAT_EVENT expect(int number, CallSite call_site = {}) const;
  /// The next event must complete the operation `id` with `status`.
  DAT_EVENT expect_completion(uint64_t id, int status = DAT_DTO_SUCCESS,
                              CallSite call_site = {}) const;
  /// The next event must complete the operation `id` with any error.
  DAT_DTO_COMPLETION_STATUS expect_failure(uint64_t id, CallSite call_site = {}) const;
  void expect_no_event(CallSite call_site = {}) const;
  void post(void* pointer = nullptr, CallSite call_site = {}) const;
  /// Returns once another thread is inside dat_evd_wait. The queue must be empty.
  void wait_until_has_waiter(CallSite call_site = {}) const;

  DAT_EVD_HANDLE handle{};
};

/// Registered memory, zero at first. Its Adapter owns the bytes.
struct Region {
  static constexpr size_t to_end = SIZE_MAX;
  DAT_LMR_TRIPLET local(size_t offset = 0, size_t length = to_end) const;
  DAT_RMR_TRIPLET remote(size_t offset = 0, size_t length = to_end) const;
  std::string_view view(size_t offset = 0, size_t length = to_end) const;
  uint64_t& word(size_t index) const { return reinterpret_cast<uint64_t*>(bytes)[index]; }
  /// Fills with bytes that are never zero, and that differ by offset and by seed.
  const Region& fill(uint32_t seed = 1) const;

  DAT_LMR_HANDLE lmr{};
  DAT_LMR_CONTEXT lmr_context{};
  DAT_RMR_CONTEXT rmr_context{};
  char* bytes{};
  size_t size{};
};

void expect_equal_bytes(std::string_view actual, std::string_view expected,
                        CallSite call_site = {});
void expect_zero_bytes(std::string_view bytes, CallSite call_site = {});

struct Endpoint {
  operator DAT_EP_HANDLE() const { return handle; }
  DAT_EP_PARAM query(CallSite call_site = {}) const;
  DAT_EP_STATE get_state(CallSite call_site = {}) const;
  std::string get_data_path() const;
  /// Whether an RDMA device carries the data, so that some details depend on the device.
  bool is_offloaded() const;

  void connect(const Address& address, DAT_CONN_QUAL qualifier, std::string data = {},
               DAT_TIMEOUT timeout = test_timeout_us, CallSite call_site = {}) const;
  void accept(DAT_CR_HANDLE request, std::string data = {}, CallSite call_site = {}) const;
  void receive(DAT_LMR_TRIPLET into, uint64_t id, CallSite call_site = {}) const;
  void send(DAT_LMR_TRIPLET from, uint64_t id, int flags = 0, CallSite call_site = {}) const;
  void write(DAT_LMR_TRIPLET from, DAT_RMR_TRIPLET to, uint64_t id, int flags = 0,
             CallSite call_site = {}) const;
  void read(DAT_LMR_TRIPLET into, DAT_RMR_TRIPLET from, uint64_t id, CallSite call_site = {}) const;
  /// The connection must end with exactly one event, `number`.
  void expect_final_event(int number, CallSite call_site = {}) const;
  /// The same for the side that did not cause a failure, which sees BROKEN or DISCONNECTED.
  void expect_broken_or_disconnected(CallSite call_site = {}) const;

  DAT_EP_HANDLE handle{};
  Evd receives;
  Evd requests;
  Evd events;
};

struct Listener {
  DAT_CR_HANDLE wait_for_request(CallSite call_site = {}) const;

  DAT_HANDLE handle{};
  Evd arrivals;
  Address address;
  DAT_CONN_QUAL qualifier{};
};

/// 64 operations of 4 segments each way, and 4 reads.
DAT_EP_ATTR make_default_attributes();
DAT_EP_ATTR make_datagram_attributes(size_t max_size);

/// An open IA with a PZ. It closes abruptly, so tests need not free its objects.
class Adapter {
 public:
  explicit Adapter(CallSite call_site = {});
  ~Adapter();
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  DAT_RETURN close(DAT_CLOSE_FLAGS flags = DAT_CLOSE_ABRUPT_FLAG);
  DAT_PZ_HANDLE create_pz(CallSite call_site = {}) const;
  Evd create_evd(int flags, int length = 256, DAT_CNO_HANDLE cno = nullptr,
                 CallSite call_site = {}) const;
  /// With three EVDs of its own.
  Endpoint create_endpoint(const DAT_EP_ATTR& attributes = make_default_attributes(),
                           CallSite call_site = {}) const;
  /// With the EVDs of `prototype`.
  Endpoint create_endpoint_like(Endpoint prototype,
                                const DAT_EP_ATTR& attributes = make_default_attributes(),
                                CallSite call_site = {}) const;
  Listener listen(DAT_CONN_QUAL qualifier = allocate_qualifier(),
                  DAT_PSP_FLAGS flags = DAT_PSP_CONSUMER_FLAG, int backlog = 8,
                  CallSite call_site = {}) const;
  /// Zeroed pages that stay mapped until after the close.
  char* map_pages(size_t size);
  Region allocate_region(size_t size, int access_flags = DAT_MEM_PRIV_ALL_FLAG,
                         CallSite call_site = {});
  Region register_memory(char* bytes, size_t size, int access_flags = DAT_MEM_PRIV_ALL_FLAG,
                         DAT_PZ_HANDLE region_pz = nullptr, CallSite call_site = {}) const;
  /// The plain IPv4 address on which this IA's listeners can be reached.
  Address get_ip_address(uint16_t port = 0) const;
  size_t get_max_datagram_size() const;
  std::string get_named_attribute(std::string_view name) const;
  uint64_t get_counter(std::string_view name, CallSite call_site = {}) const;

  DAT_IA_HANDLE ia{};
  Evd async;
  DAT_PZ_HANDLE pz{};
  DAT_IA_ATTR limits{};
  DAT_PROVIDER_ATTR provider{};
  Address address;

 private:
  std::vector<std::shared_ptr<char>> mappings_;
};

/// Completes the handshake of `active`, which has called dat_ep_connect, with `passive`.
void accept_connection(const Listener& listener, const Endpoint& active, const Endpoint& passive,
                       CallSite call_site = {});
/// Sends an empty message from `from` to `to`, and expects both completions.
void expect_message_delivered(const Endpoint& from, const Endpoint& to, CallSite call_site = {});

class TwoAdapters : public testing::Test {
 protected:
  void connect_pair(const Endpoint& active, const Endpoint& passive, CallSite call_site = {}) const;

  Adapter client;
  Adapter server;
  Listener listener = server.listen();
  Endpoint client_ep = client.create_endpoint();
  Endpoint server_ep = server.create_endpoint();
};

/// `client_ep` is connected to `server_ep`. `client_memory` is the client's and filled;
/// `server_memory` is zero.
class Connected : public TwoAdapters {
 protected:
  static constexpr size_t region_size = 16 * kib;
  Connected();

  Region client_memory = client.allocate_region(region_size).fill();
  Region server_memory = server.allocate_region(region_size);
};

}  // namespace conformance
