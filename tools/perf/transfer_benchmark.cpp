// The loops that measure latency, message rate and bandwidth.
#include <atomic>
#include <cstring>

#include "tools/perf/connector.h"
#include "tools/perf/slots.h"

namespace dapple::perf {
namespace {

using Timestamps = std::span<Clock::time_point>;

/// A signal is an empty message: the end of a one-sided round, or credit for datagrams.
enum Cookie : std::uint64_t { request_cookie, receive_cookie, signal_cookie };
constexpr auto with_completion = DAT_COMPLETION_DEFAULT_FLAG;
constexpr int signals_in_flight = 4;

/// A connection with its buffers and queues: all that does not depend on the operation.
class Connection : public Benchmark {
 public:
  Connection(const BenchmarkContext& context, const BenchmarkConfig& config)
      : control_{context.control},
        config_{config},
        outgoing_{context.adapter, config, 0},
        incoming_{context.adapter, config, config.is_datagram() ? tool::grh_size : 0},
        cno_{config.wait_mode == tool::WaitMode::cno ? context.adapter.make_cno() : nullptr},
        requests_{make_queue(context)},
        separate_receive_evd_{config.is_ping_pong() ? std::optional{make_queue(context)}
                                                    : std::nullopt},
        receives_{separate_receive_evd_ ? *separate_receive_evd_ : requests_},
        srq_{config.srq ? context.adapter.make_srq(config.get_receive_depth(), config.segments)
                        : nullptr},
        connector_{context, config, config.idle_connection_count + 1},
        endpoint_{connector_.make_endpoint(receives_, requests_, make_endpoint_config())} {
    peer_ = tool::get_extension_data(connector_.connect(endpoint_, config.is_datagram())).remote_ah;
    connector_.add_idle_connections(config.idle_connection_count, receives_);

    // Reads and atomics take from the peer's outgoing slots; all else lands in its incoming ones.
    remote_ = control_.exchange((is_fetch(config.operation) ? outgoing_ : incoming_).remote());
    for (std::uint64_t slot = 0; !is_atomic(config.operation) && slot < outgoing_.count(); ++slot) {
      tool::fill_pattern(outgoing_.payload(slot), slot);
    }
    for (int i = 0; i < config.get_receive_depth(); ++i) post_receive();
  }

  void finish() override {
    control_.barrier();
    connector_.close_idle_connections();
    control_.barrier();
    if (!config_.is_datagram()) connector_.disconnect(endpoint_);
  }

 protected:
  void post_receive() {
    DAT_LMR_TRIPLET* segments = incoming_.segments(receives_posted_++);
    const DAT_COUNT count = incoming_.segment_count();
    tool::check(
        srq_ ? dat_srq_post_recv(srq_.get(), count, segments, tool::make_cookie(receive_cookie))
             : dat_ep_post_recv(endpoint_.get(), count, segments, tool::make_cookie(receive_cookie),
                                with_completion),
        "posting a receive");
  }

  const Control& control_;
  const BenchmarkConfig config_;
  Slots outgoing_;
  Slots incoming_;
  tool::Handle cno_;
  tool::EventQueue requests_;
  // A stream waits for both kinds of completion at once, so it has one queue for them.
  std::optional<tool::EventQueue> separate_receive_evd_;
  const tool::EventQueue& receives_;
  tool::Handle srq_;
  Connector connector_;
  tool::Endpoint endpoint_;
  DAT_RMR_TRIPLET remote_{};
  DAT_IB_ADDR_HANDLE peer_{};

 private:
  [[nodiscard]] tool::EventQueue make_queue(const BenchmarkContext& context) const {
    return {context.adapter,
            2 * (config_.get_max_in_flight() + config_.get_receive_depth() + signals_in_flight),
            DAT_EVD_DTO_FLAG, config_.wait_mode, cno_.get()};
  }

