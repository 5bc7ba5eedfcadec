// dapple-dtestx: immediate data, atomics and unreliable datagrams, in the order of OFA's dtestx.
#include <endian.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <format>
#include <map>
#include <print>
#include <thread>

#include "test/dtest/address_exchange.h"
#include "tools/support/watchdog.h"

namespace {

using namespace dapple::tool;

constexpr DAT_CONN_QUAL server_qualifier = 31112;
constexpr DAT_CONN_QUAL client_qualifier = 31111;

struct Settings {
  CommonSettings common;
  std::size_t size = 256;
  int endpoints = 0;
  bool client = false;
  bool datagram = false;
  bool spread = false;
  bool counters = false;
  bool query = false;

  void declare_flags(CommandLine& line) {
    common.declare_flags(line, &query);
    line.add_flag("client,c", client, "be the client, which -h and -l imply");
    line.add_number("size,b", size, 64, 1 << 30, "bytes in each buffer (256)");
    line.add_flag("datagram,u", datagram, "test UD, with 4 endpoints");
    line.add_number("endpoints,U", endpoints, 1, 1000, "test UD, with N endpoints");
    line.add_flag("spread,m", spread, "with UD, use every endpoint instead of the first N times");
    line.add_flag("counters,p", counters, "print the provider's counters at the end");
  }

  void apply_defaults() {
    datagram |= endpoints != 0;
    if (endpoints == 0) endpoints = datagram ? 4 : 1;
    if (spread && !datagram) fail<UsageError>("-m needs -u or -U");
    if (client && common.host.empty() && common.qpn == 0)
      fail<UsageError>("-c needs -h, or -q and -l");
    // OFA's UD server takes its client's name, which the address exchange makes unnecessary.
    if (datagram && common.server) common.host.clear();
  }
};

/// The private data: which of the peer's endpoints is meant. OFA's dtestx reads no further, and
/// leaves most of its payloads undefined, so this tool identifies itself in a second word.
struct ConnectData {
  static constexpr std::uint32_t request_magic = 0x44617051;
  static constexpr std::uint32_t reply_magic = 0x44617052;

  std::uint32_t index = 0;
  std::uint32_t magic = 0;

  [[nodiscard]] std::vector<std::uint8_t> encode() const {
    const ConnectData wire{htobe32(index), htobe32(magic)};
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(&wire);
    return {bytes, bytes + sizeof wire};
  }

  static ConnectData decode(ConstBytes bytes, std::size_t endpoints) {
    std::array<std::uint32_t, 2> words{UINT32_MAX, 0};
    std::copy_n(bytes.begin(), std::min(bytes.size(), sizeof words),
                reinterpret_cast<std::uint8_t*>(words.data()));
    const ConnectData data{be32toh(words[0]), be32toh(words[1])};
    if (data.index >= endpoints) {
      fail("wrong data in private data: endpoint {} of {}; do both sides have the same options?",
           data.index, endpoints);
    }
    return data;
  }
};

/// What the RC and the UD test share.
class Session {
 protected:
  Session(const Settings& settings, AddressExchange& exchange, std::size_t slots)
      : settings_{settings},
        exchange_{exchange},
        client_{exchange.is_client()},
        size_{settings.size},
        count_{settings.endpoints},
        stride_{(size_ + 7) / 8 * 8},
        memory_{exchange.adapter(), slots * stride_},
        requests_{exchange.adapter(), 2 * count_ + 8, DAT_EVD_DTO_FLAG},
        receives_{exchange.adapter(), 2 * count_ + 8, DAT_EVD_DTO_FLAG},
        cr_evd_{exchange.adapter(), 2 * count_, DAT_EVD_CR_FLAG},
        connections_{exchange.adapter(), 4 * count_, DAT_EVD_CONNECTION_FLAG} {
    const int depth = (settings.spread ? 1 : count_) + 2;
    for (int i = 0; i < count_; ++i) {
      endpoints_.emplace_back(exchange.adapter(), receives_, requests_, connections_,
                              EndpointConfig{.receives = depth,
                                             .requests = 2,
                                             .message_size = size_,
                                             .datagram = settings.datagram});
    }
  }

