#include "tools/info/self_test_checks.h"

#include <array>
#include <cstring>
#include <print>
#include <vector>

#include "dat_compat/include/dapple.h"
#include "tools/info/dat_library.h"
#include "tools/info/report.h"
#include "tools/support/pattern.h"

/// Calls a function of libdat2, and throws if it fails.
#define DAT_CALL(function, ...) require(DAT_FUNCTION(dat_, function)(__VA_ARGS__), #function)

namespace dapple::info {
namespace {

// Around the sizes at which an RDMA device changes its method: inline data, one packet, and many.
constexpr std::array<uint32_t, 8> checked_sizes{1, 8, 64, 65, 1024, 4097, 65'537, 1 << 19};
constexpr uint32_t half_size = checked_sizes.back();
constexpr uint32_t datagram_header = 40;
constexpr int queue_depth = 64;

struct Unsupported {
  const char* feature;
};

}  // namespace

/// One of the two processes of a check. Both run the same steps. Each sends from the first half of
/// its memory, and the other's data arrives in the second.
class CheckEndpoint {
 public:
  CheckEndpoint(const RegistryLine& entry, const tool::Socket& socket, bool is_active)
      : dat_{entry}, socket_{socket}, is_active_{is_active} {
    require(dat_.open(entry, ia_), "dat_ia_open");
    DAT_CALL(dat_ia_query, ia_, nullptr, DAT_IA_FIELD_ALL, &limits_, DAT_PROVIDER_FIELD_ALL,
             &provider_);
    DAT_CALL(dat_pz_create, ia_, &pz_);
    const auto queue = [&](int flags, DAT_EVD_HANDLE& evd) {
      DAT_CALL(dat_evd_create, ia_, 2 * queue_depth, nullptr, static_cast<DAT_EVD_FLAGS>(flags),
               &evd);
    };
    queue(DAT_EVD_CR_FLAG, cr_evd_);
    queue(DAT_EVD_CONNECTION_FLAG, connection_evd_);
    queue(DAT_EVD_DTO_FLAG, receive_evd_);
    queue(DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG, request_evd_);
    PeerInfo local{};
    DAT_PSP_HANDLE listener = nullptr;
    DAT_CALL(dat_psp_create_any, ia_, &local.qualifier, cr_evd_, DAT_PSP_CONSUMER_FLAG, &listener);
    DAT_CALL(dat_lmr_create, ia_, DAT_MEM_TYPE_VIRTUAL, {.for_va = memory_.data()}, memory_.size(),
             pz_, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &lmr_, &local_key_, &local.key, nullptr,
             nullptr);
    std::memcpy(&local.address, limits_.ia_address_ptr, sizeof local.address);
    local.memory = reinterpret_cast<DAT_VADDR>(memory_.data());
    peer_ = exchange_value(local);
  }
  CheckEndpoint(const CheckEndpoint&) = delete;
  CheckEndpoint& operator=(const CheckEndpoint&) = delete;
  ~CheckEndpoint() { close_(ia_, DAT_CLOSE_ABRUPT_FLAG); }

  /// Returns once the other end has reached the same call.
  void synchronize() const { exchange_value('.'); }

  [[nodiscard]] std::string get_data_path() const {
    DAT_EP_PARAM state{};
    DAT_CALL(dat_ep_query, ep_, DAT_EP_FIELD_ALL, &state);
    const DAT_EP_ATTR& all = state.ep_attr;
    const std::string path = find_attribute(
        {all.ep_provider_specific, static_cast<size_t>(all.ep_provider_specific_count)},
        DAPPLE_ATTR_DATA_PATH);
    return path.empty() ? get_provider_attribute("DAPPLE_LINK") : path;
  }

  void check_sends() {
    connect();
    exchange_messages([&](DAT_LMR_TRIPLET target) { receive(target); });
  }

  void check_shared_receives() {
    require_on_both_sides(provider_.srq_supported == DAT_TRUE, "SRQs");
    DAT_SRQ_ATTR attributes{queue_depth, 1, DAT_SRQ_LW_DEFAULT};
    DAT_SRQ_HANDLE srq = nullptr;
    DAT_CALL(dat_srq_create, ia_, pz_, &attributes, &srq);
    connect(srq);
    exchange_messages(
        [&](DAT_LMR_TRIPLET target) { DAT_CALL(dat_srq_post_recv, srq, 1, &target, {}); });
  }

