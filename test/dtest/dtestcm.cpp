// dapple-dtestcm: makes and ends many connections, in the order of OFA's dtestcm.
#include <deque>
#include <print>
#include <unordered_set>

#include "test/dtest/address_exchange.h"
#include "tools/support/watchdog.h"

namespace {

using namespace dapple::tool;

struct Settings {
  CommonSettings common;
  int connections = 1000;
  int burst = 100;
  DAT_CONN_QUAL qualifier = 45248;
  std::chrono::seconds delay{0};
  bool many_listeners = false;
  bool wait = false;
  bool datagram = false;

  void declare_flags(CommandLine& line) {
    common.declare_flags(line);
    line.add_number("connections,c", connections, 1, 1'000'000, "number of connections (1000)");
    line.add_number("burst,b", burst, 1, 1'000'000, "connections requested at a time (100)");
    line.add_number("qualifier,p", qualifier, 1, INT64_MAX, "connection qualifier (45248)");
    line.add_flag("many-listeners,m", many_listeners, "a qualifier for each request of a burst");
    line.add_flag("wait,w", wait, "wait for events instead of polling");
    line.add_flag("datagram,u", datagram, "resolve UD endpoints instead of connecting");
    line.add_number("delay,d", delay, 0, 3600, "seconds that the server waits before each accept");
  }
};

class Session {
 public:
  explicit Session(const Settings& settings)
      : settings_{settings},
        count_{settings.connections},
        burst_{std::min(settings.burst, count_)},
        exchange_{settings.common},
        transfers_{exchange_.adapter(), 1, DAT_EVD_DTO_FLAG},
        cr_evd_{exchange_.adapter(), count_, DAT_EVD_CR_FLAG, wait_mode()},
        connections_{exchange_.adapter(), 2 * count_, DAT_EVD_CONNECTION_FLAG, wait_mode()} {}

  void run() {
    run_timed("Creating endpoints", [&] { create_endpoints(); });
    exchange_.is_client() ? connect_all() : accept_all();
    std::println("ALL {} CONNECTED", count_);
    if (!settings_.datagram) run_timed("Disconnecting", [&] { disconnect_all(); });
    watchdog::begin("freeing endpoints", count_);
    for (; !endpoints_.empty(); watchdog::step()) endpoints_.pop_back();
  }

 private:
  [[nodiscard]] WaitMode wait_mode() const {
    return settings_.wait ? WaitMode::evd : WaitMode::poll;
  }

  void create_endpoints() {
    watchdog::begin("creating endpoints", count_);
    for (int i = 0; i < count_; ++i, watchdog::step()) {
      const EndpointConfig shape{.message_size = 256, .datagram = settings_.datagram};
      unconnected_.insert(
          endpoints_.emplace_back(exchange_.adapter(), transfers_, transfers_, connections_, shape)
              .get());
    }
  }

  void connect_all() {
    watchdog::begin("connecting", count_);
    const auto start = std::chrono::steady_clock::now();
    for (int first = 0; first < count_; first += burst_) {
      const int requests = std::min(burst_, count_ - first);
      for (int i = 0; i < requests; ++i) {
        endpoints_[first + i].connect(exchange_.peer(),
                                      settings_.qualifier + (settings_.many_listeners ? i : 0),
                                      make_request_data());
      }
      for (int i = 0; i < requests; ++i)
        verify_private_data(get_private_data(wait_for_next_event()), make_reply_data());
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::println("Connecting: ok, {:.0f} connections a second", count_ / elapsed.count());
  }

  void accept_all() {
    for (int i = 0; i < (settings_.many_listeners ? burst_ : 1); ++i) {
      listeners_.emplace_back(exchange_.adapter(), cr_evd_, settings_.qualifier + i);
    }
    const bool datagram = settings_.datagram;
    ConnectionRequest request = exchange_.wait_for_client(cr_evd_, datagram);
    watchdog::begin("accepting", count_);
    for (int i = 0; i < count_; ++i, watchdog::step()) {
      if (i != 0) request = {cr_evd_.expect(get_request_event_number(datagram)), datagram};
      verify_private_data(request.data, make_request_data());
      delay_accept(settings_.delay);
      endpoints_[i].accept(request, make_reply_data());
    }
    watchdog::begin("completing connections", count_);
    while (!unconnected_.empty()) wait_for_next_event();
  }

  void disconnect_all() {
    watchdog::begin("disconnecting", count_);
    may_disconnect_ = true;
    for (int i = 0; exchange_.is_client() && i < count_; ++i) endpoints_[i].disconnect();
    while (!connected_.empty()) wait_for_next_event();
  }

  /// Each endpoint is established once and then disconnected once. Events of different endpoints
  /// have no order, so a server may see a disconnect before the last establishment.
  DAT_EVENT wait_for_next_event() {
    DAT_EVENT event{};
    connections_.wait(event);
    watchdog::step();
    DAT_EP_HANDLE endpoint = event.event_data.connect_event_data.ep_handle;
    if (unconnected_.erase(endpoint) != 0) {
      require_event(event, get_established_event_number(settings_.datagram));
      connected_.insert(endpoint);
    } else if ((may_disconnect_ || !exchange_.is_client()) && connected_.erase(endpoint) != 0) {
      require_event(event, DAT_CONNECTION_EVENT_DISCONNECTED);
    } else {
      fail("got {} for an endpoint that expects none", get_event_name(event.event_number));
    }
    return event;
  }

  const Settings& settings_;
  int count_;
  int burst_;
  AddressExchange exchange_;
  EventQueue transfers_;
  EventQueue cr_evd_;
  EventQueue connections_;
  std::deque<Listener> listeners_;
  std::deque<Endpoint> endpoints_;
  std::unordered_set<DAT_EP_HANDLE> unconnected_;
  std::unordered_set<DAT_EP_HANDLE> connected_;
  bool may_disconnect_ = false;
};

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  CommandLine line{
      "[-h HOST | -q QPN -l LID] [OPTION]...\n"
      "Checks connection management. Give the server and the client the same options."};
  settings.declare_flags(line);
  return line.run(argc, argv, [&] {
    Session{settings}.run();
    check_teardown();
    std::println("DAPL Connection Test Complete. PASSED");
  });
}