  [[nodiscard]] Bytes bytes(std::size_t slot) const {
    return memory_.bytes().subspan(slot * stride_, size_);
  }
  [[nodiscard]] DAT_LMR_TRIPLET local(std::size_t slot, std::size_t length) const {
    return memory_.local(slot * stride_, length);
  }
  [[nodiscard]] DAT_RMR_TRIPLET region(std::size_t slot) const {
    return {local(slot, size_).virtual_address, static_cast<DAT_SEG_LENGTH>(size_),
            memory_.remote().rmr_context};
  }

  void accept(const ConnectionRequest& request) {
    const ConnectData data = ConnectData::decode(request.data, count_);
    peer_is_ofa_ = data.magic != ConnectData::request_magic;
    endpoints_[data.index].accept(request,
                                  ConnectData{data.index, ConnectData::reply_magic}.encode());
  }

  void receive_region(ConstBytes message) {
    remote_ = decode_region(message);
    if (remote_.segment_length != size_) {
      fail("wrong data: the peer's buffer has {} bytes, not {}; do both sides have the same -b?",
           remote_.segment_length, size_);
    }
  }

  void print_counters() const {
    if (!settings_.counters) return;
    if (exchange_.adapter().get_named_attribute(DAT_IB_ATTR_COUNTERS) != "TRUE") {
      std::println("Counters: skipped, since the provider keeps none");
      return;
    }
    print_counters("IA", exchange_.adapter().ia(), DCNT_IA_ALL_COUNTERS);
    for (const Endpoint& each : endpoints_) print_counters("EP", each.get(), DCNT_EP_ALL_COUNTERS);
    for (const EventQueue* each : {&requests_, &receives_, &cr_evd_, &connections_}) {
      print_counters("EVD", each->get(), DCNT_EVD_ALL_COUNTERS);
    }
  }

  const Settings& settings_;
  AddressExchange& exchange_;
  bool client_;
  std::size_t size_;
  int count_;
  std::size_t stride_;
  Buffer memory_;
  EventQueue requests_;
  EventQueue receives_;
  EventQueue cr_evd_;
  EventQueue connections_;
  std::deque<Endpoint> endpoints_;
  std::optional<Listener> listener_;
  DAT_RMR_TRIPLET remote_{};
  bool peer_is_ofa_ = false;

 private:
  static void print_counters(const char* kind, DAT_HANDLE handle, int count) {
    std::vector<DAT_UINT64> values(count);
    check(dat_query_counters(handle, count, values.data(), 0), "dat_query_counters");
    std::print("{} counters:", kind);
    for (const DAT_UINT64 value : values) std::print(" {}", value);
    std::println("");
  }
};

class ReliableTest : Session {
 public:
  ReliableTest(const Settings& settings, AddressExchange& exchange)
      : Session{settings, exchange, slot_count} {}

  /// Returns the names of the parts that ran.
  std::string run() {
    connect();
    run_timed("Write with immediate data", [&] { write_immediate(); });
    const bool atomics =
        exchange_.adapter().get_named_attribute(DAT_IB_ATTR_CMP_AND_SWAP) == "TRUE" &&
        exchange_.adapter().get_named_attribute(DAT_IB_ATTR_FETCH_AND_ADD) == "TRUE";
    if (atomics) {
      run_timed("Compare and swap", [&] { compare_and_swap(); });
      run_timed("Fetch and add", [&] { fetch_and_add(); });
    } else {
      std::println("Atomics: skipped, since the provider has none");
    }
    print_counters();
    disconnect();
    return atomics ? "immed/atomic" : "immed";
  }

 private:
  enum Slot { source, sink, result, local_message, peer_message, slot_count };
  enum Receive { region_receive, immediate_receive, done_receive };

  // The values of OFA's dtestx. Each side's word is the start of its sink.
  struct Values {
    std::uint32_t immediate;
    std::uint64_t before_swap, compare, swap, before_add, addend;
  };
  static constexpr Values server_values{0x1111, 0x12345, 0x654321, 0x6789A, 0x10, 0x100};
  static constexpr Values client_values{0x7777, 0x54321, 0x12345, 0x98765, 0x100, 0x10};
  [[nodiscard]] const Values& get_local_values() const {
    return client_ ? client_values : server_values;
  }
  [[nodiscard]] const Values& get_remote_values() const {
    return client_ ? server_values : client_values;
  }

