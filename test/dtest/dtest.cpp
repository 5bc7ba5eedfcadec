// dapple-dtest: writes, reads and sends over one connection, in the order of OFA's dtest.
#include <algorithm>
#include <atomic>
#include <bit>
#include <format>
#include <numeric>
#include <print>
#include <thread>

#include "test/dtest/address_exchange.h"
#include "tools/support/watchdog.h"

namespace {

using namespace dapple::tool;
using Payload = std::vector<std::uint8_t>;

constexpr DAT_CONN_QUAL qualifier = 45248;
constexpr int control_message_count = 3;
constexpr int reads = 4;
constexpr int round_trip_count = 100;
constexpr std::uint32_t immediate_value = 0x7777;

struct Settings {
  CommonSettings common;
  std::size_t size = 0;
  std::size_t increment = 0;
  int burst = 1000;
  int signal_every = 10;
  std::chrono::seconds delay{0};
  bool poll = false;
  bool cno = false;
  bool one_way = false;
  bool writes_only = false;
  bool ping_pong = false;
  bool echo = false;
  bool all_sizes = false;
  bool times = false;

  void declare_flags(CommandLine& line) {
    line.add_usage_flag('U');
    common.declare_flags(line);
    line.add_number("size,b", size, 1, 1 << 30, "bytes in each transfer (4M; with -W alone, 1)");
    line.add_number("burst,B", burst, 1, 1 << 30, "number of writes (1000)");
    line.add_number("signal,S", signal_every, 1, 4096, "request a completion every N writes (10)");
    line.add_flag("poll,p", poll, "poll for events instead of waiting");
    line.add_flag("cno,c", cno, "wait through a CNO");
    line.add_flag("one-way,u", one_way, "only the client writes");
    line.add_flag("writes,w", writes_only, "writes only, the last with immediate data");
    line.add_flag("ping-pong,W", ping_pong, "write ping-pong, with each side polling its memory");
    line.add_flag("echo,D", echo, "like -W, with changing data that the server echoes");
    line.add_flag("all-sizes,a", all_sizes, "with -W or -D, powers of two up to -b, and each +-1");
    line.add_number("increment,i", increment, 1, 1 << 30, "like -a, in steps of N bytes");
    line.add_number("delay,d", delay, 0, 3600, "seconds that the server waits before it accepts");
    line.add_flag("times,t", times, "also time opening, set-up and closing");
  }

  void apply_defaults() {
    ping_pong |= echo;
    all_sizes |= increment != 0;
    if (all_sizes && !ping_pong) fail<UsageError>("-a and -i need -W or -D");
    if (size == 0) size = ping_pong && !echo && !all_sizes ? 1 : 4 << 20;
    if (increment > size) fail<UsageError>("-i exceeds -b");
    if (all_sizes && burst % 256 == 1) {
      fail<UsageError>("with this -B, a size's last write looks like the next size's first");
    }
  }

  [[nodiscard]] std::size_t get_max_size() const {
    return all_sizes && increment == 0 ? std::bit_ceil(size) : size + increment;
  }
  [[nodiscard]] WaitMode wait_mode() const {
    return cno ? WaitMode::cno : poll ? WaitMode::poll : WaitMode::evd;
  }
};

/// OFA's dtest fills its buffers with one letter, and puts short C strings over the start.
Payload overlay_text(Payload payload, const std::string& text) {
  std::copy_n(text.c_str(), std::min(payload.size(), text.size() + 1), payload.begin());
  return payload;
}
constexpr const char* ofa_placeholder = "blah, blah, blah\n";

class Session {
 public:
  Session(const Settings& settings, AddressExchange& exchange)
      : settings_{settings},
        exchange_{exchange},
        client_{exchange.is_client()},
        size_{settings.size},
        messages_{adapter(), std::size_t{2} * control_message_count * region_message_size},
        outgoing_{adapter(), settings.get_max_size()},
        incoming_{adapter(), settings.get_max_size()},
        readable_{adapter(), size_},
        cno_{settings.cno ? adapter().make_cno() : nullptr},
        requests_{adapter(), 16, DAT_EVD_DTO_FLAG, settings.wait_mode(), cno_.get()},
        receives_{adapter(), 16, DAT_EVD_DTO_FLAG, settings.wait_mode(), cno_.get()},
        cr_evd_{adapter(), 8, DAT_EVD_CR_FLAG},
        connections_{adapter(), 8, DAT_EVD_CONNECTION_FLAG},
        endpoint_{adapter(),
                  receives_,
                  requests_,
                  connections_,
                  {.receives = control_message_count + 1,
                   .requests = settings.signal_every + 2,
                   .message_size = settings.get_max_size()}} {
    for (int i = 0; i < control_message_count; ++i) endpoint_.receive(get_message_slot(i), i);
    fill_pattern(readable_.bytes(), get_seed(read_seed, client_));
  }

