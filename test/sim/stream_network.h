// A model of TCP in memory, for the simulation and for unit tests.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "link/link.h"
#include "runtime/scheduler.h"

namespace dapple::sim {

/// Connects the byte streams of all hosts. It must outlive them.
class StreamNetwork {
 public:
  enum class Fault {
    none,
    reset,       ///< Both ends see the connection fail, each after its own delay.
    black_hole,  ///< Nothing arrives any more, not even a reset.
  };

  /// The host of one end. `wake` makes it poll its scheduler.
  struct Host {
    Scheduler& scheduler;
    std::function<void()> wake;
  };

  /// Runs an action after the network's latency and a further duration.
  std::function<void(Duration, std::function<void()>)> delay = [](Duration, const auto& action) {
    action();
  };
  /// Is drawn for each attempt to connect, and for each send.
  std::function<Fault()> draw_fault = [] { return Fault::none; };
  /// What one direction of a connection buffers.
  size_t buffer_size = 256 << 10;
  uint64_t sent_byte_count = 0;

  struct Rail {
    /// No connection can be made, and one that sends meanwhile becomes a black hole.
    bool is_down = false;
    uint32_t bytes_per_us = 0;  ///< For each direction of a connection; 0 for no limit.
    Duration extra_delay{};
    uint64_t sent_byte_count = 0;
  };
  std::array<Rail, max_rail_count> rails{};

  std::unique_ptr<PendingStream> accept(Host host, const StreamToken& token, OnStream on_stream,
                                        uint8_t rail_index = 0) {
    auto attempt = std::make_unique<Attempt>(std::move(host), std::move(on_stream));
    listeners_[{rail_index, token}] = attempt->self;
    return attempt;
  }

  std::unique_ptr<PendingStream> connect(Host host, const StreamToken& token, OnStream on_stream,
                                         uint8_t rail_index = 0) {
    auto attempt = std::make_unique<Attempt>(std::move(host), std::move(on_stream));
    delay({}, [this, token, rail_index, client = std::weak_ptr{attempt->self}] {
      const auto entry = listeners_.extract({rail_index, token});
      const auto server = entry ? entry.mapped().lock() : nullptr;
      if (!server || rails[rail_index].is_down || draw_fault() != Fault::none) return;
      const auto connection = std::make_shared<Connection>(rails[rail_index]);
      (*server)->finish(std::make_unique<Stream>(*this, (*server)->host, connection, 0));
      delay({}, [this, client, connection] {
        if (const auto end = client.lock()) {
          (*end)->finish(std::make_unique<Stream>(*this, (*end)->host, connection, 1));
        }
      });
    });
    return attempt;
  }

 private:
  class Stream;

  /// Each array is indexed by the receiving end.
  struct Connection {
    explicit Connection(Rail& rail) : rail{rail} {}

    Rail& rail;
    std::array<Time, 2> busy_until{};
    std::array<Stream*, 2> ends{};
    std::array<std::deque<std::byte>, 2> buffers;
    std::array<size_t, 2> arrived_sizes{};
    std::array<bool, 2> is_reset{};
    Time black_hole_time = never;
  };

  class Stream final : public ByteStream {
   public:
    Stream(StreamNetwork& network, Host host, std::shared_ptr<Connection> connection, int side)
        : network_{network},
          host_{std::move(host)},
          connection_{std::move(connection)},
          side_{side} {
      connection_->ends[side_] = this;
    }
    Stream(const Stream&) = delete;
    Stream& operator=(const Stream&) = delete;
    ~Stream() override {
      connection_->ends[side_] = nullptr;
      reset_end(1 - side_);
    }

    std::optional<size_t> send(std::span<const iovec> buffers) override {
      if (connection_->is_reset[side_]) return std::nullopt;
      const Fault fault = network_.draw_fault();
      if (fault == Fault::reset) {
        reset_end(0);
        reset_end(1);
      } else if (fault == Fault::black_hole || connection_->rail.is_down) {
        connection_->black_hole_time =
            std::min(connection_->black_hole_time, host_.scheduler.now());
      }
      size_t total_size = 0;
      std::deque<std::byte>& queue = connection_->buffers[1 - side_];
      for (const iovec& buffer : buffers) {
        const size_t size = std::min(buffer.iov_len, get_free_space());
        const auto* bytes = static_cast<const std::byte*>(buffer.iov_base);
        queue.insert(queue.end(), bytes, bytes + size);
        total_size += size;
      }
      network_.sent_byte_count += total_size;
      Rail& rail = connection_->rail;
      rail.sent_byte_count += total_size;
      const Time now = host_.scheduler.now();
      Time& busy_until = connection_->busy_until[1 - side_];
      busy_until = std::max(busy_until, now);
      // Several parts, so that the receiver gets every kind of partial read.
      const size_t part_size = rail.bytes_per_us != 0 ? 8192 : total_size - total_size / 3;
      for (size_t offset = 0; offset < total_size; offset += part_size) {
        const size_t size = std::min(part_size, total_size - offset);
        if (rail.bytes_per_us != 0) busy_until += size * 1000 / rail.bytes_per_us * 1ns;
        notify(
            1 - side_,
            [size](Connection& connection, int side) { connection.arrived_sizes[side] += size; },
            busy_until - now + rail.extra_delay);
      }
      return total_size;
    }

