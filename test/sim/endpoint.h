// A consumer that makes random traffic and checks every completion against a model.
#pragma once

#include <map>

#include "test/sim/simulator.h"

namespace dapple::sim {

/// What one end of a connection does.
struct EndpointConfig {
  enum class CloseMode { by_peer, graceful, abrupt, free };

  uint32_t requests = 0;
  uint32_t depth = 8;            ///< The depth of each queue. With 0, no receive is ever posted.
  std::optional<Op> fixed_op{};  ///< The operation of every request, if not random.
  std::optional<uint32_t> length{};  ///< The length of every transfer, if not random.
  double invalid_request_rate = 0;   ///< The probability that a request is one that must fail.
  /// The maximum number of times that the consumer frees or replaces a key during its traffic.
  uint32_t key_changes = 0;
  Duration max_pause = 0us;  ///< The maximum time between two bursts of requests.
  Duration receive_delay = 0us;
  bool uses_srq = false;
  CloseMode close_mode = CloseMode::by_peer;
  Duration start_delay = 0us;  ///< From when it is established until its first request.
  /// If not set, a graceful close follows the last post, and any other follows both ends' last
  /// completion.
  std::optional<Duration> close_delay{};
};

/// Keeps a queue supplied with receive buffers.
class ReceivePool {
 public:
  ReceivePool(WorkQueue& queue, uint32_t size) : queue_{queue}, size_{size} {}
  void post(uint32_t key = local_key);
  /// The buffer of a completed receive, or null if there is no such receive.
  std::unique_ptr<std::byte[]> take(uint64_t cookie);
  [[nodiscard]] size_t size() const { return buffers_.size(); }
  [[nodiscard]] uint64_t oldest() const { return buffers_.empty() ? 0 : buffers_.begin()->first; }

 private:
  WorkQueue& queue_;
  uint32_t size_;
  uint64_t next_cookie_ = 1;
  std::map<uint64_t, std::unique_ptr<std::byte[]>> buffers_;
};

/// An SRQ.
struct SharedPool {
  SharedPool(const Zone& zone, uint32_t depth, uint32_t size);
  SharedReceives receives;
  ReceivePool pool;
};

/// Events that the test reads as they come.
class EventSink : public EventQueue {
 public:
  EventSink() : EventQueue{1} { listen(true); }

 protected:
  ~EventSink() = default;
  virtual void on_completion(const DAT_EVENT& event) = 0;

 private:
  void on_event() final;
  void on_overflow() final {}
};

class Endpoint final : public EndpointQueues,
                       private cm::EndpointCallbacks,
                       private EventSink,
                       private Window {
 public:
  /// Is notified of the connection's events, and knows whether a fault justifies its failure.
  class Owner {
   public:
    virtual void on_established(Endpoint& end, Bytes private_data) = 0;
    virtual void on_ended(Endpoint& end, cm::Outcome outcome, Bytes private_data) = 0;
    [[nodiscard]] virtual bool has_network_fault() const = 0;

   protected:
    ~Owner() = default;
  };

  /// No request is longer than `max_length`.
  Endpoint(Host& local_host, Owner& owner, const EndpointConfig& config, uint32_t max_length,
           SharedPool* srq);
  ~Endpoint() override;

  void connect(uint32_t address, uint64_t qualifier, Duration timeout, Bytes private_data);
  void accept(cm::Connection& request, Endpoint& active, Bytes private_data);
  void close(EndpointConfig::CloseMode mode);
  [[nodiscard]] size_t posted_count() const { return posted_.size(); }
  /// Whether the first `request_count` requests have completed, or never will because the endpoint
  /// is gone.
  [[nodiscard]] bool has_completed(size_t request_count) const {
    return completed_ >= request_count || freed_ || !host.is_alive();
  }
  /// Checks the properties that hold only at the end of a run.
  void check_final_state() const;

  Host& host;
  bool established = false;
  bool has_closed = false;        ///< It has disconnected or been freed.
  bool expected_to_fail = false;  ///< It has posted a request that must fail.
  bool revoked = false;           ///< It has revoked a key that requests may still have needed.
  std::optional<cm::Outcome> outcome;
  uint32_t success_count = 0;
  uint64_t transferred_bytes = 0;
  Time finish_time = never;  ///< When its last request completed.

 private:
  struct Span {
    uint32_t offset = 0;
    uint32_t length = 0;
    [[nodiscard]] bool overlaps(const Span& other) const {
      return offset < other.offset + other.length && other.offset < offset + length;
    }
  };
  struct Request {
    Op op;
    Span remote;
    Bytes payload{};
    Status status = DAT_DTO_SUCCESS;
    uint32_t messages =
        0;  ///< The peer's count of received messages once it has executed this request.
    std::vector<std::byte> expected{};
    std::vector<std::byte> result{};
  };

  EndpointQueues& queues() override { return *this; }
  void on_established(cm::Connection& connection, Bytes private_data) override;
  void on_ended(cm::Connection& connection, cm::Outcome result, Bytes private_data) override;
  void on_completion(const DAT_EVENT& event) override;

  void on_invalidated() override { replace_window_key(); }

  uint32_t add_key(Region region);
  void add_window_key();
  void replace_window_key();
  void change_random_key();
  void begin(cm::Connection& connection);
  void schedule_step();
  void step();
  [[nodiscard]] bool is_finished() const { return completed_ == config_.requests; }
  void post_request();
  Request draw_request();
  void corrupt(Request& request, WorkRequest& work);
  void apply_to_model(Request& request, WorkRequest& work);
  void post_receive();
  void on_request_done(const DAT_DTO_COMPLETION_EVENT_DATA& done);
  void on_receive_done(const DAT_DTO_COMPLETION_EVENT_DATA& done, uint32_t immediate);
  [[nodiscard]] bool is_write_visible(size_t index) const;
  [[nodiscard]] bool is_flush_unjustified() const;
  [[nodiscard]] bool follows_revocation(Status status) const;
  [[nodiscard]] std::byte* window() { return memory_.data() + margin; }

  static constexpr uint32_t margin = 8;

  Simulator& simulator_;
  Owner& owner_;
  EndpointConfig config_;
  uint32_t max_length_;
  SharedPool* srq_;
  ReceivePool receive_pool_{receives, max_length_};
  cm::Connection* connection_ = nullptr;
  Endpoint* peer_ = nullptr;
  uint32_t key_ = 0;            ///< The key of the window.
  uint32_t local_segment_key_;  ///< For local segments.
  uint32_t key_changes_ = 0;
  /// The window's content when its key was freed permanently.
  std::vector<std::byte> revoked_snapshot_;
  std::vector<std::byte> memory_;  ///< What the peer may access, between two margins.
  std::vector<std::byte> model_;   ///< The peer's memory, once all of this end's requests have run.
  std::vector<Request> posted_;
  std::vector<uint32_t> messages_;  ///< The requests that use up a receive.
  uint32_t completed_ = 0;
  uint32_t received_ = 0;
  bool is_started_ = false;
  bool is_step_scheduled_ = false;
  bool failed_ = false;
  bool flushed_ = false;
  bool is_closed_abruptly_ = false;
  bool freed_ = false;
};

/// Fills the next entry of `queue` with `buffer`, as two segments if `split_offset` is inside it.
WorkRequest& fill_work_request(WorkQueue& queue, Op op, uint64_t cookie, Bytes buffer,
                               uint32_t split_offset, uint32_t key);

/// Returns pseudo-random bytes that are the same in every run. `offset` is below 64 KiB.
Bytes get_random_bytes(size_t offset, size_t size);

}  // namespace dapple::sim