  void run() {
    connect();
    send_region(incoming_);
    receive_region();
    if (settings_.ping_pong) {
      run_timed("RDMA write ping-pong", [&] { run_all_sizes(); });
    } else {
      run_timed("RDMA writes", [&] { run_write_phase(); });
    }
    if (!settings_.ping_pong && !settings_.writes_only) read_and_send();

    // The client's disconnect may flush the server's last send, which it has already checked.
    watchdog::begin("disconnecting");
    if (client_) {
      finish_request();
      endpoint_.disconnect();
    }
    connections_.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
  }

 private:
  enum Seed { write_seed, read_seed, first_message_seed };
  static std::uint64_t get_seed(int kind, bool of_client) { return 2 * kind + (of_client ? 1 : 0); }

  [[nodiscard]] const Adapter& adapter() const { return exchange_.adapter(); }
  [[nodiscard]] std::string get_peer_name() const { return client_ ? "server" : "client"; }
  [[nodiscard]] Bytes get_received_bytes() const { return incoming_.bytes().first(size_); }
  [[nodiscard]] DAT_LMR_TRIPLET get_message_slot(std::size_t slot) const {
    return messages_.local(slot * region_message_size, region_message_size);
  }
  [[nodiscard]] DAT_RMR_TRIPLET get_remote_segment(std::size_t length) const {
    return {remote_.virtual_address, static_cast<DAT_SEG_LENGTH>(length), remote_.rmr_context};
  }

  void connect() {
    if (client_) {
      endpoint_.connect(exchange_.peer(), qualifier, make_request_data());
      const DAT_EVENT event = connections_.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
      return verify_private_data(get_private_data(event), make_reply_data());
    }
    const Listener listener{adapter(), cr_evd_, qualifier};
    const ConnectionRequest request = exchange_.wait_for_client(cr_evd_, false);
    verify_private_data(request.data, make_request_data());
    delay_accept(settings_.delay);
    endpoint_.accept(request, make_reply_data());
    connections_.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
  }

  /// One request at a time may be left to complete while this side waits for the response.
  std::uint64_t begin_request(const char* description, std::size_t length) {
    finish_request();
    pending_ = {description, length};
    return ++request_id_;
  }

  void finish_request(int event_number = DAT_DTO_COMPLETION_EVENT) {
    if (pending_.description == nullptr) return;
    requests_.expect_transfer(std::exchange(pending_.description, nullptr), request_id_,
                              pending_.length, event_number);
  }

  /// Every control message names a region, and the peer uses the latest one.
  void send_region(const Buffer& buffer) {
    const std::size_t slot = control_message_count + regions_sent_++;
    encode_region(buffer.remote(), messages_.bytes().subspan(slot * region_message_size));
    endpoint_.send(get_message_slot(slot), begin_request("a send", region_message_size));
  }

  void receive_region() {
    const std::size_t slot = receives_used_++;
    receives_.expect_transfer("a receive", slot, region_message_size);
    remote_ = decode_region(messages_.bytes().subspan(slot * region_message_size));
    if (remote_.segment_length < size_) {
      fail("the peer's buffer has {} bytes, not {}; give both sides the same options",
           remote_.segment_length, size_);
    }
  }

  void run_write_phase() {
    const bool immediate = settings_.writes_only && adapter().has_extensions();
    const bool peer_writes = !(settings_.one_way && client_);
    watchdog::begin("writing", settings_.burst);
    if (client_ || !settings_.one_way) write_burst(immediate);

    watchdog::begin("waiting for the peer's writes");
    if (immediate && peer_writes) {
      const DAT_EVENT event =
          receives_.expect_transfer("immediate data", receives_used_++, size_, DAT_IB_DTO_EVENT);
      if (const auto value = get_extension_data(event).val.immed.data; value != immediate_value) {
        fail("wrong data: the immediate value is {:#x} instead of {:#x}", value, immediate_value);
      }
      verify_writes(true);
    }
    if (client_) send_region(readable_);
    receive_region();
    if (!immediate && peer_writes) verify_writes(false);
    if (!client_) send_region(readable_);
  }