  [[nodiscard]] tool::EndpointConfig make_endpoint_config() const {
    return {.receives = config_.get_receive_depth(),
            .requests = config_.get_max_in_flight() + signals_in_flight,
            .segments = config_.segments,
            .reads = config_.get_max_in_flight(),
            .message_size = config_.size,
            .datagram = config_.is_datagram(),
            .srq = srq_.get()};
  }

  std::uint64_t receives_posted_ = 0;
};

/// The operation is a template parameter, so that the loops do not branch on it.
/// Messages are numbered across rounds; a message's number is the seed of its pattern.
template <Operation operation>
class Transfer final : public Connection {
 public:
  using Connection::Connection;

  void run(std::uint64_t count, Timestamps timestamps) override {
    const bool client = control_.is_client();
    if (config_.is_ping_pong()) return run_ping_pong(count, timestamps);
    if (!client && config_.passive) {
      arrived_ += count;
    } else if (!client && config_.compute_us != 0) {
      compute_until_signal();
      arrived_ += count;
    } else if (client && config_.test == Test::latency) {
      run_round_trips(count, timestamps);
    } else if constexpr (operation == Operation::datagram) {
      stream_datagrams(count);
    } else {
      run_stream(client || config_.is_bidirectional ? count : 0,
                 !client || config_.is_bidirectional ? count : 0);
    }
  }

  /// A streamed write raises no event, so the target checks what is left: the last in each slot.
  void finish_round() override {
    if (operation != Operation::write || !config_.check || config_.is_ping_pong()) return;
    for (auto message = arrived_ - std::min(arrived_, incoming_.count()); message < arrived_;
         ++message) {
      tool::verify_pattern(incoming_.payload(message), message, "an RDMA write");
    }
  }

 private:
  void run_ping_pong(std::uint64_t count, Timestamps timestamps) {
    const bool client = control_.is_client();
    for (std::uint64_t i = 0; i < count; ++i) {
      if (!client) wait_for_message();
      post<true>();
      // The rest happens while the message is on its way.
      if (!timestamps.empty()) timestamps[i] = Clock::now();
      if (operation != Operation::write && (i != 0 || !client)) post_receive();
      if (posted_ - completed_ == 2) wait_for_completion();
      if (client) wait_for_message();
      tool::watchdog::step();
    }
    if (operation != Operation::write && client) post_receive();
    while (completed_ < posted_) wait_for_completion();
  }

  void run_round_trips(std::uint64_t count, Timestamps timestamps) {
    for (std::uint64_t i = 0; i < count; ++i) {
      post();
      if (!timestamps.empty()) timestamps[i] = Clock::now();
      wait_for_completion();
      tool::watchdog::step();
    }
    if (config_.passive) return;
    endpoint_.send({}, signal_cookie);
    requests_.expect_transfer("the last send", signal_cookie, 0);
  }

  /// As a program that calls MPI_Test now and then.
  void compute_until_signal() {
    DAT_EVENT event;
    while (!receives_.try_dequeue(event)) {
      const auto end = Clock::now() + std::chrono::microseconds{config_.compute_us};
      while (Clock::now() < end) {
      }
    }
    tool::get_completion(event, "the end of a round");
    post_receive();
  }

