#pragma once

#include <memory>

#include "channel/soft/record_writer.h"
#include "channel/soft/reply_deadline.h"
#include "channel/soft/unexpected_queue.h"

namespace dapple::soft {

/// The state machine of one software connection. It passes posts to its RecordWriter and records to
/// the Requester and Responder, decides when an ACK is due, and closes in order with the data. It
/// may outlive its pipe.
template <Pipe P>
class SoftChannel final : public Channel, public BulkChannel, private Sender, private AckListener {
 public:
  using Table = ChannelTable<SoftChannel>;

  /// Throws std::bad_alloc.
  SoftChannel(PipeState<P>& shared, Table& table, EndpointQueues& queues, Observer& observer,
              ChannelIds ids)
      : shared_{&shared},
        queues_{queues},
        writer_{std::in_place, shared, queues, ids, static_cast<AckListener&>(*this)},
        table_{table},
        observer_{observer} {
    table.by_id.emplace(ids.local, this);
    if (queues.shared != nullptr) queues.shared->used_by_software = true;
  }
  SoftChannel(const SoftChannel&) = delete;
  SoftChannel& operator=(const SoftChannel&) = delete;
  ~SoftChannel() override { detach(); }

  // ---- The consumer's calls.

  int post_request(WorkRequest& work) override {
    if (can_write_now() && requester().is_next_newest()) [[likely]] {
      if (work.is_fast_path(Op::send)) return post_single_record<Op::send>(work);
      if (work.is_fast_path(Op::write)) return post_single_record<Op::write>(work);
    }
    return post_queued(work);
  }

  /// For a pipe that has `write_short`. Writes and queues `request`, a send or write of the valid
  /// memory at `address` with no fence. Returns false, and changes nothing, if the request is long
  /// or would have to wait.
  template <Op op>
  bool try_post_short(const WorkRequest& request, uint64_t address) {
    if (!can_write_now() || requester().has_unsent() ||
        !writer_->template write_short_request<op>(request, address)) [[unlikely]] {
      return false;
    }
    queues_.requests.push_sent(request);
    flush_post(op, max_short_copy_size);
    return true;
  }

  int post_receive(WorkRequest& work) override {
    if (unexpected_) [[unlikely]] {
      execute_unexpected();
    } else if (does_peer_lack_credit(work)) [[unlikely]] {
      route_ack(writer_->send_credit({}));
      update_credit_threshold();
    }
    return 0;
  }

  bool announce_ready() override {
    if (!is_active()) return true;
    queue_first_ack();
    on_peer_opened();
    return true;
  }

  void drain() override {
    is_draining_ = true;
    if (is_active() && responder().has_pending_reply()) {
      reply_deadline_.reset(new (std::nothrow)
                                ReplyDeadline{responder(), shared_->context.scheduler,
                                              Callback::to<&SoftChannel::check_drained>(this)});
    }
    check_drained();
  }

  bool close(bool is_broken) override {
    // Whatever fits is still sent first, as it would have been by an HCA.
    if (!is_broken && is_active() && shared_->output.write_control_records()) {
      write_records(default_quantum_bytes);
      writer_->flush_extents();
    }
    send_close(is_broken, DAT_DTO_SUCCESS);
    return true;
  }

  [[nodiscard]] WaitReason waits_for() const override {
    if (queues_.requests.empty() || !is_active()) return WaitReason::nothing;
    if (!writer_->requester.credit.covers_begun_messages()) return WaitReason::credit;
    const bool is_blocked = writer_->requester.has_unsent() && shared_->output.is_blocked();
    return is_blocked ? WaitReason::window : WaitReason::peer;
  }
  [[nodiscard]] bool peer_waits_for_receive() const override {
    return unexpected_ != nullptr && !writer_->responder.waits_for_device();
  }

  // ---- The engine's calls.

  [[nodiscard]] uint32_t get_id() const { return writer_->get_local_id(); }

  /// Returns what Engine::on_record does.
  bool on_record(Bytes record) {
    const RecordType type = RecordHeader::parse_type(record);
    if (state_ != State::open || !is_request(type)) [[unlikely]] {
      on_record_slow_path(type, record);
      return true;
    }
    return on_request(type, record);
  }

