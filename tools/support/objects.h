// DAT objects that free themselves, and calls that throw when they fail.
#pragma once

#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tools/support/address.h"
#include "tools/support/failure.h"
#include "tools/support/pattern.h"

namespace dapple::tool {

struct HandleDeleter {
  DAT_RETURN (*free)(DAT_HANDLE) = nullptr;
  const char* object = nullptr;
  void operator()(DAT_HANDLE handle) const noexcept {
    record_teardown_result(free(handle), object);
  }
};
using Handle = std::unique_ptr<void, HandleDeleter>;

/// Every UD receive starts with this many bytes reserved for the GRH.
constexpr std::size_t grh_size = 40;

Handle open_ia(std::string provider);

/// An open IA with one protection zone.
class Adapter {
 public:
  explicit Adapter(const std::string& provider);

  [[nodiscard]] DAT_IA_HANDLE ia() const { return ia_.get(); }
  [[nodiscard]] DAT_PZ_HANDLE pz() const { return pz_.get(); }
  [[nodiscard]] const std::string& provider() const { return provider_; }
  [[nodiscard]] Address address() const { return Address{attributes_.ia_address_ptr}; }
  [[nodiscard]] const DAT_IA_ATTR& attributes() const { return attributes_; }
  [[nodiscard]] std::span<const DAT_NAMED_ATTR> named_attributes() const {
    return named_attributes_;
  }
  [[nodiscard]] bool has_extensions() const;
  /// Returns the value of the provider attribute `name`, or an empty string.
  [[nodiscard]] std::string_view get_named_attribute(std::string_view name) const;

  [[nodiscard]] Handle make_cno() const;
  [[nodiscard]] Handle make_srq(int receives, int segments) const;

 private:
  std::string provider_;
  Handle ia_;
  Handle pz_;
  DAT_IA_ATTR attributes_{};
  std::span<const DAT_NAMED_ATTR> named_attributes_;
};

/// Registers memory for every kind of access.
struct Registration {
  Registration(const Adapter& adapter, Bytes memory);

  Handle lmr;
  DAT_LMR_CONTEXT local_key = 0;
  DAT_RMR_CONTEXT remote_key = 0;
};

/// Zeroed, page-aligned, registered heap memory.
class Buffer {
 public:
  Buffer(const Adapter& adapter, std::size_t size);

  [[nodiscard]] Bytes bytes() const { return {memory_.get(), size_}; }
  [[nodiscard]] DAT_LMR_TRIPLET local(std::size_t offset, std::size_t length) const {
    return {reinterpret_cast<DAT_VADDR>(memory_.get() + offset),
            static_cast<DAT_SEG_LENGTH>(length), registration_.local_key};
  }
  [[nodiscard]] DAT_LMR_TRIPLET local() const { return local(0, size_); }
  [[nodiscard]] DAT_RMR_TRIPLET remote() const {
    return {local().virtual_address, local().segment_length, registration_.remote_key};
  }

 private:
  std::size_t size_;
  std::unique_ptr<std::uint8_t, decltype(&std::free)> memory_;
  Registration registration_;
};

inline DAT_DTO_COOKIE make_cookie(std::uint64_t value) {
  DAT_DTO_COOKIE result;
  result.as_64 = value;
  return result;
}

DAT_IB_EXTENSION_EVENT_DATA get_extension_data(const DAT_EVENT& event);

/// The completion in a DTO event, which must be a success.
inline const DAT_DTO_COMPLETION_EVENT_DATA& get_completion(const DAT_EVENT& event,
                                                           const char* operation) {
  const auto& data = event.event_data.dto_completion_event_data;
  if (data.status != DAT_DTO_SUCCESS) [[unlikely]] {
    fail("{} failed: {}", operation, get_status_text(data.status));
  }
  return data;
}

enum class WaitMode { poll, evd, cno };

/// An EVD and its wait mode. The watchdog bounds the waits.
class EventQueue {
 public:
  EventQueue(const Adapter& adapter, int length, DAT_EVD_FLAGS kind,
             WaitMode wait_mode = WaitMode::evd, DAT_CNO_HANDLE cno = nullptr);