    std::optional<size_t> receive(std::span<const iovec> buffers) override {
      size_t& arrived_size = connection_->arrived_sizes[side_];
      if (arrived_size == 0)
        return connection_->is_reset[side_] ? std::nullopt : std::optional{0UZ};
      size_t total_size = 0;
      std::deque<std::byte>& queue = connection_->buffers[side_];
      for (const iovec& buffer : buffers) {
        const auto end =
            queue.begin() + static_cast<ptrdiff_t>(std::min(buffer.iov_len, arrived_size));
        const size_t size = end - queue.begin();
        std::copy(queue.begin(), end, static_cast<std::byte*>(buffer.iov_base));
        queue.erase(queue.begin(), end);
        arrived_size -= size;
        total_size += size;
      }
      notify(1 - side_, [](Connection& /*connection*/, int /*side*/) {});
      return total_size;
    }

    void set_interest(Interest interest, Handler& handler) override {
      interest_ = interest;
      handler_ = &handler;
      check_readiness();
    }

    [[nodiscard]] Stats get_stats() const override {
      const Time now = host_.scheduler.now();
      return {.ack_wait_time = now - std::min(connection_->black_hole_time, now)};
    }
    [[nodiscard]] Backlog get_backlog() const override {
      return {connection_->buffers[1 - side_].size() - connection_->arrived_sizes[1 - side_], 0};
    }

   private:
    [[nodiscard]] size_t get_free_space() const {
      return network_.buffer_size -
             std::min(network_.buffer_size, connection_->buffers[1 - side_].size());
    }

    /// Applies `change` to the end `side` after the network's latency.
    void notify(int side, auto change, Duration extra_delay = {}) {
      network_.delay(extra_delay, [connection = connection_, side, change] {
        if (connection->black_hole_time != never) return;
        change(*connection, side);
        if (Stream* end = connection->ends[side]) end->check_readiness();
      });
    }
    void reset_end(int side) {
      notify(side, [](Connection& connection, int end) { connection.is_reset[end] = true; });
    }

    void check_readiness() {
      const bool is_reset = connection_->is_reset[side_];
      if ((interest_.receive && (is_reset || connection_->arrived_sizes[side_] != 0)) ||
          (interest_.send && (is_reset || get_free_space() != 0))) {
        host_.scheduler.defer_to_next_poll(ready_task_);
        host_.wake();
      }
    }
    void on_ready() { handler_->on_stream_ready(); }

    StreamNetwork& network_;
    Host host_;
    std::shared_ptr<Connection> connection_;
    int side_;
    Interest interest_;
    Handler* handler_ = nullptr;
    Task ready_task_{Callback::to<&Stream::on_ready>(this)};
  };

  struct Attempt final : PendingStream {
    Attempt(Host owner, OnStream callback)
        : host{std::move(owner)}, on_stream{std::move(callback)} {
      host.scheduler.schedule_timer(timer, host.scheduler.now() + 3s);
    }
    void finish(std::unique_ptr<ByteStream> result) {
      if (!timer.is_linked()) return;
      stream = std::move(result);
      host.scheduler.schedule_timer(timer, host.scheduler.now());
      host.wake();
    }
    void on_timer() { std::exchange(on_stream, {})(std::move(stream)); }

    Host host;
    OnStream on_stream;
    std::unique_ptr<ByteStream> stream;
    Timer timer{Callback::to<&Attempt::on_timer>(this)};
    /// The network's weak pointers to this expire with the attempt.
    std::shared_ptr<Attempt*> self = std::make_shared<Attempt*>(this);
  };

  std::map<std::pair<uint8_t, StreamToken>, std::weak_ptr<Attempt*>> listeners_;
};

}  // namespace dapple::sim
