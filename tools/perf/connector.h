// Makes and ends connections between client and server, many at a time.
#pragma once

#include <deque>

#include "tools/perf/benchmark.h"

namespace dapple::perf {

/// Both sides make the same calls, in the same order.
class Connector {
 public:
  Connector(const BenchmarkContext& context, const BenchmarkConfig& config,
            int max_connection_count);

  [[nodiscard]] tool::Endpoint make_endpoint(const tool::EventQueue& receives,
                                             const tool::EventQueue& requests,
                                             const tool::EndpointConfig& endpoint_config) const {
    return {context_.adapter, receives, requests, connections_, endpoint_config};
  }

  /// Returns the event that reports the connection.
  DAT_EVENT connect(const tool::Endpoint& endpoint, bool datagram) const;
  void disconnect(const tool::Endpoint& endpoint) const;

  /// Creates and connects endpoints that carry no data, a window of them at a time.
  void add_idle_connections(std::uint64_t count, const tool::EventQueue& transfers);
  void close_idle_connections();

 private:
  void start(const tool::Endpoint& endpoint, bool datagram) const;

  BenchmarkContext context_;
  std::uint64_t window_;
  tool::EventQueue requests_;
  tool::EventQueue connections_;
  std::optional<tool::Listener> listener_;
  struct {
    tool::Address address;
    DAT_CONN_QUAL qualifier = 0;
  } server_;
  std::deque<tool::Endpoint> idle_;
};

}  // namespace dapple::perf