  /// Acknowledges all that has been executed since the last call.
  void end_batch() {
    if (!is_active()) return;
    if (responder().has_pending_reply()) [[unlikely]] {
      shared_->output.schedule_send(*this);
    }
    const uint32_t completed_count =
        responder().get_ack().executed - writer_->get_sent_ack().executed;
    // The rest of a message that began without credit waits for it.
    if (responder().is_receiving_message() && count_known_receives() == 0) [[unlikely]] {
      route_ack(writer_->send_credit({.is_peer_blocked = true}));
    } else if (completed_count != 0 && writer_->is_ack_awaited()) {
      route_ack(writer_->send_ack({.completed_count = completed_count}));
    }
    update_credit_threshold();
  }

  /// Ends the channel with an error. `status` is for the peer's first unexecuted request.
  [[gnu::noinline]] void fail(Status status = DAT_DTO_SUCCESS) {
    if (state_ == State::closed) return;
    send_close(true, status);
    enter_closed_state();
    observer_.on_broken();
  }
  void on_pipe_destroyed() {
    const bool was_closed = state_ == State::closed;
    detach();
    if (!was_closed) observer_.on_broken();
  }

  // ---- The calls of a pipe that carries extents.

  SourceError check_source(PayloadKind kind, const Segment& segment) override {
    if (state_ == State::closed) return SourceError::channel_closed;
    return is_source_readable(queues_, kind, segment) ? SourceError::none
                                                      : SourceError::key_revoked;
  }
  bool map_target(PayloadKind kind, uint32_t size, IoVectors& buffers) override {
    const size_t buffer_count = buffers.size();
    if (kind == PayloadKind::reply) {
      if (state_ != State::closed) on_reply_result(requester().map_reply_target(size, buffers));
    } else if (accepts_extents()) {
      writer_->buffering.on_extent_received();
      on_execute_result(responder().map_target(size, buffers));
    }
    return buffers.size() != buffer_count;
  }
  void on_payload_placed(PayloadKind kind, uint32_t size) override {
    kind == PayloadKind::reply ? requester().on_reply_placed(size)
                               : responder().on_payload_placed(size);
  }
  void on_payload_cancelled(PayloadKind kind, SourceError error) override {
    if (kind == PayloadKind::reply) {
      if (state_ != State::closed) on_reply_result(requester().on_reply_cancelled(error));
    } else if (accepts_extents()) {
      on_execute_result(responder().on_payload_cancelled(error));
    }
  }

 private:
  using Writer = RecordWriter<P>;

  enum class State : uint8_t {
    open,
    awaiting_peer,  ///< No record has come from the peer yet.
    buffering,  ///< A request waits for a receive or the device, and later ones queue behind it.
    failing,    ///< A request was rejected. Earlier replies are sent, and then the close.
    closing,    ///< Our close is sent. The peer's may still complete requests.
    closed,
  };

  // A device port that is paused for longer than this is broken.
  static constexpr Duration max_device_wait_time = 5s;

  /// Whether the channel still sends and executes requests.
  [[nodiscard]] bool is_active() const { return state_ < State::failing; }
  Requester& requester() { return writer_->requester; }
  Responder& responder() { return writer_->responder; }

  // ---- Requests and replies, to the peer.

  [[nodiscard]] bool can_write_now() const { return is_active() && !shared_->output.is_blocked(); }

  template <Op op>
  [[gnu::noinline, gnu::flatten]] int post_single_record(const WorkRequest& work) {
    if (!writer_->template write_whole_request<op>(work)) [[unlikely]] {
      return post_queued(work);
    }
    return flush_post(op, work.length);
  }

  [[gnu::noinline]] int post_queued(const WorkRequest& work) {
    const Op op = work.op;
    const uint32_t size = work.length;
    if (is_active() && !requester().credit.covers_record(true)) fetch_peer_ack();
    // The request stays in its queue, and the flush that ends the connection will complete it.
    if (!is_active()) return 0;
    if (shared_->output.is_blocked() ||
        write_requests(default_quantum_bytes) != WriteResult::done) {
      shared_->output.schedule_send(*this);
      return 0;
    }
    return flush_post(op, size);
  }