  void write_burst(bool immediate) {
    fill_pattern(outgoing_.bytes().first(size_), get_seed(write_seed, client_));
    finish_request();
    for (int count = 1; count <= settings_.burst; ++count, watchdog::step()) {
      const bool last = count == settings_.burst;
      if (!last && count % settings_.signal_every != 0) {
        endpoint_.write(outgoing_.local(0, size_), get_remote_segment(size_), 0,
                        DAT_COMPLETION_SUPPRESS_FLAG);
        continue;
      }
      const auto value = last && immediate ? std::optional{immediate_value} : std::nullopt;
      endpoint_.write(outgoing_.local(0, size_), get_remote_segment(size_),
                      begin_request("an RDMA write", size_), DAT_COMPLETION_DEFAULT_FLAG, value);
      finish_request(value ? int{DAT_IB_DTO_EVENT} : int{DAT_DTO_COMPLETION_EVENT});
    }
  }

  void verify_writes(bool immediate) {
    std::string text = get_peer_name() + " RDMA write data...";
    if (immediate) text += std::format("rdma writes completed == {}", settings_.burst);
    Payload ofa = overlay_text(Payload(size_, 'b'), text);
    if (immediate) ofa.back() = static_cast<std::uint8_t>(settings_.burst - 1);
    verify_payload("the RDMA writes", get_seed(write_seed, !client_), ofa, ofa_placeholder);
  }

  /// The payload is this tool's pattern or OFA's image, and always from the same tool. OFA's dtest
  /// puts `late_text` over its buffer while that may still be in use, so either byte is right
  /// there.
  void verify_payload(const char* description, std::uint64_t own_seed, Payload ofa,
                      const std::string& late_text) {
    const Bytes actual = get_received_bytes();
    for (std::size_t i = 0; i < std::min(size_, late_text.size() + 1); ++i) {
      if (actual[i] == static_cast<std::uint8_t>(late_text[i])) ofa[i] = actual[i];
    }
    const Payload own = make_pattern(size_, own_seed);
    const auto matches = [&](const Payload& payload) {
      return std::transform_reduce(payload.begin(), payload.end(), actual.begin(), std::size_t{0},
                                   std::plus{}, std::equal_to{});
    };
    if (!peer_is_ofa_) peer_is_ofa_ = matches(ofa) > matches(own);
    verify_bytes(actual, *peer_is_ofa_ ? ofa : own, description);
  }

  void read_and_send() {
    if (adapter().get_named_attribute("DAT_IB_RDMA_READ") != "TRUE") {
      std::println("RDMA reads and sends: skipped, since the provider has no DAT_IB_RDMA_READ");
      return;
    }
    run_timed("RDMA reads", [&] { run_read_phase(); });
    endpoint_.receive(incoming_.local(0, size_), 0);
    send_region(readable_);
    receive_region();
    run_timed("Send ping-pong", [&] { run_send_phase(); });
  }

  void run_read_phase() {
    // OFA's dtest offers the buffer that this side has written to.
    const Payload ofa = settings_.one_way && !client_
                            ? overlay_text(Payload(size_, 'a'), ofa_placeholder)
                            : make_pattern(size_, get_seed(write_seed, client_));
    watchdog::begin("reading", reads);
    for (int i = 0; i < reads; ++i, watchdog::step()) {
      std::ranges::fill(get_received_bytes(), 0xEE);
      endpoint_.read(incoming_.local(0, size_), get_remote_segment(size_),
                     begin_request("an RDMA read", size_));
      finish_request();
      verify_payload("an RDMA read", get_seed(read_seed, !client_), ofa,
                     get_peer_name() + " RDMA read data...");
    }
  }

  void run_send_phase() {
    watchdog::begin("sending", round_trip_count);
    const auto send = [&](int round_index) {
      const std::uint64_t id = begin_request("a send", size_);
      fill_pattern(outgoing_.bytes().first(size_),
                   get_seed(first_message_seed + round_index, client_));
      endpoint_.send(outgoing_.local(0, size_), id);
    };
    for (int round_index = 0; round_index < round_trip_count; ++round_index, watchdog::step()) {
      if (client_) send(round_index);
      receives_.expect_transfer("a receive", round_index, size_);
      verify_message(round_index);
      std::ranges::fill(get_received_bytes(), 0xEE);
      if (round_index + 1 < round_trip_count)
        endpoint_.receive(incoming_.local(0, size_), round_index + 1);
      if (!client_) send(round_index);
    }
  }

  void verify_message(int round_index) const {
    if (peer_is_ofa_ != true) {
      return verify_pattern(get_received_bytes(),
                            get_seed(first_message_seed + round_index, !client_), "a message");
    }
    // OFA's dtest sets the first byte only. Its first message contains what it read from this side.
    Payload ofa = make_pattern(round_index == 0 ? size_ : 1, get_seed(read_seed, client_));
    ofa.front() = client_ ? 0xAA : 0x55;
    verify_bytes(get_received_bytes().first(ofa.size()), ofa, "a message");
  }