  [[nodiscard]] const Endpoint& endpoint() const { return endpoints_.front(); }
  [[nodiscard]] std::atomic_ref<std::uint64_t> word(Slot slot) const {
    return std::atomic_ref{*reinterpret_cast<std::uint64_t*>(bytes(slot).data())};
  }

  void connect() {
    for (const Receive id : {region_receive, immediate_receive, done_receive}) {
      endpoint().receive(local(peer_message, size_), id);
    }
    if (client_) {
      endpoint().connect(exchange_.peer(), server_qualifier,
                         ConnectData{0, ConnectData::request_magic}.encode());
    } else {
      listener_.emplace(exchange_.adapter(), cr_evd_, server_qualifier);
      accept(exchange_.wait_for_client(cr_evd_, false));
    }
    const DAT_EVENT event = connections_.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
    if (client_)
      peer_is_ofa_ =
          ConnectData::decode(get_private_data(event), 1).magic != ConnectData::reply_magic;

    encode_region(region(sink), bytes(local_message));
    endpoint().send(local(local_message, region_message_size), 0);
    requests_.expect_transfer("a send", 0, region_message_size);
    receives_.expect_transfer("a receive", region_receive, region_message_size);
    receive_region(bytes(peer_message));
  }

  void write_immediate() {
    watchdog::begin("writing with immediate data");
    fill_pattern(bytes(source), get_local_values().immediate);
    endpoint().write(local(source, size_), remote_, 0, DAT_COMPLETION_DEFAULT_FLAG,
                     get_local_values().immediate);
    expect_extension(requests_, "a write with immediate data", 0, size_, DAT_IB_RDMA_WRITE_IMMED);
    const auto arrival = expect_extension(receives_, "immediate data", immediate_receive, size_,
                                          DAT_IB_RDMA_WRITE_IMMED_DATA);
    verify_value("the immediate value", arrival.val.immed.data, get_remote_values().immediate);

    if (!peer_is_ofa_)
      return verify_pattern(bytes(sink), get_remote_values().immediate, "the write");
    // All that OFA's dtestx always defines.
    static constexpr std::array<std::uint8_t, 12> text{"Server data"};
    if (client_) verify_bytes(bytes(sink).first(text.size()), text, "the write");
  }

  // OFA's dtestx orders the steps below by sleeping. This side polls the words instead, which works
  // with a peer of either kind.

  /// The client's swap succeeds, and the server's must not.
  void compare_and_swap() {
    word(sink) = get_local_values().before_swap;
    wait_for_remote_word(get_remote_values().before_swap);
    DAT_LMR_TRIPLET result_segment = local(result, 8);
    word(result) = 0;
    check(dat_ib_post_cmp_and_swap(endpoint().get(), get_local_values().compare,
                                   get_local_values().swap, &result_segment, make_cookie(0),
                                   &remote_, DAT_COMPLETION_DEFAULT_FLAG),
          "dat_ib_post_cmp_and_swap");
    expect_extension(requests_, "compare and swap", 0, 8, DAT_IB_CMP_AND_SWAP);
    verify_value("the result of compare and swap", word(result), get_remote_values().before_swap);
    if (client_) {
      // The server continues only after its own attempt.
      wait_for_remote_word(get_remote_values().before_add);
      verify_value("the word that must not be swapped", word(sink), get_local_values().before_swap);
    } else {
      wait_for_local_word(get_remote_values().swap);
    }
  }

  void fetch_and_add() {
    word(sink) = get_local_values().before_add;
    wait_for_remote_word(get_remote_values().before_add);
    for (std::uint64_t done = 0; done < 2; ++done) {
      DAT_LMR_TRIPLET result_segment = local(result, 8);
      word(result) = 0;
      check(dat_ib_post_fetch_and_add(endpoint().get(), get_local_values().addend, &result_segment,
                                      make_cookie(0), &remote_, DAT_COMPLETION_DEFAULT_FLAG),
            "dat_ib_post_fetch_and_add");
      expect_extension(requests_, "fetch and add", 0, 8, DAT_IB_FETCH_AND_ADD);
      verify_value("the result of fetch and add", word(result),
                   get_remote_values().before_add + done * get_local_values().addend);
    }
    wait_for_local_word(get_local_values().before_add + 2 * get_remote_values().addend);
  }