  void check_rdma() {
    connect();
    for (const uint32_t size : checked_sizes) {
      write_and_verify(size, peer_.key);
      fill_send_buffer(size);
      synchronize();
      DAT_LMR_TRIPLET target = get_receive_segment(size);
      const DAT_RMR_TRIPLET from{peer_.memory, size, peer_.key};
      DAT_CALL(dat_ep_post_rdma_read, ep_, 1, &target, {}, &from, DAT_COMPLETION_DEFAULT_FLAG);
      wait_for_completion(request_evd_, "a read");
      verify_receive_buffer(size, "a read");
      synchronize();
    }
  }

  void check_atomics() {
    require_on_both_sides(get_provider_attribute(DAT_IB_ATTR_FETCH_AND_ADD) == "TRUE", "atomics");
    connect();
    // The target is the peer's first word, and the result goes to the start of the second half.
    DAT_LMR_TRIPLET result = get_receive_segment(sizeof(uint64_t));
    DAT_RMR_TRIPLET word{peer_.memory, sizeof(uint64_t), peer_.key};
    const auto expect = [&](uint64_t expected, size_t offset, const char* operation) {
      uint64_t actual = 0;
      std::memcpy(&actual, &memory_[offset], sizeof actual);
      if (actual != expected)
        tool::fail("{} gave {:#x} and not {:#x}", operation, actual, expected);
    };
    constexpr uint64_t round_count = 8;
    constexpr uint64_t step = 0x0102030405060708;
    constexpr uint64_t last = 0xfedcba9876543210;
    for (uint64_t round = 0; round < round_count; ++round) {
      DAT_CALL(dat_extension_op, ep_, DAT_IB_FETCH_AND_ADD_OP, step, &result, DAT_DTO_COOKIE{},
               &word, 0);
      wait_for_completion(request_evd_, "a fetch-and-add");
      expect(round * step, half_size, "a fetch-and-add");
    }
    // The first compares with a value that is not there.
    for (const uint64_t compare_value : {step, round_count * step}) {
      DAT_CALL(dat_extension_op, ep_, DAT_IB_CMP_AND_SWAP_OP, compare_value, last, &result,
               DAT_DTO_COOKIE{}, &word, 0);
      wait_for_completion(request_evd_, "a compare-and-swap");
      expect(round_count * step, half_size, "a compare-and-swap");
    }
    synchronize();
    expect(last, 0, "the other end's atomics");
  }

  void check_windows() {
    require_on_both_sides(limits_.max_rmrs != 0, "memory windows");
    connect();
    DAT_RMR_HANDLE rmr = nullptr;
    if (provider_.rmr_scope_supported == DAT_RMR_SCOPE_EP) {
      DAT_CALL(dat_rmr_create_for_ep, pz_, &rmr);
    } else {
      DAT_CALL(dat_rmr_create, pz_, &rmr);
    }
    for (const uint32_t size : checked_sizes) {
      const DAT_LMR_TRIPLET part = get_receive_segment(size);
      DAT_RMR_CONTEXT key = 0;
      DAT_CALL(dat_rmr_bind, rmr, lmr_, &part, DAT_MEM_PRIV_REMOTE_WRITE_FLAG, DAT_VA_TYPE_VA, ep_,
               {}, DAT_COMPLETION_DEFAULT_FLAG, &key);
      if (wait_for_event(request_evd_).event_data.rmr_completion_event_data.status !=
          DAT_DTO_SUCCESS) {
        tool::fail("a bind has failed");
      }
      write_and_verify(size, exchange_value(key));
    }
  }

  void check_datagrams() {
    const uint32_t max_size = std::stoul(get_provider_attribute("DAT_IB_TRANSPORT_MTU"));
    const uint32_t common = std::min(max_size, exchange_value(max_size));
    const DAT_EVENT established = connect(nullptr, common);
    DAT_IB_EXTENSION_EVENT_DATA peer;
    std::memcpy(&peer, established.event_extension_data, sizeof peer);
    for (const uint32_t size : {1U, 64U, 65U, common}) {
      DAT_LMR_TRIPLET target = get_receive_segment(size);
      target.virtual_address -= datagram_header;
      target.segment_length += datagram_header;
      receive(target);
      DAT_LMR_TRIPLET from = fill_send_buffer(size);
      synchronize();
      DAT_CALL(dat_extension_op, ep_, DAT_IB_UD_SEND_OP, 1, &from, &peer.remote_ah,
               DAT_DTO_COOKIE{}, 0);
      wait_for_completion(request_evd_, "a datagram's send");
      wait_for_completion(receive_evd_, "a datagram's receive", target.segment_length);
      verify_receive_buffer(size, "a datagram");
    }
  }

