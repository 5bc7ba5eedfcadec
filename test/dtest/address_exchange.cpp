#include "test/dtest/address_exchange.h"

#include <endian.h>

#include <cstring>
#include <numeric>
#include <print>
#include <thread>

#include "tools/support/watchdog.h"

namespace dapple::tool {
namespace {

bool is_client_side(const CommonSettings& common) {
  if ((common.qpn == 0) != (common.lid == 0)) fail<UsageError>("-q QPN and -l LID go together");
  if (common.qpn != 0 && !common.host.empty()) fail<UsageError>("give either -h or -q and -l");
  const bool is_client = common.qpn != 0 || !common.host.empty();
  if (is_client && common.server) fail<UsageError>("a server (-s) takes no address");
  return is_client;
}

std::vector<std::uint8_t> make_ascending_bytes(std::uint8_t first) {
  std::vector<std::uint8_t> bytes(48);
  std::iota(bytes.begin(), bytes.end(), first);
  return bytes;
}

DAT_RMR_TRIPLET swap_bytes(const DAT_RMR_TRIPLET& region) {
  return {htobe64(region.virtual_address), htobe32(region.segment_length),
          htobe32(region.rmr_context)};
}

}  // namespace

void CommonSettings::declare_flags(CommandLine& line, bool* has_q_without_value) {
  line.add_flag("server,s", server, "be the server (the default)");
  line.add_text("host,h", "HOST", host, "be the client, and get the server's address from HOST");
  const auto set_qpn = [this, has_q_without_value](const std::string& text) {
    if (has_q_without_value != nullptr && text.empty()) {
      *has_q_without_value = true;
    } else {
      qpn = static_cast<std::uint32_t>(parse_number(text, "--qpn", 1, UINT32_MAX));
    }
  };
  line.add_value("qpn,q", "N", set_qpn,
                 has_q_without_value != nullptr
                     ? "with -l, connect to this QPN without TCP; alone, describe the provider"
                     : "with -l, be the client and connect to this QPN without TCP",
                 has_q_without_value != nullptr);
  line.add_number("lid,l", lid, 1, UINT16_MAX, "the LID that goes with -q");
  line.add_text("provider,P", "NAME", provider, "dat.conf entry (dapple; with -h, the server's)");
  line.add_number("exchange-port", exchange_port, 1, UINT16_MAX,
                  "TCP port for the address (15828)");
  line.add_number("timeout", timeout, 0, 86400,
                  "fail after N seconds without progress; 0 waits for ever (120)");
  line.add_flag("verbose,v", verbose, "also print the provider's attributes");
}

std::string CommonSettings::get_provider_name() const {
  return provider.empty() ? "dapple" : provider;
}

AddressExchange::AddressExchange(const CommonSettings& common, bool mutual)
    : common_{common},
      is_client_{is_client_side(common)},
      mutual_{mutual},
      adapter_{find_provider()} {
  std::println("Running as {} on {}", is_client_ ? "client" : "server", adapter_.provider());
  if (common.verbose) print_attributes(adapter_.named_attributes());
  std::println("Local address  {}", adapter_.address().to_string());
  if (!is_client_) return;
  if (common.qpn != 0) peer_ = {Address{common.qpn, common.lid}, {}};
  if (socket_ && mutual) send_peer_info();
  std::println("Remote address {}", peer().to_string());
  watchdog::begin("connecting");
}

std::string AddressExchange::find_provider() {
  watchdog::start(common_.timeout);
  if (!common_.host.empty()) {
    watchdog::begin("requesting the server's address");
    socket_ = Socket::connect(common_.host, common_.exchange_port);
    watchdog::watch_peer(socket_->get_fd());
    receive_peer_info();
  }
  watchdog::begin("opening the provider");
  return peer_ && common_.provider.empty() ? peer_->provider : common_.get_provider_name();
}

void AddressExchange::send_peer_info() {
  socket_->write(PeerInfo{adapter_.address(), adapter_.provider()}.encode());
}

void AddressExchange::receive_peer_info() {
  PeerInfo::Wire wire{};
  socket_->read(wire);
  peer_ = PeerInfo::decode(wire);
}

ConnectionRequest AddressExchange::wait_for_client(const EventQueue& requests, bool datagram) {
  watchdog::begin("waiting for a client");
  DAT_EVENT event{};
  bool has_request = false;
  {
    const Socket listener = Socket::listen(common_.exchange_port);
    std::println("Waiting for a client on TCP port {}, or by QPN and LID", common_.exchange_port);
    while (!socket_ && !(has_request = requests.try_dequeue(event))) {
      socket_ = listener.accept(std::chrono::milliseconds{20});
    }
  }
  watchdog::begin("connecting");
  if (!has_request) {
    watchdog::watch_peer(socket_->get_fd());
    send_peer_info();
    if (mutual_) receive_peer_info();
    requests.wait(event);
  }
  ConnectionRequest request{event, datagram};
  if (!peer_) peer_ = {request.from, {}};
  std::println("Remote address {}", peer().to_string());
  return request;
}

void print_attributes(std::span<const DAT_NAMED_ATTR> attributes) {
  for (const auto& [name, value] : attributes) std::println("  {} = {}", name, value);
}

void delay_accept(std::chrono::seconds delay) {
  for (auto remaining_seconds = delay.count(); remaining_seconds > 0; --remaining_seconds) {
    std::this_thread::sleep_for(std::chrono::seconds{1});
    watchdog::step();
  }
}

std::vector<std::uint8_t> make_request_data() { return make_ascending_bytes(1); }
std::vector<std::uint8_t> make_reply_data() { return make_ascending_bytes(2); }

void verify_private_data(ConstBytes actual, ConstBytes expected) {
  verify_bytes(actual.first(std::min(actual.size(), expected.size())), expected, "private data");
}

void encode_region(const DAT_RMR_TRIPLET& region, Bytes message) {
  const DAT_RMR_TRIPLET wire = swap_bytes(region);
  std::memcpy(message.data(), &wire, sizeof wire);
}

DAT_RMR_TRIPLET decode_region(ConstBytes message) {
  DAT_RMR_TRIPLET wire{};
  std::memcpy(&wire, message.data(), sizeof wire);
  return swap_bytes(wire);
}

void run_timed(const char* name, const std::function<void()>& phase) {
  const auto start = std::chrono::steady_clock::now();
  phase();
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - start;
  std::println("{}: ok, {:.3f} ms", name, elapsed.count());
}

}  // namespace dapple::tool