  int flush_post(Op op, size_t size) {
    shared_->pipe.flush_post({op, size, queues_.requests.size(), shared_->completed_total});
    writer_->complete_buffered_requests();
    return 0;
  }

  WriteResult write_records(size_t quantum_bytes) override {
    // The order alternates, or a peer that keeps reading could keep our requests out of a full
    // pipe.
    are_requests_first_ = !are_requests_first_;
    WriteResult result = are_requests_first_ ? write_requests(quantum_bytes) : WriteResult::done;
    result = std::max(result, write_replies(quantum_bytes));
    if (!are_requests_first_) result = std::max(result, write_requests(quantum_bytes));
    if (state_ == State::failing && !responder().has_pending_reply()) {
      if (!writer_->flush_extents()) return WriteResult::blocked;
      fail(responder().get_reject_status());
    }
    if (state_ >= State::closing) return WriteResult::done;
    if (is_draining_) check_drained();
    return state_ == State::failing || writer_->write_pending_ack() ? result : WriteResult::blocked;
  }

  WriteResult write_requests(size_t budget) {
    if (!is_active()) return WriteResult::done;
    const std::optional<WriteResult> result = writer_->write_requests(queues_, budget);
    writer_->complete_buffered_requests();
    // A request with a revoked key fails once all before it have completed.
    if (!result && requester().is_next_oldest()) {
      queues_.complete_request(DAT_DTO_ERR_LOCAL_PROTECTION);
      fail();
    }
    return result.value_or(WriteResult::done);
  }

  WriteResult write_replies(size_t budget) {
    if (state_ >= State::closing) return WriteResult::done;
    const std::optional<WriteResult> result = writer_->write_replies(budget);
    if (!result) begin_failing();
    return result.value_or(WriteResult::done);
  }

  // ---- ACKs, from the peer.

  /// Called once a record or the handshake shows that the peer has opened its channel.
  void on_peer_opened() {
    queues_.receive_observer = this;
    fetch_peer_ack();
  }
  void fetch_peer_ack() {
    if (const auto ack = writer_->fetch_peer_ack()) on_ack(*ack);
  }
  [[gnu::flatten]] bool on_out_of_band_ack(MessageAck ack) override {
    return state_ != State::closed && on_ack(ack) && requester().awaits_ack();
  }

  /// False if the ACK is impossible, which has ended the channel.
  bool on_ack(MessageAck ack) {
    requester().credit.on_ack(ack.credit, queues_.requests, shared_->uncredited_bytes);
    if (const uint32_t previous = requester().get_executed(); ack.executed != previous) {
      if (!requester().on_executed(ack.executed)) [[unlikely]] {
        on_malformed();
        return false;
      }
      shared_->completed_total += requester().get_executed() - previous;
    }
    if (is_active()) writer_->complete_buffered_requests();
    resume_output();
    return true;
  }

  /// Requests may have waited for credit or for a completion, and so may the close.
  void resume_output() {
    if (requester().has_unsent() && is_active()) [[unlikely]] {
      shared_->output.schedule_send(*this);
    }
    if (is_draining_) [[unlikely]] {
      check_drained();
    }
  }

  // ---- Records, from the peer.

  bool on_request(RecordType type, Bytes record) {
    // In a stream, each record repeats the ACK of the previous one.
    if (const MessageAck ack = RecordHeader::parse_ack(record); requester().is_new(ack)) {
      if (!on_ack(ack)) return true;
      writer_->on_ack_in_request();
    }
    const ExecuteResult result = responder().execute(type, record.subspan(RecordHeader::size));
    if (!is_consumed(result)) [[unlikely]] {
      on_unconsumed_request(result, record);
    }
    return type != RecordType::send || queues_.has_receive();
  }