  /// Fills the window, waits for one completion, takes those that came with it unless the window
  /// slides, and repeats.
  void run_stream(std::uint64_t post_count, std::uint64_t arrival_count) {
    constexpr bool one_sided = is_one_sided(operation);
    const std::uint64_t last = posted_ + post_count;
    const std::uint64_t window = config_.window;
    const bool sliding = config_.sliding;
    bool must_signal = one_sided && post_count != 0 && !config_.passive;
    std::uint64_t pending_receive_count =
        one_sided ? std::min<std::uint64_t>(arrival_count, 1) : arrival_count;
    std::uint64_t pending_event_count = post_count + pending_receive_count + (must_signal ? 1 : 0);
    DAT_EVENT event;
    while (pending_event_count != 0) {
      while (posted_ < std::min(last, completed_ + window)) post();
      if (one_sided && must_signal && completed_ == last) {
        endpoint_.send({}, signal_cookie);
        must_signal = false;
      }
      requests_.wait(event);
      do {
        --pending_event_count;
        const auto kind = tool::get_completion(event, "a transfer").user_cookie.as_64;
        if (kind == request_cookie) {
          on_completion();
        } else if (kind == receive_cookie) {
          --pending_receive_count;
          if (!one_sided) on_message(event);
          post_receive();
        }
        tool::watchdog::step();
        // A sender stops once its window is empty, so arrivals cannot delay its own posts.
      } while (!sliding &&
               (completed_ < posted_ || (post_count == 0 && pending_receive_count != 0)) &&
               requests_.try_dequeue(event));
    }
    if (one_sided) arrived_ += arrival_count;
  }

  /// A datagram that finds no receive is dropped, so the server returns credit every window.
  void stream_datagrams(std::uint64_t count) {
    const bool client = control_.is_client();
    const std::uint64_t window = config_.window;
    const std::uint64_t first = client ? posted_ : arrived_;
    const std::uint64_t credits = (count + window - 1) / window;
    std::uint64_t credits_done = 0;
    DAT_EVENT event;
    while (credits_done < credits || completed_ < posted_) {
      const std::uint64_t allowed = first + std::min(count, (credits_done + 2) * window);
      while (client && posted_ < std::min(allowed, completed_ + window)) post();
      requests_.wait(event);
      tool::watchdog::step();
      const auto kind = tool::get_completion(event, "a datagram").user_cookie.as_64;
      if (kind == request_cookie) {
        on_completion();
        continue;
      }
      if (kind == signal_cookie || client) ++credits_done;
      if (kind == signal_cookie) continue;
      if (!client) on_message(event);
      post_receive();
      if (!client && ((arrived_ - first) % window == 0 || arrived_ - first == count)) {
        endpoint_.send_datagram({}, peer_, signal_cookie);
      }
    }
  }

  /// With `flagged`, the last byte of a write tells the target that it has landed.
  template <bool flagged = false>
  [[gnu::always_inline]] void post() {
    const std::uint64_t message = posted_++;
    if (config_.check) [[unlikely]] {
      // A read's sink gets another pattern than the one that it is about to receive.
      tool::fill_pattern((is_fetch(operation) ? incoming_ : outgoing_).payload(message),
                         is_fetch(operation) ? message - 1 : message);
    }
    if (flagged && operation == Operation::write)
      outgoing_.payload(message).back() = get_flag_byte(message);

    Slots& local = is_fetch(operation) ? incoming_ : outgoing_;
    DAT_LMR_TRIPLET* segments = local.segments(message);
    const DAT_COUNT count = local.segment_count();
    DAT_RMR_TRIPLET remote = remote_;
    remote.virtual_address += local.get_offset(message);
    DAT_EP_HANDLE ep = endpoint_.get();
    const DAT_DTO_COOKIE id = tool::make_cookie(request_cookie);

    DAT_RETURN code = DAT_SUCCESS;
    if constexpr (operation == Operation::send) {
      code = dat_ep_post_send(ep, count, segments, id, with_completion);
    } else if constexpr (operation == Operation::write) {
      code = dat_ep_post_rdma_write(ep, count, segments, id, &remote, with_completion);
    } else if constexpr (operation == Operation::read) {
      code = dat_ep_post_rdma_read(ep, count, segments, id, &remote, with_completion);
    } else if constexpr (operation == Operation::write_immediate) {
      code =
          dat_ib_post_rdma_write_immed(ep, count, segments, id, &remote, message, with_completion);
    } else if constexpr (operation == Operation::fetch_add) {
      code = dat_ib_post_fetch_and_add(ep, 1, segments, id, &remote, with_completion);
    } else if constexpr (operation == Operation::compare_swap) {
      const std::uint64_t epoch = local.get_epoch(message);
      code = dat_ib_post_cmp_and_swap(ep, epoch, epoch + 1, segments, id, &remote, with_completion);
    } else {
      code = dat_ib_post_send_ud(ep, count, segments, &peer_, id, with_completion);
    }
    tool::check(code, "posting a request");
  }