  /// Neither side may disconnect before the other has its last completion. OFA's dtestx always
  /// disconnects when it is done; this tool's client waits for an empty message from its server.
  void disconnect() {
    watchdog::begin("disconnecting");
    if (!peer_is_ofa_ && client_) {
      receives_.expect_transfer("the last receive", done_receive, 0);
      endpoint().disconnect();
    } else if (!peer_is_ofa_) {
      endpoint().send({}, 0);
    }
    connections_.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
  }

  void wait_for_remote_word(std::uint64_t value) {
    watchdog::begin(std::format("waiting for the peer's word to be {:#x}", value));
    for (word(result) = 0;; std::this_thread::sleep_for(std::chrono::milliseconds{5})) {
      endpoint().read(local(result, 8), remote_, 0);
      requests_.expect_transfer("an RDMA read", 0, 8);
      if (word(result) == value) return;
    }
  }

  /// Makes no DAT call: the provider must serve the peer by itself.
  void wait_for_local_word(std::uint64_t value) const {
    watchdog::begin(std::format("waiting for the peer to make this side's word {:#x}", value));
    while (word(sink) != value) std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }

  static DAT_IB_EXTENSION_EVENT_DATA expect_extension(const EventQueue& queue,
                                                      const char* description, std::uint64_t id,
                                                      std::size_t length, DAT_IB_EXT_TYPE type) {
    const auto data =
        get_extension_data(queue.expect_transfer(description, id, length, DAT_IB_DTO_EVENT));
    verify_value("the type of an event", data.type, type);
    return data;
  }

  static void verify_value(const char* description, std::uint64_t actual, std::uint64_t expected) {
    if (actual != expected)
      fail("wrong data in {}: {:#x} instead of {:#x}", description, actual, expected);
  }
};

/// Each side resolves the other's endpoints, and sends a datagram to each.
class DatagramTest : Session {
 public:
  DatagramTest(const Settings& settings, AddressExchange& exchange)
      : Session{settings, exchange, settings.endpoints + std::size_t{1}} {}

  std::string run() {
    for (int i = 0; i < count_; ++i) endpoints_[get_target_index(i)].receive(local(i, size_), i);
    connect_and_accept();
    run_timed("Resolving addresses", [&] { collect_address_handles(); });
    run_timed("Datagrams", [&] {
      send_all();
      receive_all();
    });
    print_counters();
    for (auto& [target, handle] : address_handles_)
      free_address_handle(endpoints_[get_source_index(target)].get(), handle);
    return "UD";
  }

 private:
  [[nodiscard]] std::uint32_t get_target_index(int index) const {
    return settings_.spread ? index : 0;
  }
  [[nodiscard]] std::uint32_t get_source_index(std::uint32_t target) const {
    return client_ ? target : 0;
  }
  [[nodiscard]] std::size_t get_datagram_size() const {
    return peer_is_ofa_ ? region_message_size : size_ - grh_size;
  }
  /// Differs for each endpoint and direction.
  [[nodiscard]] std::uint64_t get_seed(int index, bool of_client) const {
    return 2 * get_target_index(index) + (of_client ? 1 : 0);
  }
  [[nodiscard]] bool can_free() const {
    return exchange_.adapter().attributes().extension_version >= 209;
  }

  void connect_and_accept() {
    listener_.emplace(exchange_.adapter(), cr_evd_, client_ ? client_qualifier : server_qualifier);
    if (!client_) accept(exchange_.wait_for_client(cr_evd_, true));
    for (int i = 0; i < count_; ++i) {
      endpoints_[get_source_index(get_target_index(i))].connect(
          exchange_.peer(), client_ ? server_qualifier : client_qualifier,
          ConnectData{get_target_index(i), ConnectData::request_magic}.encode());
    }
    for (int i = client_ ? 0 : 1; i < count_; ++i, watchdog::step()) {
      accept({cr_evd_.expect(get_request_event_number(true)), true});
    }
  }