  void run_all_sizes() {
    std::ranges::fill(outgoing_.bytes().first(size_), 'b');
    if (!settings_.all_sizes) return run_write_ping_pong(size_);
    const std::size_t step = settings_.increment;
    const std::size_t end = step != 0 ? size_ : std::bit_ceil(size_);
    for (std::size_t length = std::max<std::size_t>(step, 1); length <= end;
         length += step != 0 ? step : length) {
      if (length > 4) run_write_ping_pong(length - 1);
      run_write_ping_pong(length);
      if (length > 1 && length < size_) run_write_ping_pong(length + 1);
    }
  }

  /// The last byte counts the writes, and the target polls it without making any DAT call.
  void run_write_ping_pong(std::size_t length) {
    watchdog::begin(std::format("writing {} bytes in ping-pong", length), settings_.burst);
    const Bytes out = outgoing_.bytes().first(length);
    const Bytes in = incoming_.bytes().first(length);
    const auto start = std::chrono::steady_clock::now();
    for (int count = 1; count <= settings_.burst; ++count, watchdog::step()) {
      const auto mark = static_cast<std::uint8_t>(count);
      const auto wait_for_peer = [&] {
        while (std::atomic_ref{in.back()}.load(std::memory_order_acquire) != mark) {
          std::this_thread::yield();
        }
      };
      // Without -D both sides write the same bytes every time, and the last copy is checked.
      const auto verify = [&] {
        const std::size_t defined = settings_.echo ? length : std::min(length, size_);
        if (settings_.echo || count == settings_.burst) {
          verify_bytes(in.first(defined), out.first(defined), "an RDMA write");
        }
      };

      const std::uint64_t id = begin_request("an RDMA write", length);
      if (!client_) wait_for_peer();
      if (settings_.echo) prepare_echo(count, in.first(length - 1), out.first(length - 1));
      out.back() = mark;
      if (!client_) verify();
      endpoint_.write(outgoing_.local(0, length), get_remote_segment(length), id);
      if (client_) {
        wait_for_peer();
        verify();
      }
    }
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    std::println("{} x {} bytes: {:.2f} us one way", settings_.burst, length,
                 elapsed.count() / settings_.burst / 2);
  }

  /// Four writes in five are one known byte repeated. The client generates the fifth.
  void prepare_echo(int count, ConstBytes in, Bytes out) const {
    constexpr std::array<std::uint8_t, 4> fills{0x00, 0xFF, 0x55, 0xAA};
    const std::size_t fill_index = (count - 1) % (fills.size() + 1);
    if (fill_index < fills.size()) {
      std::ranges::fill(out, fills.at(fill_index));
    } else if (!client_) {
      std::ranges::copy(in, out.begin());
    } else {
      fill_pattern(out, count);
      // A leftover 1 would be mistaken for the first write counter of a smaller size.
      std::ranges::replace(out, 1, 2);
    }
  }

  const Settings& settings_;
  AddressExchange& exchange_;
  bool client_;
  std::size_t size_;
  Buffer messages_;
  Buffer outgoing_;
  Buffer incoming_;
  Buffer readable_;
  Handle cno_;
  EventQueue requests_;
  EventQueue receives_;
  EventQueue cr_evd_;
  EventQueue connections_;
  Endpoint endpoint_;

  DAT_RMR_TRIPLET remote_{};
  std::size_t regions_sent_ = 0;
  std::size_t receives_used_ = 0;
  std::uint64_t request_id_ = 0;
  struct {
    const char* description = nullptr;
    std::size_t length = 0;
  } pending_;
  std::optional<bool> peer_is_ofa_;
};

void run(Settings& settings) {
  settings.apply_defaults();
  const auto run_stage = [&](const char* name, const std::function<void()>& work) {
    settings.times ? run_timed(name, work) : work();
  };
  std::optional<AddressExchange> exchange;
  std::optional<Session> session;
  run_stage("Opening", [&] { exchange.emplace(settings.common); });
  run_stage("Registering and creating", [&] { session.emplace(settings, *exchange); });
  session->run();
  run_stage("Freeing", [&] { session.reset(); });
  run_stage("Closing", [&] { exchange.reset(); });
  check_teardown();
  std::println("DAPL Test Complete. PASSED");
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  CommandLine line{
      "[-h HOST | -q QPN -l LID] [OPTION]...\n"
      "Checks RDMA writes, reads and sends. Give the server and the client the same options."};
  settings.declare_flags(line);
  return line.run(argc, argv, [&] { run(settings); });
}