 private:
  struct PeerInfo {
    sockaddr_in6 address;
    DAT_RMR_CONTEXT key;
    DAT_CONN_QUAL qualifier;
    DAT_VADDR memory;
  };

  void require(DAT_RETURN code, const char* call) const {
    if (code != DAT_SUCCESS) tool::fail("{} has failed: {}", call, dat_.format_code(code));
  }
  template <class T>
  T exchange_value(const T& local) const {
    T other{};
    exchange(socket_, local, other);
    return other;
  }
  void require_on_both_sides(bool is_supported, const char* feature) const {
    if (exchange_value(static_cast<char>(is_supported)) == 0 || !is_supported)
      throw Unsupported{feature};
  }
  static std::string find_attribute(std::span<const DAT_NAMED_ATTR> list, std::string_view name) {
    const auto actual = std::ranges::find(list, name, &DAT_NAMED_ATTR::name);
    return actual != list.end() && actual->value != nullptr ? actual->value : "";
  }
  [[nodiscard]] std::string get_provider_attribute(std::string_view name) const {
    return find_attribute({provider_.provider_specific_attr,
                           static_cast<size_t>(provider_.num_provider_specific_attr)},
                          name);
  }

  /// The process's alarm bounds the wait.
  DAT_EVENT wait_for_event(DAT_EVD_HANDLE evd) const {
    DAT_EVENT event{};
    DAT_COUNT more = 0;
    DAT_CALL(dat_evd_wait, evd, DAT_TIMEOUT_INFINITE, 1, &event, &more);
    return event;
  }
  void wait_for_completion(DAT_EVD_HANDLE evd, const char* operation,
                           std::optional<uint32_t> length = {}) const {
    const auto completion = wait_for_event(evd).event_data.dto_completion_event_data;
    if (completion.status != DAT_DTO_SUCCESS)
      tool::fail("{} has failed with DTO status {}", operation, int{completion.status});
    if (length && completion.transfered_length != length) {
      tool::fail("{} moved {} bytes and not {}", operation, completion.transfered_length, *length);
    }
  }

  /// Makes a UD endpoint if `datagram_size` is not 0. Returns the event that ends the handshake.
  DAT_EVENT connect(DAT_SRQ_HANDLE srq = nullptr, uint32_t datagram_size = 0) {
    DAT_EP_ATTR attributes{};
    attributes.max_recv_dtos = attributes.max_request_dtos = queue_depth;
    attributes.max_recv_iov = attributes.max_request_iov = attributes.max_rdma_read_in =
        attributes.max_rdma_read_out = 1;
    attributes.max_message_size = datagram_size;
    if (datagram_size != 0)
      attributes.service_type = static_cast<DAT_SERVICE_TYPE>(DAT_IB_SERVICE_TYPE_UD);
    if (srq != nullptr) {
      DAT_CALL(dat_ep_create_with_srq, ia_, pz_, receive_evd_, request_evd_, connection_evd_, srq,
               &attributes, &ep_);
    } else {
      DAT_CALL(dat_ep_create, ia_, pz_, receive_evd_, request_evd_, connection_evd_, &attributes,
               &ep_);
    }
    if (is_active_) {
      DAT_CALL(dat_ep_connect, ep_, reinterpret_cast<sockaddr*>(&peer_.address), peer_.qualifier,
               DAT_TIMEOUT_INFINITE, 0, nullptr, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG);
    } else {
      DAT_CALL(dat_cr_accept, wait_for_event(cr_evd_).event_data.cr_arrival_event_data.cr_handle,
               ep_, 0, nullptr);
    }
    const DAT_EVENT event = wait_for_event(connection_evd_);
    const int number = event.event_number;
    if (number != DAT_CONNECTION_EVENT_ESTABLISHED &&
        number != DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED) {
      tool::fail("the connection has failed with event {:#x}", number);
    }
    return event;
  }