  [[gnu::noinline]] void on_record_slow_path(RecordType type, Bytes record) {
    if (state_ == State::awaiting_peer) on_first_record(RecordHeader::parse_flags(record));
    if (state_ == State::closed) return;
    const Bytes body = record.subspan(RecordHeader::size);
    if (type == RecordType::close) return on_close(RecordHeader::parse_ack(record), body);
    if (is_request(type) && state_ == State::open) {
      on_request(type, record);
      return;
    }
    if (!on_ack(RecordHeader::parse_ack(record))) return;
    if (is_request(type) && state_ == State::buffering) buffer_request(record);
    if (type == RecordType::reply) on_reply_result(requester().on_reply(body));
    if (type > RecordType::close) on_malformed();
  }

  void on_first_record(uint8_t flags) {
    state_ = State::open;
    const bool has_announced = queues_.receive_observer == this;
    if ((flags & flag_shared_receives) != 0) requester().credit.on_peer_uses_srq();
    if ((flags & flag_buffered_completion) != 0) writer_->buffering.on_peer_uses_buffering();
    on_peer_opened();
    if (state_ == State::open) observer_.on_peer_ready();
    if (state_ != State::open) return;
    // Only a record tells the peer that this endpoint is on an SRQ.
    if (queues_.shared != nullptr && !has_announced) queue_first_ack();
    if (!queues_.receives.empty() && does_peer_lack_credit(queues_.receives.front())) {
      route_ack(writer_->send_credit({}));
    }
  }

  void on_reply_result(Requester::ReplyResult result) {
    if (result == Requester::ReplyResult::malformed) return on_malformed();
    if (result == Requester::ReplyResult::failed) return fail();
    resume_output();
  }

  void on_execute_result(ExecuteResult result) {
    if (result == ExecuteResult::malformed) on_malformed();
    if (result == ExecuteResult::rejected) begin_failing();
  }

  /// An extent has credit, so no request before it can be waiting.
  bool accepts_extents() {
    if (is_active() && state_ != State::open) on_malformed();
    return state_ == State::open;
  }

  // ---- Requests that wait for a receive or for the device.

  [[gnu::noinline]] void on_unconsumed_request(ExecuteResult result, Bytes record) {
    if (!is_retryable(result)) return on_execute_result(result);
    if (result == ExecuteResult::no_receive) ++shared_->context.counters.receive_stalls;
    state_ = State::buffering;
    buffer_request(record);
    if (unexpected_) unexpected_->wait(responder(), queues_, shared_->context.scheduler);
  }

  void buffer_request(Bytes record) try {
    const size_t max_bytes = get_max_unexpected_bytes(table_.by_id.size());
    if (shared_->unexpected_bytes > max_bytes) return on_malformed();
    if (!unexpected_) {
      unexpected_ = std::make_unique<UnexpectedQueue>(
          shared_->unexpected_bytes, Callback::to<&SoftChannel::execute_unexpected>(this));
    }
    unexpected_->push(record);
    queues_.credit_update_threshold = 0;
    // Credit does not limit what follows an atomic. Once that has taken the part of the buffer that
    // messages do not need, the whole pipe has to wait for the device.
    for (Time deadline = never; unexpected_ && responder().waits_for_device() &&
                                shared_->unexpected_bytes > max_bytes / 4;) {
      const Time now = shared_->context.scheduler.now();
      deadline = std::min(deadline, now + max_device_wait_time);
      now > deadline ? fail() : execute_unexpected();
    }
  } catch (const std::bad_alloc&) {
    log_out_of_memory();
    fail();
  }

  [[gnu::noinline]] void execute_unexpected() {
    DAPPLE_INVARIANT(state_ == State::buffering, "only a buffering channel retries a request");
    const ExecuteResult result = unexpected_->execute(responder());
    if (is_retryable(result)) {
      unexpected_->wait(responder(), queues_, shared_->context.scheduler);
    } else {
      unexpected_.reset();
      state_ = State::open;
      on_execute_result(result);
    }
    end_batch();
  }

  // ---- ACKs, to the peer.