  [[nodiscard]] DAT_EVD_HANDLE get() const { return evd_.get(); }

  bool try_dequeue(DAT_EVENT& event) const {
    const DAT_RETURN code = dat_evd_dequeue(evd_.get(), &event);
    if (DAT_GET_TYPE(code) == DAT_QUEUE_EMPTY) return false;
    check(code, "dat_evd_dequeue");
    return true;
  }

  void wait(DAT_EVENT& event) const {
    if (wait_mode_ != WaitMode::poll) return block_for_event(event);
    while (!try_dequeue(event)) {
    }
  }

  /// The next event, which must have this number.
  DAT_EVENT expect(int event_number) const;
  /// The next event, which must report a successful transfer with this cookie and length.
  DAT_EVENT expect_transfer(const char* operation, std::uint64_t cookie_value, std::size_t length,
                            int event_number = DAT_DTO_COMPLETION_EVENT) const;

 private:
  void block_for_event(DAT_EVENT& event) const;

  Handle evd_;
  WaitMode wait_mode_;
  DAT_CNO_HANDLE cno_;
};

void require_event(const DAT_EVENT& event, int event_number);

constexpr int get_request_event_number(bool datagram) {
  return datagram ? int{DAT_IB_UD_CONNECTION_REQUEST_EVENT} : int{DAT_CONNECTION_REQUEST_EVENT};
}
constexpr int get_established_event_number(bool datagram) {
  return datagram ? int{DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED}
                  : int{DAT_CONNECTION_EVENT_ESTABLISHED};
}

/// The private data of a connection event.
ConstBytes get_private_data(const DAT_EVENT& event);

/// A listener on the given qualifier, or on any free one for 0.
struct Listener {
  Listener(const Adapter& adapter, const EventQueue& requests, DAT_CONN_QUAL requested_qualifier);

  DAT_CONN_QUAL qualifier;
  Handle psp;
};

struct ConnectionRequest {
  ConnectionRequest(const DAT_EVENT& event, bool datagram);

  DAT_CR_HANDLE handle;
  Address from;
  std::vector<std::uint8_t> data;
};

struct EndpointConfig {
  int receives = 1;
  int requests = 1;
  int segments = 1;
  int reads = 4;
  std::size_t message_size = 0;
  bool datagram = false;
  DAT_SRQ_HANDLE srq = nullptr;
};

class Endpoint {
 public:
  Endpoint(const Adapter& adapter, const EventQueue& receives, const EventQueue& requests,
           const EventQueue& connections, const EndpointConfig& config);

  [[nodiscard]] DAT_EP_HANDLE get() const { return ep_.get(); }

  void connect(Address remote, DAT_CONN_QUAL qualifier, ConstBytes data = {}) const;
  void accept(const ConnectionRequest& request, ConstBytes data = {}) const;
  void disconnect() const;

  void receive(DAT_LMR_TRIPLET local, std::uint64_t id) const;
  void send(DAT_LMR_TRIPLET local, std::uint64_t id) const;
  void send_datagram(DAT_LMR_TRIPLET local, DAT_IB_ADDR_HANDLE& to, std::uint64_t id) const;
  void read(DAT_LMR_TRIPLET local, DAT_RMR_TRIPLET remote, std::uint64_t id) const;
  void write(DAT_LMR_TRIPLET local, DAT_RMR_TRIPLET remote, std::uint64_t id,
             DAT_COMPLETION_FLAGS flags = DAT_COMPLETION_DEFAULT_FLAG,
             std::optional<std::uint32_t> immediate = {}) const;

 private:
  Handle ep_;
};

}  // namespace dapple::tool