  [[nodiscard]] DAT_LMR_TRIPLET get_receive_segment(uint32_t size) const {
    return {reinterpret_cast<DAT_VADDR>(&memory_[half_size]), size, local_key_};
  }
  /// Puts a new pattern into the first half. The peer does the same in lockstep.
  DAT_LMR_TRIPLET fill_send_buffer(uint32_t size) {
    round_ += 2;
    tool::fill_pattern(std::span{memory_}.first(size), round_ + (is_active_ ? 1 : 0));
    return {reinterpret_cast<DAT_VADDR>(memory_.data()), size, local_key_};
  }
  void verify_receive_buffer(uint32_t size, const char* operation) const {
    tool::verify_pattern(std::span{memory_}.subspan(half_size, size), round_ + (is_active_ ? 0 : 1),
                         std::format("{} of {} bytes", operation, size));
  }
  void receive(DAT_LMR_TRIPLET target) const {
    DAT_CALL(dat_ep_post_recv, ep_, 1, &target, {}, DAT_COMPLETION_DEFAULT_FLAG);
  }

  void exchange_messages(auto post_receive) {
    for (const uint32_t size : checked_sizes) {
      post_receive(get_receive_segment(half_size));
      DAT_LMR_TRIPLET from = fill_send_buffer(size);
      DAT_CALL(dat_ep_post_send, ep_, 1, &from, {}, DAT_COMPLETION_DEFAULT_FLAG);
      wait_for_completion(receive_evd_, "a receive", size);
      wait_for_completion(request_evd_, "a send");
      verify_receive_buffer(size, "a message");
    }
  }

  void write_and_verify(uint32_t size, DAT_RMR_CONTEXT key) {
    DAT_LMR_TRIPLET from = fill_send_buffer(size);
    const DAT_RMR_TRIPLET to{peer_.memory + half_size, size, key};
    // An empty message after the write tells the other end that the data has landed.
    DAT_CALL(dat_ep_post_recv, ep_, 0, nullptr, {}, DAT_COMPLETION_DEFAULT_FLAG);
    DAT_CALL(dat_ep_post_rdma_write, ep_, 1, &from, {}, &to, DAT_COMPLETION_DEFAULT_FLAG);
    DAT_CALL(dat_ep_post_send, ep_, 0, nullptr, {}, DAT_COMPLETION_DEFAULT_FLAG);
    wait_for_completion(request_evd_, "a write");
    wait_for_completion(request_evd_, "the send after a write");
    wait_for_completion(receive_evd_, "the receive after a write");
    verify_receive_buffer(size, "a write");
    synchronize();
  }

  DatLibrary dat_;
  decltype(&dat_ia_close) close_ = DAT_FUNCTION(dat_, dat_ia_close);
  const tool::Socket& socket_;
  bool is_active_;
  std::vector<uint8_t> memory_ = std::vector<uint8_t>(size_t{2} * half_size);
  uint64_t round_ = 0;
  PeerInfo peer_{};

  DAT_IA_HANDLE ia_ = nullptr;
  DAT_IA_ATTR limits_{};
  DAT_PROVIDER_ATTR provider_{};
  DAT_PZ_HANDLE pz_ = nullptr;
  DAT_EVD_HANDLE cr_evd_ = nullptr;
  DAT_EVD_HANDLE connection_evd_ = nullptr;
  DAT_EVD_HANDLE receive_evd_ = nullptr;
  DAT_EVD_HANDLE request_evd_ = nullptr;
  DAT_LMR_HANDLE lmr_ = nullptr;
  DAT_LMR_CONTEXT local_key_ = 0;
  DAT_EP_HANDLE ep_ = nullptr;
};

std::span<const SelfTestCheck> get_self_test_checks() {
  static constexpr std::array<SelfTestCheck, 6> all{{{"sends", &CheckEndpoint::check_sends},
                                                     {"RDMA", &CheckEndpoint::check_rdma},
                                                     {"atomics", &CheckEndpoint::check_atomics},
                                                     {"windows", &CheckEndpoint::check_windows},
                                                     {"SRQ", &CheckEndpoint::check_shared_receives},
                                                     {"raw UD", &CheckEndpoint::check_datagrams}}};
  return all;
}

int run_check(const SelfTestCheck& check, const RegistryLine& entry, const tool::Socket& socket,
              CheckRole role) try {
  CheckEndpoint end{entry, socket, role.is_active};
  (end.*check.run)();
  const std::string path = end.get_data_path();
  end.synchronize();
  if (role.prints_result) std::println("over {}", path);
  return 0;
} catch (const Unsupported& unsupported) {
  if (role.prints_result) std::println("an RDMA device has no {}", unsupported.feature);
  return check_skipped;
}

}  // namespace dapple::info