  [[nodiscard]] std::uint8_t get_flag_byte(std::uint64_t message) const {
    return static_cast<std::uint8_t>(outgoing_.get_epoch(message) + 1);
  }

  void wait_for_completion() {
    DAT_EVENT event;
    requests_.wait(event);
    tool::get_completion(event, "a request");
    on_completion();
  }

  void wait_for_message() {
    DAT_EVENT event;
    if constexpr (operation == Operation::write) {
      const std::uint64_t message = arrived_++;
      const tool::Bytes payload = incoming_.payload(message);
      const std::uint8_t flag = get_flag_byte(message);
      const bool polls = !config_.passive && config_.wait_mode == tool::WaitMode::poll;
      while (std::atomic_ref{payload.back()}.load(std::memory_order_acquire) != flag) {
        if (polls && receives_.try_dequeue(event)) tool::get_completion(event, "a receive");
      }
      if (config_.check)
        tool::verify_pattern(payload.first(config_.size - 1), message, "an RDMA write");
    } else {
      receives_.wait(event);
      tool::get_completion(event, "a receive");
      on_message(event);
    }
  }

  void on_completion() {
    const std::uint64_t message = completed_++;
    if (is_fetch(operation) && config_.check) verify_fetched(message);
  }

  void on_message(const DAT_EVENT& event) {
    const std::uint64_t message = arrived_++;
    if (config_.check) [[unlikely]] {
      verify_message(event, message);
    }
  }

  void verify_fetched(std::uint64_t message) const {
    const tool::Bytes payload = incoming_.payload(message);
    if (operation == Operation::read) {
      return tool::verify_pattern(payload, message % incoming_.count(), "an RDMA read");
    }
    const std::uint64_t expected = incoming_.get_epoch(message);
    tool::verify_bytes(payload, {reinterpret_cast<const std::uint8_t*>(&expected), sizeof expected},
                       "the result of an atomic");
  }

  void verify_message(const DAT_EVENT& event, std::uint64_t message) const {
    const std::uint64_t length = event.event_data.dto_completion_event_data.transfered_length -
                                 (operation == Operation::datagram ? tool::grh_size : 0);
    if (length != config_.size)
      tool::fail("wrong data: {} bytes instead of {}", length, config_.size);
    if (operation == Operation::write_immediate &&
        tool::get_extension_data(event).val.immed.data != static_cast<std::uint32_t>(message)) {
      tool::fail("wrong data in the immediate value of message {}", message);
    }
    tool::verify_pattern(incoming_.payload(message), message, "a message");
  }

  std::uint64_t posted_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t arrived_ = 0;
};

template <std::size_t index = 0>
std::unique_ptr<Benchmark> make_transfer(const BenchmarkContext& context,
                                         const BenchmarkConfig& config) {
  constexpr auto operation = static_cast<Operation>(index);
  if constexpr (index + 1 < operation_names.size()) {
    if (config.operation != operation) return make_transfer<index + 1>(context, config);
  }
  return std::make_unique<Transfer<operation>>(context, config);
}

}  // namespace

std::unique_ptr<Benchmark> make_transfer_benchmark(const BenchmarkContext& context,
                                                   const BenchmarkConfig& config) {
  if (config.is_datagram()) {
    const std::string mtu{context.adapter.get_named_attribute("DAT_IB_TRANSPORT_MTU")};
    if (!mtu.empty() && config.size > std::stoull(mtu)) {
      tool::fail("--size is {} bytes, and the maximum datagram size is {}", config.size, mtu);
    }
  }
  return make_transfer(context, config);
}

}  // namespace dapple::perf
