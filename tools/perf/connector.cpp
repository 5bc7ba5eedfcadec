#include "tools/perf/connector.h"

namespace dapple::perf {
namespace {

tool::WaitMode get_connection_wait_mode(const BenchmarkConfig& config) {
  const bool polls = config.test == Test::connect && config.wait_mode == tool::WaitMode::poll;
  return polls ? tool::WaitMode::poll : tool::WaitMode::evd;
}

}  // namespace

Connector::Connector(const BenchmarkContext& context, const BenchmarkConfig& config,
                     int max_connection_count)
    : context_{context},
      window_{static_cast<std::uint64_t>(config.window)},
      requests_{context.adapter, 2 * config.window, DAT_EVD_CR_FLAG,
                get_connection_wait_mode(config)},
      connections_{context.adapter, 2 * max_connection_count, DAT_EVD_CONNECTION_FLAG,
                   get_connection_wait_mode(config)} {
  if (context.control.is_client()) {
    server_ = context.control.receive<decltype(server_)>();
  } else {
    server_ = {context.adapter.address(),
               listener_.emplace(context.adapter, requests_, 0).qualifier};
    context.control.send(server_);
  }
}

void Connector::start(const tool::Endpoint& endpoint, bool datagram) const {
  if (context_.control.is_client()) return endpoint.connect(server_.address, server_.qualifier);
  endpoint.accept({requests_.expect(tool::get_request_event_number(datagram)), datagram});
}

DAT_EVENT Connector::connect(const tool::Endpoint& endpoint, bool datagram) const {
  start(endpoint, datagram);
  const DAT_EVENT event = connections_.expect(tool::get_established_event_number(datagram));
  context_.control.barrier();
  return event;
}

void Connector::disconnect(const tool::Endpoint& endpoint) const {
  if (context_.control.is_client()) endpoint.disconnect();
  connections_.expect(DAT_CONNECTION_EVENT_DISCONNECTED);
}

void Connector::add_idle_connections(std::uint64_t count, const tool::EventQueue& transfers) {
  // The server accepts all requests before it waits for events; the client keeps to the window.
  const std::uint64_t window = context_.control.is_client() ? window_ : count;
  for (std::uint64_t started = 0, done = 0; done < count; ++done) {
    for (; started < count && started - done < window; ++started) {
      start(idle_.emplace_back(make_endpoint(transfers, transfers, {})), false);
      tool::watchdog::step();
    }
    connections_.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
  }
}

void Connector::close_idle_connections() {
  for (const tool::Endpoint& endpoint : idle_) {
    disconnect(endpoint);
    tool::watchdog::step();
  }
  idle_.clear();
}

}  // namespace dapple::perf
