// A mock of one rank of a job, for the tests of dapple-top. One process listens and receives.
// The others connect to it and send to it, until they are killed or have sent --messages.
#include <arpa/inet.h>

#include <list>
#include <print>
#include <thread>

#include "tools/support/command_line.h"
#include "tools/support/objects.h"

namespace dapple::tool {
namespace {

using namespace std::chrono_literals;

constexpr int depth = 8;

struct StreamerSettings {
  std::string host;
  unsigned qualifier = 4000;
  unsigned senders = 1;
  unsigned messages = 0;
  unsigned receiver_pause_ms = 0;
  unsigned message_size = 8192;
  bool polls = false;
  bool no_receives = false;
  bool computes = false;
};

class Streamer {
 public:
  explicit Streamer(const StreamerSettings& settings)
      : message_size_{settings.message_size},
        wait_mode_{settings.polls ? WaitMode::poll : WaitMode::evd} {}

  void receive(const StreamerSettings& settings) {
    const EventQueue arrivals{adapter_, 8, DAT_EVD_CR_FLAG};
    const Listener listener{adapter_, arrivals, settings.qualifier};
    std::println("listening");
    for (unsigned i = 0; i < settings.senders; ++i) {
      const ConnectionRequest request{arrivals.expect(get_request_event_number(false)), false};
      const Endpoint& endpoint = add_endpoint();
      for (int j = 0; j < depth && !settings.no_receives; ++j) endpoint.receive(buffer_.local(), 0);
      endpoint.accept(request);
    }
    std::println("connected");
    while (settings.computes) std::this_thread::sleep_for(1h);
    const unsigned message_count = settings.messages * settings.senders;
    for (unsigned count = 0; message_count == 0 || count < message_count;) {
      if (count % (depth * settings.senders) == 0) {
        std::this_thread::sleep_for(settings.receiver_pause_ms * 1ms);
      }
      DAT_EVENT event{};
      completions_.wait(event);
      const auto& done = event.event_data.dto_completion_event_data;
      DAT_LMR_TRIPLET segment = buffer_.local();
      if (done.status != DAT_DTO_SUCCESS) continue;
      ++count;
      check(dat_ep_post_recv(done.ep_handle, 1, &segment, make_cookie(0),
                             DAT_COMPLETION_DEFAULT_FLAG),
            "dat_ep_post_recv");
    }
    // Each connection has two events. A sender needs this process until it has disconnected.
    DAT_EVENT event{};
    for (unsigned i = 0; i < 2 * settings.senders; ++i) connections_.wait(event);
    std::exit(EXIT_SUCCESS);
  }

  void send(const StreamerSettings& settings) {
    sockaddr_in host{AF_INET, 0, {inet_addr(settings.host.c_str())}, {}};
    const Endpoint& endpoint = add_endpoint();
    endpoint.connect(Address{reinterpret_cast<sockaddr*>(&host)}, settings.qualifier);
    connections_.expect(get_established_event_number(false));
    std::println("connected");
    for (unsigned sent = 0; settings.messages == 0 || sent < settings.messages; sent += depth) {
      for (int i = 0; i < depth; ++i) endpoint.send(buffer_.local(), 0);
      for (int i = 0; i < depth; ++i) completions_.expect_transfer("a send", 0, message_size_);
      // The pause leaves the processor to other tests.
      std::this_thread::sleep_for(10ms);
    }
    endpoint.disconnect();
    connections_.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
    // Like Open MPI, this ends without closing its IA.
    std::exit(EXIT_SUCCESS);
  }

 private:
  const Endpoint& add_endpoint() {
    return endpoints_.emplace_back(
        adapter_, completions_, completions_, connections_,
        EndpointConfig{.receives = depth, .requests = depth, .message_size = message_size_});
  }

  unsigned message_size_;
  WaitMode wait_mode_;
  Adapter adapter_{"dapple"};
  Buffer buffer_{adapter_, message_size_};
  EventQueue completions_{adapter_, 64, DAT_EVD_DTO_FLAG, wait_mode_};
  EventQueue connections_{adapter_, 64, DAT_EVD_CONNECTION_FLAG};
  std::list<Endpoint> endpoints_;
};

}  // namespace
}  // namespace dapple::tool

int main(int argc, char** argv) {
  using namespace dapple::tool;
  StreamerSettings settings;
  CommandLine line{"[--host IP] [OPTION]..."};
  line.add_text("host", "IP", settings.host, "send to the listener there; without this, listen");
  line.add_number("qualifier", settings.qualifier, 1, 65535, "the listener's qualifier (4000)");
  line.add_number("senders", settings.senders, 1, 64, "how many senders the listener accepts (1)");
  line.add_number("messages", settings.messages, 0, 1000,
                  "exit after so many per sender; 0 is never (0)");
  line.add_number("size", settings.message_size, 1, 1 << 24, "bytes per message (8192)");
  line.add_number("receiver-pause", settings.receiver_pause_ms, 0, 10'000,
                  "milliseconds that the listener sleeps in each step (0)");
  line.add_flag("poll", settings.polls, "poll for completions, and do not block");
  line.add_flag("no-receives", settings.no_receives, "the listener posts no receives");
  line.add_flag("computes", settings.computes,
                "the listener makes no DAT call once it is connected");
  return line.run(argc, argv, [&] {
    Streamer streamer{settings};
    settings.host.empty() ? streamer.receive(settings) : streamer.send(settings);
  });
}