  void collect_address_handles() {
    watchdog::begin("resolving addresses", 2 * static_cast<std::uint64_t>(count_));
    for (int i = 0; i < 2 * count_; ++i, watchdog::step()) {
      const DAT_EVENT event = connections_.expect(get_established_event_number(true));
      DAT_EP_HANDLE endpoint = event.event_data.connect_event_data.ep_handle;
      auto data = get_extension_data(event);
      const bool kept =
          data.type == DAT_IB_UD_REMOTE_AH &&
          address_handles_
              .emplace(ConnectData::decode(get_private_data(event), count_).index, data.remote_ah)
              .second;
      if (!kept) free_address_handle(endpoint, data.remote_ah);
      if (can_free()) check(dat_ib_ud_cm_free(endpoint, data.context), "dat_ib_ud_cm_free");
    }
  }

  void free_address_handle(DAT_EP_HANDLE endpoint, DAT_IB_ADDR_HANDLE& handle) const {
    if (can_free()) check(dat_ib_ud_ah_free(endpoint, &handle), "dat_ib_ud_ah_free");
  }

  void send_all() {
    watchdog::begin("sending datagrams", count_);
    const Bytes message = bytes(count_).first(get_datagram_size());
    encode_region(region(0), message);
    for (int i = 0; i < count_; ++i, watchdog::step()) {
      const auto entry = address_handles_.find(get_target_index(i));
      if (entry == address_handles_.end())
        fail("the peer's endpoint {} was not resolved", get_target_index(i));
      fill_pattern(message.subspan(region_message_size), get_seed(i, client_));
      endpoints_[get_source_index(get_target_index(i))].send_datagram(local(count_, message.size()),
                                                                      entry->second, i);
      requests_.expect_transfer("a UD send", i, message.size(), DAT_IB_DTO_EVENT);
    }
  }

  void receive_all() {
    watchdog::begin("waiting for datagrams, which are never retransmitted", count_);
    std::vector<std::uint8_t> first_region;
    for (int i = 0; i < count_; ++i, watchdog::step()) {
      const DAT_EVENT event = receives_.expect(DAT_IB_DTO_EVENT);
      const auto& done = get_completion(event, "a UD receive");
      const auto index = static_cast<int>(done.user_cookie.as_64);
      if (index < 0 || index >= count_ ||
          done.transfered_length != grh_size + get_datagram_size()) {
        fail("wrong data: a UD receive of {} bytes with cookie {}", done.transfered_length, index);
      }
      const Bytes message = bytes(index).subspan(grh_size, get_datagram_size());
      const Bytes announced = message.first(region_message_size);
      if (i == 0) first_region.assign(announced.begin(), announced.end());
      verify_bytes(announced, first_region, "a datagram");
      receive_region(announced);
      verify_pattern(message.subspan(region_message_size), get_seed(index, !client_), "a datagram");
    }
  }

  std::map<std::uint32_t, DAT_IB_ADDR_HANDLE> address_handles_;
};

void print_provider(std::string provider) {
  DAT_IA_HANDLE ia = nullptr;
  DAT_IA_ATTR attributes{};
  DAT_PROVIDER_ATTR details{};
  check(dat_ib_open_query(provider.data(), &ia, DAT_IA_FIELD_ALL, &attributes,
                          DAT_PROVIDER_FIELD_ALL, &details),
        "dat_ib_open_query");
  std::println("Local address  {}", Address{attributes.ia_address_ptr}.to_string());
  print_attributes({details.provider_specific_attr,
                    static_cast<std::size_t>(details.num_provider_specific_attr)});
  check(dat_ib_close_query(ia), "dat_ib_close_query");
}

std::string run_test(const Settings& settings) {
  AddressExchange exchange{settings.common, true};
  if (!exchange.adapter().has_extensions()) fail("the provider lacks the IB extensions");
  return settings.datagram ? DatagramTest{settings, exchange}.run()
                           : ReliableTest{settings, exchange}.run();
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  CommandLine line{
      "[-h HOST | -q QPN -l LID] [OPTION]...\n"
      "Checks the IB extensions. Give the server and the client the same options."};
  settings.declare_flags(line);
  return line.run(argc, argv, [&] {
    settings.apply_defaults();
    if (settings.query && settings.common.lid != 0) fail<UsageError>("-l needs a QPN after -q");
    if (settings.query) return print_provider(settings.common.get_provider_name());
    const std::string parts = run_test(settings);
    check_teardown();
    std::println("IB extension test - {} test PASSED", parts);
  });
}
