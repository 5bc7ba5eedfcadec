// The socket that synchronises client and server. It is idle during a measurement.
#pragma once

#include <sys/socket.h>

#include <exception>
#include <tuple>
#include <type_traits>

#include "tools/perf/benchmark_config.h"
#include "tools/support/socket.h"
#include "tools/support/watchdog.h"

namespace dapple::perf {

class Control {
 public:
  /// Fails unless the peer is this version of the program on the same architecture, which is
  /// what allows structs to be sent without serialisation.
  Control(tool::Socket socket, bool is_client) : socket_{std::move(socket)}, is_client_{is_client} {
    tool::watchdog::watch_peer(socket_.get_fd());
    struct Hello {
      std::array<char, 28> program{"dapple-perf " PACKAGE_VERSION};
      std::uint32_t config_size = sizeof(BenchmarkConfig);
      std::uint32_t pointer_size = sizeof(void*);
      bool operator==(const Hello&) const = default;
    };
    if (exchange(Hello{}) != Hello{}) {
      tool::fail("the peer is not dapple-perf {} on the same architecture", PACKAGE_VERSION);
    }
  }

  /// A failure on this side must end the peer's wait, although the watchdog keeps the socket open.
  ~Control() {
    if (std::uncaught_exceptions() != 0) shutdown(socket_.get_fd(), SHUT_RDWR);
  }

  [[nodiscard]] bool is_client() const { return is_client_; }

  template <typename Value>
  void send(const Value& value) const {
    static_assert(std::is_trivially_copyable_v<Value>);
    socket_.write({reinterpret_cast<const char*>(&value), sizeof value});
  }

  template <typename Value>
  [[nodiscard]] Value receive() const {
    Value value{};
    socket_.read({reinterpret_cast<char*>(&value), sizeof value});
    return value;
  }

  template <typename Value>
  [[nodiscard]] Value exchange(const Value& local_value) const {
    send(local_value);
    return receive<Value>();
  }

  void barrier() const { std::ignore = exchange('.'); }

 private:
  tool::Socket socket_;
  bool is_client_;
};

}  // namespace dapple::perf