  /// The number of our unused receives that the peer has been given credit for.
  [[nodiscard]] uint32_t count_known_receives() const {
    const uint32_t count = writer_->get_sent_ack().credit - writer_->responder.get_next_message();
    return std::max(static_cast<int32_t>(count), 0);
  }
  void update_credit_threshold() {
    queues_.credit_update_threshold = unexpected_ ? 0 : 2 * count_known_receives();
  }
  /// Whether the peer knows of under half of our receives, and they can take more than it may send
  /// without credit.
  [[nodiscard]] bool does_peer_lack_credit(const WorkRequest& receive) const {
    const uint64_t posted_count = queues_.receives.size();
    return posted_count > uint64_t{2} * count_known_receives() &&
           posted_count * (receive.length + uint64_t{request_overhead_bytes}) >
               max_uncredited_bytes_per_channel;
  }

  void queue_first_ack() {
    shared_->output.queue_control_record({writer_->make_header(RecordType::ack)});
  }
  void route_ack(AckRoute route) {
    if (route == AckRoute::record_now) shared_->output.schedule_send(*this);
    if (route == AckRoute::record_deferred) shared_->output.enqueue_sender(*this);
  }

  // ---- The close.

  [[gnu::noinline]] void check_drained() {
    if (reply_deadline_ && !reply_deadline_->is_waiting(responder())) reply_deadline_.reset();
    if (!is_draining_ || reply_deadline_ || !queues_.requests.empty()) return;
    is_draining_ = false;
    observer_.on_drained();
  }

  void begin_failing() {
    state_ = State::failing;
    stop_receiving();
    writer_->send_ack({.is_peer_blocked = true});
    shared_->output.schedule_send(*this);
  }

  [[gnu::noinline]] void on_close(MessageAck ack, Bytes body) {
    if (body.size() != sizeof(CloseBody)) return on_malformed();
    const auto [is_broken, status] = load<CloseBody>(body.data());
    if (is_broken != 0 && status != DAT_DTO_SUCCESS) {
      requester().on_rejected(ack.executed, status);
    } else if (!requester().on_executed(ack.executed)) {
      return on_malformed();
    }
    send_close(false, DAT_DTO_SUCCESS);
    enter_closed_state();
    is_broken != 0 ? observer_.on_broken() : observer_.on_peer_closed();
  }

  [[gnu::noinline]] void on_malformed() {
    ++shared_->context.counters.dropped_malformed;
    fail();
  }

  /// Does nothing if the close has been sent.
  [[gnu::noinline]] void send_close(bool is_broken, Status status) {
    if (state_ >= State::closing) return;
    state_ = State::closing;
    stop_receiving();
    Sender::unlink();
    is_draining_ = false;
    requester().credit.on_close(shared_->uncredited_bytes);
    // Where the ACK needs no record, it arrives even if the close finds no space before we exit.
    writer_->send_ack({.is_peer_blocked = true});
    shared_->output.queue_control_record(
        {writer_->make_header(RecordType::close), {is_broken, static_cast<uint8_t>(status)}});
  }

  void stop_receiving() {
    queues_.receive_observer = nullptr;
    queues_.credit_update_threshold = 0;
    unexpected_.reset();
  }

  /// From here on, the channel does not touch the contents of its endpoint's queues.
  void enter_closed_state() {
    state_ = State::closed;
    stop_receiving();
    Sender::unlink();
    reply_deadline_.reset();
  }

  void detach() {
    if (shared_ == nullptr) return;
    enter_closed_state();
    requester().credit.on_close(shared_->uncredited_bytes);
    table_.remove(get_id(), *this);
    writer_.reset();
    shared_ = nullptr;
  }

  PipeState<P>* shared_;  ///< Null once the pipe is gone. The state is then `closed`.
  EndpointQueues& queues_;
  State state_ = State::awaiting_peer;
  bool is_draining_ = false;
  bool are_requests_first_ = true;
  std::optional<Writer> writer_;  ///< Empty once the pipe is gone.
  std::unique_ptr<UnexpectedQueue> unexpected_;
  std::unique_ptr<ReplyDeadline> reply_deadline_;
  Table& table_;
  Observer& observer_;
};

}  // namespace dapple::soft
